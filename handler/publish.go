package handler

import (
	"context"
	"time"
)

// An Outgoing is a message to publish.
type Outgoing struct {
	// ID is what consumers deduplicate by, so derive it from the event and keep
	// it when publishing again after an error. Empty means a random one.
	ID            string
	Type          string
	Key           string
	CorrelationID string
	ContentType   string
	Body          []byte
	// Headers may not start with "settle-".
	Headers Headers

	// Delay keeps the message from handlers for at least this long. It then joins
	// the end of its key's order.
	Delay time.Duration
	// TTL dead-letters the message if it is not handled this long after its delay
	// ends. Zero means no limit.
	TTL time.Duration
}

// A Publisher sends messages to a queue or topic.
type Publisher interface {
	// Publish returns nil once the broker has stored every message. Messages that
	// share a key keep their order. After an error, any of them may have arrived.
	Publish(ctx context.Context, destination string, messages ...Outgoing) error
}
