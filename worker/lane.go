package worker

import (
	"context"
	"errors"
	"time"

	"github.com/settle/settle/transport"
)

// Settlements that wait for the broker have lanes of their own, so that they hold up no ack.
const (
	ackLane = iota
	copyLane
	markLane
	laneKinds
)

// markTimeout keeps a broker that will not store marks from stopping work altogether.
const markTimeout = 30 * time.Second

// A lane settles items in batches: whatever has gathered while the last call ran.
type lane struct {
	link  *link
	kind  int
	crew  crew
	queue []*item
	// calls counts those in progress, and since is the clock when they last got anywhere.
	calls int
	since int64
}

func (n *lane) init(l *link, kind int) {
	n.link, n.kind = l, kind
	n.crew.init(&l.scheduler.mu, max(l.traits.Settlers, 1), n.work)
}

func (n *lane) add(it *item) {
	n.queue = append(n.queue, it)
	n.crew.call()
}

func (it *item) lane() *lane {
	kind := ackLane
	switch {
	case it.copy != nil:
		kind = copyLane
	case it.watched:
		kind = markLane
	}
	return &it.tenure.link.lanes[kind]
}

// submit hands a decided item to its lane, with those right behind it that can share the call.
func (s *scheduler) submit(it *item) {
	n, action := it.lane(), it.action
	shared := action == transport.Complete || action == transport.Release
	for {
		s.move(it, settling)
		n.add(it)
		it = it.behind
		if !shared || it == nil || it.stage != blocked || !it.wants(action) || it.lane() != n || it.tenure.lost {
			return
		}
	}
}

func (n *lane) work() {
	s := n.link.scheduler
	var items []*item
	var settlements []transport.Settlement
	for {
		if len(n.queue) == 0 {
			if !n.crew.rest() {
				return
			}
			continue
		}
		items, n.queue = n.queue, items[:0]
		held := items[:0]
		for _, it := range items {
			if it.tenure.lost {
				s.settled(it, transport.ErrLeaseLost)
				continue
			}
			held, settlements = append(held, it), append(settlements, it.settlement())
		}

		if len(held) > 0 {
			n.settle(settlements)
		}
		for i, it := range held {
			s.settled(it, settlements[i].Err)
		}
		clear(items)
		clear(settlements)
		settlements = settlements[:0]
		s.poke()
	}
}

func (it *item) settlement() transport.Settlement {
	st := transport.Settlement{Delivery: it.Delivery, Action: it.action, Durable: it.watched, Copy: it.copy}
	if it.marked && (it.action == transport.Note || it.action == transport.Release) {
		st.Mark = it.Mark
	}
	return st
}

// settle calls the receiver without the lock.
func (n *lane) settle(settlements []transport.Settlement) {
	s, ctx := n.link.scheduler, n.link.ctx
	if n.calls++; n.calls == 1 {
		n.since = s.clock.Load()
	}
	s.mu.Unlock()

	if n.kind == markLane {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, markTimeout)
		defer cancel()
	}
	start := s.meter.start()
	n.link.receiver.Settle(ctx, settlements)
	s.meter.settled(start, settlements)
	for i := range settlements {
		if st := &settlements[i]; errors.Is(st.Err, transport.ErrLeaseLost) {
			st.Delivery.Receipt.Lease().Lose(st.Err)
		}
	}

	s.mu.Lock()
	n.calls--
	n.since = s.clock.Load()
}

// settled moves an item on from the result of its settlement.
func (s *scheduler) settled(it *item, err error) {
	it.signal()
	if err != nil {
		s.noteFailure(err)
		if errors.Is(err, transport.ErrLeaseLost) && !it.tenure.lost {
			s.lose(it.tenure)
		}
	}
	lost := it.tenure.lost
	if it.action == transport.Note && err != nil && !lost {
		s.refused(it, err)
	}

	switch {
	case it.stage == running: // the mark before a watched run; its runner goes on
	case it.action == transport.Note:
		it.watched = false
		it.undecide()
		s.advance(it)
	case err == nil:
		s.accepted(it)
		s.remove(it)
	case lost:
		s.advance(it)
	case it.action == transport.Release: // it goes back when the lease ends
		s.remove(it)
	case it.action == transport.Retry:
		s.refused(it, err)
		s.retryInPlace(it)
		s.advance(it)
	default:
		s.refused(it, err)
		it.stalls++
		it.due = time.Now().Add(stallDelay(it.stalls))
		s.advance(it)
	}
}
