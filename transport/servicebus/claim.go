package servicebus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport/servicebus/internal/tap"
)

const (
	// maxPassed bounds the memory of a claim, at about 150 bytes for each letter that stays.
	maxPassed = 500_000
	// claimIdle is how long a claim waits for letters before it looks why none come.
	// It doubles with each pass, up to maxClaimIdle, in case the broker is throttling.
	claimIdle    = time.Second
	maxClaimIdle = 16 * time.Second
)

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
	grip  grip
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
	s := &shelf{q: c.q, entity: c.entity, feed: f, life: life, stocked: make(chan struct{}, 1), size: firstPage}
	stocking, stop := context.WithCancel(life)
	var running, stocker sync.WaitGroup
	running.Go(func() { end(conn.blame(f.run(life))) })
	stocker.Go(func() { s.run(stocking) })
	defer func() {
		stop()
		stocker.Wait()
		c.unlock(life, s)
		end(nil)
		running.Wait()
	}()

	for size := 4 * firstPage; ; {
		if !s.await(ctx, c.last, idle) {
			// The next pass would start at the head again, so first rule out a slow link.
			waiting, cancel := context.WithTimeout(ctx, callTimeout)
			f.catchUp(waiting)
			cancel()
			s.stock()
		}
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case life.Err() != nil:
			return explain(context.Cause(life), rightListen, c.entity)
		case s.holds(c.lapsed):
			return nil // later letters would overtake it, and the next pass starts at the head
		}
		batch, full := s.take(size)
		if len(batch) == 0 {
			return nil
		}
		fresh, began := c.sort(batch), time.Now()
		if len(fresh) > 0 && !c.offer(fresh) {
			return errStopped
		}
		size = nextSize(len(batch), time.Since(began))
		if !full || len(fresh) < len(batch) || batch[len(batch)-1].sequence == c.last || len(c.passed) > maxPassed {
			if done, err := c.finished(ctx); done || err != nil {
				return err
			}
		}
	}
}

// due reports whether a letter is yet to be offered.
func (c *claim) due(h *claimed) bool {
	_, passed := c.passed[h.sequence]
	return !passed && h.sequence <= c.last
}

func (c *claim) lapsed(h *claimed) bool { return h.lease.Err() != nil && c.due(h) }

// sort returns the letters that are yet to be offered, and notes the locks of the others.
func (c *claim) sort(batch []*claimed) (fresh []*claimed) {
	fresh = make([]*claimed, 0, len(batch))
	for _, h := range batch {
		if c.due(h) {
			c.passed[h.sequence], fresh = lock{}, append(fresh, h)
		} else {
			c.passed[h.sequence] = h.putDown()
		}
		c.lockTime = max(h.lockTime, 0)
	}
	c.pace.fresh += len(fresh)
	c.pace.repeats += len(batch) - len(fresh)
	return fresh
}

// offer gives the caller a page, and then notes the locks of the letters that stay.
func (c *claim) offer(letters []*claimed) bool {
	q, page := c.q, make([]*deadletter.Letter, len(letters))
	refs := make([]string, len(letters)) // the caller may change its letters
	q.mu.Lock()
	for i, h := range letters {
		page[i], refs[i], q.claimed[h.letter.Ref] = h.letter, h.letter.Ref, h
	}
	q.mu.Unlock()

	offered := time.Now()
	defer func() {
		c.pace.offering += time.Since(offered)
		q.mu.Lock()
		for i, h := range letters {
			if q.claimed[refs[i]] == h {
				delete(q.claimed, refs[i])
			}
		}
		q.mu.Unlock()
		for _, h := range letters {
			if held := h.putDown(); h.removed.Load() {
				delete(c.passed, h.sequence)
			} else {
				c.passed[h.sequence] = held
			}
		}
		c.progress = time.Now()
	}()
	return c.yield(page, nil)
}

// unlock stops at the first sign that the broker is gone. The locks then run out by themselves.
func (c *claim) unlock(ctx context.Context, s *shelf) {
	f := s.feed
	revoking, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	f.revoke(revoking)

	var grips []grip
	for _, h := range s.letters {
		grips = append(grips, h.putDown().grip)
	}
	for _, a := range f.drain() {
		grips = append(grips, a.grip())
	}
	gone := false
	flush := func() {
		gone = gone || slices.ContainsFunc(f.settle(ctx, ctx, tap.Released, grips), inDoubt)
		grips = grips[:0]
	}
	for sequence, l := range c.passed {
		if l != (lock{}) && c.q.t.clock.left(time.Unix(l.until+1, 0)) > 0 {
			grips = append(grips, l.grip)
		}
		if c.passed[sequence] = (lock{}); len(grips) >= maxPage {
			flush()
		}
	}
	flush()
}

// Remove completes all that it can, and returns the first failure.
func (q *deadLetters) Remove(ctx context.Context, letters []*deadletter.Letter) (err error) {
	byShelf := map[*shelf][]*claimed{}
	q.mu.Lock()
	for _, l := range letters {
		if h := q.claimed[l.Ref]; h != nil && !h.settling.Swap(true) {
			byShelf[h.shelf] = append(byShelf[h.shelf], h)
		} else if err == nil {
			err = fmt.Errorf("servicebus: dead letter %.80q is not in a page that is being claimed", l.Ref)
		}
	}
	q.mu.Unlock()

	for s, held := range byShelf {
		grips := make([]grip, len(held))
		for i, h := range held {
			grips[i] = h.grip()
		}
		for i, failure := range s.feed.settle(ctx, s.life, tap.Accepted, grips) {
			if held[i].removed.Store(failure == nil); err == nil {
				err = explain(failure, rightListen, s.entity)
			}
		}
	}
	return err
}
