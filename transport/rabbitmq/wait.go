package rabbitmq

import (
	"context"
	"time"

	"github.com/settle/settle/internal/timing"
)

// A bell wakes one goroutine. Rings that it has not yet heard count as one.
type bell chan struct{}

func newBell() bell { return make(bell, 1) }

func (b bell) ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

// wait reports false if ctx ended first.
func (b bell) wait(ctx context.Context) bool {
	select {
	case <-b:
		return true
	case <-ctx.Done():
		return false
	}
}

// poll reports whether cond came to hold within limit.
func poll(ctx context.Context, limit time.Duration, cond func() bool) bool {
	deadline := time.Now().Add(limit)
	for pause := 100 * time.Microsecond; !cond(); pause = min(2*pause, limit/20) {
		if time.Now().After(deadline) || !timing.Sleep(ctx, pause) {
			return false
		}
	}
	return true
}

// withinHalf ends after limit, or half of the time that ctx has left.
func withinHalf(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/2)
	}
	return context.WithTimeout(ctx, limit)
}
