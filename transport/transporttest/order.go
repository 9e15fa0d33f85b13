package transporttest

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

func keyWaitsForSettlement(s *suite) {
	s.setup()
	finish := make(gate)
	p := s.prepare(worker.Config{})
	p.Handle(s.aim(plain()), s.record(p.name, func(ctx context.Context, m *handler.Message) error {
		if m.ID == "slow" {
			return finish.wait(ctx)
		}
		if m.ID == "fast" && p.client.count(transport.Complete, "slow") == 0 {
			s.Error("a message started before the one ahead of it was settled")
		}
		return nil
	}))
	s.must(s.run(p))
	s.publish(named("key", "slow", "fast")...)
	s.awaitCalls("slow", 1)
	s.awaitHandled(s.publish(numbered("other", 8, 4)...)...)
	close(finish)
	s.awaitHandled("fast")
}

// troubled fails some numbered messages once, some twice, and some for good.
func troubled(_ context.Context, m *handler.Message) error {
	switch digit := m.ID[len(m.ID)-1]; {
	case digit == '7':
		return errInvalid
	case digit == '1' && m.Attempt < 2, digit == '4' && m.Attempt < 3:
		return errFailed
	}
	return nil
}

func splitTroubled(ids []string) (good, bad []string) {
	for _, id := range ids {
		if strings.HasSuffix(id, "7") {
			bad = append(bad, id)
		} else {
			good = append(good, id)
		}
	}
	return good, bad
}

func keyOrderHoldsThroughRetries(s *suite) {
	s.setup()
	s.start(plain(), troubled)
	good, bad := splitTroubled(s.publish(numbered("m", 60, 3)...))
	s.awaitHandled(good...)
	s.awaitLetters(s.dlq(), bad...)
	s.wantKeyOrder()
}

func keyOrderHoldsAcrossWorkers(s *suite) {
	s.need(s.OrderAcrossWorkers, "OrderAcrossWorkers")
	s.setup()
	c := plain()
	c.Concurrency, c.Window = 2, 4 // so that followers are left on the broker for the other worker
	finish := make(gate)
	for range 2 {
		s.start(c, func(ctx context.Context, _ *handler.Message) error { return finish.wait(ctx) })
	}
	ids := s.publish(numbered("m", 20, 1)...)
	s.awaitCalls(ids[0], 1)
	time.Sleep(2 * linger)
	for _, id := range ids[1:] {
		s.wantAttempts(id)
	}
	close(finish)
	s.awaitHandled(ids...)
	s.wantFirstSuccessesInOrder()
}

func rollingRestartResumesEverything(s *suite) {
	const rounds, perRound = 4, 36
	s.setup()
	h := func(ctx context.Context, m *handler.Message) error {
		if strings.HasSuffix(m.ID, "1") && m.Attempt == 1 {
			return errFailed
		}
		return work(ctx, 20*time.Millisecond)
	}
	running := []*process{s.start(plain(), h), s.start(plain(), h)}
	var all []string
	for messages := range slices.Chunk(numbered("m", rounds*perRound, 6), perRound) {
		ids := s.publish(messages...)
		s.awaitHandled(ids[0])
		s.must(running[0].stop())
		running, all = []*process{running[1], s.start(plain(), h)}, append(all, ids...)
	}
	s.awaitHandled(all...)
	if s.OrderAcrossWorkers {
		s.wantFirstSuccessesInOrder()
	}
	s.wantNoLetters()
}

func haltStopsAtTheRecord(s *suite) {
	s.setup()
	c := plain()
	c.Name, c.OnExhausted = "stream", worker.Halt
	var fixed atomic.Bool
	h := func(_ context.Context, m *handler.Message) error {
		if m.ID == "record-2" && !fixed.Load() {
			return errInvalid
		}
		return nil
	}
	p := s.start(c, h)
	s.publish(named("key", "record-1", "record-2", "record-3")...)
	if cause := s.awaitState(p, worker.Halted); !strings.Contains(cause, "record-2") {
		s.Errorf("the cause does not name the record: %s", cause)
	}
	s.must(p.stop())

	p = s.start(c, h)
	s.awaitState(p, worker.Halted)
	s.wantAttempts("record-3")
	fixed.Store(true)
	s.must(p.Resume(c.Name))
	s.awaitHandled("record-2", "record-3")
	s.wantKeyOrder()
	s.wantNoLetters()
}

