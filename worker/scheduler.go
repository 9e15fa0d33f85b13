package worker

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/settle/settle/internal/minheap"
	"github.com/settle/settle/transport"
)

// A scheduler runs one consumer. One lock guards all of its state. Nothing that
// can block, and no code of a handler, transport or logger, runs under it, and no
// goroutine holds two schedulers' locks.
type scheduler struct {
	Consumer
	pipeline
	worker *Worker
	plan   transport.Plan
	log    *slog.Logger
	meter  *meter
	values context.Context
	// clock counts the seconds that the worker has run, from 1.
	clock atomic.Int64

	mu      lock
	link    *link // nil between links
	tenures map[*transport.Lease]*tenure
	keys    map[string]*item // the last of each key
	ready   [2]list          // untried, then tried
	timers  minheap.Heap[*item]
	// in totals the items at each stage, and held at all of them.
	in   [stages]load
	held load
	// lingering totals those that are to wait in place, until they run or go.
	lingering load
	arrivals  uint64
	spares    []*item

	runners crew
	slots   []*slot
	// executing counts the runners that are in a handler or about to be.
	executing int
	// triedLast is set if the last job was a retry.
	triedLast bool
	alarm     *time.Timer
	alarmAt   time.Time
	// roomy is closed when there is room. It is nil if no receiver waits for that.
	roomy chan struct{}
	// finished counts the runs that ended in this second and the one before.
	finished [2]int
	stopping bool

	pace   pace
	health health
	counts counts
}

type load struct{ messages, bytes int }

func (l *load) add(it *item, sign int) {
	l.messages += sign
	l.bytes += sign * it.size
}

// move changes the item's stage, and keeps the lists, heap and totals in step.
func (s *scheduler) move(it *item, to stage) {
	switch it.stage {
	case untried, tried:
		s.ready[it.stage-untried].remove(it)
	case waiting:
		s.timers.Remove(it.place)
	default:
	}
	s.in[it.stage].add(it, -1)
	it.stage = to
	s.in[to].add(it, +1)
	switch to {
	case untried, tried:
		s.ready[to-untried].push(it)
	case waiting:
		s.timers.Add(it)
		s.wakeAt(it.due)
	case running, gone:
		s.linger(it, false)
	default:
	}
}

func (s *scheduler) linger(it *item, lingers bool) {
	switch {
	case lingers && !it.lingers:
		s.lingering.add(it, +1)
	case !lingers && it.lingers:
		s.lingering.add(it, -1)
	}
	it.lingers = lingers
}

// advance takes an item that no runner or lane has as far as it can go now.
func (s *scheduler) advance(it *item) {
	if it.tenure.lost {
		s.counts.lost++
		s.remove(it)
		return
	}
	if it.tenure.draining {
		it.giveBack()
	}
	early := !it.due.IsZero() && time.Until(it.due) > 0
	if it.aside && !it.decided && !early {
		it.aside = false
		s.joinKey(it)
	}

	switch {
	// A release does not wait for another lease, which may not be draining.
	case it.ahead != nil && (!it.wants(transport.Release) || it.ahead.tenure == it.tenure):
		s.move(it, blocked)
	case early:
		s.move(it, waiting)
	case it.decided:
		s.submit(it)
	case it.ran:
		s.move(it, tried)
	default:
		s.move(it, untried)
	}
}

// advanceAll advances items that were all just moved to blocked. Doing that in two
// steps lets those of one key be settled in one call.
func (s *scheduler) advanceAll(items []*item) {
	for _, it := range items {
		if it.stage == blocked {
			s.advance(it)
		}
	}
}

func (s *scheduler) joinKey(it *item) {
	if it.key == "" {
		return
	}
	if it.ahead = s.keys[it.key]; it.ahead != nil {
		it.ahead.behind = it
	}
	s.keys[it.key] = it
}

// remove takes an item out of the window, and lets its key go on. The item is zeroed,
// and may be used for another delivery once the lock is released.
func (s *scheduler) remove(it *item) {
	s.move(it, gone)
	s.held.add(it, -1)
	s.vacate(it)
	it.signal()
	if it.key != "" && !it.aside {
		s.leaveKey(it)
	}
	*it = item{}
	s.spares = append(s.spares, it)
}

func (s *scheduler) leaveKey(it *item) {
	ahead, behind := it.ahead, it.behind
	if ahead != nil {
		ahead.behind = behind
	}
	switch {
	case behind != nil:
		if behind.ahead = ahead; behind.stage == blocked {
			s.advance(behind)
		}
	case ahead != nil:
		s.keys[it.key] = ahead
	default:
		delete(s.keys, it.key)
	}
}

// poke follows any change: it calls a runner if there is work, and a receiver if there is room.
func (s *scheduler) poke() {
	if s.in[untried].messages+s.in[tried].messages > 0 {
		s.runners.call()
	}
	s.offerRoom()
}

func (s *scheduler) offerRoom() {
	if s.roomy == nil {
		return
	}
	if _, ok := s.room(); ok {
		close(s.roomy)
		s.roomy = nil
	}
}

// wakeAt makes sure that the scheduler looks at its items again by t.
func (s *scheduler) wakeAt(t time.Time) {
	if s.runners.closed || !s.alarmAt.IsZero() && !t.Before(s.alarmAt) {
		return
	}
	s.alarmAt = t
	if s.alarm == nil {
		s.alarm = time.AfterFunc(time.Until(t), s.wake)
	} else {
		s.alarm.Reset(time.Until(t))
	}
}

func (s *scheduler) wake() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.alarmAt = time.Time{}
	for len(s.timers) > 0 {
		it := s.timers[0]
		if time.Until(it.due) > 0 {
			s.wakeAt(it.due)
			break
		}
		it.due = time.Time{}
		s.advance(it)
	}
	s.poke()
}
