package servicebus

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus/internal/tap"
)

var errReceiverClosed = errors.New("the receiver is closed")

// An inlet brings in the messages of one entity.
type inlet interface {
	// run delivers until intake ends, and returns once it can deliver no more.
	run(intake context.Context, sink transport.Sink)
	probe(ctx context.Context) error
}

// A receiver reads a source and its retry queue. It ends with the first of its links.
type receiver struct {
	layout
	t      *Transport
	plan   transport.Plan
	traits transport.Traits
	inlets []inlet
	log    *markLog // nil without a mark queue

	life      context.Context
	end       context.CancelCauseFunc
	closing   context.Context
	stop      context.CancelFunc
	receiving sync.WaitGroup
	tasks     sync.WaitGroup // these end with life
	sessions  sync.WaitGroup // so do these, or once their messages are given back

	counted   atomic.Bool // whether rights allow reading the backlog
	delivered atomic.Int64

	mu        sync.Mutex
	conns     []*connection
	held      map[*receipt]struct{}
	heldBytes int
	refused   map[string]bool // messages that could not be dead-lettered
}

func newReceiver(t *Transport, l layout, plan transport.Plan) *receiver {
	plan.Concurrency = max(plan.Concurrency, 1)
	plan.Window = max(plan.Window, 1)
	plan.Logger = cmp.Or(plan.Logger, slog.New(slog.DiscardHandler))
	r := &receiver{layout: l, t: t, plan: plan, held: map[*receipt]struct{}{}, refused: map[string]bool{}}
	r.life, r.end = context.WithCancelCause(context.Background())
	r.closing, r.stop = context.WithCancel(r.life)
	r.tasks.Go(r.sweep)
	return r
}

// adopt ties the receiver's life to a connection, and has Close close it.
func (r *receiver) adopt(conn *connection, e entity) {
	r.mu.Lock()
	r.conns = append(r.conns, conn)
	r.mu.Unlock()
	r.tasks.Go(func() {
		select {
		case <-conn.life.Done():
			r.end(explain(context.Cause(conn.life), rightListen, e))
		case <-r.life.Done():
		}
	})
}

func (r *receiver) Traits() transport.Traits { return r.traits }

func (r *receiver) Receive(ctx context.Context, sink transport.Sink) error {
	intake, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.closing, cancel)()

	r.mu.Lock()
	if r.closing.Err() == nil {
		for _, in := range r.inlets {
			r.receiving.Go(func() { in.run(intake, sink) })
		}
	}
	r.mu.Unlock()
	r.receiving.Wait()
	if ctx.Err() != nil {
		return nil
	}
	return cmp.Or(context.Cause(r.life), errReceiverClosed)
}

// A receipt is a message that the receiver holds.
type receipt struct {
	delivery transport.Delivery
	message  *azservicebus.ReceivedMessage
	onWire   tap.Delivery // zero in a session
	lease    *transport.Lease
	holder   holder
	entity   entity
	size     int
	lockTime time.Duration // how long its own lock lasts, or zero if it has none
	keyed    atomic.Bool

	// settling is set by the first action that gives the message up. The SDK reports
	// success for a second, even if the first failed.
	settling atomic.Bool
	noted    atomic.Pointer[transport.Mark]
}

func (c *receipt) Lease() *transport.Lease { return c.lease }

// A holder is the link that a message came over: a pump or a session.
type holder interface {
	// dispose applies d, and returns an error only if the message's fate is unknown.
	dispose(ctx context.Context, c *receipt, d disposition) error
	// complete is dispose for a completion.
	complete(ctx context.Context, c *receipt) error
	// release gives the message back, without spending a delivery if there is no mark.
	release(ctx context.Context, c *receipt, mark *transport.Mark) error
	// marks returns nil if there is nowhere to keep them.
	marks() markStore
	// waits says that the handler returned, and the message stays for a retry.
	waits(c *receipt)
	// gone says that it is no longer held.
	gone(c *receipt)
}

// receiptFor maps a message. The caller sets the lease.
func (r *receiver) receiptFor(e entity, h holder, m *azservicebus.ReceivedMessage) *receipt {
	c := &receipt{message: m, holder: h, entity: e}
	d := &c.delivery
	d.Receipt = c
	d.Message, d.Unreadable = r.t.read(e, m)
	c.size = d.Message.Size()
	if !r.ReceiveAndDelete {
		d.Redelivered = unexplained(c) > 0
	}
	return c
}