func batchesKeepOrder(s *suite) {
	s.setup()
	c := plain()
	c.Batch = worker.Batch{Size: 10, Wait: linger}
	var largest atomic.Int64
	p := s.prepare(worker.Config{})
	one := s.record(p.name, troubled)
	p.HandleBatch(s.aim(c), handler.BatchFunc(func(ctx context.Context, batch []*handler.Message) error {
		if len(batch) > c.Batch.Size {
			s.Errorf("a batch has %d messages", len(batch))
		} else if len(batch) > 1 {
			largest.Store(int64(len(batch)))
		}
		failures, stopped := handler.Failures{}, map[string]bool{}
		for i, m := range batch {
			if stopped[m.Key] {
				failures[i] = handler.ErrSkipped
			} else if err := one(ctx, m); err != nil {
				failures[i], stopped[m.Key] = err, true
			}
		}
		if len(failures) == 0 {
			return nil
		}
		return failures
	}))
	s.must(s.run(p))
	good, bad := splitTroubled(s.publish(numbered("m", 40, 8)...))
	s.awaitSettled(p, transport.Complete, good...)
	s.awaitSettled(p, transport.DeadLetter, bad...)
	s.awaitLetters(s.dlq(), bad...)
	s.wantKeyOrder()
	if largest.Load() == 0 {
		s.Error("no batch had more than one message")
	}
	s.wantDrained()
}

func retryAndRedriveSpareSiblings(s *suite) {
	s.need(s.Groups, "Groups")
	groups := []string{"audit", "billing", "shipping"}
	s.setup(groups...)
	workers := map[string]*process{}
	for _, group := range groups {
		c := s.viaBroker()
		c.Group, c.Retry.MaxAttempts = group, 2
		workers[group] = s.start(c, func(_ context.Context, m *handler.Message) error {
			if group == "billing" && m.ID == "m" && m.Redrives == 0 {
				return errFailed
			}
			return nil
		})
	}
	s.publish(named("key", "m")...)
	s.awaitSettled(workers["billing"], transport.DeadLetter, "m")
	dlq := func(group string) *deadletter.Manager {
		return s.deadLetters(s.operator, transport.Source{Name: s.Source.Name, Group: group})
	}
	billing := dlq("billing")
	if r := s.awaitLetters(billing, "m")["m"].Record; r.Group != "billing" {
		s.Errorf("the dead letter names group %q", r.Group)
	}
	if r := s.redrive(dlq("audit"), deadletter.Options{}); r.Done != 0 {
		s.Errorf("a sibling redrove %d letters", r.Done)
	}
	s.redrive(billing, deadletter.Options{})
	s.awaitSettled(workers["billing"], transport.Complete, "m")

	s.publish(named("key", "last")...)
	for _, group := range []string{"audit", "shipping"} {
		p := workers[group]
		s.awaitSettled(p, transport.Complete, "m", "last")
		if n := p.client.deliveries(); n != 2 {
			s.Errorf("%s got %d deliveries of 2 messages", group, n)
		}
	}
}

func killerIsQuarantinedAlone(s *suite) {
	s.need(s.Marks, "Marks")
	s.setup()
	var ids []string
	for crashes := 0; ; crashes++ {
		if crashes > transport.MaxRunners+3 {
			s.Fatalf("the message has killed %d workers", crashes)
		}
		var deadly atomic.Bool
		p := s.start(plain(), func(ctx context.Context, m *handler.Message) error {
			if m.ID == "killer" {
				deadly.Store(true)
				return gate(nil).wait(ctx)
			}
			// Neighbours that run beside it die with it.
			if err := work(ctx, 100*time.Millisecond); err != nil || !deadly.Load() {
				return err
			}
			return gate(nil).wait(ctx)
		})
		if crashes == 0 {
			ids = s.publish(slices.Concat(numbered("before", 3, 3), named("own", "killer", "follower"), numbered("later", 6, 3))...)
		}
		s.await("a crash or a dead letter", func() bool { return deadly.Load() || p.client.count(transport.DeadLetter, "killer") > 0 })
		if !deadly.Load() {
			break
		}
		time.Sleep(50 * time.Millisecond) // for neighbours to start
		s.wantAttempts("follower")
		p.crash()
	}
	s.awaitHandled(slices.DeleteFunc(ids, func(id string) bool { return id == "killer" })...)
	if reason := s.awaitLetter("killer").Record.Reason; reason != deadletter.ReasonCrashed {
		s.Errorf("the reason is %q", reason)
	}
	s.wantNoAttemptSpent()
	if s.OrderAcrossWorkers {
		s.wantFirstSuccessesInOrder()
	}
}
