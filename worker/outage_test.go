package worker_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/worker"
)

func TestOutageUnderABacklogCostsNothing(t *testing.T) {
	const backlog, outage, work, concurrency = 100_000, 5 * time.Minute, 10 * time.Millisecond, 32
	for name, format := range map[string]string{"unkeyed": "m%d", "keyed": "m%[1]d/k%[1]d"} {
		t.Run(name, func(t *testing.T) {
			inRig(t, func(r *rig) {
				r.send(numbered(format, backlog)...)
				var probes, done, charged atomic.Int64
				w := worker.New(r.broker, r.config)
				w.Handle(worker.Consumer{Source: source}, handler.Func(func(_ context.Context, m *handler.Message) error {
					if m.Attempt > 1 {
						charged.Add(1)
					}
					if time.Since(r.began) < outage {
						probes.Add(1)
						return fmt.Errorf("dial: %w", syscall.ECONNREFUSED)
					}
					time.Sleep(work)
					done.Add(1)
					return nil
				}))
				p := r.run(w)

				pass(outage - time.Second)
				r.wantState(p, worker.BreakerOpen, "connection refused")
				if p.Live() != nil || p.Ready() == nil {
					r.Errorf("Live is %v and Ready %v, want live and not ready", p.Live(), p.Ready())
				}
				if most := int64(concurrency * (outage/time.Second + 3)); probes.Load() > most {
					r.Errorf("the dependency got %d calls, want at most %d", probes.Load(), most)
				}
				pass(4 * time.Second)
				before := done.Load()
				pass(time.Second)
				if rate, full := done.Load()-before, int64(concurrency*time.Second/work); rate < full*99/100 {
					r.Errorf("3s after the outage the rate is %d a second, want %d", rate, full)
				}
				pass(15 * time.Minute)
				if done.Load() != backlog || charged.Load() != 0 {
					r.Errorf("%d are done and %d spent an attempt, want %d and 0", done.Load(), charged.Load(), backlog)
				}
				want(r, "dead", r.dead())
			})
		})
	}
}

func TestMessagesThatAreAlwaysUnavailableLetHealthyOnesPassAndThenDie(t *testing.T) {
	for name, format := range map[string]string{"unkeyed": "bad%d", "keyed": "bad%[1]d/k%[1]d"} {
		t.Run(name, func(t *testing.T) {
			inRig(t, func(r *rig) {
				r.send(numbered(format, 1000)...)
				r.send(numbered("good%d", 1000)...)
				r.start(worker.Consumer{Retry: retry.Policy{MaxOutage: 10 * time.Minute}}, func(_ context.Context, m *handler.Message) error {
					if time.Sleep(10 * time.Millisecond); strings.HasPrefix(m.ID, "bad") {
						return handler.Unavailable(errFailed)
					}
					return nil
				})
				pass(45 * time.Second)
				if n := len(r.succeeded()); n != 1000 {
					r.Errorf("%d healthy messages are done after 45s, want 1000", n)
				}
				pass(9 * time.Minute)
				want(r, "dead within MaxOutage", r.dead())
				pass(45 * time.Minute)
				if n := len(r.dead()); n != 1000 {
					r.Errorf("%d dead letters, want 1000", n)
				}
			})
		})
	}
}

func TestOneMessageDoesNotOpenTheBreaker(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a/k")
		p := r.start(worker.Consumer{}, failing("a", 1, handler.Unavailable(errFailed)))
		pass(5 * time.Minute)
		if n := len(r.runsOf("a")); n < 20 {
			r.Fatalf("it ran only %d times", n)
		}
		r.wantState(p, worker.Running, "")
	})
}

