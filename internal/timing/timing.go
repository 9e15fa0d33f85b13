// Package timing waits for as long as a context allows.
package timing

import (
	"context"
	"time"
)

// Sleep waits for d, and reports whether ctx outlasted it.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
	}
	return ctx.Err() == nil
}

// A Turn is a semaphore that a context can give up on. Its capacity is how many may hold it.
type Turn chan struct{}

// Take waits for the turn. It never takes it once ctx has ended.
func (t Turn) Take(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Leave gives it back.
func (t Turn) Leave() { <-t }
