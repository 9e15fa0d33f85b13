package servicebus

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus/internal/tap"
)

const (
	// firstCredit is what a link starts with. It grows by one for each message that
	// arrives, so a process that is about to die takes few messages with it.
	firstCredit = 32
)

// A pump keeps credit flowing to an entity without sessions.
type pump struct {
	r       *receiver
	entity  entity
	feed    *feed
	share   int              // the most credit that it may have out
	forever *transport.Lease // covers all messages that the broker has already forgotten

	changed  chan struct{}
	lockTime time.Duration
	seen     int
	largest  int // a recent message size
	losses   int // how many of the last message's deliveries ended in silence

	mu       sync.Mutex
	suspects map[*receipt]time.Time
	cleared  int
}

func newPump(r *receiver, e entity, f *feed, share int) *pump {
	return &pump{r: r, entity: e, feed: f, share: share, forever: transport.NewLease(), changed: make(chan struct{}, 1), suspects: map[*receipt]time.Time{}}
}

// An offer is the worker's room, as of a count of messages delivered.
type offer struct {
	transport.Room
	delivered int64
}

func (p *pump) run(intake context.Context, sink transport.Sink) {
	p.awaitStrays(intake, sink)
	offers := make(chan offer)
	var asking sync.WaitGroup
	defer asking.Wait()
	asking.Go(func() { p.ask(intake, sink, offers) })
	for {
		select {
		case o := <-offers:
			p.feed.want(p.credit(o))
		case <-p.feed.ready:
			p.admit(intake, sink)
			nudge(p.changed)
		case <-intake.Done():
			p.finish(sink)
			return
		}
	}
}

// awaitStrays takes nothing while earlier messages are locked to a link that broke, since
// later ones with their keys would overtake them. Unlocking those that are known would
// not do, as others were on their way.
func (p *pump) awaitStrays(intake context.Context, sink transport.Sink) {
	until, ok := p.r.t.strays.Load(p.entity)
	if !ok || time.Until(until.(time.Time)) <= 0 {
		return
	}
	sink.Report(fmt.Errorf("servicebus: %s: to keep keys in order, waiting for the locks of a broken link to run out; sessions or a shorter LockDuration avoid this", p.entity))
	timing.Sleep(intake, time.Until(until.(time.Time)))
	sink.Report(nil)
}

// ask has a goroutine of its own, since messages can arrive while Room waits.
func (p *pump) ask(intake context.Context, sink transport.Sink, offers chan<- offer) {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		delivered := p.r.delivered.Load()
		room, err := sink.Room(intake)
		if err != nil {
			return
		}
		select {
		case offers <- offer{room, delivered}:
		case <-intake.Done():
			return
		}
		select {
		case <-p.changed:
		case <-tick.C:
		case <-intake.Done():
			return
		}
	}
}

func (p *pump) credit(o offer) int {
	since := int(p.r.delivered.Load() - o.delivered)
	if since > 0 {
		nudge(p.changed)
	}
	n := min(o.Messages-since, o.Bytes/max(p.largest, 1)+1, p.share, firstCredit+p.seen)
	if p.losses >= suspectAfter {
		n = min(n, p.roomForSuspects())
	}
	return n
}

// finish stops the flow. Credit left out would bring back each message that is released.
func (p *pump) finish(sink transport.Sink) {
	ctx, cancel := context.WithTimeout(p.r.life, closeTimeout)
	defer cancel()
	p.feed.revoke(ctx)
	if p.r.ReceiveAndDelete {
		p.admit(ctx, sink)
	} else {
		p.giveBack(ctx, p.feed.drain())
	}
}

// admit delivers what has arrived, up to the first message that there is no place for.
func (p *pump) admit(ctx context.Context, sink transport.Sink) {
	messages := p.feed.drain()
	admitted := make([]*receipt, 0, len(messages))
	bytes := p.r.bytesLeft()
	p.largest -= p.largest / 8
	for ; len(messages) > 0; messages = messages[1:] {
		c := p.r.receiptFor(p.entity, p, messages[0].message)
		c.onWire = messages[0].delivery
		p.seen, p.largest = min(p.seen+1, tap.MaxCredit), max(p.largest, c.size)
		if !p.r.ReceiveAndDelete && (bytes <= 0 || !p.screen(c)) {
			break
		}
		if c.lease = p.lock(ctx, c); c.lease == nil {
			p.gone(c)
			continue
		}
		admitted, bytes = append(admitted, c), bytes-c.size
	}
	if len(messages) > 0 {
		defer holdAll(admitted)()
		p.turnAway(ctx, messages)
	}
	if len(admitted) > 0 {
		p.r.deliver(ctx, sink, admitted...)
	}
}

