package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/transport"
)

const (
	pageLetters = 1024
	pageBytes   = 4 << 20
	// A hand is kept small because the broker searches all of it for each single ack.
	handLetters = 2 * pageLetters
	handBytes   = 8 * pageBytes

	// A queue that sends nothing is asked every quietAfter whether it has more. It
	// counts as read after emptyAfter if it says no, and as stuck after stuckAfter.
	quietAfter = 100 * time.Millisecond
	emptyAfter = 5 * time.Second
	stuckAfter = time.Minute
)

// A reader goes through a queue on a connection of its own. AMQP cannot peek, so it
// holds every message that it passes, in hands of bounded size that are each a
// channel, and at the end closes them in order.
type reader struct {
	transport *Transport
	queue     string
	classic   bool
	conn      *connection
	inbox     *inbox
	broken    context.Context
	fail      context.CancelCauseFunc

	left     int  // of the messages that were there at the start
	handSize int  // of the next hand
	taken    int  // from the last hand, and not removed
	returned bool // the last one taken had been returned to a quorum queue before

	mu     sync.Mutex // lets other goroutines count what it holds
	hands  []*feed
	passed int // held by all but the last hand
}

func (r *reader) hand() *feed { return r.hands[len(r.hands)-1] }

// due is how many more messages the last hand may yield.
func (r *reader) due() int {
	if len(r.hands) == 0 {
		return 0
	}
	return r.hand().current.Load().prefetch - r.taken
}

// held counts the messages that the broker no longer shows as waiting.
func (r *reader) held() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.hands) == 0 {
		return 0
	}
	return r.passed + r.hand().acks.tally(0).held
}

func (r *reader) addHand(ctx context.Context, most int) error {
	size := r.inbox.fitting(min(r.handSize, most))
	r.handSize = min(4*r.handSize, handLetters)
	h := &feed{conn: r.conn, queue: r.queue, inbox: r.inbox, prepare: func(*receipt) {}, fail: r.fail}
	_, err := await(ctx, r.conn, func() (struct{}, error) {
		if err := h.open(); err != nil {
			return struct{}{}, err
		}
		const week = 7 * 24 * time.Hour // a redrive at a low rate outlasts the broker's own timeout
		return struct{}{}, h.subscribe(size, amqp.Table{argConsumerTimeout: week.Milliseconds()})
	})
	if errors.Is(err, amqp.ErrChannelMax) || refusedWith(err, amqp.NotAllowed) {
		return fmt.Errorf("%w: the connection has as many channels as channel_max allows", deadletter.ErrPartial)
	} else if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.hands) > 0 {
		r.passed += r.hand().acks.abandon()
	}
	r.hands, r.taken = append(r.hands, h), 0
	return nil
}

func (r *reader) count(ctx context.Context) (amqp.Queue, error) {
	return inControl(ctx, r.transport, func(s *session) (amqp.Queue, error) { return s.count(r.queue) })
}

// page gives the next messages, or none at the end.
func (r *reader) page(ctx context.Context) ([]*receipt, error) {
	if r.left == 0 {
		return nil, nil
	}
	if r.due() == 0 {
		if err := r.addHand(ctx, r.left); err != nil {
			return nil, err
		}
	}
	page, err := r.take(ctx, min(r.due(), r.left, pageLetters), emptyAfter)
	if r.left -= len(page); err == nil && len(page) == 0 {
		err = fmt.Errorf("%w: %d letters expired or were taken by another reader", deadletter.ErrPartial, r.left)
	}
	return page, err
}