// deliver hands over messages of one holder, with the marks of those that were out before.
func (r *receiver) deliver(ctx context.Context, sink transport.Sink, receipts ...*receipt) {
	r.recallMarks(ctx, receipts[0].holder.marks(), receipts)
	deliveries := make([]*transport.Delivery, len(receipts))
	r.mu.Lock()
	for i, c := range receipts {
		deliveries[i] = &c.delivery
		c.keyed.Store(r.plan.Ordered && c.delivery.Message.Key != "")
		r.held[c] = struct{}{}
		r.heldBytes += c.size
		if r.life.Err() != nil {
			r.lose(c)
		}
	}
	r.mu.Unlock()
	sink.Deliver(deliveries...)
	for _, c := range receipts { // by now the worker has applied Consumer.Key
		c.keyed.Store(r.plan.Ordered && c.delivery.Message.Key != "")
	}
	r.delivered.Add(int64(len(deliveries)))
}

func (r *receiver) lose(c *receipt) {
	c.lease.Lose(context.Cause(r.life))
	r.strand(c)
	r.t.survived.add(c)
}

// strand has the next link wait for a keyed message that may still be locked to this one.
func (r *receiver) strand(c *receipt) {
	if c.keyed.Load() && c.lockTime > 0 {
		r.t.strays.Store(c.entity, time.Now().Add(c.lockTime+time.Second))
	}
}

func (r *receiver) forget(c *receipt) {
	r.mu.Lock()
	_, held := r.held[c]
	if held {
		delete(r.held, c)
		r.heldBytes -= c.size
	}
	r.mu.Unlock()
	if held {
		c.holder.gone(c)
	}
}

func (r *receiver) holdings() (receipts []*receipt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Keys(r.held))
}

// bytesLeft is what the window has room for.
func (r *receiver) bytesLeft() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return cmp.Or(r.plan.WindowBytes, 1<<30) - r.heldBytes
}

// sweep forgets messages whose lease is lost, since nobody settles those. It loses
// every lease when the receiver ends.
func (r *receiver) sweep() {
	for timing.Sleep(r.life, time.Second) {
		for _, c := range r.holdings() {
			if c.lease.Err() != nil {
				r.t.survived.add(c)
				r.forget(c)
			}
		}
	}
	for _, c := range r.holdings() {
		r.lose(c)
	}
}

// clockRefresh bounds the drift of the broker's clock where no other admin call sets it.
const clockRefresh = time.Hour

func (r *receiver) Probe(ctx context.Context) (int64, error) {
	for _, in := range r.inlets {
		if err := in.probe(ctx); err != nil && !throttled(err) {
			return -1, err
		}
	}
	if age, known := r.t.clock.age(); !r.counted.Load() && (!known || age < clockRefresh) {
		return -1, nil
	}
	// The admin endpoint says nothing about the link, so it must not use up the caller's time.
	patience := adminPatience
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	total, err := r.t.count(ctx, r.source)
	if err == nil && len(r.inlets) > 1 {
		var side counts
		side, err = r.t.count(ctx, r.retries)
		total.active += side.active
	}
	if err != nil {
		if errors.Is(err, transport.ErrUnauthorized) {
			r.counted.Store(false)
		}
		return -1, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return max(total.active-int64(len(r.held)), 0), nil
}

func (r *receiver) Close(ctx context.Context) error {
	r.mu.Lock()
	r.stop()
	r.mu.Unlock()
	cutOff := context.AfterFunc(ctx, func() { r.eachConn(func(c *connection) { c.cut(ctx.Err()) }) })
	defer cutOff()
	r.receiving.Wait()

	if ctx.Err() == nil && !r.ReceiveAndDelete {
		var releases sync.WaitGroup
		for _, c := range r.holdings() {
			// After a failure a handler may have been cut short, and the next owner must know.
			if c.lease.Err() == nil && !c.settling.Swap(true) {
				c.lease.Lose(errReceiverClosed)
				releases.Go(func() {
					if c.holder.release(ctx, c, c.noted.Load()) == nil {
						c.keyed.Store(false) // it is back in its place
					}
				})
			}
		}
		releases.Wait()
		// A session that is not closed before its connection may stay locked until it expires.
		late := time.AfterFunc(closeTimeout, func() { r.end(errReceiverClosed) })
		r.sessions.Wait()
		late.Stop()
	}
	r.end(errReceiverClosed)
	r.sessions.Wait()
	r.tasks.Wait()
	r.eachConn(func(c *connection) { c.close(ctx) })
	return nil
}

func (r *receiver) eachConn(fn func(*connection)) {
	r.mu.Lock()
	conns := slices.Clone(r.conns)
	r.mu.Unlock()
	var all sync.WaitGroup
	for _, c := range conns {
		all.Go(func() { fn(c) })
	}
	all.Wait()
}
