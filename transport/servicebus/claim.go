package servicebus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

const (
	firstPage    = 32
	maxPage      = 500
	maxPageBytes = 16 << 20
	// maxPassed bounds the memory of a claim, at about 100 bytes for each letter that stays.
	maxPassed = 500_000
	// claimIdle is how long a claim waits for letters before it looks why none come.
	// It doubles with each pass, up to maxClaimIdle, in case the broker is throttling.
	claimIdle    = time.Second
	maxClaimIdle = 16 * time.Second
)

// A claimed letter is in a page that the caller has.
type claimed struct {
	link     *azservicebus.Receiver
	life     context.Context // the link's
	entity   entity
	message  *azservicebus.ReceivedMessage
	lease    *transport.Lease
	settling atomic.Bool
	removed  atomic.Bool
}

// Claim reads each queue in turn. The broker gives out only the first letter that is not
// locked, so those that stay keep their locks until the end. These are not renewed: a
// letter whose lock runs out comes again and is passed over, and a dead-letter queue
// counts no deliveries.
func (q *deadLetters) Claim(ctx context.Context) iter.Seq2[[]*deadletter.Letter, error] {
	return func(yield func([]*deadletter.Letter, error) bool) {
		lasts, err := q.lasts(ctx)
		for i := 0; err == nil && i < len(q.queues); i++ {
			c := claim{q: q, entity: q.queues[i], last: lasts[i], yield: yield, passed: map[int64]lock{}, lockTime: time.Minute}
			err = c.run(ctx)
		}
		if err != nil && !errors.Is(err, errStopped) {
			yield(nil, err)
		}
	}
}

type claim struct {
	q      *deadLetters
	entity entity
	last   int64
	yield  func([]*deadletter.Letter, error) bool

	// passed holds the letters that were offered and stay, and those newer than last.
	passed map[int64]lock
	// next is a number below which no letter is left to offer.
	next     int64
	progress time.Time
	lockTime time.Duration
	pace     pace
}

// A pace tells when a claim crawls. Letters that stay come again as their locks run
// out, and once there are enough of them they leave no time for new ones.
type pace struct {
	since          time.Time
	fresh, repeats int
	// offering is the time that the caller took.
	offering time.Duration
}

// crawls judges each period once it is over.
func (p *pace) crawls(period time.Duration) bool {
	const mostRepeats = 20 // for each new letter
	elapsed := time.Since(p.since)
	if elapsed < period {
		return false
	}
	past := *p
	*p = pace{since: time.Now()}
	return past.repeats > mostRepeats*past.fresh && past.offering < elapsed/2
}

// A lock is zero once it is given back.
type lock struct {
	token [16]byte
	until int64 // in Unix seconds, on the broker's clock
}

func (c *claim) run(ctx context.Context) error {
	c.progress, c.pace.since = time.Now(), time.Now()
	for idle := claimIdle; ; idle = min(2*idle, maxClaimIdle) {
		if done, err := c.finished(ctx); done || err != nil {
			return err
		}
		if err := c.pass(ctx, idle); err != nil {
			return err
		}
		if done, err := c.finished(ctx); done || err != nil {
			return err
		}
		// The rest are locked by another operator, or by one that died. Ours are
		// back in the queue now, so two that wait for each other both get on.
		if !timing.Sleep(ctx, rand.N(claimIdle)) {
			return ctx.Err()
		}
	}
}

// finished peeks for a letter that has not been offered, and gives up if few or none have for two lock periods.
func (c *claim) finished(ctx context.Context) (bool, error) {
	for m, err := range c.q.t.pagerOf(c.entity).between(ctx, c.next, c.last) {
		if err != nil {
			return false, err
		}
		sequence := value(m.SequenceNumber)
		if _, passed := c.passed[sequence]; passed || m.State == azservicebus.MessageStateDeferred {
			continue
		}
		if sequence > c.next {
			c.next, c.progress = sequence, time.Now()
		}
		if patience := 2*c.lockTime + closeTimeout; time.Since(c.progress) > patience || c.pace.crawls(patience) || len(c.passed) > maxPassed {
			return false, fmt.Errorf("servicebus: %s: %w: the rest are locked by another reader, or lie behind too many that stay; raise LockDuration, or deal with the oldest first", c.entity, deadletter.ErrPartial)
		}
		return false, nil
	}
	c.next = c.last + 1
	return true, nil
}

