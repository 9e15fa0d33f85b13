package rabbitmq

import (
	"context"
	"time"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

// A fast handler needs a deep prefetch, and with a slow one or large messages a
// deep prefetch starves other workers and fills memory. RabbitMQ fixes it when a
// consumer starts, so a receiver replaces its consumer, on the same channel, as it
// learns the pace. What the old one delivered stays held, and keeps its order.

const (
	// paceInterval is how often the pace is measured, and how much work is read ahead.
	paceInterval = 100 * time.Millisecond
	// quiesceTimeout is how long acks are held back for a consumer to run out of credit.
	quiesceTimeout = 50 * time.Millisecond
	// standbyTimeout is how long a new consumer must get nothing from a queue with
	// a backlog to show that the queue has a single active consumer.
	standbyTimeout = 2 * time.Second
)

// A load is what a prefetch is chosen from.
type load struct {
	prefetch    int
	concurrency int
	capacity    int  // messages that fit the window
	pace        int  // completions in an interval, lately
	progressing bool // there were some in the last one
	held        int  // unacknowledged, from any consumer
	unwanted    int  // of those, how many the worker has not asked for
	starved     bool // the credit is used up, and the worker wants more
}

// resize returns the prefetch for a new consumer, or 0 to keep the current one.
func (l load) resize() int {
	want := min(2*l.concurrency+l.pace, l.capacity)
	switch {
	case want >= 2*l.prefetch, want == l.capacity && want > l.prefetch+l.prefetch/4:
		return want
	case l.capacity <= l.prefetch/2:
		return want
	case want <= l.prefetch/4 && l.unwanted >= l.prefetch/2:
		return want
	case l.starved && (!l.progressing || l.prefetch < l.capacity/2):
		// Messages that wait in the worker have the credit, and a new consumer brings its own.
		return max(min(2*l.prefetch, l.capacity-l.held), 0)
	}
	return 0
}

// firstPrefetch is the prefetch that a link starts with.
func (r *receiver) firstPrefetch() int {
	h := r.history.load()
	switch {
	case r.topology.Prefetch > 0:
		return r.topology.Prefetch
	case h.prefetch > 0:
		return h.prefetch
	case h.sharing == singleActive:
		return r.window()
	}
	return min(2*max(r.plan.Concurrency, 1), r.window())
}

// nextPrefetch is the prefetch for the link after this one. A quorum queue puts
// returned messages behind those returned earlier, so order holds only if the next
// link takes all that this one returns.
func (r *receiver) nextPrefetch(choked bool) int {
	capacity, current := r.inbox.fitting(r.window()), r.current.Load().prefetch
	switch t := r.acks.tally(r.current.Load().after); {
	case choked: // the broker hangs up on a client that stays unable to read
		return capacity
	case r.history.load().sharing == singleActive:
		return max(current, capacity)
	default:
		return min(t.held-t.heldAfter+current, maxPrefetch)
	}
}

func (r *receiver) window() int { return min(max(r.plan.Window, 1), maxPrefetch) }

// tune adapts the prefetch until ctx ends. It sleeps while nothing arrives.
func (r *receiver) tune(ctx context.Context, sink transport.Sink) error {
	var l load
	for r.credit() <= 0 || r.active.wait(ctx) {
		before := r.acks.tally(0)
		if !timing.Sleep(ctx, paceInterval) {
			break
		}
		after := r.acks.tally(0)
		finished := after.finished - before.finished
		l = load{
			prefetch: r.current.Load().prefetch, concurrency: max(r.plan.Concurrency, 1), capacity: r.inbox.fitting(r.window()),
			pace: max(finished, l.pace*7/8), progressing: finished > 0, held: after.held, unwanted: r.inbox.len(),
		}
		l.starved = l.unwanted == 0 && r.credit() <= 0 && wantsMore(ctx, sink)
		if prefetch := l.resize(); prefetch > 0 {
			if err := r.replaceConsumer(ctx, prefetch); err != nil {
				return err
			}
		}
	}
	return nil
}

func wantsMore(ctx context.Context, sink transport.Sink) bool {
	ctx, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	_, err := sink.Room(ctx)
	return err == nil
}

// quiesce holds back acks, and reports whether the consumer then ran out of credit.
// Only then can it be cancelled for free: a quorum queue takes back what is on its
// way, counts a delivery against it, and may let later messages pass it.
func (r *receiver) quiesce(ctx context.Context) bool {
	r.acks.pause()
	return poll(ctx, quiesceTimeout, func() bool { return r.credit() <= 0 })
}

func (r *receiver) replaceConsumer(ctx context.Context, prefetch int) error {
	defer r.acks.resume()
	quiet := r.quiesce(ctx)
	switch sharing := r.history.load().sharing; {
	case sharing == sharingUnknown && quiet:
		return r.tryConsumer(ctx, prefetch)
	case sharing != competing:
		return nil
	case !quiet && !r.conn.socket.readsHeld():
		return nil // there is no backlog, so the prefetch is no limit
	case !quiet:
		// The rest is unread in the socket. The reply comes behind it, and needs acks to flow.
		defer time.AfterFunc(quiesceTimeout, r.acks.resume).Stop()
	}
	if err := r.cancel(r.current.Load()); err != nil {
		return err
	}
	return r.subscribe(prefetch, nil)
}

// tryConsumer starts the new consumer before it cancels the old, on a queue whose
// arguments are hidden. If that has a single active consumer, cancelling would hand
// it over with messages still in hand.
func (r *receiver) tryConsumer(ctx context.Context, prefetch int) error {
	if q, err := count(r.channel, r.queue); err != nil || q.Messages == 0 {
		return err
	}
	old := r.current.Load()
	if err := r.subscribe(prefetch, nil); err != nil {
		return err
	}
	if poll(ctx, standbyTimeout, func() bool { return r.credit() < prefetch }) {
		r.history.update(func(h *facts) { h.sharing = competing })
		return r.cancel(old)
	}
	if q, err := count(r.channel, r.queue); err != nil || ctx.Err() != nil {
		return err
	} else if q.Messages > 0 && r.credit() == prefetch {
		r.history.update(func(h *facts) { h.sharing = singleActive })
		return errRenew
	}
	// Other consumers took the backlog, which they can do only if they compete.
	r.history.update(func(h *facts) { h.sharing = competing })
	return r.cancel(old)
}

// stopIntake leaves further messages to other workers during a drain.
func (r *receiver) stopIntake() {
	if r.history.load().sharing == competing {
		defer r.acks.resume()
		r.quiesce(r.lease.Context())
		_ = r.cancel(r.current.Load()) // a closed channel takes nothing either
	}
}
