package broker

import (
	"container/heap"
	"time"
)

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
	heap.Push(&ns.timers, timer)
	return timer
}

// Stop cancels t, which may be nil or spent.
func (ns *Namespace) Stop(t *Timer) {
	if t != nil && t.index >= 0 {
		heap.Remove(&ns.timers, t.index)
	}
}

// Advance moves the clock to now and runs the timers that are due.
func (ns *Namespace) Advance(now time.Time) {
	ns.now = now
	for len(ns.timers) > 0 && !ns.timers[0].at.After(now) {
		heap.Pop(&ns.timers).(*Timer).fire()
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

type timerHeap []*Timer

func (h *timerHeap) Len() int { return len(*h) }

func (h *timerHeap) Less(i, j int) bool {
	a, b := (*h)[i], (*h)[j]
	if c := a.at.Compare(b.at); c != 0 {
		return c < 0
	}
	return a.order < b.order
}

func (h *timerHeap) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].index, s[j].index = i, j
}

func (h *timerHeap) Push(x any) {
	t := x.(*Timer)
	t.index = len(*h)
	*h = append(*h, t)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	t.index = -1
	return t
}
