package worker

import (
	"time"

	"golang.org/x/time/rate"

	"github.com/settle/settle/middleware"
)

// Pause stops the named consumer from starting handlers and taking in messages.
// Running handlers finish, and what it already holds stays locked.
func (w *Worker) Pause(consumer string) error {
	return w.repace(consumer, func(p *pace) { p.paused = true })
}

// Resume undoes [Worker.Pause], and makes a halted consumer try its message again.
func (w *Worker) Resume(consumer string) error {
	return w.repace(consumer, func(p *pace) { p.paused, p.halted = false, "" })
}

func (w *Worker) repace(consumer string, change func(*pace)) error {
	s, err := w.find(consumer)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.pace)
	s.poke()
	return nil
}

// A pace decides when handlers start, and never what becomes of a message.
type pace struct {
	paused bool
	// halted says where and why the consumer halted, if it did.
	halted    string
	throttled time.Time // until
	limiter   *rate.Limiter
	breaker   breaker
	// outage is the last verdict that a dependency was unavailable.
	outage *middleware.Verdict
}

func newPace(c Consumer) (p pace) {
	p.breaker.streak = 1
	if c.Rate > 0 { // a burst of 10 ms makes up for timers that fire late
		p.limiter = rate.NewLimiter(rate.Limit(c.Rate), int(min(max(c.Rate/100, 1), maxInFlight)))
	}
	return p
}

// mayStart reports whether a job may start now. If only time is in the way, it sets the alarm.
func (s *scheduler) mayStart() bool {
	p := &s.pace
	if p.paused && !s.stopping || p.halted != "" {
		return false
	}
	if p.throttled.IsZero() && !p.breaker.open && p.limiter == nil {
		return true
	}

	now := time.Now()
	wait := time.Duration(0)
	if p.throttled.After(now) {
		wait = p.throttled.Sub(now)
	} else {
		p.throttled = time.Time{}
	}
	if p.breaker.open {
		wait = max(wait, p.breaker.nextRound.Sub(now))
	}
	if p.limiter != nil {
		if short := 1 - p.limiter.TokensAt(now); short > 1e-6 {
			wait = max(wait, time.Duration(min(short/s.Rate*float64(time.Second), 1<<62))+1)
		}
	}
	if wait > 0 {
		s.wakeAt(now.Add(wait))
	}
	return wait <= 0
}

func (p *pace) started(messages, concurrency int) {
	if p.limiter != nil {
		now := time.Now()
		for range messages { // a batch may go into debt
			p.limiter.ReserveN(now, 1)
		}
	}
	if p.breaker.open {
		p.breaker.admit(concurrency)
	}
}

func (p *pace) observe(it *item, v *middleware.Verdict) {
	switch {
	case v != nil && v.Unavailable:
		p.outage = v
		p.breaker.fail(it)
		if until := time.Now().Add(v.Pause); v.Pause > 0 && until.After(p.throttled) {
			p.throttled = until
		}
	case v != nil && (v.Decision == middleware.Busy || v.Decision == middleware.Interrupted):
	default:
		p.breaker.reset()
	}
}

const (
	breakerThreshold = 10
	breakerPause     = time.Second
)

// A breaker opens after a streak of outages. It then admits jobs in rounds of 1, 2,
// 4 and so on, with a pause before each, until one ends in any other way.
type breaker struct {
	// streak numbers the current run of outages, and length counts its distinct messages.
	streak uint64
	length int

	open        bool
	round, left int
	nextRound   time.Time
}

func (b *breaker) fail(it *item) {
	if it.streak == b.streak {
		return
	}
	it.streak = b.streak
	if b.length++; b.length == breakerThreshold {
		b.open = true
		b.startRound(1)
	}
}

func (b *breaker) admit(concurrency int) {
	if b.left--; b.left == 0 {
		b.startRound(min(2*b.round, concurrency))
	}
}

func (b *breaker) startRound(size int) {
	b.round, b.left, b.nextRound = size, size, time.Now().Add(breakerPause)
}

func (b *breaker) reset() {
	if b.length > 0 {
		*b = breaker{streak: b.streak + 1}
	}
}
