package transport

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// ErrLeaseLost is the cause with which a handler's context ends once the broker
// may have given its message to someone else.
var ErrLeaseLost = errors.New("the lock on the message was lost")

// LeaseLost returns an error that wraps [ErrLeaseLost] and the cause, which may be nil.
func LeaseLost(cause error) error {
	switch {
	case cause == nil:
		return ErrLeaseLost
	case errors.Is(cause, ErrLeaseLost):
		return cause
	}
	return fmt.Errorf("%w: %w", ErrLeaseLost, cause)
}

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
	l.lock = &expiringLock{lease: l, renew: renew, made: time.Now()}
	l.lock.expiry.Store(int64(ttl))
	return l
}

// Context ends when the lease is lost, with a cause that wraps [ErrLeaseLost].
func (l *Lease) Context() context.Context { return l.ctx }

// Lose ends the lease. The cause may be nil.
func (l *Lease) Lose(cause error) { l.lose(LeaseLost(cause)) }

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

	made   time.Time
	expiry atomic.Int64 // as time since made

	// holders changes to and from zero only under mu.
	holders atomic.Int64
	mu      sync.Mutex
	stop    func() // ends the renewal that the first holder started
}

var errLockExpired = errors.New("it expired before it could be renewed")

// minRenewInterval keeps a failing or very short lock from being renewed in a tight loop.
const minRenewInterval = 10 * time.Millisecond

func (k *expiringLock) remaining() time.Duration {
	return time.Duration(k.expiry.Load()) - time.Since(k.made)
}

// share changes the number of holders, unless that would start or end renewal.
func (k *expiringLock) share(change int64) bool {
	for {
		n := k.holders.Load()
		if n == 0 || n+change == 0 {
			return false
		}
		if k.holders.CompareAndSwap(n, n+change) {
			return true
		}
	}
}

func (k *expiringLock) loseIfExpired() {
	if k.remaining() <= 0 {
		k.lease.Lose(errLockExpired)
	}
}

// hold starts only a timer, since most messages are settled before the first renewal.
func (k *expiringLock) hold() {
	if k.share(+1) {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.holders.Add(1) > 1 {
		return
	}
	ctx, cancel := context.WithCancel(k.lease.ctx)
	done := make(chan struct{})
	timer := time.AfterFunc(k.remaining()/2, func() {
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
	if k.share(-1) {
		return
	}
	k.mu.Lock()
	last, stop := k.holders.Add(-1) == 0, k.stop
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
	start := time.Since(k.made)
	ctx, cancel := context.WithTimeout(ctx, k.remaining())
	defer cancel()
	ttl, err := k.renew(ctx)
	if err == nil {
		k.expiry.Store(int64(start + ttl))
	}
	return err
}
