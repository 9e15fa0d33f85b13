package transport

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// ErrLeaseLost is the cause with which a handler's context ends once the broker
// may have given its message to someone else.
var ErrLeaseLost = errors.New("the lock on the message was lost")

// A Lease is the right to settle some deliveries: a message lock, a session
// lock, a channel or a partition assignment. Once lost, it stays lost.
type Lease struct {
	ctx  context.Context
	lose context.CancelCauseFunc
	lock *expiringLock // nil if the lease lasts until it is lost
}

// NewLease returns a lease that lasts until [Lease.Lose].
func NewLease() *Lease {
	l := &Lease{}
	l.ctx, l.lose = context.WithCancelCause(context.Background())
	return l
}

// A RenewFunc extends a lock, and returns how long the lock lasts from the start
// of the call. An error that wraps [ErrLeaseLost] is final; after any other the
// call is repeated while time remains. It must return when ctx ends.
type RenewFunc func(ctx context.Context) (time.Duration, error)

// NewExpiringLease returns a lease that is lost after ttl unless it is renewed.
// While anyone holds it, it is renewed at half of what remains. Only the
// monotonic clock is used, so the broker's clock does not matter.
func NewExpiringLease(ttl time.Duration, renew RenewFunc) *Lease {
	l := NewLease()
	l.lock = &expiringLock{lease: l, renew: renew, expiry: time.Now().Add(ttl)}
	return l
}

// Context ends when the lease is lost, with a cause that wraps [ErrLeaseLost].
func (l *Lease) Context() context.Context { return l.ctx }

// Lose ends the lease. The cause may be nil.
func (l *Lease) Lose(cause error) {
	switch {
	case cause == nil:
		cause = ErrLeaseLost
	case !errors.Is(cause, ErrLeaseLost):
		cause = fmt.Errorf("%w: %w", ErrLeaseLost, cause)
	}
	l.lose(cause)
}

// Err returns nil while the lease is good, and then the cause of its loss. It
// looks at the clock, so it is right even just after the process was suspended.
func (l *Lease) Err() error {
	if l.lock != nil {
		l.lock.loseIfExpired()
	}
	return context.Cause(l.ctx)
}

// Hold keeps the lease renewed until the matching [Lease.Release].
func (l *Lease) Hold() {
	if l.lock != nil {
		l.lock.hold()
	}
}

// Release undoes one [Lease.Hold]. The last one stops renewal, and waits for a
// [RenewFunc] that is running.
func (l *Lease) Release() {
	if l.lock != nil {
		l.lock.release()
	}
}

type expiringLock struct {
	lease *Lease
	renew RenewFunc

	mu      sync.Mutex
	expiry  time.Time
	holders int
	stop    func() // ends the renewal that the first holder started
}

var errLockExpired = errors.New("it expired before it could be renewed")

// minRenewInterval keeps a failing or very short lock from being renewed in a tight loop.
const minRenewInterval = 10 * time.Millisecond

func (k *expiringLock) remaining() time.Duration {
	k.mu.Lock()
	defer k.mu.Unlock()
	return time.Until(k.expiry)
}

func (k *expiringLock) loseIfExpired() {
	if k.remaining() <= 0 {
		k.lease.Lose(errLockExpired)
	}
}

// hold starts only a timer, since most messages are settled before the first renewal.
func (k *expiringLock) hold() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.holders++; k.holders > 1 {
		return
	}
	ctx, cancel := context.WithCancel(k.lease.ctx)
	done := make(chan struct{})
	timer := time.AfterFunc(time.Until(k.expiry)/2, func() {
		defer close(done)
		k.keep(ctx)
	})
	k.stop = func() {
		cancel()
		if !timer.Stop() {
			<-done
		}
	}
}

func (k *expiringLock) release() {
	k.mu.Lock()
	k.holders--
	last, stop := k.holders == 0, k.stop
	k.mu.Unlock()
	if last {
		stop()
	}
}

func (k *expiringLock) keep(ctx context.Context) {
	cause := errLockExpired
	for ctx.Err() == nil {
		if k.remaining() <= 0 {
			k.lease.Lose(cause)
			return
		}
		switch err := k.renewOnce(ctx); {
		case errors.Is(err, ErrLeaseLost):
			k.lease.Lose(err)
			return
		case err != nil:
			cause = fmt.Errorf("%w: %w", errLockExpired, err)
		}
		left := k.remaining()
		select {
		case <-ctx.Done():
		case <-time.After(min(left, max(left/2, minRenewInterval))):
		}
	}
}

func (k *expiringLock) renewOnce(ctx context.Context) error {
	start := time.Now()
	ctx, cancel := context.WithTimeout(ctx, k.remaining())
	defer cancel()
	ttl, err := k.renew(ctx)
	if err == nil {
		k.mu.Lock()
		k.expiry = start.Add(ttl)
		k.mu.Unlock()
	}
	return err
}
