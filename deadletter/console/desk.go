package console

import (
	"context"
	"errors"
	"time"

	"github.com/settle/settle/deadletter"
)

const (
	// statsLife is how long a queue's depth is shown before it is asked for again.
	statsLife    = 5 * time.Second
	statsTimeout = 20 * time.Second
)

// A desk is the console's state for one consumer.
type desk struct {
	Consumer
	// turn is held while letters are read. On RabbitMQ and Service Bus one reader
	// hides letters from another.
	turn chan struct{}

	link *link

	probe    *task
	stats    deadletter.Stats
	statsErr error
	// statsAt is zero until a probe has ended, and stale is set by a change.
	statsAt time.Time
	stale   bool
}

// A link is an open queue. After an error it is closed by its last user.
type link struct {
	queue deadletter.Queue
	users int
}

func (c *Console) deskOf(consumer Consumer) *desk {
	for _, d := range c.desks {
		if d.Consumer == consumer {
			return d
		}
	}
	return nil
}

// use calls fn with the desk's queue, which it opens if need be.
func (c *Console) use(ctx context.Context, d *desk, fn func(*deadletter.Manager) error) error {
	c.mu.Lock()
	l := d.link
	if l == nil {
		c.mu.Unlock()
		opening, cancel := context.WithTimeout(ctx, statsTimeout)
		queue, err := c.config.Open(opening, d.Consumer)
		cancel()
		if err != nil {
			return err
		}
		l = &link{queue: queue}
		c.mu.Lock()
		if d.link == nil {
			d.link = l
		}
	}
	l.users++
	c.mu.Unlock()

	err := fn(&deadletter.Manager{Queue: l.queue, Source: d.Source, Group: d.Group})

	c.mu.Lock()
	if d.link == l && err != nil && !errors.Is(err, context.Canceled) && !errors.Is(err, deadletter.ErrPartial) {
		d.link = nil
	}
	l.users--
	unused := l.users == 0 && d.link != l
	c.mu.Unlock()
	if unused {
		_ = l.queue.Close() // its error would only repeat err
	}
	return err
}

// read is use, once no one else is reading the desk's letters.
func (c *Console) read(ctx context.Context, d *desk, fn func(*deadletter.Manager, deadletter.Stats) error) error {
	select {
	case d.turn <- struct{}{}:
		defer func() { <-d.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	return c.use(ctx, d, func(m *deadletter.Manager) error {
		// No deadline: RabbitMQ answers only once an earlier reader's letters are back.
		stats, err := m.Queue.Stats(ctx)
		if err != nil {
			return err
		}
		return fn(m, stats)
	})
}

// refresh asks for the desk's depth unless it is fresh. The caller holds c.mu.
func (c *Console) refresh(d *desk) *task {
	if d.probe != nil && (d.probe.running() || !d.stale && time.Since(d.statsAt) < statsLife) {
		return d.probe
	}
	d.stale = false
	d.probe = c.spawn(func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, statsTimeout)
		defer cancel()
		var stats deadletter.Stats
		err := c.use(ctx, d, func(m *deadletter.Manager) (err error) {
			stats, err = m.Queue.Stats(ctx)
			return err
		})
		c.mu.Lock()
		defer c.mu.Unlock()
		d.stats, d.statsErr, d.statsAt = stats, err, time.Now()
		return nil
	})
	return d.probe
}
