package handler

import (
	"context"
	"errors"
	"fmt"
)

// A BatchHandler processes several messages at once. Those that share a key
// come in order.
//
// It returns nil if all succeeded, or [Failures] to name those that did not.
// Any other error fails the whole batch, which is then split and run again
// until the message at fault is found, unless the error is an outage.
type BatchHandler interface {
	HandleBatch(ctx context.Context, batch []*Message) error
}

// BatchFunc makes a function a [BatchHandler].
type BatchFunc func(ctx context.Context, batch []*Message) error

// HandleBatch calls f.
func (f BatchFunc) HandleBatch(ctx context.Context, batch []*Message) error { return f(ctx, batch) }

// Failures gives errors, with any outcome, by index in a batch. Messages that it
// does not name succeeded. They still run again, at no cost, if the batch's
// transaction was rolled back or they follow a failed message with their key.
type Failures map[int]error

func (f Failures) Error() string { return fmt.Sprintf("%d messages of the batch failed", len(f)) }

// ErrSkipped, as an entry in [Failures], says that a message was not tried. It
// runs again without spending an attempt.
var ErrSkipped = errors.New("skipped because another message of the batch failed")

// An Item is a message of a batch with its decoded body.
type Item[T any] struct {
	Value   T
	Message *Message
}

// DecodeBatch is [Decode] for batches. Messages that do not decode are taken out
// before fn sees the rest.
func DecodeBatch[T any](decode Decoder[T], fn func(context.Context, []Item[T]) error) BatchHandler {
	return BatchFunc(func(ctx context.Context, batch []*Message) error {
		items := make([]Item[T], len(batch))
		failures := Failures{}
		for i, m := range batch {
			v, err := decode.value(ctx, m)
			if err != nil {
				failures[i] = err
			}
			items[i] = Item[T]{v, m}
		}
		if len(failures) == 0 {
			return fn(ctx, items)
		}
		for i := range batch {
			if failures[i] == nil {
				failures[i] = ErrSkipped
			}
		}
		return failures
	})
}

// JSONBatch is [JSON] for batches.
func JSONBatch[T any](fn func(context.Context, []Item[T]) error) BatchHandler {
	return DecodeBatch(decodeJSON[T], fn)
}
