// Package handler defines what application code writes: a function from a
// [Message] to an error, where the error says what should happen next.
//
// Returning nil completes the message and any other error retries it.
// [Permanent], [RetryAfter], [Unavailable], [Throttled] and [Discard] ask for
// something else. [JSON] and [Decode] give a handler a typed body, and [Router]
// picks a handler by message type.
package handler

import (
	"context"
	"slices"
)

// A Handler processes one message. It is called from many goroutines at once,
// and should return soon after its context ends.
type Handler interface {
	Handle(ctx context.Context, m *Message) error
}

// Func makes a function a [Handler].
type Func func(ctx context.Context, m *Message) error

// Handle calls f.
func (f Func) Handle(ctx context.Context, m *Message) error { return f(ctx, m) }

// Middleware wraps a handler in another.
type Middleware func(next Handler) Handler

// Chain wraps h so that the first middleware is the outermost.
func Chain(h Handler, middleware ...Middleware) Handler {
	for _, wrap := range slices.Backward(middleware) {
		h = wrap(h)
	}
	return h
}
