package servicebustest

import (
	"net/http"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// A request is a message to $cbs or $management.
type request struct {
	*link
	properties wire.Value
	body       wire.Value

	status int
	result wire.Value
}

func (l *link) onRequest(m *wire.Message) {
	properties := m.Properties.Fields()
	back := l.replyLink(properties[wire.ReplyTo].Text())
	if back == nil {
		l.detach(broker.Errorf(broker.NotAllowed, "the request has no link for its reply in the same AMQP session"))
		return
	}
	r := &request{link: l, properties: m.Application, status: http.StatusOK}
	if values := m.Sections(wire.SectionValue); len(values) > 0 {
		r.body = values[0]
	}
	serve, keys := r.manage, [...]string{"statusCode", "statusDescription", "errorCondition"}
	if l.node == cbsNode {
		serve, keys = r.putToken, [...]string{"status-code", "status-description", "error-condition"}
	}
	err := serve()
	if !back.mayAnswer(err) {
		return
	}
	description, condition := http.StatusText(r.status), wire.Value(nil)
	if err != nil {
		r.status, r.result = statusOf(err), nil
		description, condition = err.Error(), wire.Symbol(conditionOf(err))
	}
	var replyProperties wire.Fields
	replyProperties[wire.CorrelationID] = properties[wire.MessageID]
	reply := wire.Message{
		Properties: wire.List(replyProperties[:wire.CorrelationID+1]...),
		Application: wire.Map().With(
			wire.String(keys[0]), wire.Int(int32(r.status)), wire.String(keys[1]), wire.String(description), wire.String(keys[2]), condition),
		Body: wire.Describe(wire.SectionValue, r.result),
	}
	back.replies = append(back.replies, reply.Append(nil))
	back.pump()
}

// replyLink finds the link that replyTo names, or failing that any from the same node.
func (l *link) replyLink(replyTo string) (found *link) {
	for _, other := range l.channel.links {
		if !other.outgoing || other.detached || other.node != l.node || other.queue != l.queue {
			continue
		}
		if found = other; other.name == replyTo || other.request[attachTarget].Fields()[0].Text() == replyTo {
			break
		}
	}
	return found
}

// statusOf gives the status that stands for an error in a reply or in the admin API.
func statusOf(err error) int {
	switch conditionOf(err) {
	case broker.NotFound, broker.MessageNotFound:
		return http.StatusNotFound
	case broker.Unauthorized:
		return http.StatusUnauthorized
	case broker.LockLost, broker.SessionLockLost:
		return http.StatusGone
	case broker.QuotaExceeded, broker.TooLarge, broker.Disabled:
		return http.StatusForbidden
	case broker.AlreadyExists:
		return http.StatusConflict
	case broker.Timeout:
		return http.StatusRequestTimeout
	case broker.ServerBusy:
		return http.StatusServiceUnavailable
	case broker.NotImplemented:
		return http.StatusNotImplemented
	case broker.InternalError:
		return http.StatusInternalServerError
	}
	return http.StatusBadRequest
}
