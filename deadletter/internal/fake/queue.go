// Package fake is a dead-letter queue for tests, with hooks for faults.
package fake

import (
	"context"
	"iter"
	"slices"
	"strconv"
	"sync"

	"github.com/settle/settle/deadletter"
)

// PageSize is the length of a claimed page.
const PageSize = 50

// A Queue holds letters in a slice. Set its hooks before using it.
type Queue struct {
	// OnSend and OnRemove run before the call that they are named for, and can fail it.
	OnSend, OnRemove func(context.Context, []*deadletter.Letter) error
	// Name is what Stats calls it.
	Name string
	// Down is returned by Stats, Browse and Claim.
	Down error
	// Cap ends Browse and Claim with ErrPartial after this many letters.
	Cap int

	mu      sync.Mutex
	letters []*deadletter.Letter // nil once removed
	depth   int
	sent    []*deadletter.Letter
}

// Add appends copies of letters, each with a new Ref.
func (q *Queue) Add(letters ...*deadletter.Letter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, l := range letters {
		added := *l
		added.Ref = strconv.Itoa(len(q.letters))
		q.letters = append(q.letters, &added)
		q.depth++
	}
}

// Depth counts the letters left.
func (q *Queue) Depth() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.depth
}

// Sent returns all that was given to Send.
func (q *Queue) Sent() []*deadletter.Letter {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Clone(q.sent)
}

// Stats implements [deadletter.Queue].
func (q *Queue) Stats(context.Context) (deadletter.Stats, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	stats := deadletter.Stats{Name: q.Name, Depth: int64(q.depth)}
	if i := slices.IndexFunc(q.letters, present); i >= 0 {
		stats.Oldest = q.letters[i].Record.DeadAt
	}
	return stats, q.Down
}

func present(l *deadletter.Letter) bool { return l != nil }

// Browse implements [deadletter.Queue].
func (q *Queue) Browse(ctx context.Context) iter.Seq2[*deadletter.Letter, error] {
	return func(yield func(*deadletter.Letter, error) bool) {
		for page, err := range q.Claim(ctx) {
			if err != nil {
				yield(nil, err)
			}
			for _, l := range page {
				if !yield(l, nil) {
					return
				}
			}
		}
	}
}

// Claim implements [deadletter.Queue].
func (q *Queue) Claim(ctx context.Context) iter.Seq2[[]*deadletter.Letter, error] {
	return func(yield func([]*deadletter.Letter, error) bool) {
		q.mu.Lock()
		snapshot := slices.DeleteFunc(slices.Clone(q.letters), func(l *deadletter.Letter) bool { return !present(l) })
		q.mu.Unlock()
		end := q.Down
		if end != nil {
			snapshot = nil
		} else if q.Cap > 0 && len(snapshot) > q.Cap {
			snapshot, end = snapshot[:q.Cap], deadletter.ErrPartial
		}
		for page := range slices.Chunk(snapshot, PageSize) {
			if end := ctx.Err(); end != nil {
				yield(nil, end)
				return
			}
			if !yield(page, nil) {
				return
			}
		}
		if end != nil {
			yield(nil, end)
		}
	}
}

// Remove implements [deadletter.Queue].
func (q *Queue) Remove(ctx context.Context, letters []*deadletter.Letter) error {
	if err := call(ctx, q.OnRemove, letters); err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, l := range letters {
		if i, _ := strconv.Atoi(l.Ref); present(q.letters[i]) {
			q.letters[i] = nil
			q.depth--
		}
	}
	return nil
}

// Send implements [deadletter.Queue].
func (q *Queue) Send(ctx context.Context, letters []*deadletter.Letter) error {
	if err := call(ctx, q.OnSend, letters); err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.sent = append(q.sent, letters...)
	return nil
}

func call(ctx context.Context, hook func(context.Context, []*deadletter.Letter) error, letters []*deadletter.Letter) error {
	if hook != nil {
		if err := hook(ctx, letters); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// Close implements [deadletter.Queue].
func (*Queue) Close() error { return nil }
