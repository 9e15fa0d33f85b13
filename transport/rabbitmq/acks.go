package rabbitmq

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

const (
	// ackDelay is the longest that a completion waits for others to share its frame.
	ackDelay = time.Millisecond
	// maxAckBatch completions are sent without waiting.
	maxAckBatch = 64
	// stragglerDelay is how long the prefix may stand still before those past it go singly.
	stragglerDelay = 4 * time.Millisecond
	// maxStragglerDelay is the longest that they wait for a prefix that creeps.
	maxStragglerDelay = 50 * time.Millisecond
	// maxWaiters bounds the unkeyed messages that wait in place. To find the tag of a single
	// ack, the broker walks past every older delivery that is still held.
	maxWaiters = 32
)

// A slot is a delivery that the broker counts as unacknowledged.
type slot struct {
	tag      uint64
	received time.Time
	done     bool // guarded by acks.mu
}

// acks coalesces a channel's acknowledgements: one frame for the finished
// deliveries up to the first unfinished one, and a frame each for the rest, so
// that a slow message does not hold their credit. They go out in tag order.
type acks struct {
	// send is given the last tag of the finished prefix, or 0, and the later tags.
	send func(prefix uint64, stragglers []uint64)

	sending sync.Mutex // taken before mu
	scratch []uint64

	mu      sync.Mutex
	held    []*slot // in tag order
	lastTag uint64
	fresh   int // completions since the last flush
	batch   int
	// unsent counts finished slots, of which up to slack may wait for the prefix. That
	// last moved, or was first waited for, at movedAt.
	unsent, slack int
	movedAt       time.Time
	// behindSince is when finished slots were first left unsent, or zero if none is.
	behindSince time.Time
	finished    int // completions in all
	frames      int // sent in all
	paused      bool
	deferred    []func() // withdrawals that wait for resume
	timer       *time.Timer
	armed       bool
}

func (a *acks) hold(s *slot) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.held, a.lastTag = append(a.held, s), s.tag
}

// complete has the slots acknowledged soon, and within about maxStragglerDelay.
func (a *acks) complete(slots ...*slot) {
	a.mu.Lock()
	for _, s := range slots {
		s.done = true
	}
	a.fresh += len(slots)
	a.unsent += len(slots)
	a.finished += len(slots)
	full := a.fresh >= a.batch
	if !full {
		a.arm()
	}
	a.mu.Unlock()
	if full {
		a.flush(false)
	}
}

func (a *acks) arm() {
	switch {
	case a.armed:
	case a.timer == nil:
		a.timer = time.AfterFunc(ackDelay, func() { a.flush(false) })
	default:
		a.timer.Reset(ackDelay)
	}
	a.armed = true
}

// flush sends the finished prefix. It sends stragglers too if all is set or they hold
// much credit, and otherwise gives the prefix a moment to reach them.
func (a *acks) flush(all bool) {
	a.sending.Lock()
	defer a.sending.Unlock()
	if prefix, stragglers := a.collect(all); prefix != 0 || len(stragglers) > 0 {
		a.send(prefix, stragglers)
	}
}

func (a *acks) collect(all bool) (prefix uint64, stragglers []uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.armed {
		a.timer.Stop()
		a.armed = false
	}
	if a.paused {
		return 0, nil
	}
	a.fresh = 0
	n := 0
	for ; n < len(a.held) && a.held[n].done; n++ {
		prefix = a.held[n].tag
	}
	if n > 0 {
		clear(a.held[:n])
		a.held = a.held[n:]
		a.frames++
	}
	if a.unsent -= n; a.unsent == 0 {
		a.movedAt, a.behindSince = time.Time{}, time.Time{}
		return prefix, nil
	}
	if n > 0 || a.movedAt.IsZero() {
		a.movedAt = time.Now()
	}
	if a.behindSince.IsZero() {
		a.behindSince = time.Now()
	}
	if !all && a.unsent < a.slack && time.Since(a.movedAt) < stragglerDelay && time.Since(a.behindSince) < maxStragglerDelay {
		a.arm()
		return prefix, nil
	}
	a.scratch = a.scratch[:0]
	a.held = slices.DeleteFunc(a.held, func(s *slot) bool {
		if s.done {
			a.scratch = append(a.scratch, s.tag)
		}
		return s.done
	})
	a.frames += len(a.scratch)
	a.unsent, a.behindSince = 0, time.Time{}
	return prefix, a.scratch
}

// withdraw settles a slot in another way than by an ack, after the acks before it.
// Like them it waits out a pause: credit given then could let two consumers deliver
// at once, and so put held out of order.
func (a *acks) withdraw(s *slot, settle func(tag uint64)) {
	a.flush(true)
	a.sending.Lock()
	defer a.sending.Unlock()
	a.mu.Lock()
	if a.paused {
		a.deferred = append(a.deferred, func() { a.withdraw(s, settle) })
		a.mu.Unlock()
		return
	}
	a.held = slices.DeleteFunc(a.held, func(other *slot) bool { return other == s })
	a.finished++
	a.frames++
	a.mu.Unlock()
	settle(s.tag)
}

// abandon forgets the slots, of which none will be completed, and counts them.
func (a *acks) abandon() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	n := len(a.held)
	a.held, a.unsent = nil, 0
	return n
}

func (a *acks) isDone(s *slot) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return s.done
}

// pause holds back acks, and so the broker's credit, until resume.
func (a *acks) pause() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.paused = true
}

func (a *acks) resume() {
	a.mu.Lock()
	deferred := a.deferred
	a.paused, a.deferred = false, nil
	a.mu.Unlock()
	a.flush(true)
	for _, withdraw := range deferred {
		withdraw()
	}
}

// setPrefetch keeps coalescing from using up more than a quarter of the credit.
func (a *acks) setPrefetch(prefetch int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.batch, a.slack = min(prefetch/4, maxAckBatch), prefetch/4
}

// A tally is the state of acks at one moment.
type tally struct {
	held, heldAfter  int
	finished, frames int
	lastTag          uint64
	oldest           time.Time // zero if none is held
}

// tally counts in heldAfter the slots with a tag above the given one.
func (a *acks) tally(tag uint64) tally {
	a.mu.Lock()
	defer a.mu.Unlock()
	i, _ := slices.BinarySearchFunc(a.held, tag+1, func(s *slot, tag uint64) int { return cmp.Compare(s.tag, tag) })
	t := tally{held: len(a.held), heldAfter: len(a.held) - i, finished: a.finished, frames: a.frames, lastTag: a.lastTag}
	if len(a.held) > 0 {
		t.oldest = a.held[0].received
	}
	return t
}
