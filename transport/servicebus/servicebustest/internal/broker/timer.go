package broker

import "time"

// A Timer is a call that a [Namespace] will make from Advance.
type Timer struct {
	at    time.Time
	order uint64 // keeps timers for one instant in the order in which they were set
	index int    // in the heap; -1 once it has left
	fire  func()
}

// At arranges for fire to run when the clock reaches t.
func (ns *Namespace) At(t time.Time, fire func()) *Timer {
	timer := &Timer{at: t, order: ns.ticket(), fire: fire}
	ns.timers.Add(timer)
	return timer
}

// Stop cancels t, which may be nil or spent.
func (ns *Namespace) Stop(t *Timer) {
	if t != nil && t.index >= 0 {
		ns.timers.Remove(t.index)
	}
}

// Advance moves the clock to now and runs the timers that are due.
func (ns *Namespace) Advance(now time.Time) {
	ns.now = now
	for len(ns.timers) > 0 && !ns.timers[0].at.After(now) {
		ns.timers.Remove(0).fire()
	}
}

// Now is the time of the last Advance.
func (ns *Namespace) Now() time.Time { return ns.now }

// Next is when the first timer is due, or zero if there is none.
func (ns *Namespace) Next() time.Time {
	if len(ns.timers) == 0 {
		return time.Time{}
	}
	return ns.timers[0].at
}

// Before is for the heap of timers.
func (t *Timer) Before(other *Timer) bool {
	if c := t.at.Compare(other.at); c != 0 {
		return c < 0
	}
	return t.order < other.order
}

// PlaceAt is for the heap of timers.
func (t *Timer) PlaceAt(index int) { t.index = index }
