package worker_test

import (
	"context"
	"errors"
	"io/fs"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

func TestRetryIsBoundedExponentialAndNeverEarly(t *testing.T) {
	for _, mode := range []retry.Mode{retry.Auto, retry.InPlace, retry.Broker} {
		t.Run(mode.String(), func(t *testing.T) {
			inRig(t, func(r *rig) {
				r.send("a")
				r.start(worker.Consumer{Retry: retry.Policy{Mode: mode}}, fail)
				pass(time.Hour)
				want(r, "attempts", r.attemptsOf("a"), 1, 2, 3, 4, 5, 6, 7, 8)
				want(r, "dead", r.dead(), "a:RetriesExhausted")
				runs, delay := r.runsOf("a"), 200*time.Millisecond
				for i := 1; i < len(runs); i++ {
					if gap := runs[i].at - runs[i-1].at; gap < delay || gap > delay+delay/5+time.Second {
						r.Errorf("attempt %d came after %v, want %v plus jitter", i+1, gap, delay)
					}
					delay = min(4*delay, 10*time.Minute)
				}
			})
		})
	}
}

func TestLongWaitsLeaveTheProcessUnlessKeyed(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("plain", "keyed/k")
		p := r.start(worker.Consumer{Retry: retry.Policy{Initial: time.Minute}}, fail)
		pass(time.Second)
		if s := p.Status()[0]; s.Held != 1 || s.Waiting != 1 || s.InFlight != 0 {
			r.Errorf("status is %+v, want only the keyed message held, and waiting", s)
		}
	})
}

func TestFollowersWaitForARetryWhileOtherKeysFlow(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a1/a", "a2/a", "b1/b", "b2/b")
		r.start(worker.Consumer{Concurrency: 1}, failing("a1", 1, handler.RetryAfter(30*time.Minute, errFailed)))
		pass(29 * time.Minute)
		want(r, "done early", r.succeeded(), "b1", "b2")
		pass(2 * time.Minute)
		want(r, "done", r.succeeded(), "b1", "b2", "a1", "a2")
	})
}

func TestBrokerModeLetsAFailedMessageStepAside(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a1/a", "a2/a")
		r.start(worker.Consumer{Retry: retry.Policy{Mode: retry.Broker}}, failing("a1", 1, errFailed))
		pass(time.Minute)
		want(r, "done", r.succeeded(), "a2", "a1")
	})
}

func TestShortWaitsDoNotFillTheWindow(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send(append(numbered("bad%d", 200), "good")...)
		r.start(worker.Consumer{Window: 20, Retry: retry.Policy{Initial: 4 * time.Second}}, func(_ context.Context, m *handler.Message) error {
			if m.ID == "good" {
				return nil
			}
			return errFailed
		})
		pass(time.Second)
		want(r, "done", r.succeeded(), "good")
	})
}

// A fussyBroker is slowed by more than two messages that wait in place.
type fussyBroker struct{ transport.Transport }

type fussyReceiver struct{ transport.Receiver }

func (b fussyBroker) Open(ctx context.Context, source transport.Source, plan transport.Plan) (transport.Receiver, error) {
	receiver, err := b.Transport.Open(ctx, source, plan)
	return fussyReceiver{receiver}, err
}

func (fussyReceiver) Traits() transport.Traits { return transport.Traits{Retry: true, Waiters: 2} }

func TestShortWaitsKeepToWhatTheBrokerBears(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send(numbered("m%d", 50)...)
		w := worker.New(fussyBroker{r.broker}, r.config)
		w.Handle(worker.Consumer{Source: source}, handler.Func(func(_ context.Context, m *handler.Message) error {
			if m.Attempt == 1 {
				return errFailed
			}
			return nil
		}))
		p := r.run(w)
		wantHeld := func(when string, n int) {
			pass(100 * time.Millisecond)
			if s := p.Status()[0]; s.Held != n {
				r.Errorf("%s the status is %+v, want %d held", when, s, n)
			}
		}
		wantHeld("at first", 2)
		pass(10 * time.Second)
		r.send("soon")
		wantHeld("soon after the crowd", 0)
		pass(time.Minute)
		r.send("later")
		wantHeld("long after it", 1)
	})
}

