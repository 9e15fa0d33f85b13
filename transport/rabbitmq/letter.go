package rabbitmq

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/internal/text"
)

// The names in a letter's Properties.
const (
	propertyEncoding   = "content-encoding"
	propertyPriority   = "priority"
	propertyReplyTo    = "reply-to"
	propertyApp        = "app-id"
	propertyTimestamp  = "timestamp"
	propertyExpiration = "expiration"
	propertyUser       = "user-id"
)

// letter reads a dead letter, whoever made it.
func (o *topology) letter(ref string, e envelope) *deadletter.Letter {
	e.ownDeath = e.Headers[stamp.Reason] != nil || o.isRetryQueue(e.lastDeath().Queue)
	l := deadletter.Parse(ref, e.message())
	l.Properties = e.properties()
	if l.Record.Reason != "" {
		// Of a record that was cut to fit, the reason alone may be left.
		l.Foreign = l.Record.Source != "" && (l.Record.Source != o.source.Name || l.Record.Group != o.source.Group)
		return l
	}

	queue := ""
	if !readFramework(l, &queue) {
		death := o.fatalDeath(parseDeaths(e.Headers[headerDeath]))
		l.Record.Reason, l.Record.Error = death.describe()
		l.Record.DeadAt, queue = plausible(death.Time), death.Queue
	}
	l.Record.Source, l.Record.Group = o.source.Name, o.source.Group
	if l.Foreign = queue != "" && queue != o.Queue && !o.isRetryQueue(queue); l.Foreign {
		l.Record.Source, l.Record.Group = queue, ""
	}
	return l
}

// fatalDeath is the newest entry that does not only tell of a stay in the dead-letter queue.
func (o *topology) fatalDeath(deaths []Death) Death {
	for _, d := range deaths {
		if d.Queue != o.DeadLetter.Queue {
			return d
		}
	}
	return Death{}
}

func (d Death) describe() (reason, description string) {
	queue := text.Clean(d.Queue, maxShortString)
	switch d.Reason {
	case "":
		return "Unknown", "it has neither a failure record nor an x-death header"
	case "rejected":
		return "Rejected", "a consumer of queue " + queue + " rejected it"
	case "expired":
		return deadletter.ReasonExpired, "its time to live ended in queue " + queue
	case "maxlen":
		return "MaxLengthExceeded", "queue " + queue + " was full"
	case "delivery_limit":
		return reasonDeliveryLimit, "it was returned to queue " + queue + " too often"
	}
	return text.Clean(d.Reason, maxShortString), "queue " + queue + " dead-lettered it"
}

// readFramework reads what Spring AMQP or MassTransit wrote when it republished a
// failed message. Their headers name its queue only if it was sent straight there.
func readFramework(l *deadletter.Letter, queue *string) bool {
	const maxText = 4096
	h := l.Message.Headers
	description := cmp.Or(h.Text("x-exception-message"), h.Text("MT-Fault-Message"))
	stack := cmp.Or(h.Text("x-exception-stacktrace"), h.Text("MT-Fault-StackTrace"))
	if description == "" && stack == "" {
		return false
	}
	l.Record.Reason = text.Clean(cmp.Or(h.Text("MT-Fault-ExceptionType"), "Exception"), maxShortString)
	l.Record.Error, l.Record.Stack = text.Clean(description, maxText), text.Clean(stack, maxText)
	if from := (route{h.Text("x-original-exchange"), h.Text("x-original-routingKey")}); from != (route{}) {
		if l.Message.Origin = from.origin(); from.exchange == "" {
			*queue = from.key
		}
	}
	return true
}

func (e *envelope) properties() map[string]string {
	expiration, _ := e.Headers[movedExpiration].(string)
	user, _ := e.Headers[movedUserID].(string)
	properties := map[string]string{}
	for _, p := range [...][2]string{
		{propertyEncoding, e.ContentEncoding}, {propertyReplyTo, e.ReplyTo}, {propertyApp, e.AppId},
		{propertyExpiration, cmp.Or(e.Expiration, expiration)}, {propertyUser, cmp.Or(e.UserId, user)},
	} {
		if p[1] != "" {
			properties[p[0]] = p[1]
		}
	}
	if e.Priority != 0 {
		properties[propertyPriority] = strconv.Itoa(int(e.Priority))
	}
	if !e.Timestamp.IsZero() {
		properties[propertyTimestamp] = strconv.FormatInt(e.Timestamp.Unix(), 10)
	}
	return properties
}

// redriven addresses a letter to the consumer's own queue, since its exchange
// would reach every group.
func (o *topology) redriven(l *deadletter.Letter) (publication, error) {
	m := &l.Message
	headers, err := toTable(m.Headers)
	if err != nil {
		return publication{}, fmt.Errorf("letter %.60q: %w", cmp.Or(m.ID, l.Ref), err)
	}
	e := envelope{Publishing: amqp.Publishing{
		MessageId: m.ID, Type: m.Type, CorrelationId: m.CorrelationID, ContentType: m.ContentType, Body: m.Body, Headers: headers,
		ContentEncoding: l.Properties[propertyEncoding], ReplyTo: l.Properties[propertyReplyTo], AppId: l.Properties[propertyApp],
		Expiration: l.Properties[propertyExpiration], UserId: l.Properties[propertyUser],
	}}
	if len(m.ID) > maxShortString && stamp.Text(m.Headers, stamp.ID) == m.ID {
		e.MessageId = ""
	}
	// A damaged value is left out, and the message still goes.
	if priority, err := strconv.ParseUint(l.Properties[propertyPriority], 10, 8); err == nil {
		e.Priority = uint8(priority)
	}
	if seconds, err := strconv.ParseInt(l.Properties[propertyTimestamp], 10, 64); err == nil {
		e.Timestamp = time.Unix(seconds, 0)
	}

	p := e.carry(0)
	for key, field := range headers {
		if stamp.Owned(handler.Header{Key: key}) {
			p.Headers[key] = field
		}
	}
	return publication{route: route{key: o.Queue}, Publishing: p, reserve: counterReserve}, nil
}
