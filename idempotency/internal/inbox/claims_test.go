package inbox_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency/internal/inbox"
)

const lease = 30 * time.Second

// A flakyStore is down between two times, counted from its start.
type flakyStore struct {
	start          time.Time
	from, until    time.Duration
	takes          time.Duration
	stolen         bool
	renewed        []time.Duration
	done, released bool
}

func (s *flakyStore) answer() error {
	switch now := time.Since(s.start); {
	case now >= s.from && now < s.until:
		return errors.New("down")
	case s.stolen:
		return inbox.ErrClaimLost
	default:
		return nil
	}
}

func (s *flakyStore) Take(context.Context, inbox.Owner, []inbox.Record, []error) error {
	time.Sleep(s.takes)
	return nil
}

func (s *flakyStore) Renew(ctx context.Context, _ inbox.Owner, _ []inbox.Record) error {
	err := errors.Join(ctx.Err(), s.answer())
	if err == nil {
		s.renewed = append(s.renewed, time.Since(s.start))
	}
	return err
}

func (s *flakyStore) Complete(context.Context, inbox.Owner, []inbox.Record) error {
	err := s.answer()
	s.done = err == nil
	return err
}

func (s *flakyStore) Release(context.Context, inbox.Owner, []inbox.Record) error {
	s.released = true
	return nil
}

func (s *flakyStore) run(ctx context.Context, work inbox.Work) error {
	s.start = time.Now()
	claims := &inbox.Claims{Store: s, Lease: lease, Timeout: 10 * time.Second}
	return claims.Run(ctx, make([]inbox.Record, 1), make([]error, 1), work)
}

func workFor(d time.Duration) inbox.Work {
	return func(ctx context.Context) error {
		select {
		case <-time.After(d):
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func TestClaimIsRenewedUntilTheHandlerReturnsEvenIfCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		s := new(flakyStore)
		err := s.run(ctx, func(context.Context) error { time.Sleep(35 * time.Second); return nil })
		time.Sleep(time.Hour)
		if want := []time.Duration{lease / 3, 2 * lease / 3, lease}; err != nil || !s.done || !slices.Equal(s.renewed, want) {
			t.Errorf("got %v with renewals at %v, want success with renewals at %v", err, s.renewed, want)
		}
	})
}

func TestShortOutageRepeatsNoEffect(t *testing.T) {
	for _, work := range []time.Duration{16 * time.Second, time.Minute} { // it ends in the outage, or after it
		synctest.Test(t, func(t *testing.T) {
			s := &flakyStore{from: 5 * time.Second, until: 20 * time.Second}
			if err := s.run(t.Context(), workFor(work)); err != nil || !s.done {
				t.Errorf("a handler that took %v gave %v", work, err)
			}
		})
	}
}

func TestLostClaimCancelsTheHandlerInTimeAndCostsNoAttempt(t *testing.T) {
	for name, c := range map[string]struct {
		store flakyStore
		ends  time.Duration
	}{
		"store is down":   {flakyStore{until: time.Hour}, 27 * time.Second},
		"down later":      {flakyStore{from: 15 * time.Second, until: time.Hour}, 37 * time.Second},
		"taken by others": {flakyStore{stolen: true}, 10 * time.Second},
		"slow to get":     {flakyStore{takes: lease}, lease},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := &c.store
			err := s.run(t.Context(), func(ctx context.Context) error {
				if cause := workFor(time.Hour)(ctx); !errors.Is(cause, inbox.ErrClaimLost) {
					t.Errorf("%s: the handler ended with %v", name, cause)
				}
				return handler.Permanent("Interrupted", nil)
			})
			if handler.OutcomeOf(err).Kind != handler.KindUnavailable || s.done || !s.released || time.Since(s.start) != c.ends {
				t.Errorf("%s: got %v after %v, want an outage after %v", name, err, time.Since(s.start), c.ends)
			}
		})
	}
}

func TestCoalescerGroupsWhatArrivesWhileItIsBusy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var groups [][]int
		c := inbox.NewCoalescer(1, 3, func(_ context.Context, group []int) {
			time.Sleep(time.Second)
			mu.Lock()
			defer mu.Unlock()
			groups = append(groups, group)
		})
		for i := range 6 {
			if err := c.Add(i); err != nil {
				t.Fatal(err)
			}
			synctest.Wait()
		}
		c.Close()
		if want := [][]int{{0}, {1, 2, 3}, {4, 5}}; !slices.EqualFunc(groups, want, slices.Equal) {
			t.Errorf("got groups %v, want %v", groups, want)
		}
		if err := c.Add(6); !errors.Is(err, inbox.ErrClosed) {
			t.Errorf("Add after Close gave %v", err)
		}
	})
}
