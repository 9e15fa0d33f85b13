package middleware_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/middleware"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
)

func through(ctx context.Context, m handler.Middleware, f func(context.Context) error) error {
	return m(handler.Func(func(ctx context.Context, _ *handler.Message) error { return f(ctx) })).Handle(ctx, &handler.Message{})
}

func TestTimeoutActsAsADeadlineHoweverItIsWatched(t *testing.T) {
	for name, wait := range map[string]func(context.Context) error{
		"done":   func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
		"polled": func(ctx context.Context) error { time.Sleep(time.Minute); return ctx.Err() },
		"cause":  func(ctx context.Context) error { time.Sleep(time.Minute); return context.Cause(ctx) },
		"child": func(ctx context.Context) error {
			child, cancel := context.WithCancel(ctx)
			defer cancel()
			<-child.Done()
			return child.Err()
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			err := through(t.Context(), middleware.Timeout(time.Minute), wait)
			if !errors.Is(err, context.DeadlineExceeded) || strings.Count(err.Error(), "timeout of 1m0s") != 1 || time.Since(began) != time.Minute {
				t.Errorf("%s: got %v after %v", name, err, time.Since(began))
			}
		})
	}
}

func TestTimeoutLetsALateSuccessStandAndEndsTheContextOnReturn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if err := through(t.Context(), middleware.Timeout(time.Second), func(context.Context) error { time.Sleep(time.Minute); return nil }); err != nil {
			t.Error(err)
		}
		var kept context.Context
		_ = through(t.Context(), middleware.Timeout(time.Second), func(ctx context.Context) error { kept = ctx; return nil })
		if !errors.Is(kept.Err(), context.Canceled) {
			t.Errorf("after the handler its context has %v", kept.Err())
		}
	})
}

func TestTimeoutPassesOnItsParentsCause(t *testing.T) {
	parent, cancel := context.WithCancelCause(t.Context())
	cancel(transport.ErrLeaseLost)
	if err := through(parent, middleware.Timeout(time.Hour), context.Cause); !errors.Is(err, transport.ErrLeaseLost) {
		t.Errorf("the cause is %v", err)
	}
}

func TestJudge(t *testing.T) {
	failed := errors.New("failed")
	rules := middleware.Rules{Policy: retry.Policy{MaxAttempts: 3}}
	longOutage := &transport.Mark{OutageSince: time.Now().Add(-2 * time.Hour)}
	for name, c := range map[string]struct {
		message handler.Message
		mark    *transport.Mark
		err     error
		want    string
	}{
		"failure":            {handler.Message{Attempt: 2}, nil, failed, "retry "},
		"last failure":       {handler.Message{Attempt: 3}, nil, failed, "dead_letter RetriesExhausted"},
		"outage":             {handler.Message{Attempt: 3}, nil, handler.Unavailable(failed), "unavailable "},
		"long outage":        {handler.Message{Attempt: 1}, longOutage, handler.Unavailable(failed), "retry "},
		"due after its end":  {handler.Message{ExpiresAt: time.Now().Add(time.Hour)}, nil, handler.RetryAfter(2*time.Hour, failed), "dead_letter Expired"},
		"duplicate":          {handler.Message{}, nil, idempotency.ErrDuplicate, "duplicate "},
		"another's sentinel": {handler.Message{}, nil, fmt.Errorf("nested: %w", idempotency.ErrDuplicate), "retry "},
		"busy":               {handler.Message{Attempt: 3}, nil, idempotency.ErrBusy, "busy "},
	} {
		v := rules.Judge(t.Context(), &c.message, c.mark, c.err)
		if got := fmt.Sprint(v.Decision, " ", v.Reason); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestPanicInClassifyIsAFailure(t *testing.T) {
	rules := middleware.Rules{Policy: retry.Policy{Classify: func(error) error { panic("boom") }}}
	if v := rules.Judge(t.Context(), &handler.Message{}, nil, errors.New("failed")); v.Decision != middleware.Again || v.Error() != "panic: boom" {
		t.Errorf("got %v: %v", v.Decision, v)
	}
}

type transactional struct{ idempotency.Inbox }

func (transactional) Transactional() bool { return true }

func TestMessageWithoutAnIDRunsUnlessEffectsMustHappenOnce(t *testing.T) {
	inbox, err := new(idempotency.Memory).Inbox(idempotency.Auto)
	if err != nil {
		t.Fatal(err)
	}
	runs := 0
	count := func(context.Context) error { runs++; return nil }
	err = errors.Join(through(t.Context(), middleware.Idempotency(inbox), count), through(t.Context(), middleware.Idempotency(inbox), count))
	if err != nil || runs != 2 {
		t.Errorf("%d runs and %v, want both to run", runs, err)
	}
	if err := through(t.Context(), middleware.Idempotency(transactional{inbox}), count); handler.OutcomeOf(err).Reason != "MissingID" || runs != 2 {
		t.Errorf("in a transaction it gave %v", err)
	}
}

func ExampleRetry() {
	h := handler.Chain(handler.Func(func(context.Context, *handler.Message) error { panic("boom") }),
		middleware.Retry(middleware.Rules{Policy: retry.Policy{MaxAttempts: 2}}), middleware.Recover())

	for attempt := 1; attempt <= 2; attempt++ {
		v, _ := errors.AsType[*middleware.Verdict](h.Handle(context.Background(), &handler.Message{Attempt: attempt}))
		fmt.Println(v.Decision, v)
	}
	// Output:
	// retry panic: boom
	// dead_letter panic: boom
}