func TestThrottlingPausesTheConsumerAndSpendsNoAttempt(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send(numbered("m%d", 50)...)
		p := r.start(worker.Consumer{Concurrency: 1}, func(context.Context, *handler.Message) error {
			if time.Since(r.began) < 20*time.Minute {
				return handler.Throttled(time.Minute, errors.New("429"))
			}
			return nil
		})
		pass(19*time.Minute + time.Second)
		r.wantState(p, worker.Throttled, "429")
		if n := len(r.runsOf("")); n != 20 {
			r.Errorf("%d calls in 20 throttled minutes, want 20", n)
		}
		pass(15 * time.Minute)
		for _, x := range r.runsOf("") {
			if x.attempt != 1 {
				r.Errorf("%s spent an attempt", x.id)
			}
		}
		if n := len(r.succeeded()); n != 50 {
			r.Errorf("%d are done, want 50", n)
		}
	})
}

func TestHealthLeavesOutTheValueThatADriverQuotesInAnOutage(t *testing.T) {
	quoting := errors.New("Error 1062 (23000): Duplicate entry '4111-1111' for key 'card'")
	for state, outcome := range map[worker.State]error{worker.Throttled: handler.Throttled(time.Minute, quoting), worker.BreakerOpen: handler.Unavailable(quoting)} {
		inRig(t, func(r *rig) {
			r.send(numbered("m%d", 50)...)
			p := r.start(worker.Consumer{Concurrency: 1}, func(context.Context, *handler.Message) error { return outcome })
			pass(5 * time.Second)
			r.wantState(p, state, "Duplicate entry [redacted]")
		})
	}
}

func TestClassifyChangesAnOutcome(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a")
		r.start(worker.Consumer{Retry: retry.Policy{Classify: func(err error) error { return handler.Permanent("Classified", err) }}}, fail)
		pass(time.Minute)
		want(r, "dead", r.dead(), "a:Classified")
	})
}

func TestRateLimitsStarts(t *testing.T) {
	for _, rate := range []float64{0.5, 10, 1000} {
		inRig(t, func(r *rig) {
			r.send(numbered("m%d", int(12*rate))...)
			r.start(worker.Consumer{Rate: rate}, succeed)
			pass(10 * time.Second)
			if n := float64(len(r.succeeded())); n < 10*rate || n > 10*rate+max(1, rate/100) {
				r.Errorf("%v ran in 10s at a rate of %v", n, rate)
			}
		})
	}
}

func TestPauseAndResume(t *testing.T) {
	inRig(t, func(r *rig) {
		p := r.start(worker.Consumer{}, succeed)
		if err := p.Pause("typo"); err == nil || !strings.Contains(err.Error(), source) {
			r.Errorf("pausing an unknown consumer gave %v, want the known names", err)
		}
		if err := p.Pause(source); err != nil {
			r.Fatal(err)
		}
		r.send("a")
		pass(time.Hour)
		want(r, "done while paused", r.succeeded())
		r.wantState(p, worker.Paused, "")
		if err := p.Resume(source); err != nil {
			r.Fatal(err)
		}
		pass(time.Second)
		want(r, "done", r.succeeded(), "a")
	})
}

func TestHaltStopsAtTheRecordAndNamesIt(t *testing.T) {
	inRig(t, func(r *rig) {
		var fixed atomic.Bool
		consumer := worker.Consumer{OnExhausted: worker.Halt, Retry: retry.Policy{MaxAttempts: 2}}
		h := func(_ context.Context, m *handler.Message) error {
			if m.ID == "b" && !fixed.Load() {
				return errFailed
			}
			return nil
		}
		r.send("a/k", "b/k", "c/k")
		p := r.start(consumer, h)
		pass(time.Minute)
		r.send("other")
		pass(time.Hour)
		want(r, "done", r.succeeded(), "a")
		r.wantState(p, worker.Halted, `message "b"`)
		if p.Live() != nil || p.Ready() == nil {
			r.Errorf("Live is %v and Ready %v, want live and not ready", p.Live(), p.Ready())
		}

		_ = p.stop()
		p = r.start(consumer, h)
		pass(time.Hour)
		r.wantState(p, worker.Halted, errFailed.Error())
		fixed.Store(true)
		_ = p.Resume(source)
		pass(time.Second)
		want(r, "attempts", r.attemptsOf("b"), 1, 2, 2, 2)
		want(r, "runs of its follower", r.attemptsOf("c"), 1)
		want(r, "dead", r.dead())
	})
}
