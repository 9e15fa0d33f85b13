// Package inbox holds what the durable stores share, whatever they keep their
// records in.
package inbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
)

// A Record is what a store keeps of a message.
type Record struct{ ID, Digest [16]byte }

// An Owner marks the records that one run of a handler has written.
type Owner int64

// NewOwner returns an owner that no other run has.
func NewOwner() Owner { return Owner(rand.Int64N(math.MaxInt64)) }

// Work runs the handler for the records whose result is nil. It fails them all
// with its error, or some by setting their results.
type Work func(context.Context) error

// A Runner is an [idempotency.Inbox] that need not tell one message from a batch.
type Runner interface {
	// Run sets the results of the records that it cannot take, calls work, and
	// records as done those whose result is still nil.
	Run(ctx context.Context, records []Record, results []error, work Work) error
	Transactional() bool
}

// New returns the inbox that r runs.
func New(r Runner) idempotency.Inbox { return adapter{r} }

type adapter struct{ Runner }

func recordOf(key idempotency.Key, m *handler.Message) Record {
	return Record{ID: key.Sum(), Digest: idempotency.Digest(m.Body)}
}

func (a adapter) Do(ctx context.Context, key idempotency.Key, m *handler.Message, h handler.Handler) error {
	results := make([]error, 1)
	err := a.Run(ctx, []Record{recordOf(key, m)}, results, func(ctx context.Context) error {
		if results[0] != nil {
			return nil
		}
		return h.Handle(ctx, m)
	})
	return cmp.Or(err, results[0])
}

func (a adapter) DoBatch(ctx context.Context, keys []idempotency.Key, batch []*handler.Message, h handler.BatchHandler, results []error) error {
	if len(keys) == 0 {
		return nil
	}
	records := make([]Record, len(keys))
	for i, key := range keys {
		records[i] = recordOf(key, batch[i])
	}
	return a.Run(ctx, records, results, func(ctx context.Context) error {
		return idempotency.RunFresh(ctx, batch, h, results, a.Transactional())
	})
}

// Fresh returns the places in results that hold nil.
func Fresh(results []error) []int {
	places := make([]int, 0, len(results))
	for i, result := range results {
		if result == nil {
			places = append(places, i)
		}
	}
	return places
}

// Outage reports err as a failure of the store, not of the message.
func Outage(err error) error {
	return handler.Unavailable(fmt.Errorf("idempotency store: %w", err))
}

// ErrClosed is the cause of an [Outage] after the store's Close.
var ErrClosed = errors.New("it is closed")

// ErrSilent is the cause of an [Outage] when a call runs out of time.
var ErrSilent = errors.New("no answer within Config.Timeout")

// Within returns the error of f, or [ErrSilent] if f takes longer than limit. It
// is for library calls that take no context: f then ends when its connection does.
func Within(limit time.Duration, f func() error) error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case err := <-result:
		return err
	case <-timer.C:
		return ErrSilent
	}
}

// The defaults of the settings that every durable store has.
const (
	DefaultRetention = 7 * 24 * time.Hour
	DefaultLease     = 30 * time.Second
	DefaultTimeout   = 10 * time.Second
)

// Duration sets a zero *d to fallback. Stores count in milliseconds, so less than
// one, which is usually a number without a unit, is an error.
func Duration(field string, d *time.Duration, fallback time.Duration) error {
	if *d = cmp.Or(*d, fallback); *d < time.Millisecond {
		return fmt.Errorf("%s is %v; use 0 for the default of %v, or at least 1ms", "Config."+field, *d, fallback)
	}
	return nil
}
