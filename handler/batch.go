package handler

import (
	"context"
	"errors"
	"fmt"
	"slices"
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
//
// If the handler has sorted or filtered its slice in place, an index could mean
// either of two messages, so Failures then fails the whole batch.
type Failures map[int]error

func (f Failures) Error() string { return fmt.Sprintf("%d messages of the batch failed", len(f)) }

// ErrSkipped is the entry in [Failures] for a message that was not tried. It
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
			return checkPlaces(batch, items, fn(ctx, items))
		}
		for i := range batch {
			if failures[i] == nil {
				failures[i] = ErrSkipped
			}
		}
		return failures
	})
}

// checkPlaces returns err, unless it names failures among items that have changed places.
func checkPlaces[T any](batch []*Message, items []Item[T], err error) error {
	named, _ := errors.AsType[Failures](err)
	same := func(m *Message, item Item[T]) bool { return m == item.Message }
	if len(named) > 0 && len(batch) > 1 && !slices.EqualFunc(batch, items, same) {
		return errors.New("the handler rearranged the items, so its failures name no message")
	}
	return err
}

// JSONBatch is [JSON] for batches.
func JSONBatch[T any](fn func(context.Context, []Item[T]) error) BatchHandler {
	return DecodeBatch(decodeJSON[T], fn)
}