func TestKeyWaitsUntilItsDeadLetterIsConfirmed(t *testing.T) {
	inRig(t, func(r *rig) {
		r.broker.Inject(memory.Faults{DeadLetter: errors.New("no room")})
		r.send("a1/a", "a2/a", "b")
		p := r.start(worker.Consumer{}, failing("a1", 1, handler.Permanent("Bad", errFailed)))
		pass(time.Minute)
		want(r, "done", r.succeeded(), "b")
		r.wantState(p, worker.Refused, "no room")

		r.broker.Inject(memory.Faults{})
		pass(6 * time.Second)
		want(r, "done", r.succeeded(), "b", "a2")
		want(r, "dead", r.dead(), "a1:Bad")
		want(r, "attempts", r.attemptsOf("a1"), 1)
		r.wantState(p, worker.Running, "")
	})
}

func TestRefusedRetryCopyWaitsInPlace(t *testing.T) {
	inRig(t, func(r *rig) {
		r.broker.Inject(memory.Faults{Retry: errors.New("no room")})
		r.send("a")
		p := r.start(worker.Consumer{Retry: retry.Policy{Initial: time.Minute}}, failing("a", 1, errFailed))
		pass(time.Second)
		r.wantState(p, worker.Refused, "retry copy")
		pass(58 * time.Second)
		want(r, "attempts so far", r.attemptsOf("a"), 1)
		pass(time.Minute)
		want(r, "attempts", r.attemptsOf("a"), 1, 2)
	})
}

func TestBlockedCopiesStallNoAck(t *testing.T) {
	inRig(t, func(r *rig) {
		r.broker.Inject(memory.Faults{Blocked: true})
		r.send("bad", "a1/a", "a2/a")
		p := r.start(worker.Consumer{}, failing("bad", 1, handler.Permanent("Bad", nil)))
		pass(10 * time.Second)
		want(r, "done", r.succeeded(), "a1", "a2")
		r.wantState(p, worker.Refused, "not confirmed")

		began := time.Now()
		if err := p.stop(); err == nil || time.Since(began) > 30*time.Second {
			r.Errorf("Run returned %v after %v, want an error within 30s", err, time.Since(began))
		}
	})
}

func TestAttemptsInPlaceSurviveARestartAndACut(t *testing.T) {
	inRig(t, func(r *rig) {
		consumer := worker.Consumer{Retry: retry.Policy{MaxAttempts: 3, Initial: time.Minute, Multiplier: 1}}
		r.send("a/k")
		first := r.start(consumer, fail)
		pass(time.Second)
		if err := first.stop(); err != nil {
			r.Fatal(err)
		}
		r.start(consumer, fail)
		pass(50 * time.Second)
		want(r, "attempts before it is due", r.attemptsOf("a"), 1)
		pass(30 * time.Second)
		r.broker.Cut()
		pass(time.Hour)
		want(r, "attempts", r.attemptsOf("a"), 1, 2, 3)
	})
}

func TestHandlerAccidentsAreFailures(t *testing.T) {
	for name, c := range map[string]struct {
		handler handler.Func
		text    string
	}{
		"panic":       {func(context.Context, *handler.Message) error { panic("boom") }, "panic: boom"},
		"nil pointer": {func(context.Context, *handler.Message) error { return (*fs.PathError)(nil) }, "nil pointer"},
		"goexit":      {func(context.Context, *handler.Message) error { runtime.Goexit(); return nil }, "goroutine exited"},
	} {
		t.Run(name, func(t *testing.T) {
			inRig(t, func(r *rig) {
				r.send("a", "b")
				r.start(worker.Consumer{Concurrency: 1, Retry: retry.Policy{MaxAttempts: 2}}, c.handler)
				pass(time.Minute)
				want(r, "dead", r.dead(), "a:RetriesExhausted", "b:RetriesExhausted")
				if got := r.letters()[0].Record; got.Attempts != 2 || !strings.Contains(got.Error, c.text) || got.Stack == "" {
					r.Errorf("record is %+v, want 2 attempts, a stack and %q", got, c.text)
				}
			})
		})
	}
}

