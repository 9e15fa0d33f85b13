package worker_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

func sleeping(d time.Duration) handler.Func {
	return func(ctx context.Context, _ *handler.Message) error {
		time.Sleep(d)
		return ctx.Err()
	}
}

func TestShutdownFinishesRunningHandlersAndReleasesTheRest(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a1/a", "a2/a", "b")
		first := r.start(worker.Consumer{Concurrency: 1}, sleeping(10*time.Second))
		pass(time.Second)
		if err := first.stop(); err != nil || time.Since(r.began) != 10*time.Second {
			r.Errorf("Run returned %v after %v, want nil after 10s", err, time.Since(r.began))
		}
		want(r, "done", r.succeeded(), "a1")
		r.start(worker.Consumer{}, succeed)
		pass(time.Second)
		for _, id := range []string{"a1", "a2", "b"} {
			want(r, "attempts of "+id, r.attemptsOf(id), 1)
		}
	})
}

func TestShutdownCancelsHandlersAfterTheGracePeriodAtNoCost(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a")
		for range 2 * transport.MaxRunners {
			p := r.start(worker.Consumer{}, untilCancelled)
			pass(time.Second)
			began := time.Now()
			if err := p.stop(); !errors.Is(err, worker.ErrShutdown) || time.Since(began) != 25*time.Second {
				r.Fatalf("Run returned %v after %v, want ErrShutdown after 25s", err, time.Since(began))
			}
		}
		want(r, "attempts", r.attemptsOf("a"), 1, 1, 1, 1, 1, 1)
		if err := r.runsOf("a")[0].err; !errors.Is(err, worker.ErrShutdown) {
			r.Errorf("the handler's context ended with %v", err)
		}
	})
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

func TestShutdownEndsInTimeThoughAHandlerNeverReturns(t *testing.T) {
	inRig(t, func(r *rig) {
		release := make(chan struct{})
		defer close(release)
		r.config.Closer = closerFunc(func() error { <-release; return nil })
		r.send("a")
		p := r.start(worker.Consumer{}, func(context.Context, *handler.Message) error { <-release; return nil })
		pass(0)
		if err := p.stop(); !errors.Is(err, worker.ErrShutdown) || time.Since(r.began) > 30*time.Second {
			r.Errorf("Run returned %v after %v, want ErrShutdown within 30s", err, time.Since(r.began))
		}
	})
}

func TestLockIsRenewedFromReceiptToSettlement(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a", "b")
		r.start(worker.Consumer{Concurrency: 1, Timeout: time.Hour, Idempotency: idempotency.Off}, sleeping(5*time.Minute))
		pass(time.Hour)
		want(r, "done", r.succeeded(), "a", "b")
		if n := len(r.runsOf("")); n != 2 {
			r.Errorf("%d runs, want 2", n)
		}
	})
}

func TestLostLockCancelsTheHandlerAndSpendsNoAttempt(t *testing.T) {
	inRig(t, func(r *rig) {
		r.broker.Inject(memory.Faults{Renew: errFailed})
		r.send("a")
		r.start(worker.Consumer{}, untilCancelled)
		pass(5*time.Minute + time.Second)
		want(r, "attempts", r.attemptsOf("a"), 1, 1, 1, 1, 1)
		if err := r.runsOf("a")[0].err; !errors.Is(err, transport.ErrLeaseLost) {
			r.Errorf("the handler's context ended with %v", err)
		}
		want(r, "dead", r.dead())
	})
}

func TestHandlerPastItsTimeoutKeepsItsKeyAndIsReported(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a1/a", "a2/a")
		p := r.start(worker.Consumer{Timeout: 10 * time.Second}, func(_ context.Context, m *handler.Message) error {
			if m.ID == "a1" {
				time.Sleep(time.Minute)
			}
			return nil
		})
		pass(15 * time.Second)
		r.wantState(p, worker.Running, "")
		pass(15 * time.Second)
		r.wantState(p, worker.Stuck, `"a1"`)
		if p.Live() == nil {
			r.Error("a stuck handler left the worker live")
		}
		pass(time.Minute)
		want(r, "done", r.succeeded(), "a1", "a2")
		r.wantState(p, worker.Running, "")
	})
}

func TestBrokerOutageIsNotReadyButLive(t *testing.T) {
	inRig(t, func(r *rig) {
		p := r.start(worker.Consumer{}, succeed)
		r.broker.Inject(memory.Faults{Down: true})
		pass(time.Hour)
		r.wantState(p, worker.Unreachable, "")
		if p.Live() != nil || p.Ready() == nil {
			r.Errorf("Live is %v and Ready %v, want live and not ready", p.Live(), p.Ready())
		}
		if n := strings.Count(r.logged(), "unwell"); n != 1 {
			r.Errorf("the outage was logged %d times, want once", n)
		}
		r.broker.Inject(memory.Faults{})
		r.send("a")
		pass(5 * time.Second)
		want(r, "done", r.succeeded(), "a")
		if err := p.Ready(); err != nil {
			r.Error(err)
		}
	})
}

