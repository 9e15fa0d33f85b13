package deadletter_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/deadletter/internal/fake"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

type letters = []*deadletter.Letter

func TestRedriveMovesOneGroupAndLeavesTheOthers(t *testing.T) {
	m, q := filled(300)
	f := deadletter.Filter{Causes: []string{letter(1).Cause().ID}}
	r, err := m.Redrive(t.Context(), selecting(f))
	if err != nil || r != (deadletter.Result{Scanned: 300, Done: 100}) || len(q.Sent()) != 100 || q.Depth() != 200 || listIDs(t, m, f) != nil {
		t.Errorf("got %+v, %v; %d sent and %d left", r, err, len(q.Sent()), q.Depth())
	}
}

func TestRedrivenCopyKeepsIdentityAndStartsAfresh(t *testing.T) {
	m, q := filled(1, func(_ int, l *deadletter.Letter) {
		l.Message.Key, l.Message.Redrives, l.Message.EnqueuedAt, l.Message.ExpiresAt = "k", 1, noon, noon
	})
	if _, err := m.Redrive(t.Context(), deadletter.RedriveOptions{OutOfOrder: true}); err != nil {
		t.Fatal(err)
	}
	got := handler.Message{Headers: q.Sent()[0].Message.Headers}
	state, _ := stamp.Read(got.Headers)
	stamp.Restore(&got)
	got.Headers = stamp.Strip(got.Headers)
	want := handler.Message{ID: "order-0", Key: "k", Redrives: 2, EnqueuedAt: noon, Origin: letter(0).Message.Origin, Headers: letter(0).Message.Headers}
	if diff := cmp.Diff(want, got); diff != "" || state != (stamp.State{Source: "orders", Group: "billing"}) || !q.Sent()[0].Message.ExpiresAt.IsZero() {
		t.Errorf("state %+v; %s", state, diff)
	}
}

func awkward(i int, l *deadletter.Letter) {
	switch i {
	case 0:
		l.Foreign = true
	case 1:
		l.Unsendable = "the body was too large to keep"
	case 2:
		l.Record.Reason = deadletter.ReasonConflict
	case 3:
		l.Message.Redrives = 3
	case 4:
		l.Message.Key = "k"
	}
}

func TestBulkRedriveSkipsWhatNeedsADecision(t *testing.T) {
	m, q := filled(6, awkward)
	r, err := m.Redrive(t.Context(), deadletter.RedriveOptions{})
	want := deadletter.Result{Scanned: 6, Done: 1, Skipped: deadletter.Skipped{Foreign: 1, Unsendable: 1, Conflicts: 1, Repeated: 1, Keyed: 1}}
	if err != nil || r != want || q.Depth() != 5 {
		t.Errorf("got %+v, %v, with %d left", r, err, q.Depth())
	}
}

func TestConflictRedrivenByIDIsDistinct(t *testing.T) {
	m, q := filled(6, awkward)
	r, err := m.Redrive(t.Context(), selecting(deadletter.Filter{IDs: listIDs(t, m, deadletter.Filter{})}))
	var distinct []bool
	for _, l := range q.Sent() {
		state, _ := stamp.Read(l.Message.Headers)
		distinct = append(distinct, state.Distinct)
	}
	if err != nil || r.Distinct != 1 || r.Skipped != (deadletter.Skipped{Foreign: 1, Unsendable: 1, Keyed: 1}) || !slices.Equal(distinct, []bool{true, false, false}) {
		t.Errorf("got %+v, %v, distinct %v", r, err, distinct)
	}
}

func TestDryRunCountsAndChangesNothing(t *testing.T) {
	m, q := filled(230, awkward)
	o := selecting(deadletter.Filter{})
	o.DryRun, o.Limit = true, 210
	dry, err := m.Redrive(t.Context(), o)
	if err != nil || q.Depth() != 230 || q.Sent() != nil {
		t.Fatalf("%v, with %d left", err, q.Depth())
	}
	o.DryRun = false
	if r, err := m.Redrive(t.Context(), o); err != nil || r != dry || r.Done != 210 || q.Depth() != 20 {
		t.Errorf("got %+v, %v after a dry run of %+v", r, err, dry)
	}
}

func TestRedriveKeepsToItsRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := filled(1000)
		start := time.Now()
		q.OnSend = func(_ context.Context, batch letters) error {
			if sent := len(q.Sent()) + len(batch); float64(sent) > 10.5+100*time.Since(start).Seconds() {
				t.Errorf("%d sent after %v", sent, time.Since(start))
			}
			return nil
		}
		r, err := m.Redrive(t.Context(), deadletter.RedriveOptions{Options: deadletter.Options{Rate: 100}})
		if err != nil || r.Done != 1000 || time.Since(start) > 11*time.Second {
			t.Errorf("got %+v, %v after %v", r, err, time.Since(start))
		}
	})
}

func TestLetterStaysUntilItsCopyIsStored(t *testing.T) {
	m, q := filled(10)
	refused := errors.New("refused")
	q.OnSend = func(context.Context, letters) error { return refused }
	if r, err := m.Redrive(t.Context(), deadletter.RedriveOptions{}); !errors.Is(err, refused) || r.Done != 0 || q.Depth() != 10 {
		t.Errorf("got %+v, %v, with %d left", r, err, q.Depth())
	}
}

func TestCancelledRedriveFinishesItsBatchAndCanRunAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := filled(200)
		ctx, cancel := context.WithCancel(t.Context())
		q.OnSend = func(context.Context, letters) error { cancel(); time.Sleep(time.Second); return nil }
		first, err := m.Redrive(ctx, deadletter.RedriveOptions{})
		if !errors.Is(err, context.Canceled) || first.Done != 20 || q.Depth() != 180 {
			t.Fatalf("got %+v, %v, with %d left", first, err, q.Depth())
		}
		if _, err := m.Redrive(t.Context(), deadletter.RedriveOptions{}); err != nil || len(q.Sent()) != 200 || q.Depth() != 0 {
			t.Errorf("%v, with %d sent and %d left", err, len(q.Sent()), q.Depth())
		}
	})
}

func TestCancelledRedriveGivesUpOnBlockedBroker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := filled(5)
		ctx, cancel := context.WithCancel(t.Context())
		q.OnSend = func(ctx context.Context, _ letters) error { cancel(); <-ctx.Done(); return nil }
		if _, err := m.Redrive(ctx, deadletter.RedriveOptions{}); !errors.Is(err, context.Canceled) || q.Depth() != 5 {
			t.Errorf("%v, with %d left", err, q.Depth())
		}
	})
}

// failAfter dead-letters whatever is sent, after a delay.
func failAfter(q *fake.Queue, delay time.Duration) {
	q.OnSend = func(_ context.Context, batch letters) error {
		time.AfterFunc(delay, func() {
			for _, l := range batch {
				q.Add(deadletter.Parse("", l.Message))
			}
		})
		return nil
	}
}

func TestRedriveStopsWhenItsMessagesComeBack(t *testing.T) {
	for name, c := range map[string]struct {
		delay     time.Duration
		rate      float64
		cap, most int
		noIDs     bool
	}{
		"at once":                  {delay: 100 * time.Millisecond, most: 20},
		"without ids":              {delay: 100 * time.Millisecond, most: 20, noIDs: true},
		"beyond what can be read":  {delay: 100 * time.Millisecond, most: 20, cap: 500},
		"after minutes of retries": {delay: 5 * time.Minute, rate: 1, most: 610},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m, q := filled(2000, func(_ int, l *deadletter.Letter) {
					if c.noIDs {
						l.Message.ID = ""
					}
				})
				q.Cap = c.cap
				failAfter(q, c.delay)
				r, err := m.Redrive(t.Context(), deadletter.RedriveOptions{Options: deadletter.Options{Rate: c.rate}})
				if !errors.Is(err, deadletter.ErrReturning) || r.Done > c.most || r.Returned < r.Done/2 {
					t.Errorf("got %+v, %v", r, err)
				}
			})
		})
	}
}

