package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

// A receiver is one channel, which is also its one lease.
type receiver struct {
	feed
	transport *Transport
	topology  *topology
	plan      transport.Plan
	history   *history
	lease     *transport.Lease
	traits    transport.Traits
	args      arguments // of the queue
	dead      route
	marks     *marks // nil without Traits.Marks
	rescuer   *rescuer

	active   bell           // rung when messages are delivered
	tuning   sync.WaitGroup // the goroutine that has the use of the feed
	draining sync.WaitGroup
	copying  atomic.Int32 // batches that wait for confirms
	choked   atomic.Bool  // the socket was held unread for long enough to be dropped
	renewing atomic.Bool  // another link of this process is about to get its messages
	closing  sync.Once
}

// errRenew ends a link in good order, for another to take its place.
var errRenew = errors.New("the channel is being replaced")

func (r *receiver) Traits() transport.Traits { return r.traits }

func (r *receiver) prepare(c *receipt) {
	c.lease = r.lease
	c.ownDeath = r.topology.isRetryQueue(c.lastDeath().Queue)
	c.delivery.Message = c.message()
	if c.Headers[headerUndecodable] != nil {
		c.delivery.Unreadable = errUndecodable
	}
	r.rescuer.consider(c)
	if c.Expiration != "" {
		// The broker does not say how much is left, so this errs on the late side.
		if ms, _ := strconv.ParseInt(c.Expiration, 10, 40); ms > 0 {
			c.delivery.Message.ExpiresAt = c.received.Add(time.Duration(ms) * time.Millisecond)
		}
	}
}

var timeoutUsed = regexp.MustCompile(`Timeout value used: (\d+) ms`)

func (r *receiver) fail(cause error) {
	if used := timeoutUsed.FindStringSubmatch(cause.Error()); used != nil {
		timeout, _ := time.ParseDuration(used[1] + "ms")
		r.history.update(func(h *facts) { h.consumerTimeout = timeout })
		cause = fmt.Errorf("a message was held for longer than the broker's consumer_timeout of %v", timeout)
	}
	if errors.Is(cause, errCancelled) { // it may come back with other arguments
		r.history.update(func(h *facts) { h.opened, h.args, h.sharing = false, nil, sharingUnknown })
	}
	r.lease.Lose(fmt.Errorf("rabbitmq: queue %q: %w", r.queue, cause))
}

func (r *receiver) Receive(ctx context.Context, sink transport.Sink) error {
	intake, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer context.AfterFunc(r.lease.Context(), func() { stop(r.lease.Err()) })()

	var watching sync.WaitGroup
	watching.Go(func() { stop(r.watch(intake, sink)) })
	// This may be waiting for the broker when intake stops, so it is Close that waits for it.
	r.tuning.Go(func() {
		if err := r.supply(intake, sink); err != nil {
			stop(wrap(err))
		}
		if <-intake.Done(); ctx.Err() != nil && r.current.Load() != nil {
			r.stopIntake()
		}
	})
	r.forward(intake, sink)
	watching.Wait()
	r.inbox.discard()

	switch cause := context.Cause(intake); {
	case ctx.Err() != nil:
	case errors.Is(cause, errRenew):
		r.drain(ctx, sink)
	default:
		r.lease.Lose(cause)
		return r.lease.Err()
	}
	return nil
}

// supply subscribes once the worker has room, unless Open has, and adapts the prefetch.
func (r *receiver) supply(ctx context.Context, sink transport.Sink) error {
	if r.current.Load() == nil {
		if _, err := sink.Room(ctx); err != nil {
			return err
		}
		if err := r.subscribe(r.firstPrefetch(), nil); err != nil {
			return err
		}
	}
	if r.topology.Prefetch > 0 || r.history.load().sharing == singleActive {
		return nil
	}
	return r.tune(ctx, sink)
}

func (r *receiver) forward(ctx context.Context, sink transport.Sink) {
	var taken []*receipt
	var deliveries []*transport.Delivery
	for r.inbox.len() > 0 || r.inbox.arrived.wait(ctx) {
		room, err := sink.Room(ctx)
		if err != nil || ctx.Err() != nil {
			return
		}
		if taken = r.inbox.take(taken[:0], room); len(taken) == 0 {
			continue
		}
		if slices.ContainsFunc(taken, r.rescuer.covers) {
			r.rescuer.store(ctx) // before a handler can kill the process
		}
		if r.marks != nil {
			if err := r.marks.recall(ctx, taken); ctx.Err() != nil {
				return
			} else if err != nil {
				r.plan.Logger.Warn("marks cannot be read, so redelivered messages start afresh", "error", err)
			}
		}
		for _, c := range taken {
			deliveries = append(deliveries, &c.delivery)
		}
		sink.Deliver(deliveries...)
		clear(taken)
		clear(deliveries)
		deliveries = deliveries[:0]
		r.active.ring()
	}
}