// pass offers letters until no more come, and then unlocks those that stay.
func (c *claim) pass(ctx context.Context, idle time.Duration) error {
	f := newFeed()
	conn, err := c.q.t.connect(f.hooks())
	if err != nil {
		return explain(err, rightListen, c.entity)
	}
	// The locks are given back even after an interruption.
	cleanUp := context.WithoutCancel(ctx)
	defer conn.close(cleanUp)
	if err = f.attach(ctx, conn, c.entity, azservicebus.ReceiveModePeekLock); err != nil {
		return explain(err, rightListen, c.entity)
	}
	life, end := context.WithCancelCause(conn.life)
	var running errgroup.Group
	running.Go(func() error { end(conn.blame(f.run(life))); return nil })
	defer func() {
		c.unlock(life, f)
		end(nil)
		_ = running.Wait()
	}()

	for size := firstPage; ; {
		f.want(size)
		batch := collect(ctx, f, size, idle)
		if len(batch) == 0 {
			// The next pass would start at the head again, so first rule out a slow link.
			waiting, cancel := context.WithTimeout(ctx, callTimeout)
			f.catchUp(waiting)
			cancel()
			batch = f.drain()
		}
		fresh := c.sort(batch)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case life.Err() != nil:
			return explain(context.Cause(life), rightListen, c.entity)
		case len(batch) == 0:
			return nil
		}
		short, largest := len(batch) < size, 1
		for _, m := range batch {
			largest = max(largest, len(m.Body))
		}
		size = max(min(maxPage, maxPageBytes/largest), 1)
		if len(fresh) > 0 && !c.offer(life, f.link, fresh) {
			return errStopped
		}
		if short || len(fresh) < len(batch) || len(c.passed) > maxPassed {
			if done, err := c.finished(ctx); done || err != nil {
				return err
			}
		}
	}
}

// collect waits for n messages, or until they stop coming.
func collect(ctx context.Context, f *feed, n int, patience time.Duration) (batch []*azservicebus.ReceivedMessage) {
	for len(batch) < n {
		select {
		case <-f.ready:
			if batch = append(batch, f.drain()...); len(batch) > 0 {
				patience = claimIdle / 20
			}
		case <-time.After(patience):
			return batch
		case <-f.done:
			return batch
		case <-ctx.Done():
			return batch
		}
	}
	return batch
}

// sort notes the lock of each message, and returns those that are yet to be offered.
func (c *claim) sort(batch []*azservicebus.ReceivedMessage) (fresh []*azservicebus.ReceivedMessage) {
	for _, m := range batch {
		sequence := value(m.SequenceNumber)
		if _, passed := c.passed[sequence]; !passed && sequence <= c.last {
			fresh = append(fresh, m)
		}
		c.passed[sequence] = lock{m.LockToken, value(m.LockedUntil).Unix()}
		c.lockTime = max(c.q.t.clock.left(value(m.LockedUntil)), 0)
	}
	c.pace.fresh += len(fresh)
	c.pace.repeats += len(batch) - len(fresh)
	return fresh
}

// offer keeps a page locked while the caller has it.
func (c *claim) offer(life context.Context, link *azservicebus.Receiver, messages []*azservicebus.ReceivedMessage) bool {
	q := c.q
	page, held := make([]*deadletter.Letter, len(messages)), make(map[string]*claimed, len(messages))
	for i, m := range messages {
		page[i] = q.letter(c.entity, m)
		h := &claimed{link: link, life: life, entity: c.entity, message: m}
		h.lease = transport.NewExpiringLease(q.t.clock.left(value(m.LockedUntil)), func(ctx context.Context) (time.Duration, error) {
			ttl, err := q.t.renew(ctx, link, m)
			return ttl, explain(err, rightListen, c.entity)
		})
		h.lease.Hold()
		held[page[i].Ref] = h
	}
	q.mu.Lock()
	maps.Copy(q.claimed, held)
	q.mu.Unlock()

	offered := time.Now()
	defer func() {
		c.pace.offering += time.Since(offered)
		for ref, h := range held {
			h.lease.Release()
			q.mu.Lock()
			if q.claimed[ref] == h {
				delete(q.claimed, ref)
			}
			q.mu.Unlock()
			if sequence := value(h.message.SequenceNumber); h.removed.Load() {
				delete(c.passed, sequence)
			} else {
				c.passed[sequence] = lock{h.message.LockToken, value(h.message.LockedUntil).Unix()}
			}
		}
		c.progress = time.Now()
	}()
	return c.yield(page, nil)
}

// unlock stops at the first sign that the broker is gone. The locks then run out by themselves.
func (c *claim) unlock(ctx context.Context, f *feed) {
	revoking, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	f.revoke(revoking)

	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxOverlap)
	giveBack := func(m *azservicebus.ReceivedMessage) {
		group.Go(func() error {
			if err := dispose(ctx, ctx, f.link, m, abandon(nil)); !hasCode(err, azservicebus.CodeLockLost) {
				return err
			}
			return nil
		})
	}
	for _, m := range f.drain() {
		giveBack(m)
	}
	for sequence, l := range c.passed {
		if ctx.Err() == nil && l != (lock{}) && c.q.t.clock.left(time.Unix(l.until+1, 0)) > 0 {
			giveBack(byToken(l.token))
		}
		c.passed[sequence] = lock{}
	}
	_ = group.Wait()
}

func (q *deadLetters) Remove(ctx context.Context, letters []*deadletter.Letter) error {
	var group errgroup.Group
	group.SetLimit(maxPage)
	for _, l := range letters {
		q.mu.Lock()
		h := q.claimed[l.Ref]
		q.mu.Unlock()
		group.Go(func() error {
			if h == nil || h.settling.Swap(true) {
				return fmt.Errorf("servicebus: dead letter %.80q is not in a page that is being claimed", l.Ref)
			}
			err := dispose(ctx, h.life, h.link, h.message, complete)
			h.removed.Store(err == nil)
			return explain(err, rightListen, h.entity)
		})
	}
	return group.Wait()
}
