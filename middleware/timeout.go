package middleware

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/settle/settle/handler"
)

// Timeout ends the handler's context after d, and still waits for the handler to
// return. One that succeeds late has succeeded.
func Timeout(d time.Duration) handler.Middleware {
	cause := fmt.Errorf("the handler ran past its timeout of %v: %w", d, context.DeadlineExceeded)
	return func(next handler.Handler) handler.Handler {
		return handler.Func(func(ctx context.Context, m *handler.Message) error {
			timed := &deadlineContext{parent: ctx, deadline: time.Now().Add(d), cause: cause}
			defer timed.end()
			err := next.Handle(timed, m)
			if errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, cause) && timed.overdue() {
				return fmt.Errorf("the handler ran past its timeout of %v: %w", d, err)
			}
			return err
		})
	}
}

// A deadlineContext is context.WithDeadlineCause, put off until something waits on
// it. A timer and an entry in the parent would double the pipeline's cost.
type deadlineContext struct {
	parent   context.Context
	deadline time.Time
	cause    error

	mu     sync.Mutex
	armed  context.Context
	cancel context.CancelFunc
	ended  bool
}

func (c *deadlineContext) overdue() bool { return time.Until(c.deadline) <= 0 }

func (c *deadlineContext) Deadline() (time.Time, bool) {
	if d, ok := c.parent.Deadline(); ok && d.Before(c.deadline) {
		return d, true
	}
	return c.deadline, true
}

func (c *deadlineContext) Done() <-chan struct{} { return c.current(true).Done() }

func (c *deadlineContext) Err() error { return c.current(c.overdue()).Err() }

func (c *deadlineContext) Value(key any) any { return c.current(false).Value(key) }

func (c *deadlineContext) current(arm bool) context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.armed == nil {
		if !arm && !c.ended {
			return c.parent
		}
		c.armed, c.cancel = context.WithDeadlineCause(c.parent, c.deadline, c.cause)
		if c.ended {
			c.cancel()
		}
	}
	return c.armed
}

func (c *deadlineContext) end() {
	c.mu.Lock()
	c.ended = true
	cancel := c.cancel
	c.mu.Unlock()
	if cancel != nil {
		cancel()
	}
}
