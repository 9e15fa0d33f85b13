package servicebus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"sync"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus/internal/tap"
)

const (
	maxPeek = 250
	// endOfEntity is past every message.
	endOfEntity = math.MaxInt64
	// farAhead is past every message of an entity without partitions. Azure reads the
	// bits above it as a partition's number, so a mere probe leaves them clear.
	farAhead = 1<<48 - 1
)

// A peeker is a plain or a session receiver.
type peeker interface {
	PeekMessages(context.Context, int, *azservicebus.PeekMessagesOptions) ([]*azservicebus.ReceivedMessage, error)
}

// A pager returns up to n messages from a sequence number on. Only an empty page means
// that there are no more. The messages must never be settled: the SDK would panic.
type pager func(ctx context.Context, from int64, n int) ([]*azservicebus.ReceivedMessage, error)

func peekOn(ctx context.Context, link peeker, from int64, n int) ([]*azservicebus.ReceivedMessage, error) {
	return guarded(func() ([]*azservicebus.ReceivedMessage, error) {
		return link.PeekMessages(ctx, n, &azservicebus.PeekMessagesOptions{FromSequenceNumber: &from})
	})
}

// ping makes a round trip that locks no message.
func ping(ctx context.Context, link peeker) error {
	_, err := peekOn(ctx, link, farAhead, 1)
	return err
}

func (t *Transport) peek(ctx context.Context, e entity, from int64, n int) (page []*azservicebus.ReceivedMessage, err error) {
	err = t.readers.use(ctx, e, func(ctx context.Context, link *azservicebus.Receiver) (err error) {
		page, err = peekOn(ctx, link, from, n)
		return err
	})
	return page, err
}

func (t *Transport) pagerOf(e entity) pager {
	return func(ctx context.Context, from int64, n int) ([]*azservicebus.ReceivedMessage, error) {
		return t.peek(ctx, e, from, n)
	}
}

// last returns the highest sequence number, or -1, in a few dozen peeks however many messages there are.
func (p pager) last(ctx context.Context) (int64, error) {
	low, high := int64(-1), int64(endOfEntity) // low is a message's, and none has high or more
	for step := int64(1); low < high-1; step = min(step, endOfEntity/16) * 16 {
		at := low + min(step, (high-1-low)/2+(high-1-low)%2)
		if low < 0 {
			at = 0
		}
		page, err := p(ctx, at, 1)
		if err != nil {
			return 0, err
		}
		if len(page) == 0 {
			high = at
		} else {
			low = max(value(page[0].SequenceNumber), at)
		}
	}
	return low, nil
}

// between yields the messages numbered from one to another, inclusive.
func (p pager) between(ctx context.Context, from, last int64) iter.Seq2[*azservicebus.ReceivedMessage, error] {
	return func(yield func(*azservicebus.ReceivedMessage, error) bool) {
		for from <= last {
			page, err := p(ctx, from, maxPeek)
			if err != nil {
				yield(nil, err)
			}
			if len(page) == 0 {
				return
			}
			for _, m := range page {
				if from = max(value(m.SequenceNumber), from) + 1; from-1 > last || !yield(m, nil) {
					return
				}
			}
		}
	}
}

// present yields the messages that are there when it starts.
func (p pager) present(ctx context.Context) iter.Seq2[*azservicebus.ReceivedMessage, error] {
	return func(yield func(*azservicebus.ReceivedMessage, error) bool) {
		last, err := p.last(ctx)
		if err != nil {
			yield(nil, err)
			return
		}
		p.between(ctx, 0, last)(yield)
	}
}

// listing is like present, but if there is a second page it looks for the end while the
// caller has the first. So it may also yield what arrives in its first few dozen round trips.
func (p pager) listing(ctx context.Context) iter.Seq2[*azservicebus.ReceivedMessage, error] {
	return func(yield func(*azservicebus.ReceivedMessage, error) bool) {
		var next int64
		var more []*azservicebus.ReceivedMessage
		first, err := p(ctx, 0, maxPeek)
		if len(first) > 0 {
			next = value(first[len(first)-1].SequenceNumber) + 1
			more, err = p(ctx, next, 1)
		}
		if err != nil {
			yield(nil, err)
			return
		}

		ctx, cancel := context.WithCancel(ctx)
		var search sync.WaitGroup
		defer search.Wait()
		defer cancel()
		last := int64(-1)
		if len(more) > 0 {
			search.Go(func() { last, err = p.last(ctx) })
		}
		for _, m := range first {
			if !yield(m, nil) {
				return
			}
		}
		if search.Wait(); err != nil {
			yield(nil, err)
			return
		}
		p.between(ctx, next, last)(yield)
	}
}

// Peek yields the messages of a source, and then of its retry queue, without locking
// them. Among them are those that workers hold, and a queue's scheduled ones.
//
// The SDK can peek at a session only by locking it, so on an entity with sessions each is
// locked in turn, and those that a worker has are counted in an error at the end.
func (t *Transport) Peek(ctx context.Context, source transport.Source) iter.Seq2[*handler.Message, error] {
	return func(yield func(*handler.Message, error) bool) {
		l, err := t.layoutOf(source)
		if err != nil {
			yield(nil, err)
			return
		}
		entities := []entity{l.source}
		if l.hasRetryQueue() {
			entities = append(entities, l.retries)
		}
		for _, e := range entities {
			for m, err := range t.waiting(ctx, e) {
				switch {
				case e != l.source && unusable(err):
					return
				case err != nil:
					yield(nil, err)
					return
				case !yield(t.peeked(e, m), nil):
					return
				}
			}
		}
	}
}

