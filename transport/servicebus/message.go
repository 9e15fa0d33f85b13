package servicebus

import (
	"bytes"
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/text"
	"github.com/settle/settle/transport/servicebus/internal/tap"
)

const (
	headerTraceParent  = "traceparent"
	headerDiagnosticID = "Diagnostic-Id" // what older Azure SDKs call it

	propertyReason      = "DeadLetterReason"
	propertyDescription = "DeadLetterErrorDescription"

	// century stands for never. The broker's own value for that does not fit a Duration.
	century = 100 * 365 * 24 * time.Hour
)

var errBodyKind = errors.New("the body is an AMQP value or sequence that is neither text nor bytes; have the producer send bytes")

// read maps a message of e. It returns what it can even with an error, which says
// why no handler should get it. The SDK's own fields lose ids that are not strings,
// and bodies that are not one data section.
func (t *Transport) read(e entity, from *azservicebus.ReceivedMessage) (m handler.Message, err error) {
	raw := from.RawAMQPMessage
	m = handler.Message{
		Type: value(from.Subject), Key: value(from.SessionID), ContentType: value(from.ContentType),
		Headers:    headersOf(raw.ApplicationProperties),
		Origin:     handler.Origin{Entity: e.name, Offset: value(from.SequenceNumber)},
		EnqueuedAt: value(from.EnqueuedTime),
	}
	if p := raw.Properties; p != nil {
		m.ID, m.CorrelationID = idText(p.MessageID), idText(p.CorrelationID)
	}
	if m.ID == "" {
		m.ID = e.name + ":" + position(from)
	}
	if expiry := expiryOf(from); !expiry.IsZero() {
		m.ExpiresAt = expiry.Add(-t.clock.skew())
	}
	m.Body, err = bodyOf(raw.Body)
	if flaw, ok := raw.Footer[tap.Flaw].(string); ok {
		err = errors.New(text.Clean(flaw, 512))
	}
	return m, err
}

// position tells a message from all others of its entity, even one that was created again.
func position(m *azservicebus.ReceivedMessage) string {
	return strconv.FormatInt(value(m.SequenceNumber), 10) + ":" + strconv.FormatInt(value(m.EnqueuedTime).UnixMilli(), 10)
}

func headersOf(properties map[string]any) handler.Headers {
	if len(properties) == 0 {
		return nil
	}
	h := make(handler.Headers, 0, len(properties))
	for key, v := range properties {
		h = append(h, handler.Header{Key: key, Value: v})
	}
	if id, ok := properties[headerDiagnosticID].(string); ok && properties[headerTraceParent] == nil {
		h = append(h, handler.Header{Key: headerTraceParent, Value: id})
	}
	slices.SortFunc(h, func(a, b handler.Header) int { return cmp.Compare(a.Key, b.Key) })
	return h
}

func idText(id any) string {
	switch id := id.(type) {
	case nil:
		return ""
	case string:
		return id
	case []byte:
		return hex.EncodeToString(id)
	}
	return fmt.Sprint(id)
}

// bodyOf gives a body that it has to refuse in its AMQP encoding.
func bodyOf(body azservicebus.AMQPAnnotatedMessageBody) ([]byte, error) {
	switch v := body.Value.(type) {
	case string:
		return []byte(v), nil
	case []byte:
		return v, nil
	}
	switch {
	case body.Value != nil || body.Sequence != nil:
		encoded, _ := (&amqp.Message{Value: body.Value, Sequence: body.Sequence}).MarshalBinary()
		return encoded, errBodyKind
	case body.Data == nil:
		return nil, nil
	case len(body.Data) == 1 && body.Data[0] != nil:
		return body.Data[0], nil
	}
	return bytes.Join(body.Data, nil), nil
}

// expiryOf returns the zero time for never. The header's TTL wraps at 49 days, and a
// sender's absolute time may leave out a delay. Both err early, so the later one counts.
func expiryOf(m *azservicebus.ReceivedMessage) (expiry time.Time) {
	if p := m.RawAMQPMessage.Properties; p != nil {
		expiry = value(p.AbsoluteExpiryTime)
	}
	if ttl := value(m.TimeToLive); ttl > 0 && ttl < math.MaxUint32*time.Millisecond && m.ExpiresAt != nil && m.ExpiresAt.After(expiry) {
		expiry = *m.ExpiresAt
	}
	if enqueued := value(m.EnqueuedTime); !expiry.After(enqueued) || expiry.Sub(enqueued) > century {
		return time.Time{}
	}
	return expiry
}

func value[T any](p *T) (v T) {
	if p != nil {
		v = *p
	}
	return v
}

func optional[T comparable](v T) *T {
	if v == *new(T) {
		return nil
	}
	return &v
}
