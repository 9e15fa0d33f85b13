package servicebustest

import (
	"net/http"
	"strings"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// maxPeekBytes ends a page of peeked messages, so that it can be shorter than was asked.
const maxPeekBytes = 256 << 10

// manage serves a request to an entity's $management node.
func (r *request) manage() error {
	op, apply, err := r.operation()
	if err != nil {
		return err
	}
	needs := Listen
	if op == OpSchedule || op == OpCancelScheduled {
		needs = Send
	}
	if err := r.channel.conn.authorize(r.queue.Key, needs); err != nil {
		return err
	}
	return r.server.perform(op, r.queue.Key, apply)
}

func (r *request) operation() (Op, func() error, error) {
	name := r.properties.Get("operation").Text()
	switch strings.TrimPrefix(name, "com.microsoft:") {
	case "renew-lock":
		return OpRenewLock, r.renewLocks, nil
	case "update-disposition":
		outcome, err := r.outcome()
		return opOf(outcome), func() error { return r.settle(outcome) }, err
	case "peek-message":
		return OpPeek, r.peek, nil
	case "receive-by-sequence-number":
		return OpReceiveDeferred, r.receiveDeferred, nil
	case "schedule-message":
		return OpSchedule, r.schedule, nil
	case "cancel-scheduled-message":
		return OpCancelScheduled, func() error { return r.queue.Cancel(r.sequenceNumbers()) }, nil
	case "renew-session-lock":
		return OpRenewSession, r.inSession(r.renewSession), nil
	case "get-session-state":
		return OpGetSessionState, r.inSession(r.getState), nil
	case "set-session-state":
		return OpSetSessionState, r.inSession(r.setState), nil
	case "get-message-sessions":
		return OpListSessions, r.listSessions, nil
	}
	return "", nil, broker.Errorf(broker.NotImplemented, "the operation %q is not modelled", name)
}

func (r *request) reply(key string, value wire.Value) { r.result = wire.Map(wire.String(key), value) }

func (r *request) sequenceNumbers() (numbers []int64) {
	for n := range r.body.Get("sequence-numbers").Items() {
		numbers = append(numbers, n.Int())
	}
	return numbers
}

func (r *request) renewLocks() error {
	var ends []wire.Value
	for token := range r.body.Get("lock-tokens").Items() {
		end, err := r.queue.Renew(token.UUID())
		if err != nil {
			return err
		}
		ends = append(ends, wire.Time(r.server.ns.Reported(end)))
	}
	r.reply("expirations", wire.Array(ends...))
	return nil
}

func (r *request) outcome() (broker.Outcome, error) {
	status := r.body.Get("disposition-status").Text()
	switch status {
	case "completed":
		return broker.Complete, nil
	case "abandoned":
		return broker.Abandon, nil
	case "defered": // the service spells it so
		return broker.Defer, nil
	case "suspended":
		return broker.DeadLetter, nil
	}
	return 0, broker.Errorf(broker.BadArgument, "%q is not a disposition status", status)
}

func (r *request) settle(outcome broker.Outcome) error {
	changes := r.body.Get("properties-to-modify")
	if reason := r.body.Get("deadletter-reason"); !reason.IsNull() {
		changes = changes.With(wire.String(broker.ReasonKey), reason)
	}
	if description := r.body.Get("deadletter-description"); !description.IsNull() {
		changes = changes.With(wire.String(broker.DescriptionKey), description)
	}
	for token := range r.body.Get("lock-tokens").Items() {
		if err := r.queue.Settle(token.UUID(), outcome, propertyChanges(changes)); err != nil {
			return err
		}
	}
	return nil
}

func (r *request) peek() error {
	if err := r.server.admit(0); err != nil {
		return err
	}
	var session *string
	if id, ok := r.sessionID(); ok {
		session = &id
	}
	limit := min(r.body.Get("message-count").Int(), int64(r.server.config.PeekLimit))
	var page []wire.Value
	size := 0
	for m := range r.queue.Peek(r.body.Get("from-sequence-number").Int(), session) {
		if int64(len(page)) >= limit || size >= maxPeekBytes {
			break
		}
		entry := wire.Map(wire.String("message"), wire.Binary(m.Append(nil, false)))
		page, size = append(page, entry), size+len(entry)
	}
	r.server.spend(len(page))
	if len(page) == 0 {
		r.status = http.StatusNoContent
	}
	r.reply("messages", wire.List(page...))
	return nil
}

func (r *request) receiveDeferred() error {
	err := r.queue.CheckReceive()
	var holder *broker.Consumer
	if err == nil && r.queue.HasSessions() {
		holder, err = r.holder()
	}
	if err != nil {
		return err
	}
	lock := r.body.Get("receiver-settle-mode").Int() == 1
	messages, err := r.queue.TakeDeferred(r.sequenceNumbers(), lock, holder)
	entries := make([]wire.Value, len(messages))
	for i, m := range messages {
		entries[i] = wire.Map(wire.String("message"), wire.Binary(m.Append(nil, true)))
		if lock {
			entries[i] = entries[i].With(wire.String("lock-token"), wire.UUID(m.Token()))
		}
	}
	r.server.spend(len(messages))
	r.reply("messages", wire.List(entries...))
	return err
}

func (r *request) schedule() error {
	var encoded [][]byte
	for entry := range r.body.Get("messages").Items() {
		encoded = append(encoded, entry.Get("message").Bytes())
	}
	messages, err := parseMessages(encoded)
	if err != nil {
		return err
	}
	numbers, err := r.enqueue(messages)
	r.reply("sequence-numbers", arrayOf(numbers, wire.Long))
	return err
}

func arrayOf[T any](items []T, encode func(T) wire.Value) wire.Value {
	values := make([]wire.Value, len(items))
	for i, item := range items {
		values[i] = encode(item)
	}
	return wire.Array(values...)
}

// sessionID is the session that the request names, itself or through its associated link.
func (r *request) sessionID() (string, bool) {
	if id := r.body.Get("session-id"); id.IsText() && r.queue.HasSessions() {
		return id.Text(), true
	}
	if l := r.channel.conn.receivers[r.associatedLink()]; l != nil && l.session != nil {
		return l.session.id, true
	}
	return "", false
}

func (r *request) associatedLink() string { return r.properties.Get("associated-link-name").Text() }

// holder finds the consumer through which the client holds the request's session.
func (r *request) holder() (*broker.Consumer, error) {
	id, ok := r.sessionID()
	l := r.channel.conn.holders[sessionKey{r.queue, id}]
	if name := r.associatedLink(); !ok || l == nil || name != "" && name != l.name {
		return nil, broker.ErrSessionLockLost
	}
	return l.consumer, nil
}

func (r *request) inSession(apply func(*broker.Session) error) func() error {
	return func() error {
		holder, err := r.holder()
		if err != nil {
			return err
		}
		return apply(holder.Session())
	}
}

func (r *request) renewSession(s *broker.Session) error {
	s.Renew()
	r.reply("expiration", wire.Time(r.server.ns.Reported(s.LockedUntil())))
	return nil
}

func (r *request) getState(s *broker.Session) error {
	var state wire.Value
	if s.State() != nil {
		state = wire.Binary(s.State())
	}
	r.reply("session-state", state)
	return nil
}

func (r *request) setState(s *broker.Session) error {
	return s.SetState(r.body.Get("session-state").Bytes())
}

func (r *request) listSessions() error {
	if !r.queue.HasSessions() {
		return broker.Errorf(broker.NotAllowed, "%q has no sessions", r.queue.Key)
	}
	since := r.body.Get("last-updated-time").Time()
	if since.Year() >= 9999 { // the end of time stands for no condition
		since = time.Time{}
	}
	skip := int(r.body.Get("skip").Int())
	ids := r.queue.SessionIDs(since, skip, int(r.body.Get("top").Int()))
	if len(ids) == 0 {
		r.status = http.StatusNoContent
		return nil
	}
	r.result = wire.Map(wire.String("skip"), wire.Int(int32(skip+len(ids))), wire.String("sessions-ids"), arrayOf(ids, wire.String))
	return nil
}