func TestTimeToLiveAndDelay(t *testing.T) {
	inRig(t, func(r *rig) {
		r.publish(
			handler.Outgoing{ID: "slow", Key: "k"},
			handler.Outgoing{ID: "stale", Key: "k", TTL: time.Second},
			handler.Outgoing{ID: "later", Key: "k", Delay: time.Minute},
			handler.Outgoing{ID: "next", Key: "k"},
			handler.Outgoing{ID: "doomed", TTL: time.Minute},
		)
		r.start(worker.Consumer{}, func(_ context.Context, m *handler.Message) error {
			if m.ID == "doomed" {
				return handler.RetryAfter(time.Hour, errFailed)
			}
			time.Sleep(2 * time.Second)
			return nil
		})
		pass(2 * time.Minute)
		want(r, "done", r.succeeded(), "slow", "next", "later")
		want(r, "dead", r.dead(), "doomed:Expired", "stale:Expired")
		if at := r.runsOf("later")[0].at; at < time.Minute {
			r.Errorf("the delayed message ran after %v", at)
		}
	})
}

func TestDuplicatesConflictsAndDiscards(t *testing.T) {
	for _, skip := range []bool{false, true} {
		inRig(t, func(r *rig) {
			r.send("a", "a", "dropped", "dropped")
			r.start(worker.Consumer{SkipConflicts: skip}, func(_ context.Context, m *handler.Message) error {
				time.Sleep(time.Second)
				if m.ID == "dropped" {
					return handler.Discard("Spam")
				}
				return nil
			})
			pass(time.Minute)
			r.publish(handler.Outgoing{ID: "a", Body: []byte("other")})
			pass(time.Minute)
			want(r, "runs of a", r.attemptsOf("a"), 1)
			want(r, "runs of dropped", r.attemptsOf("dropped"), 1, 1)
			if skip {
				want(r, "dead", r.dead())
			} else {
				want(r, "dead", r.dead(), "a:IdempotencyConflict")
			}
		})
	}
}

func TestConsumerIDIsTheSameOnCopiesAndRedrives(t *testing.T) {
	inRig(t, func(r *rig) {
		var fixed atomic.Bool
		r.send("a")
		p := r.start(worker.Consumer{
			ID:    func(m *handler.Message) string { return "tenant-" + m.ID },
			Retry: retry.Policy{Mode: retry.Broker, MaxAttempts: 2},
		}, func(context.Context, *handler.Message) error {
			if fixed.Load() {
				return nil
			}
			return errFailed
		})
		pass(time.Minute)
		fixed.Store(true)
		manager, err := p.DeadLetters(r.Context(), source)
		if err != nil {
			r.Fatal(err)
		}
		defer manager.Queue.Close()
		if _, err := manager.Redrive(r.Context(), deadletter.RedriveOptions{}); err != nil {
			r.Fatal(err)
		}
		pass(time.Minute)
		want(r, "attempts", r.attemptsOf("tenant-a"), 1, 2, 1)
	})
}

func TestPanicInConsumerKeyDeadLettersThatMessage(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("long", "x")
		r.start(worker.Consumer{Key: func(m *handler.Message) string { return m.ID[:3] }}, succeed)
		pass(time.Second)
		want(r, "done", r.succeeded(), "long")
		want(r, "dead", r.dead(), "x:Unreadable")
	})
}

func TestReplayRunsTheHandlerOnDeadLetters(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a", "b")
		first := r.start(worker.Consumer{Retry: retry.Policy{MaxAttempts: 1}}, fail)
		pass(time.Second)
		_ = first.stop()

		w := worker.New(r.broker, r.config)
		w.Handle(worker.Consumer{Source: source}, r.recorded(failing("b", 1, errFailed)))
		result, err := w.Replay(r.Context(), source, deadletter.RedriveOptions{})
		if err != nil || result.Done != 1 || result.Failed != 1 {
			r.Errorf("Replay gave %+v, %v; want one done and one failed", result, err)
		}
		want(r, "done", r.succeeded(), "a")
		want(r, "dead", r.dead(), "b:RetriesExhausted")
	})
}
