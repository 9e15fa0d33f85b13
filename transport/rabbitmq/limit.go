package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

const (
	reasonDeliveryLimit = "DeliveryLimitExceeded"
	rescueTimeout       = 5 * time.Second
)

var errNoReturns = errors.New("it has a delivery limit of 0 and no dead-letter exchange, so a crash would delete all that the worker holds; " +
	"create it again without that limit, or if a policy gives it an exchange, name that in DeadLetter.Exchange and set DeadLetter.Reject")

// A rescuer stores a dead letter for each message that arrives so near the queue's
// delivery limit that a crash could delete it. The original is handled all the same:
// a policy, which cannot be seen, may have raised the limit. A nil one does nothing.
type rescuer struct {
	receiver *receiver
	// Deliveries with a count from first to last are rescued.
	first, last int64
	arrived     bell
	storing     timing.Turn

	mu      sync.Mutex
	pending []endangered
}

type endangered struct {
	envelope // a copy, since a receipt that is given back forgets its own
	slot     *slot
}

// newRescuer returns nil if the queue deletes nothing for being returned.
func newRescuer(r *receiver) (*rescuer, error) {
	limit, bites := r.args.deliveryLimit(r.conn.major())
	switch {
	case !bites || r.args.has(argDeadExchange) || r.topology.DeadLetter.Reject:
		return nil, nil
	case limit == 0:
		return nil, fmt.Errorf("queue %q: %w", r.queue, errNoReturns)
	}
	// The last delivery may go to a process that is already dying, so the one before it
	// is rescued too, unless the limit is so low that ordinary restarts come that far.
	const lowLimit = 10
	first := limit
	if limit >= lowLimit {
		first--
	}
	return &rescuer{receiver: r, first: first, last: limit, arrived: newBell(), storing: make(timing.Turn, 1)}, nil
}

// covers reports whether a message is near the limit.
func (s *rescuer) covers(c *receipt) bool {
	if s == nil || !c.delivery.Redelivered {
		return false
	}
	n := c.deliveries()
	return n >= s.first && n <= s.last
}

// consider notes a message that it covers.
func (s *rescuer) consider(c *receipt) {
	if s.covers(c) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.pending = append(s.pending, endangered{c.envelope, &c.slot})
		s.arrived.ring()
	}
}

// keepStoring sees to the messages that the worker has no room for, and to copies that failed.
func (s *rescuer) keepStoring(ctx context.Context) {
	for s.arrived.wait(ctx) {
		if !s.store(ctx) {
			timing.Sleep(ctx, time.Second)
		}
	}
}

// store reports whether every message noted so far is finished or has its dead letter.
func (s *rescuer) store(ctx context.Context) bool {
	if s == nil {
		return true
	}
	s.mu.Lock()
	todo := len(s.pending)
	s.mu.Unlock()
	if todo == 0 {
		return true
	}
	ctx, cancel := withinHalf(ctx, rescueTimeout)
	defer cancel()
	if s.storing.Take(ctx) != nil {
		return false
	}
	defer s.storing.Leave()

	s.mu.Lock()
	tried := s.pending
	s.mu.Unlock()
	failed := s.publish(ctx, tried)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending = slices.Concat(failed, s.pending[len(tried):]); len(failed) > 0 {
		s.arrived.ring()
	}
	return len(failed) == 0
}

func (s *rescuer) publish(ctx context.Context, messages []endangered) (failed []endangered) {
	r := s.receiver
	if messages = slices.DeleteFunc(slices.Clone(messages), func(e endangered) bool { return r.acks.isDone(e.slot) }); len(messages) == 0 {
		return nil
	}
	source := r.topology.source
	record := &deadletter.Record{Reason: reasonDeliveryLimit, Source: source.Name, Group: source.Group, DeadAt: time.Now(),
		Error: fmt.Sprintf("workers kept stopping or reconnecting while they held it, and the broker may delete it after %d deliveries; "+
			"this is a spare copy, and the original may have been handled since", s.last+1)}
	batch := make([]publication, len(messages))
	for i, e := range messages {
		m := e.message()
		stamp.Restore(&m)
		batch[i] = publication{route: r.dead, Publishing: r.topology.deadCopy(&e.envelope, &m, &transport.Copy{Record: record}, r.conn.headerRoom())}
	}
	var cause error
	for i, err := range r.publish(ctx, batch) {
		if err != nil {
			failed, cause = append(failed, messages[i]), err
		}
	}
	if cause != nil {
		r.plan.Logger.Error("messages near the queue's delivery limit could not be copied, and the broker may delete them", "messages", len(failed), "error", cause)
	} else {
		r.plan.Logger.Warn("messages near the queue's delivery limit were copied to the dead letters", "messages", len(batch))
	}
	return failed
}
