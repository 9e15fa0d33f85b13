package worker

import "sync"

// A lock is a mutex that can put off work, such as logging, until it is released.
type lock struct {
	sync.Mutex
	deferred []func()
}

func (l *lock) afterUnlock(f func()) { l.deferred = append(l.deferred, f) }

func (l *lock) Unlock() {
	deferred := l.deferred
	if deferred != nil {
		l.deferred = nil
	}
	l.Mutex.Unlock()
	for _, f := range deferred {
		f()
	}
}

// A crew is a bounded set of goroutines that are started as work needs them. Only
// one is being woken at a time; it calls for the next if work is left. All methods
// but wait need the lock.
type crew struct {
	limit int
	// work is a member's life. It is called with the lock held, and holds it on return.
	work func()

	cond           sync.Cond
	members        sync.WaitGroup
	size, idle     int
	waking, closed bool
}

func (c *crew) init(mu *lock, limit int, work func()) { c.cond.L, c.limit, c.work = mu, limit, work }

// call gets a member to look for work, if one can be spared.
func (c *crew) call() {
	switch {
	case c.waking || c.closed:
	case c.idle > 0:
		c.waking = true
		c.cond.Signal()
	case c.size < c.limit:
		c.waking = true
		c.size++
		c.members.Go(func() {
			c.cond.L.Lock()
			c.waking = false
			c.work()
			c.cond.L.Unlock()
		})
	}
}

// rest waits to be called, and reports false if the member should return instead.
func (c *crew) rest() bool {
	if c.closed {
		return false
	}
	c.idle++
	c.cond.Wait()
	c.idle--
	c.waking = false
	return true
}

// replace is for a member whose goroutine is ending in the middle of work.
func (c *crew) replace() {
	c.size--
	c.call()
}

func (c *crew) close() {
	c.closed = true
	c.cond.Broadcast()
}

func (c *crew) wait() { c.members.Wait() }
