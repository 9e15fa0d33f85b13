package kafka

import (
	"context"
	"iter"
	"sync"
)

// ahead makes the next value of a sequence while the loop works on this one.
// When the loop ends, the sequence's context is cancelled and it is waited for.
func ahead[T any](ctx context.Context, sequence func(context.Context) iter.Seq2[T, error]) iter.Seq2[T, error] {
	type step struct {
		value T
		err   error
	}
	return func(yield func(T, error) bool) {
		var maker sync.WaitGroup
		defer maker.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		steps, ended := make(chan step), make(chan struct{})
		defer close(ended)
		maker.Go(func() {
			defer close(steps)
			for value, err := range sequence(ctx) {
				select {
				case steps <- step{value, err}:
				case <-ended:
					return
				}
			}
		})
		for s := range steps {
			if !yield(s.value, s.err) {
				return
			}
		}
	}
}