func TestRedriveToldToKeepGoingStillEndsWithItsSnapshot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := filled(200)
		failAfter(q, time.Millisecond)
		if r, err := m.Redrive(t.Context(), deadletter.RedriveOptions{KeepGoing: true, Options: deadletter.Options{Rate: 50}}); err != nil || r.Done != 200 {
			t.Errorf("got %+v, %v", r, err)
		}
	})
}

func TestOtherFailuresDoNotStopARedrive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := filled(200)
		q.OnSend = func(_ context.Context, batch letters) error {
			for range batch {
				q.Add(letter(9999), letter(9998))
			}
			return nil
		}
		if r, err := m.Redrive(t.Context(), deadletter.RedriveOptions{Options: deadletter.Options{Rate: 50}}); err != nil || r.Done != 200 {
			t.Errorf("got %+v, %v", r, err)
		}
	})
}

// A shortSighted queue counts only as far as it can read.
type shortSighted struct{ *fake.Queue }

func (q shortSighted) Stats(context.Context) (deadletter.Stats, error) {
	return deadletter.Stats{Depth: int64(min(q.Depth(), q.Cap)), Partial: true}, nil
}

func TestDepthThatIsOnlyALowerBoundDoesNotStopARedrive(t *testing.T) {
	m, q := filled(1000)
	q.Cap, m.Queue = 100, shortSighted{q}
	if r, err := m.Redrive(t.Context(), selecting(deadletter.Filter{})); !errors.Is(err, deadletter.ErrPartial) || r.Done != 100 {
		t.Errorf("got %+v, %v", r, err)
	}
}

func TestReplayRemovesOnlyWhatWasHandled(t *testing.T) {
	m, q := filled(90)
	r, err := m.Replay(t.Context(), deadletter.RedriveOptions{}, func(_ context.Context, l *deadletter.Letter) error {
		if l.Message.Redrives != 1 || l.Record.Reason == "ValidationFailed" {
			return errors.New("still wrong")
		}
		return nil
	})
	left := listIDs(t, m, deadletter.Filter{Reasons: []string{"ValidationFailed"}})
	if err != nil || r.Done != 60 || r.Failed != 30 || q.Depth() != 30 || len(left) != 30 || q.Sent() != nil {
		t.Errorf("got %+v, %v, with %d left", r, err, q.Depth())
	}
}

func TestReplayStopsWhenTheHandlerKeepsFailing(t *testing.T) {
	m, q := filled(90)
	broken := errors.New("broken")
	r, err := m.Replay(t.Context(), deadletter.RedriveOptions{}, func(context.Context, *deadletter.Letter) error { return broken })
	if !errors.Is(err, deadletter.ErrReturning) || !errors.Is(err, broken) || r.Failed != 10 || q.Depth() != 90 {
		t.Errorf("got %+v, %v", r, err)
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	m, q := filled(1)
	_, negative := m.Redrive(t.Context(), deadletter.RedriveOptions{Options: deadletter.Options{Limit: -1}})
	_, unnamed := (&deadletter.Manager{Queue: q}).Redrive(t.Context(), deadletter.RedriveOptions{})
	_, noJournal := m.Discard(t.Context(), deadletter.DiscardOptions{By: "me", Why: "junk"})
	_, noAge := m.Purge(t.Context(), 0, deadletter.DiscardOptions{Options: deadletter.Options{DryRun: true}})
	if errs := []error{negative, unnamed, noJournal, noAge}; slices.Contains(errs, nil) || q.Depth() != 1 {
		t.Errorf("got %q", errs)
	}
}
