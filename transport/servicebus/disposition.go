package servicebus

import (
	"context"
	"errors"
	"math"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/internal/text"
	"github.com/settle/settle/transport"
)

// settleTimeout ends a settlement before the SDK's first retry, at 3.2 seconds or
// later. That retry sends nothing, and reports success for what the broker refused.
const settleTimeout = 3 * time.Second

// A settler is a plain or a session receiver.
type settler interface {
	CompleteMessage(context.Context, *azservicebus.ReceivedMessage, *azservicebus.CompleteMessageOptions) error
	AbandonMessage(context.Context, *azservicebus.ReceivedMessage, *azservicebus.AbandonMessageOptions) error
	DeadLetterMessage(context.Context, *azservicebus.ReceivedMessage, *azservicebus.DeadLetterOptions) error
}

// A disposition is one try at settling a message.
type disposition func(context.Context, settler, *azservicebus.ReceivedMessage) error

func complete(ctx context.Context, link settler, m *azservicebus.ReceivedMessage) error {
	return link.CompleteMessage(ctx, m, nil)
}

// abandon costs a delivery if it sets properties. Without any, the tap makes it a release.
func abandon(properties map[string]any) disposition {
	return func(ctx context.Context, link settler, m *azservicebus.ReceivedMessage) error {
		return link.AbandonMessage(ctx, m, &azservicebus.AbandonMessageOptions{PropertiesToModify: properties})
	}
}

func (d disposition) once(ctx context.Context, link settler, m *azservicebus.ReceivedMessage) error {
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	return d(ctx, link, m)
}

// dispose settles a message on its link. A link takes one try, so any more go by
// lock token through the management link, for as long as the connection's life lasts:
// on a dead connection the SDK only sleeps, which looks like a timeout.
func dispose(ctx, life context.Context, link *azservicebus.Receiver, m *azservicebus.ReceivedMessage, d disposition) error {
	err := d.once(ctx, link, m)
	if err == nil || ctx.Err() != nil || !worthAgain(life, err) {
		return err
	}
	return disposeByToken(ctx, life, link, m.LockToken, d)
}

func disposeByToken(ctx, life context.Context, link *azservicebus.Receiver, token [16]byte, d disposition) error {
	again := func(err error) bool { return worthAgain(life, err) }
	return persist(ctx, again, func() error { return d.once(ctx, link, &azservicebus.ReceivedMessage{LockToken: token}) })
}

func worthAgain(life context.Context, err error) bool {
	return life.Err() == nil && (tooLarge(err) || errors.Is(err, context.DeadlineExceeded))
}

// The broker's limits. A description may be longer, but other SDKs cannot send it on.
const (
	maxHeaderBytes   = 64 << 10
	standardMaxBytes = 256 << 10
	maxDescription   = 4096
)

// deadLetter writes the failure record into the message's properties, as far as they have
// room. The SDK hides why the broker refuses, so if the size may be why, a second try
// gives only the reason.
func deadLetter(c *receipt, letter *transport.Copy, refused bool) disposition {
	record, m := letter.Record, &c.delivery.Message
	room := roomIn(c.message) - letter.Trace.Size()*2 - len(record.Reason)
	description := text.Clean(record.Error, min(room/4, maxDescription))

	properties := map[string]any{}
	// A property cannot be removed, so those that the record would not have are blanked.
	whole := record.Headers(m, math.MaxInt32)
	for key := range c.message.RawAMQPMessage.ApplicationProperties {
		if _, kept := whole.Get(key); !kept && strings.HasPrefix(key, stamp.Prefix) {
			properties[key] = ""
		}
	}
	setProperties(properties, record.Headers(m, room-len(description)))
	if room > 0 {
		setProperties(properties, letter.Trace)
	}

	tight := room < maxHeaderBytes/2
	return func(ctx context.Context, link settler, m *azservicebus.ReceivedMessage) error {
		options := &azservicebus.DeadLetterOptions{Reason: &record.Reason}
		if !tight || !refused {
			options.ErrorDescription, options.PropertiesToModify = &description, properties
		}
		refused = true
		return link.DeadLetterMessage(ctx, m, options)
	}
}

// roomIn estimates how many bytes of properties the broker lets a message gain, counted
// as [handler.Headers.Size] does. Without Manage rights the entity's limit is not
// known, so it is taken to be the least that would have let the message in.
func roomIn(m *azservicebus.ReceivedMessage) int {
	const (
		reserved    = 512 // for the broker's annotations, and the names of its two properties
		premiumStep = 1 << 20
	)
	raw := m.RawAMQPMessage
	encoded, _ := (&amqp.Message{ApplicationProperties: raw.ApplicationProperties}).MarshalBinary()
	header := len(encoded) + handler.Headers{
		{Key: m.MessageID, Value: value(m.SessionID)}, {Key: value(m.Subject), Value: value(m.CorrelationID)},
		{Key: value(m.ContentType), Value: value(m.To)}, {Key: value(m.ReplyTo), Value: value(m.ReplyToSessionID)},
	}.Size()
	body, _ := bodyOf(raw.Body)
	size, limit := header+len(body), standardMaxBytes
	if size > limit+reserved {
		limit = (size - reserved + premiumStep - 1) / premiumStep * premiumStep
	}
	return min(maxHeaderBytes-header, limit-size) - reserved
}
