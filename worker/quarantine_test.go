package worker_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

func TestOnlyTheMessageThatKillsTheProcessIsQuarantined(t *testing.T) {
	for _, batched := range []bool{false, true} {
		inRig(t, func(r *rig) {
			r.send(numbered("m%[1]d/k%[1]d", 100)...)
			r.send("killer/k", "follower/k")
			r.send(numbered("n%d", 100)...)

			var done sync.Map
			crashes := 0
			for ; crashes < 10; crashes++ {
				crashed := make(chan struct{})
				h := func(ctx context.Context, batch []*handler.Message) error {
					time.Sleep(time.Second)
					for _, m := range batch {
						if m.ID == "killer" {
							r.broker.Inject(memory.Faults{Down: true})
							close(crashed)
							<-ctx.Done()
						}
					}
					if time.Sleep(time.Second); ctx.Err() == nil {
						for _, m := range batch {
							done.Store(m.ID, true)
						}
					}
					return ctx.Err()
				}
				var p process
				if batched {
					p = r.startBatch(worker.Consumer{Batch: worker.Batch{Size: 10}}, h)
				} else {
					p = r.start(worker.Consumer{}, func(ctx context.Context, m *handler.Message) error { return h(ctx, []*handler.Message{m}) })
				}
				select {
				case <-crashed:
					_ = p.stop()
					r.broker.Inject(memory.Faults{})
					continue
				case <-time.After(time.Hour):
				}
				break
			}

			want(r, "dead", r.dead(), "killer:CrashLoop")
			n := 0
			done.Range(func(any, any) bool { n++; return true })
			if crashes != 4 || n != 201 {
				r.Errorf("batched %v: %d crashes and %d done, want 4 and 201", batched, crashes, n)
			}
		})
	}
}

func TestSuspectRunsAloneAcrossConsumers(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("suspect")
		for range 2 {
			p := r.start(worker.Consumer{}, untilCancelled)
			pass(time.Second)
			r.broker.Inject(memory.Faults{Down: true})
			_ = p.stop()
			r.broker.Inject(memory.Faults{})
		}

		var running, company atomic.Int32
		w := worker.New(r.broker, r.config)
		w.Handle(worker.Consumer{Source: source}, r.recorded(func(context.Context, *handler.Message) error {
			company.Add(running.Load())
			time.Sleep(10 * time.Second)
			company.Add(running.Load())
			return nil
		}))
		w.Handle(worker.Consumer{Source: "other"}, r.recorded(func(context.Context, *handler.Message) error {
			running.Add(1)
			defer running.Add(-1)
			time.Sleep(time.Second)
			return nil
		}))
		_ = w.Pause(source)
		if err := w.Publish(r.Context(), "other", make([]handler.Outgoing, 200)...); err != nil {
			r.Fatal(err)
		}
		p := r.run(w)
		pass(1500 * time.Millisecond)
		_ = w.Resume(source)
		pass(5 * time.Second)
		r.wantState(p, worker.Isolating, `"suspect"`)
		pass(time.Minute)
		if n := len(r.succeeded()); n != 201 || company.Load() != 0 {
			r.Errorf("%d are done and %d ran beside the suspect, want 201 and 0", n, company.Load())
		}
	})
}

func TestRefusedMarksDoNotStopWork(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a")
		r.start(worker.Consumer{}, sleeping(time.Second))
		pass(0)
		r.broker.Inject(memory.Faults{Note: errFailed})
		r.broker.Cut()
		pass(time.Minute)
		want(r, "done", r.succeeded(), "a")
	})
}

// claimedUntil is a store in which a process that died still has its claims.
type claimedUntil time.Time

func (c claimedUntil) Inbox(idempotency.Mode) (idempotency.Inbox, error) { return c, nil }

func (claimedUntil) Transactional() bool { return false }

func (c claimedUntil) Do(ctx context.Context, _ idempotency.Key, m *handler.Message, h handler.Handler) error {
	if time.Until(time.Time(c)) > 0 {
		return idempotency.ErrBusy
	}
	return h.Handle(ctx, m)
}

func (c claimedUntil) DoBatch(ctx context.Context, _ []idempotency.Key, batch []*handler.Message, h handler.BatchHandler, results []error) error {
	if time.Until(time.Time(c)) > 0 {
		results[0] = idempotency.ErrBusy
	}
	return idempotency.RunFresh(ctx, batch, h, results, false)
}

func TestKillerIsQuarantinedThoughItsClaimOutlivesEachCrash(t *testing.T) {
	for _, batched := range []bool{false, true} {
		inRig(t, func(r *rig) {
			r.send("killer")
			var crashes atomic.Int32
			crash := func(ctx context.Context, _ *handler.Message) error {
				crashes.Add(1)
				r.broker.Inject(memory.Faults{Down: true})
				return untilCancelled(ctx, nil)
			}
			for range 8 {
				r.config.Store = claimedUntil(time.Now().Add(30 * time.Second))
				var p process
				if batched {
					p = r.startBatch(worker.Consumer{}, func(ctx context.Context, _ []*handler.Message) error { return crash(ctx, nil) })
				} else {
					p = r.start(worker.Consumer{}, crash)
				}
				pass(time.Minute)
				_ = p.stop()
				r.broker.Inject(memory.Faults{})
			}
			want(r, "dead", r.dead(), "killer:CrashLoop")
			want(r, "crashes", []int32{crashes.Load()}, 4)
		})
	}
}
