package memory

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/settle/settle/internal/minheap"
	"github.com/settle/settle/transport"
)

// maxTake bounds how long one receiver keeps the broker's mutex.
const maxTake = 256

type receiver struct {
	broker  *Transport
	queue   *queue
	ordered bool
	link    *transport.Lease

	owned  minheap.Heap[*lane] // its own keys that have messages
	silent bool
	broken error
}

func (*receiver) Traits() transport.Traits { return transport.Traits{Retry: true, Marks: true} }

func (r *receiver) Receive(intake context.Context, sink transport.Sink) error {
	ctx, cancel := context.WithCancel(intake)
	defer cancel()
	defer context.AfterFunc(r.link.Context(), cancel)()

	for ctx.Err() == nil {
		room, err := sink.Room(ctx)
		if err != nil {
			break
		}
		r.broker.mu.Lock()
		deliveries := r.take(room)
		if len(deliveries) == 0 {
			r.awaitChange(ctx)
		}
		r.broker.mu.Unlock()
		if len(deliveries) > 0 {
			sink.Deliver(deliveries...)
		}
	}
	if intake.Err() != nil {
		return nil
	}
	r.broker.mu.Lock()
	defer r.broker.mu.Unlock()
	r.cut(r.link.Err())
	return r.broken
}

// awaitChange gives up the broker's mutex until there may be something to take.
func (r *receiver) awaitChange(ctx context.Context) {
	now := time.Now()
	changed := r.queue.changed.next()
	var timeout <-chan time.Time
	if next := r.queue.advance(now); !next.IsZero() {
		timeout = time.After(next.Sub(now))
	}
	r.broker.mu.Unlock()
	defer r.broker.mu.Lock()
	select {
	case <-ctx.Done():
	case <-changed:
	case <-timeout:
	}
}

func (r *receiver) take(room transport.Room) []*transport.Delivery {
	q, now := r.queue, time.Now()
	q.advance(now)
	if r.silent || r.link.Err() != nil {
		return nil
	}
	limit := int(min(int64(room.Messages), q.waiting, maxTake))
	deliveries := make([]*transport.Delivery, 0, limit)
	for len(deliveries) < limit && room.Bytes > 0 {
		l := r.nextLane()
		if l == nil {
			break
		}
		k := l.session
		if k == nil {
			k = r.lock(l, now)
		} else if err := k.lease.Err(); err != nil {
			q.revoke(k, err)
			continue
		}
		l.withdraw()
		e := l.pop()
		q.waiting--
		q.offer(l)
		deliveries = append(deliveries, k.hold(e))
		room.Bytes -= e.message.Size()
	}
	return deliveries
}

// nextLane returns the lane with the oldest message that r may take, or nil.
func (r *receiver) nextLane() *lane {
	free := r.queue.free
	switch {
	case len(r.owned) > 0 && (len(free) == 0 || r.owned[0].Before(free[0])):
		return r.owned[0]
	case len(free) > 0:
		return free[0]
	}
	return nil
}

func (r *receiver) lock(l *lane, now time.Time) *lock {
	k := &lock{owner: r, lease: r.link}
	if d := r.broker.lockDuration; d > 0 {
		k.expiry = now.Add(d)
		k.lease = transport.NewExpiringLease(d, k.renew)
	}
	if r.ordered && l.key != "" {
		k.lane, l.session = l, k
	}
	k.place = r.queue.locks.PushBack(k)
	return k
}

func (k *lock) renew(ctx context.Context) (time.Duration, error) {
	t, q := k.owner.broker, k.owner.queue
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := k.owner.answer(ctx, false); err != nil {
		return 0, err
	}
	now := time.Now()
	q.advance(now)
	switch {
	case k.place == nil && k.unsettled > 0:
		return 0, transport.ErrLeaseLost
	case t.faults.Renew != nil:
		return 0, t.faults.Renew
	case k.place != nil:
		k.expiry = now.Add(t.lockDuration)
		q.locks.MoveToBack(k.place)
	}
	return t.lockDuration, nil
}

// answer waits, without the broker's mutex, until the broker would answer a call
// on this link. A call that writes a copy also waits while the broker is blocked.
func (r *receiver) answer(ctx context.Context, writes bool) error {
	t := r.broker
	for r.link.Err() == nil && ctx.Err() == nil && (r.silent || writes && t.faults.Blocked) {
		healed := t.healed.next()
		t.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-r.link.Context().Done():
		case <-healed:
		}
		t.mu.Lock()
	}
	if err := r.link.Err(); err != nil {
		return err
	}
	return ctx.Err()
}

func (r *receiver) Probe(ctx context.Context) (int64, error) {
	r.broker.mu.Lock()
	defer r.broker.mu.Unlock()
	if err := r.answer(ctx, false); err != nil {
		return 0, err
	}
	r.queue.advance(time.Now())
	return r.queue.waiting, nil
}

func (r *receiver) Close(context.Context) error {
	r.broker.mu.Lock()
	defer r.broker.mu.Unlock()
	r.cut(errors.New("memory: the receiver was closed"))
	return nil
}

func (r *receiver) cut(cause error) {
	if r.broken != nil {
		return
	}
	r.broken = cause
	r.link.Lose(cause)
	delete(r.broker.links, r)
	for place := r.queue.locks.Front(); place != nil; {
		k, _ := place.Value.(*lock)
		if place = place.Next(); k.owner == r {
			r.queue.revoke(k, cause)
		}
	}
}

// A receipt is one delivery of an entry, and a node in its lock's list.
type receipt struct {
	delivery   transport.Delivery
	entry      *entry
	lock       *lock
	prev, next *receipt
	settled    bool
}

func (r *receipt) Lease() *transport.Lease { return r.lock.lease }

func (k *lock) hold(e *entry) *transport.Delivery {
	r := &receipt{entry: e, lock: k, next: k.held}
	if k.held != nil {
		k.held.prev = r
	}
	k.held = r
	k.unsettled++
	r.delivery = transport.Delivery{Message: e.message, Receipt: r, Redelivered: e.redelivered, Mark: cloneMark(e.mark)}
	r.delivery.Message.Headers = slices.Clone(e.message.Headers)
	return &r.delivery
}

// forget takes the entry off the broker.
func (r *receipt) forget() {
	if r.prev == nil {
		r.lock.held = r.next
	} else {
		r.prev.next = r.next
	}
	if r.next != nil {
		r.next.prev = r.prev
	}
	r.prev, r.next = nil, nil
}

func cloneMark(m *transport.Mark) *transport.Mark {
	if m == nil {
		return nil
	}
	clone := *m
	clone.Runners = slices.Clone(m.Runners)
	return &clone
}
