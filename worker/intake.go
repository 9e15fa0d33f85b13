package worker

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/panics"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

// Room implements [transport.Sink].
func (l *link) Room(ctx context.Context) (transport.Room, error) {
	s := l.scheduler
	for ctx.Err() == nil {
		s.mu.Lock()
		room, ok := s.room()
		if !ok && s.roomy == nil {
			s.roomy = make(chan struct{})
		}
		roomy := s.roomy
		s.mu.Unlock()
		if ok {
			return room, nil
		}
		select {
		case <-roomy:
		case <-ctx.Done():
		}
	}
	return transport.Room{}, ctx.Err()
}

// room keeps about a second's work ready, so that a slow consumer leaves the
// backlog to other processes. While some is ready it asks only for large amounts.
func (s *scheduler) room() (transport.Room, bool) {
	ahead := min(s.Consumer.slots()+max(s.finished[0], s.finished[1]), s.Window)
	ready := s.in[untried].messages
	room := transport.Room{Messages: min(ahead-ready, s.Window-s.held.messages), Bytes: s.WindowBytes - s.held.bytes}
	if room.Messages <= 0 || room.Bytes <= 0 || s.stopping || s.pace.paused || s.pace.halted != "" {
		return room, false
	}
	return room, room.Messages >= ahead/4 || ready < max(s.Batch.Size, 1)
}

// Deliver implements [transport.Sink].
func (l *link) Deliver(deliveries ...*transport.Delivery) {
	s, now := l.scheduler, time.Now()
	var buffer [256]*item
	for chunk := range slices.Chunk(deliveries, len(buffer)) {
		items := buffer[:len(chunk)]
		s.takeSpares(items)
		for i, d := range chunk {
			s.read(items[i], d, now)
		}
		s.mu.Lock()
		var t *tenure
		for _, it := range items {
			if lease := it.Receipt.Lease(); t == nil || t.lease != lease || t.items.head == nil {
				t = s.tenureOf(l, lease)
			}
			s.admit(it, t, now)
		}
		s.poke()
		s.mu.Unlock()
	}
}

// takeSpares fills items with zero ones.
func (s *scheduler) takeSpares(items []*item) {
	s.mu.Lock()
	keep := max(len(s.spares)-len(items), 0)
	n := copy(items, s.spares[keep:])
	s.spares = s.spares[:keep]
	s.mu.Unlock()
	for i := n; i < len(items); i++ {
		items[i] = new(item)
	}
}

func (s *scheduler) admit(it *item, t *tenure, now time.Time) {
	s.arrivals++
	it.arrival, it.tenure = s.arrivals, t
	t.items.push(it)
	s.held.add(it, +1)

	if !it.aside {
		s.joinKey(it)
	} else if left := it.due.Sub(now); left > transport.Tiers()[0].Delay && s.canCopy(it) && (left > longestShortWait || s.crowded(t.link)) {
		s.retryByCopy(it)
	} else {
		s.linger(it, true)
	}
	s.advance(it)
}

// read fills in a zero item from what the delivery's headers and mark say of its past.
func (s *scheduler) read(it *item, d *transport.Delivery, now time.Time) {
	it.Delivery, it.arrived, it.marked = d, now, d.Mark != nil
	m := &d.Message
	keyed := false
	if slices.ContainsFunc(m.Headers, stamp.Owned) {
		keyed = s.unstamp(it, now)
	}
	if it.id = m.ID; it.Mark != nil {
		it.due = it.Mark.Due
	}
	if d.Unreadable != nil {
		it.refusal = handler.Permanent(deadletter.ReasonUnreadable, d.Unreadable)
	} else if s.ID != nil || s.Key != nil {
		it.refusal = s.identify(it, keyed)
	}
	if s.Ordering == ByKey {
		it.key = m.Key
	}
	it.size = m.Size()
}

// unstamp restores a copy, and reports whether it already has the key that this
// consumer gave it. Another consumer's copy or dead letter is just a message.
func (s *scheduler) unstamp(it *item, now time.Time) (keyed bool) {
	m := &it.Message
	state, ok := stamp.Read(m.Headers)
	own := state.Source == s.Source && state.Group == s.Group
	if !ok || !own && state.Source != "" {
		return false
	}
	expiresAt := m.ExpiresAt
	stamp.Restore(m)
	if m.Headers.Text(stamp.Reason) != "" { // a dead letter, moved back with the broker's own tools
		state, m.ExpiresAt = stamp.State{}, expiresAt
	}
	keyed = own && m.Headers.Text(stamp.Key) != ""
	m.Headers = stamp.Strip(m.Headers)

	it.distinct = state.Distinct
	if state.Attempts == 0 && state.Due.IsZero() && state.FirstFailure.IsZero() { // it has no retry state
		return keyed
	}
	if it.Mark == nil || it.Mark.Attempts < state.Attempts {
		it.Mark = &transport.Mark{
			Attempts: state.Attempts, Due: state.Due, FirstFailure: state.FirstFailure, OutageSince: state.OutageSince,
			Runners: it.mark().Runners,
		}
		it.aside = state.Due.After(now)
	} else {
		it.aside = state.Due.After(now) && it.Mark.Attempts == state.Attempts
	}
	return keyed
}

// identify applies Consumer.ID and Consumer.Key. Copies keep the producer's id,
// where there is one, so that Consumer.ID sees the same on each of them.
func (s *scheduler) identify(it *item, keyed bool) (refusal error) {
	defer func() {
		if v := recover(); v != nil {
			refusal = handler.Permanent(deadletter.ReasonUnreadable, fmt.Errorf("in Consumer.ID or Consumer.Key: %w", panics.Error(v)))
		}
	}()
	m := &it.Message
	if s.ID != nil {
		if id := s.ID(m); id != "" {
			if it.id = id; m.ID == "" {
				m.ID = id
			}
		}
	}
	if s.Key != nil && !keyed {
		m.Key = s.Key(m)
	}
	return nil
}