// turnAway gives messages back until the credit that is out brings no more. One that
// stayed on its way would overtake the others, or be here when a suspect runs.
func (p *pump) turnAway(intake context.Context, messages []arrival) {
	for len(messages) > 0 {
		ctx, cancel := context.WithTimeout(p.r.life, closeTimeout)
		p.giveBack(ctx, messages)
		p.feed.catchUp(ctx)
		cancel()
		if intake.Err() != nil {
			return
		}
		messages = p.feed.drain()
	}
}

// holdAll keeps leases renewed until release is called.
func holdAll(receipts []*receipt) (release func()) {
	for _, c := range receipts {
		c.lease.Hold()
	}
	return func() {
		for _, c := range receipts {
			c.lease.Release()
		}
	}
}

// giveBack does not try again by lock token, which would cost a delivery.
func (p *pump) giveBack(ctx context.Context, messages []arrival) {
	grips := make([]grip, len(messages))
	for i, a := range messages {
		grips[i] = a.grip()
	}
	p.feed.settleOnLink(ctx, tap.Released, grips)
}

// lock returns nil if the message's lock ran out on its way here.
func (p *pump) lock(ctx context.Context, c *receipt) *transport.Lease {
	if p.r.ReceiveAndDelete {
		return p.forever
	}
	renew := func(ctx context.Context) (time.Duration, error) {
		ttl, err := p.r.t.renew(ctx, p.feed.link, c.message)
		if err != nil && c.settling.Load() {
			return 0, errSettling
		}
		return ttl, explain(err, rightListen, p.entity)
	}
	ttl := p.r.t.clock.left(value(c.message.LockedUntil))
	if ttl <= 0 {
		// Either the process was suspended or the clock is wrong. The broker knows which.
		ctx, cancel := context.WithTimeout(ctx, settleTimeout)
		defer cancel()
		var err error
		if ttl, err = renew(ctx); err != nil {
			return nil
		}
	}
	p.lockTime = max(p.lockTime, ttl)
	c.lockTime = p.lockTime
	return transport.NewExpiringLease(ttl, renew)
}

var errSettling = errors.New("the message was being settled")

func (t *Transport) renew(ctx context.Context, link *azservicebus.Receiver, m *azservicebus.ReceivedMessage) (time.Duration, error) {
	asked := time.Now()
	return guarded(func() (time.Duration, error) {
		if err := link.RenewMessageLock(ctx, m, nil); err != nil {
			return 0, err
		}
		return t.clock.granted(*m.LockedUntil, asked), nil
	})
}

func (p *pump) marks() markStore {
	if p.r.log == nil {
		return nil
	}
	return p.r.log
}

func (p *pump) gone(c *receipt) {
	if p.r.log != nil && c.noted.Load() != nil {
		p.r.log.forget(subjectOf(c))
	}
	p.waits(c)
}

func (p *pump) waits(c *receipt) {
	p.mu.Lock()
	if _, ok := p.suspects[c]; ok {
		delete(p.suspects, c)
		p.cleared++
	}
	p.mu.Unlock()
	nudge(p.changed)
}

func (p *pump) dispose(ctx context.Context, c *receipt, d disposition) error {
	return dispose(ctx, p.r.life, p.feed.link, c.message, d)
}

func (p *pump) complete(ctx context.Context, c *receipt) error { return p.completeAll(ctx, c)[0] }

func (p *pump) completeAll(ctx context.Context, receipts ...*receipt) []error {
	grips := make([]grip, len(receipts))
	for i, c := range receipts {
		grips[i] = grip{c.onWire, c.message.LockToken}
	}
	return p.feed.settle(ctx, p.r.life, tap.Accepted, grips)
}

func (p *pump) release(ctx context.Context, c *receipt, mark *transport.Mark) error {
	return p.dispose(ctx, c, abandon(markProperty(c, mark)))
}

func (p *pump) probe(ctx context.Context) error {
	return explain(ping(ctx, p.feed.link), rightListen, p.entity)
}