func TestSilentLinkIsRebuilt(t *testing.T) {
	inRig(t, func(r *rig) {
		r.start(worker.Consumer{}, succeed)
		pass(time.Minute)
		r.broker.Silence()
		r.send("a")
		pass(5 * time.Second)
		want(r, "done on the silent link", r.succeeded())
		pass(30 * time.Second)
		want(r, "done", r.succeeded(), "a")
	})
}

func TestFullWindowNamesTheKey(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send(numbered("m%d/hot", 500)...)
		p := r.start(worker.Consumer{Window: 100}, failing("m0", 1, handler.RetryAfter(time.Hour, errFailed)))
		pass(time.Minute)
		r.wantState(p, worker.Blocked, `99 messages wait behind key "hot"`)
	})
}

func TestWindowIsBoundedInBytes(t *testing.T) {
	inRig(t, func(r *rig) {
		for range 100 {
			r.publish(handler.Outgoing{Key: "k", Body: make([]byte, 1000)})
		}
		p := r.start(worker.Consumer{WindowBytes: 10_000}, sleeping(time.Second))
		pass(1500 * time.Millisecond)
		if held := p.Status()[0].Held; held != 10 {
			r.Errorf("%d messages are held, want 10", held)
		}
	})
}

func TestSecondWorkerAddsCapacity(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send(numbered("m%d", 400)...)
		r.start(worker.Consumer{Concurrency: 2}, sleeping(time.Second))
		pass(0)
		r.start(worker.Consumer{Concurrency: 2}, sleeping(time.Second))
		pass(105 * time.Second)
		if n := len(r.succeeded()); n != 400 {
			r.Errorf("%d are done, want 400", n)
		}
	})
}

type closeCounter int

func (c *closeCounter) Close() error { *c++; return nil }

func TestMistakesFailAtStartNamingTheCause(t *testing.T) {
	ok := worker.Consumer{Source: "a"}
	for cause, consumers := range map[string][]worker.Consumer{
		"there is no consumer":  nil,
		"Source is empty":       {{}},
		"Concurrency is -1":     {{Source: "a", Concurrency: -1}},
		"Timeout is 30ns":       {{Source: "a", Timeout: 30}},
		"Rate is NaN":           {{Source: "a", Rate: math.NaN()}},
		"Retry.Multiplier":      {{Source: "a", Retry: retry.Policy{Multiplier: 0.5}}},
		"Ordering is 7":         {{Source: "a", Ordering: 7}},
		"goes with HandleBatch": {{Source: "a", Batch: worker.Batch{Size: 5}}},
		"has no transaction":    {{Source: "a", Idempotency: idempotency.Transaction}},
		"same Source and Group": {ok, ok},
		"same Name":             {ok, {Source: "b", Name: "a"}},
	} {
		inRig(t, func(r *rig) {
			var closed closeCounter
			r.config.Closer = &closed
			w := worker.New(r.broker, r.config)
			for _, c := range consumers {
				w.Handle(c, handler.Func(succeed))
			}
			if err := w.Run(r.Context()); err == nil || !strings.Contains(err.Error(), cause) {
				r.Errorf("Run returned %v, want %q", err, cause)
			}
			if _ = w.Close(); closed != 1 || w.Live() == nil {
				r.Errorf("closed %d times and Live is %v, want once and an error", closed, w.Live())
			}
		})
	}
}

func TestHandlersSeeRunValuesAndMiddlewareInOrder(t *testing.T) {
	type key struct{}
	inRig(t, func(r *rig) {
		var seen []string
		named := func(name string) []handler.Middleware {
			return []handler.Middleware{func(next handler.Handler) handler.Handler {
				return handler.Func(func(ctx context.Context, m *handler.Message) error {
					seen = append(seen, name)
					return next.Handle(ctx, m)
				})
			}}
		}
		ctx, stop := context.WithCancel(context.WithValue(r.Context(), key{}, "value"))
		r.config.Middleware = named("worker")
		w := worker.New(r.broker, r.config)
		w.Handle(worker.Consumer{Source: source, Middleware: named("consumer")}, handler.Func(func(ctx context.Context, _ *handler.Message) error {
			stop()
			seen = append(seen, ctx.Value(key{}).(string), idempotency.KeyFrom(ctx).Consumer, handler.MessageFrom(ctx).ID)
			return ctx.Err()
		}))
		r.send("a")
		if err := w.Run(ctx); err != nil {
			r.Fatal(err)
		}
		want(r, "seen", seen, "worker", "consumer", "value", source, "a")
	})
}
