package handler

import (
	"context"
	"strconv"
	"time"
)

// A Message is one delivery, the same on every broker.
//
// Each attempt gets its own copy of the struct, but Body and Headers are shared
// with retries and the dead letter: read them, and do not write through them.
type Message struct {
	// ID is the producer's id, or else the broker's position. It survives retries
	// and redrives. It is empty only on RabbitMQ, when the producer set none.
	ID string
	// Type names the kind of message, for a [Router].
	Type string
	// Key orders messages: those that share one run one after another.
	Key           string
	CorrelationID string
	ContentType   string

	// Body is nil for a message with no value, such as a Kafka tombstone.
	Body    []byte
	Headers Headers

	// Attempt counts from 1. Only the message's own failures raise it.
	Attempt int
	// Redrives counts the times that it was sent back from the dead-letter queue.
	Redrives int

	// Origin is where it first arrived, whatever copies were made since.
	Origin Origin
	// EnqueuedAt is when it first arrived, or zero if the broker cannot tell.
	EnqueuedAt time.Time
	// ExpiresAt is when its time to live ends, or zero for never.
	ExpiresAt time.Time
}

// An Origin is a place on a broker.
type Origin struct {
	// Entity is the queue, topic or exchange.
	Entity string
	// RoutingKey is set on RabbitMQ.
	RoutingKey string
	// Partition is set on Kafka.
	Partition int32
	// Offset is the Kafka offset or the Service Bus sequence number, or [NoOffset].
	Offset int64
}

// NoOffset is the [Origin.Offset] on a broker that does not number its messages.
const NoOffset = -1

// String gives "entity", then "/key" and "@partition:offset" where they exist.
func (o Origin) String() string {
	s := o.Entity
	if o.RoutingKey != "" && o.RoutingKey != o.Entity {
		s += "/" + o.RoutingKey
	}
	if s != "" && o.Offset != NoOffset {
		s += "@" + strconv.Itoa(int(o.Partition)) + ":" + strconv.FormatInt(o.Offset, 10)
	}
	return s
}

// Size is about how many bytes of content the message holds.
func (m *Message) Size() int {
	return len(m.ID) + len(m.Key) + len(m.Body) + m.Headers.Size()
}

// MessageFrom returns the message being handled, or nil outside a handler and
// in a batch handler.
func MessageFrom(ctx context.Context) *Message {
	// The key is a nil *Message, so that a worker's context can answer for it
	// without another allocation.
	m, _ := ctx.Value((*Message)(nil)).(*Message)
	return m
}

func withMessage(ctx context.Context, m *Message) context.Context {
	if MessageFrom(ctx) == m {
		return ctx
	}
	return context.WithValue(ctx, (*Message)(nil), m)
}
