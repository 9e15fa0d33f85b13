package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"slices"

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
		case s.Action == transport.DeadLetter && r.topology.DeadLetter.Reject:
			r.acks.complete(done...)
			done = done[:0]
			if err := r.acks.withdraw(&c.slot, func(tag uint64) error { return r.channel.Reject(tag, false) }); err != nil {
				r.fail(err)
			}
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
		switch original := &receiptOf(s).envelope; {
		case action == transport.Retry:
			batch = append(batch, r.topology.retryCopy(original, s.Copy))
		case r.topology.DeadLetter.Reject:
			s.Err = nil
			continue
		default:
			batch = append(batch, publication{route: r.dead, Publishing: r.topology.deadCopy(original, &s.Delivery.Message, s.Copy, r.conn.headerRoom())})
		}
		owners = append(owners, s)
	}
	if len(batch) > 0 {
		for i, err := range r.publish(ctx, batch) {
			owners[i].Err = wrap(err)
		}
	}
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
