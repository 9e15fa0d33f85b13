package memory

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

var (
	errForeign = errors.New("memory: the delivery came from another receiver")
	errSettled = errors.New("memory: the delivery is already settled")
)

func (r *receiver) Settle(ctx context.Context, settlements []transport.Settlement) {
	r.broker.mu.Lock()
	defer r.broker.mu.Unlock()
	err := r.answer(ctx, slices.ContainsFunc(settlements, func(s transport.Settlement) bool { return s.Copy != nil }))
	now := time.Now()
	r.queue.advance(now)

	var failed map[*lock]error // by key, so that no message is settled ahead of one that failed
	for i := range settlements {
		s := &settlements[i]
		held, _ := s.Delivery.Receipt.(*receipt)
		if held == nil || held.lock.owner != r {
			s.Err = errForeign
			continue
		}
		k := held.lock
		switch {
		case held.settled:
			s.Err = errSettled
		case k.place == nil:
			s.Err = k.lease.Err()
		default:
			if s.Err = cmp.Or(err, failed[k], r.broker.faults.refusal(s.Action)); s.Err == nil {
				r.apply(s, held, now)
			} else if k.lane != nil {
				if failed == nil {
					failed = map[*lock]error{}
				}
				failed[k] = s.Err
			}
		}
	}
}

func (f *Faults) refusal(action transport.Action) error {
	switch action {
	case transport.Retry:
		return f.Retry
	case transport.DeadLetter:
		return f.DeadLetter
	case transport.Note:
		return f.Note
	default:
		return nil
	}
}

func (r *receiver) apply(s *transport.Settlement, held *receipt, now time.Time) {
	q, k, e := r.queue, held.lock, held.entry
	if s.Mark != nil {
		e.mark = s.Mark
	}
	switch s.Action {
	case transport.Note:
		return
	case transport.Release:
		if k.releasing = true; k.lane != nil {
			k.lane.withdraw()
		}
	case transport.Retry:
		q.add(&entry{message: successor(e, s.Copy.Trace, s.Copy.Stamp, now), due: later(s.Copy.Due, now)}, now)
		held.forget()
	case transport.DeadLetter:
		q.dead.add(successor(e, s.Copy.Trace, s.Copy.Record.Headers(&s.Delivery.Message, math.MaxInt), now))
		held.forget()
	case transport.Complete:
		held.forget()
	}
	held.settled = true
	if k.unsettled--; k.unsettled == 0 {
		q.unlock(k)
	}
}

func successor(e *entry, trace, stamps handler.Headers, now time.Time) handler.Message {
	m := e.message
	m.Headers = slices.Concat(stamp.AppendOthers(nil, m.Headers), trace, stamps)
	m.EnqueuedAt = now
	return m
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
