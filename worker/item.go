package worker

import (
	"iter"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// A stage is where an item is. [scheduler.advance] picks the next.
type stage uint8

const (
	gone     stage = iota // not yet, or no longer, in the window
	blocked               // behind another of its key
	waiting               // in the timer heap
	untried               // ready for its first run
	tried                 // ready for another
	running               // belongs to a runner
	settling              // belongs to a lane
	stages
)

// An item is a delivery in the window. The scheduler's lock guards it, except while
// a runner or lane has it: then only that may touch more than its links.
type item struct {
	// Delivery.Mark is the item's retry state, and nil until it has any.
	*transport.Delivery
	tenure *tenure
	id     string // after Consumer.ID
	key    string // empty if it has no order
	size   int

	stage         stage
	links         [2]links
	ahead, behind *item // in its key's order
	place         int   // in the timer heap
	arrival       uint64
	arrived       time.Time
	due           time.Time // of its next run or settlement

	// decided is set when what is left to do is a settlement, and not a run.
	decided bool
	action  transport.Action
	copy    *transport.Copy
	cause   string // of its dead letter, as it may be logged
	// settled, if set, is closed when a lane has next tried to settle it.
	settled chan struct{}
	// stalls counts waits in a row that were not the message's fault.
	stalls int

	aside     bool // delayed, and so outside its key's order until it is due
	lingers   bool // counted in scheduler.lingering
	ran       bool
	acquitted bool // its handler has returned in this process
	marked    bool // its mark is on the broker, or should be
	watched   bool // this worker is among its mark's runners on the broker
	distinct  bool // a conflict that an operator chose to run
	// refusal stands in for the handler's result when it must not run.
	refusal error
	trace   handler.Headers
	streak  uint64 // the breaker's streak that last counted it
}

func (it *item) mark() transport.Mark {
	if it.Mark == nil {
		return transport.Mark{}
	}
	return *it.Mark
}

func (it *item) decide(action transport.Action, successor *transport.Copy) {
	it.decided, it.action, it.copy, it.due = true, action, successor, time.Time{}
}

// undecide leaves the item to wait in place for its next run.
func (it *item) undecide() {
	it.decided, it.copy, it.due = false, nil, it.mark().Due
}

func (it *item) wants(action transport.Action) bool { return it.decided && it.action == action }

// signal wakes the runner that waits for the item's settlement, if one does.
func (it *item) signal() {
	if it.settled != nil {
		close(it.settled)
		it.settled = nil
	}
}

type links struct{ prev, next *item }

// Each item is in its tenure's list, and perhaps in a list of ready ones.
const (
	readyLinks = iota
	tenureLinks
)

// A list is a queue from which any item can be taken at once.
type list struct {
	uses       int // which of an item's links
	head, tail *item
}

func (l *list) push(it *item) {
	it.links[l.uses].prev = l.tail
	if l.tail == nil {
		l.head = it
	} else {
		l.tail.links[l.uses].next = it
	}
	l.tail = it
}

func (l *list) remove(it *item) {
	at := it.links[l.uses]
	if at.prev == nil {
		l.head = at.next
	} else {
		at.prev.links[l.uses].next = at.next
	}
	if at.next == nil {
		l.tail = at.prev
	} else {
		at.next.links[l.uses].prev = at.prev
	}
	it.links[l.uses] = links{}
}

// all must not be used while the list changes.
func (l *list) all() iter.Seq[*item] {
	return func(yield func(*item) bool) {
		for it := l.head; it != nil && yield(it); it = it.links[l.uses].next {
		}
	}
}

// Before puts the soonest first in the heap of waiting items.
func (it *item) Before(other *item) bool {
	if c := it.due.Compare(other.due); c != 0 {
		return c < 0
	}
	return it.arrival < other.arrival
}

func (it *item) PlaceAt(index int) { it.place = index }
