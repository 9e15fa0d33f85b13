package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

var errNoMarks = errors.New("rabbitmq: there is no stream for marks")

func receiptOf(s *transport.Settlement) *receipt { return s.Delivery.Receipt.(*receipt) }

func (r *receiver) Settle(ctx context.Context, settlements []transport.Settlement) {
	if err := r.lease.Err(); err != nil {
		for i := range settlements {
			settlements[i].Err = err
		}
		return
	}
	// Copies come first, so that no later message of a key is acknowledged before them.
	r.copyAll(ctx, settlements, transport.Retry)
	r.copyAll(ctx, settlements, transport.DeadLetter)

	var buffer [maxAckBatch]*slot
	done, durable := buffer[:0], false
	var unsettledKeys map[string]error
	for i := range settlements {
		s := &settlements[i]
		c := receiptOf(s)
		if s.Action != transport.Retry && s.Action != transport.DeadLetter {
			s.Err = nil
		}
		durable = durable || s.Durable
		switch key := s.Delivery.Message.Key; {
		case s.Action == transport.Note || s.Action == transport.Release:
			s.Err = r.note(c, s)
		case s.Err != nil && key != "":
			if unsettledKeys == nil {
				unsettledKeys = make(map[string]error)
			}
			unsettledKeys[key] = s.Err
		case s.Err != nil:
		case unsettledKeys[key] != nil:
			s.Err = fmt.Errorf("an earlier message with its key is unsettled: %w", unsettledKeys[key])
		case s.Action == transport.DeadLetter && c.reject:
			r.acks.complete(done...)
			done = done[:0]
			r.acks.withdraw(&c.slot, r.reject)
			r.marks.clear(c)
		default:
			done = append(done, &c.slot)
			r.marks.clear(c)
		}
	}
	if len(done) > 0 {
		r.acks.complete(done...)
	}
	if durable && r.marks != nil {
		r.storeMarks(ctx, settlements)
	}
	r.reportLoss(settlements)
}

func (r *receiver) reject(tag uint64) {
	if err := r.channel.Reject(tag, false); err != nil {
		r.fail(err)
	}
}

// reportLoss fails every settlement if the channel closed while they were made.
func (r *receiver) reportLoss(settlements []transport.Settlement) {
	if !r.channel.IsClosed() && r.lease.Err() == nil {
		return
	}
	<-r.lease.Context().Done() // the feed is about to give the cause
	for i := range settlements {
		settlements[i].Err = r.lease.Err()
	}
}

// note leaves the message held, even on Release: closing the channel is the only
// way to return messages that keeps their order.
func (r *receiver) note(c *receipt, s *transport.Settlement) error {
	switch {
	case r.marks == nil && s.Action == transport.Note:
		return errNoMarks
	case s.Mark != nil && r.marks != nil:
		r.marks.set(c, s.Mark)
	case s.Durable:
		r.marks.clear(c)
	}
	return nil
}

func (r *receiver) storeMarks(ctx context.Context, settlements []transport.Settlement) {
	r.acks.flush(true)
	err := wrap(r.marks.store(ctx))
	for i := range settlements {
		// The mark of a message that is gone does no harm, so only the others can fail.
		if s := &settlements[i]; s.Durable && s.Err == nil && (s.Action == transport.Note || s.Action == transport.Release) {
			s.Err = err
		}
	}
}

// copyAll stores the copies for one action, and sets Err. The two kinds travel
// apart because a missing exchange fails all that shares its channel.
func (r *receiver) copyAll(ctx context.Context, settlements []transport.Settlement, action transport.Action) {
	var batch []publication
	var owners []*transport.Settlement
	for i := range settlements {
		s := &settlements[i]
		if s.Action != action {
			continue
		}
		c, m := receiptOf(s), &s.Delivery.Message
		if action == transport.Retry {
			batch, owners = append(batch, r.topology.retryCopy(&c.envelope, s.Copy)), append(owners, s)
			continue
		}
		var to route
		if to, c.reject = r.deadRoute(&c.envelope, m); c.reject {
			s.Err = nil
			continue
		}
		batch, owners = append(batch, publication{route: to, Publishing: r.topology.deadCopy(&c.envelope, m, s.Copy, r.conn.headerRoom())}), append(owners, s)
	}
	if len(batch) == 0 {
		return
	}
	for i, err := range r.publish(ctx, batch) {
		if action == transport.DeadLetter && r.topology.DeadLetter.Reject && errors.Is(err, transport.ErrNotFound) {
			// The first key leads nowhere, so the queue has one of its own that cannot be seen.
			receiptOf(owners[i]).reject, err = true, nil
		}
		owners[i].Err = wrap(err)
	}
}

// deadRoute says where a dead letter is published, or that it is rejected instead.
// A retry or redrive arrives with the queue's name for its key, so a broker that
// routes rejections by the message's key would find no binding, and delete it.
func (r *receiver) deadRoute(e *envelope, m *handler.Message) (to route, reject bool) {
	exchange, keyed := r.topology.rejectsByMessageKey(r.args)
	if keyed && e.Headers[stamp.Origin] != nil && e.from == (route{key: r.queue}) && m.Origin.RoutingKey != r.queue {
		return route{exchange, m.Origin.RoutingKey}, false
	}
	return r.dead, r.topology.DeadLetter.Reject
}

// publish sends to side entities, and creates them again if they have been deleted.
func (r *receiver) publish(ctx context.Context, batch []publication) []error {
	if alarm := r.transport.alarm(); alarm != nil {
		return slices.Repeat([]error{alarm}, len(batch))
	}
	r.copying.Add(1)
	defer r.copying.Add(-1)
	errs := r.transport.send(ctx, batch)

	var again []publication
	var at []int
	for i, err := range errs {
		if errors.Is(err, transport.ErrNotFound) {
			again, at = append(again, batch[i]), append(at, i)
		}
	}
	if len(again) > 0 && r.transport.config.Provision != transport.ProvisionNone && r.repair(ctx) == nil {
		for i, err := range r.transport.send(ctx, again) {
			errs[at[i]] = err
		}
	}
	return errs
}

func (r *receiver) repair(ctx context.Context) error {
	_, err := inControl(ctx, r.transport, func(s *session) (setup, error) { return r.setUp(s, r.history.load()) })
	return err
}