// take waits for n messages, a page of bytes, or a queue that stays empty for patience.
func (r *reader) take(ctx context.Context, n int, patience time.Duration) (page []*receipt, _ error) {
	room := transport.Room{Messages: n, Bytes: pageBytes}
	var emptySince time.Time
	heard, received := time.Now(), r.conn.socket.received.Load()
	for {
		before := len(page)
		page = r.inbox.take(page, room)
		for _, c := range page[before:] {
			room.Messages, room.Bytes = room.Messages-1, room.Bytes-c.size
			r.taken++
			r.returned = !r.classic && c.deliveries() > 0
		}
		if room.Messages == 0 || room.Bytes <= 0 {
			return page, nil
		}
		select {
		case <-r.inbox.arrived:
		case <-r.broken.Done():
			return nil, context.Cause(r.broken)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(quietAfter):
			if len(page) > 0 {
				return page, nil
			}
			const heartbeats = 64 // bytes
			switch q, err := r.count(ctx); {
			case err != nil:
				return nil, err
			case r.inbox.len() > 0 || r.conn.socket.received.Load()-received > heartbeats:
				// A large message has left the queue long before all of it is here.
				heard, received, emptySince = time.Now(), r.conn.socket.received.Load(), time.Time{}
			case q.Messages == 0 && emptySince.IsZero():
				emptySince = time.Now()
			case q.Messages == 0 && time.Since(emptySince) > patience:
				return nil, nil
			case time.Since(heard) > stuckAfter:
				return nil, fmt.Errorf("the queue has sent nothing for %v; it may have a single active consumer", stuckAfter)
			}
		}
	}
}

// deliveries is how often a quorum queue has handed the message out before.
func (c *receipt) deliveries() int64 {
	if n, _ := c.Headers[headerDeliveryCount].(int64); c.delivery.Redelivered {
		return n
	}
	return 0
}

// remove acknowledges messages of the last page.
func (r *reader) remove(ctx context.Context, receipts []*receipt) error {
	h := r.hand()
	slots := make([]*slot, len(receipts))
	for i, c := range receipts {
		slots[i] = &c.slot
	}
	r.taken -= len(slots)
	_, err := await(ctx, r.conn, func() (struct{}, error) {
		h.acks.complete(slots...)
		h.acks.flush(true)
		return struct{}{}, nil
	})
	if err == nil && h.channel.IsClosed() {
		<-r.broken.Done()
		return context.Cause(r.broken)
	}
	return err
}

// release frees the content of a page, whose slots its hand still refers to.
func release(page []*receipt) {
	for _, c := range page {
		c.forget()
	}
}

// fillHand takes the rest of what the last hand is due, and reports whether the queue has more.
func (r *reader) fillHand(ctx context.Context) (more bool, _ error) {
	for r.due() > 0 {
		if r.inbox.len() == 0 {
			if q, err := r.count(ctx); err != nil || q.Messages == 0 && r.inbox.len() == 0 {
				return false, err
			}
		}
		page, err := r.take(ctx, r.due(), 0)
		if release(page); err != nil || len(page) == 0 {
			return false, err
		}
	}
	q, err := r.count(ctx)
	return q.Messages > 0, err
}

// mustGoOn reports whether stopping here would reorder the queue. A quorum queue
// puts returned messages behind those returned earlier, so all of those have to be
// taken and returned together.
func (r *reader) mustGoOn(ctx context.Context) bool {
	if len(r.hands) == 0 {
		return false
	}
	more, err := r.fillHand(ctx)
	return err == nil && more && r.returned
}

// finish puts back what was not removed, as it was, and hangs up.
func (r *reader) finish(ctx context.Context) {
	defer context.AfterFunc(ctx, r.conn.cut)()
	defer r.transport.hangUp(ctx, r.conn)
	for r.mustGoOn(ctx) {
		if r.addHand(ctx, math.MaxInt) != nil {
			break
		}
	}
	r.inbox.discard()
	if len(r.hands) == 0 {
		return
	}
	// This sees its acks to the queue, and keeps it from taking what the others return.
	if last := r.hand(); last.cancel(last.current.Load()) != nil {
		return
	}
	for i, h := range r.hands {
		before, err := r.count(ctx)
		counted := !r.classic && (i < len(r.hands)-1 || h.acks.tally(0).held > 0)
		if h.channel.Close() != nil || err != nil {
			return
		}
		// The queue hears of a closed channel only after the client does.
		if counted && before.Consumers > 0 {
			poll(ctx, time.Second, func() bool {
				after, err := r.count(ctx)
				return err != nil || after.Consumers < before.Consumers
			})
		}
	}
}
