package deadletter

import (
	"context"
	"errors"
	"iter"
)

// A Manager does an operator's work on one consumer's dead letters. It is safe
// for concurrent use, and does not close its queue.
//
// Its methods return what they did together with any error, so a count is valid
// after a cancellation or [ErrPartial].
type Manager struct {
	Queue Queue
	// Source and Group name the consumer, as they did when the queue was opened.
	Source, Group string
}

func (m *Manager) check() error {
	if m.Queue == nil || m.Source == "" {
		return errors.New("deadletter: Manager needs a Queue and the Source that it was opened for")
	}
	return nil
}

// List yields the letters that match f, other consumers' included, and leaves the
// queue as it was. The first error ends the sequence.
func (m *Manager) List(ctx context.Context, f Filter) iter.Seq2[*Letter, error] {
	return func(yield func(*Letter, error) bool) {
		if err := m.check(); err != nil {
			yield(nil, err)
			return
		}
		s := newSieve(f)
		for l, err := range m.Queue.Browse(ctx) {
			if err != nil {
				yield(nil, err)
				return
			}
			if s.match(l) && !yield(l, nil) || s.exhausted() {
				return
			}
		}
	}
}

// String names the consumer, as "source" or "source/group".
func (m *Manager) String() string { return consumerName(m.Source, m.Group) }

func consumerName(source, group string) string {
	if group == "" {
		return source
	}
	return source + "/" + group
}
