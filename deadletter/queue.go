// Package deadletter describes messages that could not be handled, and reads,
// redrives and discards them on any broker.
package deadletter

import (
	"context"
	"errors"
	"iter"
	"time"
)

// ErrPartial ends a listing that the broker would not let go further.
var ErrPartial = errors.New("the broker limits how many dead letters can be read at once, so the result is partial")

// A Queue is one consumer's dead letters, as a transport maps them. It is safe
// for concurrent use.
//
// Browse and Claim cover the letters present when they start, oldest first where
// the broker has an order, in bounded memory. The first error ends the sequence.
// Stats and Browse may be called from inside a Claim loop.
type Queue interface {
	Stats(ctx context.Context) (Stats, error)

	// Browse reads letters without harming or reordering them.
	Browse(ctx context.Context) iter.Seq2[*Letter, error]

	// Claim reads pages of letters that can be given to Remove until the loop
	// moves on, however long that takes. The others stay in the queue.
	Claim(ctx context.Context) iter.Seq2[[]*Letter, error]

	// Remove deletes letters of the page being claimed.
	Remove(ctx context.Context, letters []*Letter) error

	// Send gives each letter's Message, as it stands, to this queue's consumer and
	// to no other. It returns nil once the broker has stored them all. The letters
	// need not have come from this queue or this broker.
	Send(ctx context.Context, letters []*Letter) error

	Close() error
}

// Stats describes a [Queue] without reading all of it.
type Stats struct {
	// Name is the broker's name for the queue.
	Name string
	// Depth includes the letters that this queue's own Claim holds.
	Depth int64
	// Partial is set if Depth is only a lower bound.
	Partial bool
	// Oldest is when the first letter died, or zero if there is none or it is not known.
	Oldest time.Time
}
