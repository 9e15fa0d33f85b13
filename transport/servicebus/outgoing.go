package servicebus

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

// No outgoing message has a TTL. By default the broker drops what expires, and the
// field wraps at 49 days, so the worker enforces the settle-expires header instead.
type outgoing = azservicebus.AMQPAnnotatedMessage

const (
	annotationSchedule     = "x-opt-scheduled-enqueue-time"
	annotationPartitionKey = "x-opt-partition-key"

	maxID = 128
)

// compose builds a message from its portable fields. Delay and TTL are left to the caller.
func compose(o handler.Outgoing) (*outgoing, error) {
	for _, id := range [...]struct{ field, text string }{{"ID", o.ID}, {"Key", o.Key}} {
		if !utf8.ValidString(id.text) || len(id.text) > maxID && len(utf16.Encode([]rune(id.text))) > maxID {
			return nil, fmt.Errorf("its %s must be text of at most %d characters; use a digest of it", id.field, maxID)
		}
	}
	properties := make(map[string]any, len(o.Headers))
	for _, h := range o.Headers {
		if _, repeated := properties[h.Key]; repeated {
			return nil, fmt.Errorf("header %.60q is repeated, which Service Bus does not allow; join the values", h.Key)
		}
		v, ok := propertyValue(h.Value)
		if !ok {
			return nil, fmt.Errorf("header %.60q is a %T that Service Bus cannot carry; use UTF-8 text, a number, a bool or a time", h.Key, h.Value)
		}
		properties[h.Key] = v
	}
	addDiagnosticID(properties)
	return &outgoing{
		Properties: &azservicebus.AMQPAnnotatedMessageProperties{
			MessageID: o.ID, Subject: optional(o.Type), GroupID: optional(o.Key), ContentType: optional(o.ContentType), CorrelationID: optionalID(o.CorrelationID),
		},
		ApplicationProperties: properties,
		MessageAnnotations:    map[any]any{},
		Body:                  azservicebus.AMQPAnnotatedMessageBody{Data: [][]byte{o.Body}},
	}, nil
}

func optionalID(id string) any {
	if id == "" {
		return nil
	}
	return id
}

// propertyValue takes bytes that are text as a string, since Kafka has no other type.
func propertyValue(v any) (any, bool) {
	switch v := v.(type) {
	case string:
		return v, utf8.ValidString(v)
	case []byte:
		return string(v), utf8.Valid(v)
	case []any, map[string]any:
		return nil, false
	}
	_, err := (&amqp.Message{Value: v}).MarshalBinary()
	return withSymbol(v), err == nil
}

// withSymbol repairs a described value, such as .NET's DateTimeOffset. The SDK reads its
// descriptor as a string, in a type that it does not export, and would send it on as one.
func withSymbol(v any) any {
	described := reflect.ValueOf(v)
	if described.Kind() != reflect.Struct || described.Type().Name() != "DescribedType" {
		return v
	}
	repaired := reflect.New(described.Type()).Elem()
	repaired.Set(described)
	if descriptor := repaired.FieldByName("Descriptor"); descriptor.Kind() == reflect.Interface && descriptor.Elem().Kind() == reflect.String {
		descriptor.Set(reflect.ValueOf(amqp.Symbol(descriptor.Elem().String())))
	}
	return repaired.Interface()
}

func addDiagnosticID(properties map[string]any) {
	if parent, ok := properties[headerTraceParent].(string); ok && properties[headerDiagnosticID] == nil {
		properties[headerDiagnosticID] = parent
	}
}

// schedule keeps m back until due on our clock.
func (t *Transport) schedule(m *outgoing, due time.Time) {
	if time.Until(due) > 0 {
		// The wire has whole milliseconds.
		m.MessageAnnotations[annotationSchedule] = due.Add(t.clock.skew() + time.Millisecond)
	}
}

// retryCopy keeps all that the sender of the original set, but for its id and times.
func (t *Transport) retryCopy(e entity, original *azservicebus.ReceivedMessage, c *transport.Copy) *outgoing {
	raw := original.RawAMQPMessage
	properties := value(raw.Properties)
	properties.AbsoluteExpiryTime, properties.CreationTime = nil, nil
	// Duplicate detection lets this id through once: the copy arrives, and a second
	// copy of the same original, made after a crash, does not.
	digest := sha256.Sum256([]byte(strings.ToLower(e.String()) + ":" + position(original)))
	properties.MessageID = "retry-" + hex.EncodeToString(digest[:16])

	m := &outgoing{Properties: &properties, Body: raw.Body, Footer: raw.Footer, ApplicationProperties: map[string]any{}, MessageAnnotations: map[any]any{}}
	if m.Body.Data == nil && m.Body.Value == nil && m.Body.Sequence == nil {
		m.Body.Data = [][]byte{nil}
	}
	for key, v := range raw.ApplicationProperties {
		if !strings.HasPrefix(key, stamp.Prefix) {
			m.ApplicationProperties[key] = withSymbol(v)
		}
	}
	setProperties(m.ApplicationProperties, slices.Concat(c.Stamp, c.Trace))
	maps.Copy(m.MessageAnnotations, raw.MessageAnnotations)
	maps.DeleteFunc(m.MessageAnnotations, func(key, _ any) bool {
		name, _ := key.(string)
		return strings.HasPrefix(name, "x-opt-") && name != annotationPartitionKey
	})
	t.schedule(m, c.Due)
	return m
}

func setProperties(properties map[string]any, h handler.Headers) {
	for _, header := range h {
		properties[header.Key], _ = propertyValue(header.Value)
	}
	addDiagnosticID(properties)
}
