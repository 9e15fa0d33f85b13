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