// watch reports an alarm that holds up copies, and returns errRenew shortly before
// the broker's consumer timeout would cut handlers short.
func (r *receiver) watch(ctx context.Context, sink transport.Sink) error {
	// The broker drops a connection that it cannot write to for 30 seconds.
	const chokeAfter = 15 * time.Second
	timeout := cmp.Or(r.consumerTimeout(), defaultConsumerTimeout)
	renewAfter := timeout - min(timeout/10+r.plan.Timeout, timeout/2)

	var reported error
	lastTag, lastRead := uint64(0), time.Now()
	for timing.Sleep(ctx, min(time.Second, timeout/20)) {
		t := r.acks.tally(0)
		if !t.oldest.IsZero() && time.Since(t.oldest) > renewAfter {
			return errRenew
		}
		if t.lastTag != lastTag || !r.conn.socket.readsHeld() {
			lastTag, lastRead = t.lastTag, time.Now()
		} else if time.Since(lastRead) > chokeAfter && r.topology.Prefetch == 0 && r.inbox.fitting(r.window()) < t.held {
			r.choked.Store(true)
			return errRenew
		}
		alarm := r.transport.alarm()
		if r.copying.Load() == 0 {
			alarm = nil
		}
		if (alarm == nil) != (reported == nil) {
			sink.Report(wrap(alarm))
			reported = alarm
		}
	}
	if reported != nil {
		sink.Report(nil)
	}
	return nil
}

// consumerTimeout is 0 if it is not known.
func (r *receiver) consumerTimeout() time.Duration {
	return cmp.Or(r.history.load().consumerTimeout, r.topology.ConsumerTimeout)
}

// drain lets running handlers finish. If ctx ends meanwhile, the worker's own
// drain takes over, and must not find them cancelled.
func (r *receiver) drain(ctx context.Context, sink transport.Sink) {
	r.renewing.Store(true)
	drained := newBell()
	r.draining.Go(func() {
		defer drained.ring()
		limit := r.lease.Context()
		// On a mere guess no handler is cut short: the broker may allow it longer.
		if timeout, oldest := r.consumerTimeout(), r.acks.tally(0).oldest; timeout > 0 && !oldest.IsZero() {
			var cancel context.CancelFunc
			limit, cancel = context.WithDeadline(limit, oldest.Add(timeout))
			defer cancel()
		}
		sink.Drain(limit, r.lease)
	})
	drained.wait(ctx)
}

func (r *receiver) Probe(ctx context.Context) (int64, error) {
	if err := r.lease.Err(); err != nil {
		return 0, err
	}
	ask := func(s *session) (int64, error) {
		mine := r.current.Load()
		q, err := s.count(r.queue)
		// RabbitMQ 3.10 does not always tell the consumers of a quorum queue that is deleted.
		if err == nil && q.Consumers == 0 && mine != nil && !mine.cancelled.Load() {
			r.fail(errCancelled)
		}
		return int64(q.Messages), err
	}
	var backlog int64
	var err error
	if r.conn.socket.readsHeld() { // the reply would wait behind messages
		backlog, err = inControl(ctx, r.transport, ask)
	} else {
		backlog, err = inSession(ctx, r.conn, ask)
	}
	return backlog, wrap(err)
}

func (r *receiver) Close(ctx context.Context) (err error) {
	r.closing.Do(func() { err = r.shutDown(ctx) })
	return err
}

func (r *receiver) shutDown(ctx context.Context) error {
	defer context.AfterFunc(ctx, r.conn.cut)()
	r.inbox.discard()
	r.acks.resume()
	r.rescuer.store(ctx)
	if r.marks != nil {
		// Whoever gets the messages next must find their marks.
		if err := r.marks.storeBeforeClose(ctx); err != nil {
			r.plan.Logger.Warn("marks were not stored, so some attempts may be repeated", "error", err)
		}
	}
	lost := r.lease.Err()
	r.lease.Lose(errors.New("the receiver was closed"))
	r.tuning.Wait()
	r.draining.Wait()

	if r.current.Load() != nil {
		next := r.nextPrefetch(r.choked.Load())
		if errors.Is(lost, errCancelled) {
			next = 0
		}
		r.history.update(func(h *facts) { h.prefetch, h.renewed = next, r.renewing.Load() })
	}
	r.flushAcks(ctx)
	err := r.channel.Close()
	r.transport.hangUp(ctx, r.conn)
	r.rescuer.store(ctx) // those that came meanwhile
	if lost != nil {
		return nil
	}
	return wrap(err)
}

// flushAcks sees the last acks to the queue. A channel with many of them on their
// way to a quorum queue keeps further ones back, and forgets those when it closes.
func (r *receiver) flushAcks(ctx context.Context) {
	const neverKeptBack, pause = 32, 250 * time.Millisecond
	r.acks.resume()
	switch {
	case r.acks.tally(0).frames < neverKeptBack, r.history.load().args.classic():
	case r.renewing.Load(): // one more returned message than the next link takes could upset the order
		timing.Sleep(ctx, pause)
	default:
		// A new consumer is a request that queues behind them. Cancelling the old one
		// would do too, but hands over a single active consumer ahead of its messages.
		_ = r.subscribe(1, nil) // it fails only if the channel or the queue is gone
	}
}
