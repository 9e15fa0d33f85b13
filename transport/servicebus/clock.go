package servicebus

import (
	"sync/atomic"
	"time"
)

// The lock durations that Azure allows.
const (
	shortestLock = 5 * time.Second
	longestLock  = 5 * time.Minute
)

// A brokerClock tells the broker's time, in which locks and schedules are stated.
// It is set from the Date header of admin responses, which a refusal has too, and
// runs on the monotonic clock from there.
type brokerClock struct {
	reading atomic.Pointer[clockReading] // nil while the time is not known
}

type clockReading struct{ local, broker time.Time }

// observe takes a Date that the broker wrote between sent and received.
func (c *brokerClock) observe(date, sent, received time.Time) {
	// A Date is rounded down to the second. If our clock fits it, ours is the finer.
	// Otherwise assume the latest time that fits, which makes locks look shorter.
	r := clockReading{local: received, broker: received.Round(0)}
	if latest := date.Add(time.Second + received.Sub(sent)); r.broker.Before(date) || r.broker.After(latest) {
		r.broker = latest
	}
	c.reading.Store(&r)
}

// age is how long ago the clock was set.
func (c *brokerClock) age() (time.Duration, bool) {
	if r := c.reading.Load(); r != nil {
		return time.Since(r.local), true
	}
	return 0, false
}

func (c *brokerClock) now() time.Time {
	if r := c.reading.Load(); r != nil {
		return r.broker.Add(time.Since(r.local))
	}
	return time.Now()
}

// skew is how far the broker's clock is ahead of ours, as far as that can be told.
func (c *brokerClock) skew() time.Duration {
	if d := time.Until(c.now().Round(0)); d.Abs() > 50*time.Millisecond {
		return d
	}
	return 0
}

// left is how long a lock that ends at until can be relied on.
func (c *brokerClock) left(until time.Time) time.Duration {
	d := until.Sub(c.now())
	switch {
	case d > longestLock+shortestLock:
		return shortestLock
	case c.reading.Load() == nil:
		return min(max(d, shortestLock), 30*time.Second)
	}
	return d
}

// granted is left for a lock that was asked for at the given time. One that seems to
// have ended before that shows the clock to be wrong.
func (c *brokerClock) granted(until, asked time.Time) time.Duration {
	if c.left(until)+time.Since(asked) <= 0 {
		c.reading.Store(nil)
	}
	return c.left(until)
}