// peeked maps a message as its handler would see it.
func (t *Transport) peeked(e entity, from *azservicebus.ReceivedMessage) *handler.Message {
	m, _ := t.read(e, from)
	state, _ := stamp.Read(m.Headers)
	stamp.Restore(&m)
	m.Attempt, m.Headers = state.Attempts+1, stamp.Strip(m.Headers)
	return &m
}

func (t *Transport) waiting(ctx context.Context, e entity) iter.Seq2[*azservicebus.ReceivedMessage, error] {
	if _, err := t.peek(ctx, e, farAhead, 1); !notAllowed(err) {
		return t.pagerOf(e).present(ctx)
	}
	return func(yield func(*azservicebus.ReceivedMessage, error) bool) {
		conn, err := t.connect(tap.Hooks{})
		if err == nil {
			defer conn.close(ctx)
			err = peekSessions(ctx, conn.client, e, func(m *azservicebus.ReceivedMessage) bool { return yield(m, nil) })
		}
		if err != nil && !errors.Is(err, errStopped) {
			yield(nil, explain(err, rightListen, e))
		}
	}
}

var errStopped = errors.New("the caller wants no more")

func peekSessions(ctx context.Context, client *azservicebus.Client, e entity, yield func(*azservicebus.ReceivedMessage) bool) error {
	ids := client.NewListSessionsForQueuePager(e.name, nil)
	if e.subscription != "" {
		ids = client.NewListSessionsForSubscriptionPager(e.name, e.subscription, nil)
	}
	busy := 0
	for ids.More() {
		page, err := ids.NextPage(ctx)
		if err != nil {
			return err
		}
		for _, id := range page.Sessions {
			if err := peekSession(ctx, client, e, id, yield); sessionTaken(err) {
				busy++
			} else if err != nil {
				return err
			}
		}
	}
	if busy > 0 {
		return fmt.Errorf("the listing is partial, since workers hold %d of the sessions", busy)
	}
	return nil
}

func peekSession(ctx context.Context, client *azservicebus.Client, e entity, id string, yield func(*azservicebus.ReceivedMessage) bool) error {
	var link *azservicebus.SessionReceiver
	unlock := func() {
		if link != nil {
			_ = link.Close(ctx)
			link = nil
		}
	}
	defer unlock()
	page := pager(func(ctx context.Context, from int64, n int) (_ []*azservicebus.ReceivedMessage, err error) {
		if link == nil {
			if link, err = e.accept(ctx, client, id); err != nil {
				return nil, err
			}
		}
		return peekOn(ctx, link, from, n)
	})
	for m, err := range page.present(ctx) {
		if err != nil {
			return err
		}
		unlock() // so that a slow reader keeps no worker out
		// The SDK does not say which session it means.
		if value(m.SessionID) == id && !yield(m) {
			return errStopped
		}
	}
	return nil
}

// ErrGone is returned by [Transport.Inspect] when its message is no longer there.
var ErrGone = errors.New("the message is gone")

// Inspect runs h on one message without locking or removing it, and again, with the
// policy's delays, while h fails with an error that a worker would retry. A sequence
// number of 0 means the first message. The source must not have sessions.
//
// The message is looked up before each try, and if a consumer has taken it the error
// is [ErrGone]. Its number is returned whatever the outcome, so that a caller can
// store it and look again later.
//
// This is for inspection, not for consuming: every process that looks sees the same
// message, while a worker may be handling it too, and it stays after h succeeds.
func (t *Transport) Inspect(ctx context.Context, source transport.Source, sequence int64, policy retry.Policy, h handler.Handler) (int64, error) {
	l, err := t.layoutOf(source)
	if err = errors.Join(err, policy.Validate()); err != nil {
		return sequence, err
	}
	for attempt := 1; ; attempt++ {
		page, err := t.peek(ctx, l.source, sequence, 1)
		if err != nil {
			return sequence, err
		}
		// In place of a message that is gone, the broker returns the next.
		if len(page) == 0 || sequence != 0 && value(page[0].SequenceNumber) != sequence {
			return sequence, fmt.Errorf("servicebus: %s: number %d: %w", l.source, sequence, ErrGone)
		}
		sequence = value(page[0].SequenceNumber)
		m := t.peeked(l.source, page[0])
		m.Attempt = attempt
		if err = h.Handle(ctx, m); err == nil {
			return sequence, nil
		}
		outcome := handler.OutcomeOf(err)
		if outcome.Kind == handler.KindPermanent || outcome.Kind == handler.KindDiscard || attempt >= policy.WithDefaults().MaxAttempts {
			return sequence, err
		}
		if !timing.Sleep(ctx, max(policy.Delay(attempt), outcome.Delay)) {
			return sequence, errors.Join(ctx.Err(), err)
		}
	}
}
