package inbox

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// ErrClaimLost is the cause with which a handler is cancelled when its claim ends.
var ErrClaimLost = errors.New("the claim on the message ran out before it could be renewed")

// A ClaimStore keeps claims, which end by themselves after a lease. Each call
// bounds its own time. Only Take touches a record that has another owner.
type ClaimStore interface {
	// Take claims the records that are neither done nor claimed, and sets the
	// results of the others.
	Take(ctx context.Context, owner Owner, records []Record, results []error) error
	// Renew starts a new lease, or returns [ErrClaimLost].
	Renew(ctx context.Context, owner Owner, records []Record) error
	// Complete marks the records done, or returns [ErrClaimLost]. It may be repeated.
	Complete(ctx context.Context, owner Owner, records []Record) error
	// Release gives the claims up.
	Release(ctx context.Context, owner Owner, records []Record) error
}

// Claims is the [Runner] of [idempotency.Claim] mode.
type Claims struct {
	Store          ClaimStore
	Lease, Timeout time.Duration
}

// Transactional returns false.
func (*Claims) Transactional() bool { return false }

// Run implements [Runner].
func (c *Claims) Run(ctx context.Context, records []Record, results []error, work Work) error {
	owner, asked := NewOwner(), time.Now()
	if err := c.Store.Take(ctx, owner, records, results); err != nil {
		return Outage(err)
	}
	places := Fresh(results)
	if len(places) == 0 {
		return nil
	}
	held := make([]Record, 0, len(places))
	for _, i := range places {
		held = append(held, records[i])
	}
	detached := context.WithoutCancel(ctx)
	defer func() {
		if len(held) > 0 {
			_ = c.Store.Release(detached, owner, held) // failing that, the lease ends them
		}
	}()

	lost, err := c.hold(ctx, owner, held, asked, work)
	if err == nil {
		done := held[:0]
		held = nil
		for _, i := range places {
			if results[i] == nil {
				done = append(done, records[i])
			} else {
				held = append(held, records[i])
			}
		}
		if err := c.complete(detached, owner, done); err != nil {
			return Outage(err)
		}
	}
	if lost && len(held) > 0 {
		return Outage(ErrClaimLost)
	}
	return err
}

// hold runs work while it renews the claims. If it cannot, it cancels work.
func (c *Claims) hold(ctx context.Context, owner Owner, held []Record, asked time.Time, work Work) (lost bool, err error) {
	age := time.Since(asked)
	if asked.Add(age).After(c.safeUntil(asked)) {
		return true, ErrClaimLost
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	// Most handlers return before the first renewal, and pay only for the timer.
	var renewal struct {
		started sync.WaitGroup
		stop    func() (lost bool)
	}
	renewal.started.Add(1)
	timer := time.AfterFunc(c.Lease/3-age, func() {
		// A handler that outlives ctx still holds its claim.
		renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
		verdict := make(chan bool)
		go func() {
			kept := c.keep(renewing, owner, held, asked)
			if !kept {
				cancel(ErrClaimLost)
			}
			verdict <- !kept
		}()
		renewal.stop = func() bool { stop(); return <-verdict }
		renewal.started.Done()
	})
	defer func() {
		if !timer.Stop() {
			renewal.started.Wait()
			lost = renewal.stop()
		}
	}()
	return false, work(ctx)
}

// safeUntil leaves a handler a tenth of the lease to stop in. The store's lease
// began after it was asked for, so the two clocks need not agree.
func (c *Claims) safeUntil(asked time.Time) time.Time { return asked.Add(c.Lease - c.Lease/10) }

// keep renews the claims until ctx ends, and reports whether they lasted.
func (c *Claims) keep(ctx context.Context, owner Owner, held []Record, asked time.Time) bool {
	for {
		err := c.insist(ctx, c.safeUntil(asked), func(ctx context.Context) error {
			asked = time.Now()
			return c.Store.Renew(ctx, owner, held)
		})
		if err != nil {
			return ctx.Err() != nil
		}
		select {
		case <-ctx.Done():
			return true
		case <-time.After(time.Until(asked.Add(c.Lease / 3))):
		}
	}
}

// complete rides out a short outage, since giving up repeats the handler's effects.
func (c *Claims) complete(ctx context.Context, owner Owner, done []Record) error {
	if len(done) == 0 {
		return nil
	}
	if err := c.Store.Complete(ctx, owner, done); err == nil || errors.Is(err, ErrClaimLost) || errors.Is(err, ErrClosed) {
		return err
	}
	return c.insist(ctx, time.Now().Add(c.Timeout), func(ctx context.Context) error { return c.Store.Complete(ctx, owner, done) })
}

// insist repeats call until the store answers or the deadline passes, and
// returns its last error.
func (c *Claims) insist(ctx context.Context, deadline time.Time, call func(context.Context) error) (last error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	pauses := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(c.Lease/500), backoff.WithMaxInterval(c.Lease/30), backoff.WithMaxElapsedTime(0))
	_ = backoff.Retry(func() error {
		if last = call(ctx); errors.Is(last, ErrClaimLost) {
			return nil
		}
		return last
	}, backoff.WithContext(pauses, ctx))
	return last
}
