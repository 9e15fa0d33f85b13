package deadletter

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"time"

	"github.com/settle/settle/internal/timing"
)

// ErrReturning ends a redrive, import or replay of which half or more fails again.
var ErrReturning = errors.New("stopped because the messages keep failing")

const (
	trialSize  = 20
	minReturns = 10
	maxWatched = 100_000
)

func mostly(failed, tried int) bool { return failed >= minReturns && 2*failed >= tried }

// A returnWatch notices when sent letters are dead-lettered again. The queue's depth
// raises the suspicion cheaply, and only then is the queue read to confirm it, since
// other traffic may be failing meanwhile.
type returnWatch struct {
	queue  Queue
	trial  time.Duration
	result *Result

	seed    maphash.Seed
	watched map[uint64]bool
	sent    int
	// expected is the depth that the queue has if nothing comes back.
	expected int64
	// rough is set once a depth was only a lower bound.
	rough bool
	next  time.Time
}

func watchReturns(ctx context.Context, q Queue, trial time.Duration, r *Result) (*returnWatch, error) {
	stats, err := q.Stats(ctx)
	if err != nil {
		return nil, err
	}
	return &returnWatch{queue: q, trial: trial, result: r, seed: maphash.MakeSeed(), watched: map[uint64]bool{}, expected: stats.Depth, rough: stats.Partial}, nil
}

// fingerprint is the same for a sent copy and for the letter that it becomes. A
// message that was sent without an id may be given one, so the body stands for it.
func (w *returnWatch) fingerprint(l *Letter, id string) uint64 {
	if id == "" {
		return maphash.Bytes(w.seed, l.Message.Body) + uint64(l.Message.Redrives)
	}
	return maphash.String(w.seed, id) + uint64(l.Message.Redrives)
}

func (w *returnWatch) sending(copies []*Letter, removed bool) {
	for _, l := range copies {
		if w.sent++; w.sent <= maxWatched {
			w.watched[w.fingerprint(l, l.Message.ID)] = true
		}
	}
	if removed {
		w.expected -= int64(len(copies))
	}
}

// gate returns how many letters may be sent next.
func (w *returnWatch) gate(ctx context.Context) (int, error) {
	if w.sent < trialSize {
		return trialSize - w.sent, nil
	}
	if w.next.IsZero() {
		if !timing.Sleep(ctx, w.trial) {
			return 0, context.Cause(ctx)
		}
	}
	if start := time.Now(); !start.Before(w.next) {
		if err := w.check(ctx); err != nil {
			return 0, err
		}
		// Looking takes at most a tenth of the time.
		w.next = time.Now().Add(max(9*time.Since(start), 250*time.Millisecond))
	}
	return maxBatch, nil
}

func (w *returnWatch) check(ctx context.Context) error {
	stats, err := w.queue.Stats(ctx)
	if err != nil {
		return fmt.Errorf("look for letters that came back: %w", err)
	}
	w.rough = w.rough || stats.Partial
	arrived, tried := int(stats.Depth-w.expected), min(w.sent, maxWatched)
	if !mostly(arrived, tried) {
		return nil
	}
	returned, err := w.count(ctx)
	switch {
	case errors.Is(err, ErrPartial) || errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil:
		if !w.rough { // the newest letters are out of sight, so the depth decides
			returned = min(arrived, tried)
		}
	case err != nil:
		return fmt.Errorf("look for letters that came back: %w", err)
	}
	w.result.Returned = returned
	if mostly(returned, tried) {
		return fmt.Errorf("%w: %d of the %d sent are dead letters again", ErrReturning, returned, w.sent)
	}
	w.expected = stats.Depth - int64(returned)
	return nil
}

func (w *returnWatch) count(ctx context.Context) (returned int, _ error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for l, err := range w.queue.Browse(ctx) {
		if err != nil {
			return returned, err
		}
		if l.Message.Redrives > 0 && (w.watched[w.fingerprint(l, l.Message.ID)] || w.watched[w.fingerprint(l, "")]) {
			returned++
		}
	}
	return returned, nil
}
