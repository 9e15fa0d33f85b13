package kafka

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

var (
	errSettled    = errors.New("kafka: the delivery is settled already")
	errNoMarkRoom = errors.New("the commit metadata has no room for another mark until running handlers finish")
)

func (r *receiver) Settle(ctx context.Context, settlements []transport.Settlement) {
	var copies map[string][]*transport.Settlement
	var checked *transport.Lease
	var lost error
	for i := range settlements {
		s := &settlements[i]
		if lease := s.Delivery.Receipt.Lease(); lease != checked {
			checked, lost = lease, lease.Err()
		}
		if s.Err = lost; lost == nil && (s.Action == transport.Retry || s.Action == transport.DeadLetter) {
			if copies == nil {
				copies = map[string][]*transport.Settlement{}
			}
			name := r.destination(s)
			copies[name] = append(copies[name], s)
		}
	}
	if copies != nil {
		var sending sync.WaitGroup
		for name, some := range copies {
			sending.Go(func() {
				if tooLarge := r.sendCopies(ctx, name, some); len(tooLarge) > 0 {
					r.sendOverflow(ctx, tooLarge)
				}
			})
		}
		sending.Wait()
	}
	if durable := r.apply(settlements); len(durable) > 0 {
		r.secure(ctx, settlements, durable)
	}
}

func (r *receiver) destination(s *transport.Settlement) string {
	if s.Action == transport.DeadLetter {
		return r.layout.DeadLetterTopic
	}
	return r.layout.tierTopic(transport.TierFor(time.Until(s.Copy.Due)))
}

// sendCopies writes copies to one topic. Dead letters that are too large for it go
// again with less and less of the failure record, and never with less of the message.
// It returns those that still do not fit.
func (r *receiver) sendCopies(ctx context.Context, topic string, settlements []*transport.Settlement) []*transport.Settlement {
	for _, budget := range []int{headroom / 2, 2048, 768, 256, 96, 32, 0} {
		var sent, tooLarge []*transport.Settlement
		var records []*kgo.Record
		for _, s := range settlements {
			var record *kgo.Record
			c := s.Delivery.Receipt.(*receipt)
			if record, s.Err = c.copy(copyHeaders(s, budget)); s.Err == nil {
				if budget > 0 {
					record.Headers = append(record.Headers, r.ownerFor(c).header())
				}
				sent, records = append(sent, s), append(records, record)
			}
		}
		for i, err := range r.transport.producer.send(ctx, topic, records) {
			sent[i].Err = r.transport.failed("write a copy", err)
			if isTooLarge(err) && sent[i].Action == transport.DeadLetter {
				tooLarge = append(tooLarge, sent[i])
			}
		}
		if settlements = tooLarge; len(settlements) == 0 {
			break
		}
	}
	return settlements
}

// ownerFor keeps the owner of a misplaced record, so that no redrive gives it to this consumer.
func (r *receiver) ownerFor(c *receipt) owner {
	if c.partition.delay > 0 {
		return cmp.Or(ownerOf(c.headers), r.layout.owner())
	}
	return r.layout.owner()
}

func copyHeaders(s *transport.Settlement, budget int) handler.Headers {
	if s.Action == transport.Retry {
		return slices.Concat(s.Copy.Trace, s.Copy.Stamp)
	}
	headers := s.Copy.Record.Headers(&s.Delivery.Message, budget)
	if headers.Size()+s.Copy.Trace.Size() > budget {
		return headers
	}
	return slices.Concat(s.Copy.Trace, headers)
}

// apply tells the trackers, and returns the partitions that must be committed at once.
func (r *receiver) apply(settlements []transport.Settlement) (durable []*partition) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range settlements {
		s := &settlements[i]
		if s.Err != nil {
			continue
		}
		c := s.Delivery.Receipt.(*receipt)
		p := c.partition
		if p.draining {
			if s.Err = p.lease.Err(); s.Err != nil {
				continue
			}
		}
		if c.state != held {
			s.Err = errSettled
			continue
		}
		switch s.Action {
		case transport.Note:
			c.mark = cmp.Or(s.Mark, c.mark)
		case transport.Release:
			c.mark, c.state = cmp.Or(s.Mark, c.mark), released
			r.charge(c, -1)
		default:
			p.finish(&c.entry)
			r.charge(c, -1)
		}
		p.version++
		if s.Durable && !slices.Contains(durable, p) {
			durable = append(durable, p)
		}
	}
	if r.alarm.onSettle {
		r.alarm.ring(stirred)
	}
	return durable
}

// secure waits for the commit that makes durable settlements so.
func (r *receiver) secure(ctx context.Context, settlements []transport.Settlement, partitions []*partition) {
	err := r.store(ctx, partitions)
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range settlements {
		s := &settlements[i]
		if !s.Durable || s.Err != nil {
			continue
		}
		switch p := s.Delivery.Receipt.(*receipt).partition; {
		case err != nil && s.Action != transport.Note: // it is no longer held, and may not be settled either
			s.Err = r.transport.failed("commit", transport.LeaseLost(err))
		case err != nil:
			s.Err = r.transport.failed("store a mark", err)
		case s.Action == transport.Note && p.unstored:
			s.Err = r.transport.failed("store a mark", errNoMarkRoom)
		}
	}
}
