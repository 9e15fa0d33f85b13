package transport_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/settle/settle/transport"
)

func TestLeaseIsRenewedOnlyWhileHeld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var renewals atomic.Int32
		lease := transport.NewExpiringLease(time.Minute, func(context.Context) (time.Duration, error) {
			renewals.Add(1)
			return time.Minute, nil
		})
		lease.Hold()
		lease.Hold()
		lease.Release()
		time.Sleep(5*time.Minute + time.Second)
		if err := lease.Err(); err != nil || renewals.Load() != 10 {
			t.Errorf("held, it has %v after %d renewals, want nil after 10", err, renewals.Load())
		}
		lease.Release()
		time.Sleep(time.Minute)
		if err := lease.Err(); !errors.Is(err, transport.ErrLeaseLost) || renewals.Load() != 10 {
			t.Errorf("released, it has %v after %d renewals", err, renewals.Load())
		}
	})
}

func TestLeaseIsLostWhenRenewalFailsForGood(t *testing.T) {
	cause := errors.New("no route")
	for name, c := range map[string]struct {
		renew transport.RenewFunc
		after time.Duration
	}{
		"refused": {func(context.Context) (time.Duration, error) { return 0, transport.ErrLeaseLost }, 30 * time.Second},
		"failing": {func(context.Context) (time.Duration, error) { return 0, cause }, time.Minute},
		"silent":  {func(ctx context.Context) (time.Duration, error) { <-ctx.Done(); return 0, ctx.Err() }, time.Minute},
	} {
		synctest.Test(t, func(t *testing.T) {
			began, lease := time.Now(), transport.NewExpiringLease(time.Minute, c.renew)
			lease.Hold()
			defer lease.Release()
			<-lease.Context().Done()
			if err := lease.Err(); !errors.Is(err, transport.ErrLeaseLost) || time.Since(began) != c.after {
				t.Errorf("%s: lost with %v after %v, want after %v", name, err, time.Since(began), c.after)
			}
		})
	}
}

func TestLeaseOutlastsAFailedRenewal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := 0
		lease := transport.NewExpiringLease(time.Minute, func(context.Context) (time.Duration, error) {
			if calls++; calls%3 != 0 {
				return 0, errors.New("busy")
			}
			return time.Minute, nil
		})
		lease.Hold()
		defer lease.Release()
		if time.Sleep(time.Hour); lease.Err() != nil {
			t.Error(lease.Err())
		}
	})
}
