package servicebus

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/settle/settle/transport"
)

var (
	errSettled    = fmt.Errorf("%w: the message is already settled", transport.ErrLeaseLost)
	errOutOfOrder = errors.New("servicebus: an earlier message with this key could not be settled")
)

// Settle overlaps the settlements of different keys, since each waits for the broker.
// Completions that wait for no other share one call to their link.
func (r *receiver) Settle(ctx context.Context, settlements []transport.Settlement) {
	keys := chains(len(settlements), func(i int) string {
		if !r.plan.Ordered {
			return ""
		}
		return settlements[i].Delivery.Message.Key
	})
	var tasks []func()
	together := map[*pump][]*transport.Settlement{}
	for _, chain := range keys {
		s := &settlements[chain[0]]
		c := receiptOf(s)
		p, plain := c.holder.(*pump)
		if plain && len(chain) == 1 && s.Action == transport.Complete && !r.ReceiveAndDelete && c.lease.Err() == nil && !c.settling.Swap(true) {
			together[p] = append(together[p], s)
		} else {
			tasks = append(tasks, func() { r.settleInOrder(ctx, settlements, chain) })
		}
	}
	for p, completions := range together {
		tasks = append(tasks, func() { r.completeTogether(ctx, p, completions) })
	}

	var all sync.WaitGroup
	for i, task := range tasks {
		if i == len(tasks)-1 {
			task()
		} else {
			all.Go(task)
		}
	}
	all.Wait()
}

func receiptOf(s *transport.Settlement) *receipt { return s.Delivery.Receipt.(*receipt) }

func (r *receiver) completeTogether(ctx context.Context, p *pump, settlements []*transport.Settlement) {
	receipts := make([]*receipt, len(settlements))
	for i, s := range settlements {
		receipts[i] = receiptOf(s)
	}
	for i, err := range p.completeAll(ctx, receipts...) {
		settlements[i].Err = r.disposed(receipts[i], err)
		r.dropIfLost(receipts[i], settlements[i].Err)
	}
}

func (r *receiver) settleInOrder(ctx context.Context, settlements []transport.Settlement, chain []int) {
	failed := false
	for _, i := range chain {
		s := &settlements[i]
		c := receiptOf(s)
		switch s.Err = c.lease.Err(); {
		case s.Err != nil:
		case c.settling.Load():
			s.Err = errSettled
			continue
		case failed && s.Action != transport.Release && s.Action != transport.Note:
			s.Err = errOutOfOrder
		default:
			s.Err = r.settle(ctx, c, s)
		}
		failed = failed || s.Err != nil
		r.dropIfLost(c, s.Err)
	}
}

func (r *receiver) dropIfLost(c *receipt, err error) {
	if errors.Is(err, transport.ErrLeaseLost) {
		c.lease.Lose(err)
		r.t.survived.add(c)
		r.forget(c)
	}
}

func (r *receiver) settle(ctx context.Context, c *receipt, s *transport.Settlement) error {
	switch {
	case s.Action == transport.Note:
		return r.note(ctx, c, s)
	case s.Action == transport.Retry && !r.traits.Retry:
		return errors.New("servicebus: this receiver cannot send retry copies")
	case s.Action == transport.Retry:
		if err := r.t.send(ctx, r.retries, r.t.retryCopy(c.entity, c.message, s.Copy)); err != nil {
			return err
		}
	}
	if c.settling.Swap(true) {
		return errSettled
	}

	var err error
	switch {
	case r.ReceiveAndDelete && s.Action == transport.DeadLetter:
		r.plan.Logger.Error("a message is dropped, since receive-and-delete has no dead-letter queue", "id", c.delivery.Message.ID, "reason", s.Copy.Record.Reason)
	case r.ReceiveAndDelete:
	case s.Action == transport.Release:
		err = c.holder.release(ctx, c, s.Mark)
	case s.Action == transport.DeadLetter:
		err = r.deadLetter(ctx, c, s.Copy)
	default:
		err = c.holder.complete(ctx, c)
	}
	return r.disposed(c, err)
}

// disposed takes the result of giving a message up, and returns that of its settlement.
func (r *receiver) disposed(c *receipt, err error) error {
	if err != nil {
		if !lockLost(err) {
			r.strand(c)
		}
		return lost(err, c.entity)
	}
	r.forget(c)
	return nil
}

// deadLetter remembers a refusal, since in a session the second try is on the next delivery.
func (r *receiver) deadLetter(ctx context.Context, c *receipt, letter *transport.Copy) error {
	const remembered = 1000
	subject := subjectOf(c)
	r.mu.Lock()
	refused := r.refused[subject]
	r.mu.Unlock()
	err := c.holder.dispose(ctx, c, deadLetter(c, letter, refused))
	if err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		if len(r.refused) >= remembered {
			clear(r.refused)
		}
		r.refused[subject] = true
	}
	return err
}

// lost reports that it is unknown whether a message is still held.
func lost(err error, e entity) error {
	if err = explain(err, rightListen, e); errors.Is(err, transport.ErrLeaseLost) {
		return err
	}
	return fmt.Errorf("%w: %w", transport.ErrLeaseLost, err)
}

func (r *receiver) note(ctx context.Context, c *receipt, s *transport.Settlement) error {
	if !r.traits.Marks {
		return errors.New("servicebus: this receiver cannot store marks")
	}
	c.noted.Store(s.Mark)
	if time.Until(s.Mark.Due) > 0 {
		c.holder.waits(c)
	}
	store := c.holder.marks()
	if store.add(entryFor(c, s.Mark)); s.Durable {
		return store.flush(ctx)
	}
	return nil
}
