package inbox

import (
	"context"
	"runtime"
	"sync"
)

// A Coalescer hands a function whatever calls arrived while it was last busy. It
// has no timer: a lone call goes at once, and groups grow with the load.
type Coalescer[T any] struct {
	limit int
	flush func(context.Context, []T)
	stop  context.CancelFunc
	lanes sync.WaitGroup

	mu      sync.Mutex
	arrived sync.Cond
	waiting []T
	closed  bool
}

// NewCoalescer starts lanes goroutines, each of which flushes up to limit calls at
// a time. flush must answer every call, even after Close has ended its context.
func NewCoalescer[T any](lanes, limit int, flush func(context.Context, []T)) *Coalescer[T] {
	ctx, stop := context.WithCancel(context.Background())
	c := &Coalescer[T]{limit: limit, flush: flush, stop: stop}
	c.arrived.L = &c.mu
	for range lanes {
		c.lanes.Go(func() { c.serve(ctx) })
	}
	return c
}

// Add queues a call. It returns [ErrClosed] after Close.
func (c *Coalescer[T]) Add(call T) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return ErrClosed
	}
	c.waiting = append(c.waiting, call)
	c.arrived.Signal()
	return nil
}

// Close returns once every call has been flushed.
func (c *Coalescer[T]) Close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.arrived.Broadcast()
	c.stop()
	c.lanes.Wait()
}

func (c *Coalescer[T]) serve(ctx context.Context) {
	for group := c.next(); len(group) > 0; group = c.next() {
		c.flush(ctx, group)
		runtime.Gosched() // lets the callers just answered join the next group
	}
}

func (c *Coalescer[T]) next() []T {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.waiting) == 0 && !c.closed {
		c.arrived.Wait()
	}
	n := min(len(c.waiting), c.limit)
	group := c.waiting[:n:n]
	if c.waiting = c.waiting[n:]; len(c.waiting) == 0 {
		c.waiting = make([]T, 0, n)
	}
	return group
}
