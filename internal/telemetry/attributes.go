// Package telemetry holds the OpenTelemetry conventions that Settle follows. It is
// the only package that imports them, since their names still change between versions.
package telemetry

import (
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/text"
)

// Scope names Settle's tracer and meter.
const Scope = "github.com/settle/settle"

// Settle's own attribute keys.
const (
	ConsumerKey = attribute.Key("settle.consumer")
	OutcomeKey  = attribute.Key("settle.outcome")
	ReasonKey   = attribute.Key("settle.reason")
	StateKey    = attribute.Key("settle.state")
	attemptKey  = attribute.Key("settle.attempt")
	redrivesKey = attribute.Key("settle.redrives")
	typeKey     = attribute.Key("settle.message.type")
)

const (
	serviceBus = "azure.servicebus"
	maxValue   = 256
)

// A Destination is where messages are consumed from or sent to. Group and
// Consumer may be empty.
type Destination struct {
	System, Name, Group, Consumer string
}

// Attributes describes the destination, with any extra attributes.
func (d Destination) Attributes(extra ...attribute.KeyValue) []attribute.KeyValue {
	attrs := []attribute.KeyValue{semconv.MessagingSystemNameKey.String(d.System), semconv.MessagingDestinationName(d.Name)}
	switch {
	case d.Group != "" && d.System == serviceBus:
		attrs = append(attrs, semconv.MessagingDestinationSubscriptionName(d.Group))
	case d.Group != "":
		attrs = append(attrs, semconv.MessagingConsumerGroupName(d.Group))
	}
	if d.Consumer != "" {
		attrs = append(attrs, ConsumerKey.String(d.Consumer))
	}
	return append(attrs, extra...)
}

// Operation describes an operation of the type "process", "settle" or "send" on
// the destination. A non-empty errorType says that it failed.
func (d Destination) Operation(kind, name, errorType string) []attribute.KeyValue {
	attrs := d.Attributes(semconv.MessagingOperationTypeKey.String(kind), semconv.MessagingOperationName(name))
	if errorType != "" {
		attrs = append(attrs, semconv.ErrorTypeKey.String(errorType))
	}
	return attrs
}

// message leaves out the key, which often names a customer.
func (d Destination) message(m *handler.Message) []attribute.KeyValue {
	attrs := append(make([]attribute.KeyValue, 0, 8), attemptKey.Int(m.Attempt))
	add := func(key attribute.Key, value string) {
		if value != "" {
			attrs = append(attrs, key.String(text.Clean(value, maxValue)))
		}
	}
	add(semconv.MessagingMessageIDKey, m.ID)
	add(semconv.MessagingMessageConversationIDKey, m.CorrelationID)
	add(typeKey, m.Type)
	add(semconv.RabbitMQDestinationRoutingKeyKey, m.Origin.RoutingKey)
	if m.Redrives > 0 {
		attrs = append(attrs, redrivesKey.Int(m.Redrives))
	}
	switch {
	case d.System == "kafka":
		attrs = append(attrs, semconv.MessagingDestinationPartitionID(strconv.Itoa(int(m.Origin.Partition))), semconv.KafkaOffsetKey.Int64(m.Origin.Offset))
		if m.Body == nil {
			attrs = append(attrs, semconv.KafkaMessageTombstone(true))
		}
	case d.System == serviceBus && !m.EnqueuedAt.IsZero():
		attrs = append(attrs, semconv.AzureServiceBusMessageEnqueuedTimeKey.Int64(m.EnqueuedAt.Unix()))
	}
	return attrs
}
