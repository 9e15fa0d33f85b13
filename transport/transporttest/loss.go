package transporttest

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

// byKind does to a message what its id starts with.
func byKind(_ context.Context, m *handler.Message) error {
	switch kind, _, _ := strings.Cut(m.ID, "-"); {
	case kind == "invalid":
		return errInvalid
	case kind == "unwanted":
		return handler.Discard("Unwanted")
	case kind == "failing", kind == "flaky" && m.Attempt == 1:
		return errFailed
	}
	return nil
}

func everyMessageEnds(s *suite) {
	s.setup()
	p := s.start(s.viaBroker(), byKind)
	good := s.publish(slices.Concat(numbered("good", 10, 0), numbered("flaky", 10, 0))...)
	bad := s.publish(slices.Concat(numbered("invalid", 5, 0), numbered("failing", 5, 0))...)
	unwanted := s.publish(numbered("unwanted", 5, 0)...)

	s.awaitHandled(good...)
	s.awaitSettled(p, transport.Complete, unwanted...)
	s.awaitSettled(p, transport.DeadLetter, bad...)
	s.awaitLetters(s.dlq(), bad...)
	s.wantDrained()
}

func crashLosesNothing(s *suite) {
	s.setup()
	first := s.start(plain(), func(ctx context.Context, m *handler.Message) error {
		if strings.HasPrefix(m.ID, "slow") {
			return gate(nil).wait(ctx)
		}
		return nil
	})
	slow := s.publish(numbered("slow", 4, 0)...)
	s.awaitSettled(first, transport.Complete, s.publish(numbered("fast", 12, 0)...)...)
	for _, id := range slow {
		s.awaitCalls(id, 1)
	}
	time.Sleep(linger) // for an acknowledgement that covers too much to reach the broker
	first.crash()

	s.start(plain(), succeed)
	s.awaitHandled(slow...)
	s.wantNoAttemptSpent()
	s.wantNoLetters()
}

func cutLosesNothing(s *suite) {
	s.setup()
	s.need(s.Cut != nil, "Cut")
	// Each third of the messages waits for a cut.
	gates := map[string]gate{"a": make(gate), "b": make(gate), "c": make(gate)}
	s.start(plain(), func(ctx context.Context, m *handler.Message) error { return gates[m.ID[:1]].wait(ctx) })
	ids := s.publish(slices.Concat(numbered("a", 12, 4), numbered("b", 12, 4), numbered("c", 12, 4))...)
	for i, third := range []string{"a", "b", "c"} {
		s.awaitCalls(ids[12*i], 1)
		s.hook(s.Cut)
		close(gates[third])
	}
	s.awaitHandled(ids...)
	s.wantNoAttemptSpent()
	s.wantFirstSuccessesInOrder()
	s.operator = s.connect()
	s.wantNoLetters()
}

func failingMessageMovesToNewWorker(s *suite) {
	s.setup()
	c := plain()
	c.Retry = retry.Policy{MaxAttempts: 10_000, Initial: 100 * time.Millisecond, Multiplier: 1, Mode: retry.InPlace}
	var fixed atomic.Bool
	h := func(_ context.Context, m *handler.Message) error {
		if m.ID == "stubborn" && !fixed.Load() {
			return errFailed
		}
		return nil
	}
	first := s.start(c, h)
	s.send("stubborn")
	s.awaitHandled(s.publish(numbered("before", 12, 0)...)...)
	second := s.start(c, h)
	s.awaitHandled(s.publish(numbered("after", 12, 0)...)...)
	s.awaitCalls("stubborn", 2)
	s.must(first.stop())

	fixed.Store(true)
	s.awaitSettled(second, transport.Complete, "stubborn")
	s.wantNoLetters()
}

func refusedDeadLetterKeepsOriginal(s *suite) {
	s.setup()
	s.need(s.RefuseDeadLetters != nil, "RefuseDeadLetters")
	p := s.start(plain(), byKind)
	s.send("good-1")
	s.awaitHandled("good-1")
	allow := s.fault(s.RefuseDeadLetters)
	s.publish(named("key", "invalid-1", "follower")...)
	if cause := s.awaitState(p, worker.Refused); cause == "" || p.Ready() == nil || p.Live() != nil {
		s.Errorf("cause %q, Ready %v, Live %v; want a cause, not ready, and live", cause, p.Ready(), p.Live())
	}
	if s.handled("follower") > 0 {
		s.Error("the key went on before its dead letter was stored")
	}

	allow()
	s.awaitHandled("follower")
	s.awaitLetter("invalid-1")
	s.awaitState(p, worker.Running)
}

func refusedRetryKeepsOriginal(s *suite) {
	s.need(s.BrokerRetry, "BrokerRetry")
	s.setup()
	s.need(s.RefuseRetries != nil, "RefuseRetries")
	c := s.viaBroker()
	c.Retry.MaxAttempts, c.Retry.Initial, c.Retry.Multiplier = 10_000, 200*time.Millisecond, 1
	var fixed atomic.Bool
	p := s.start(c, func(_ context.Context, m *handler.Message) error {
		if m.ID == "stubborn" && !fixed.Load() {
			return errFailed
		}
		return nil
	})
	s.send("good")
	s.awaitHandled("good")
	allow := s.fault(s.RefuseRetries)
	s.send("stubborn")
	s.awaitState(p, worker.Refused)

	allow()
	s.awaitSettled(p, transport.Retry, "stubborn")
	fixed.Store(true)
	s.awaitHandled("stubborn")
	s.awaitState(p, worker.Running)
}

func deduplicating(c worker.Consumer) worker.Consumer {
	c.Idempotency = idempotency.Auto
	return c
}

func duplicateRunsOnce(s *suite) {
	s.setup()
	s.start(deduplicating(s.viaBroker()), byKind)
	s.publish(named("key", "flaky-1")...)
	s.awaitHandled("flaky-1")
	s.publish(named("key", "flaky-1")...)
	s.publish(named("key", "last")...)
	s.awaitHandled("last")
	if n := len(s.callsOf("flaky-1")); n != 2 {
		s.Errorf("it ran %d times, want one failure and one success", n)
	}
}

func conflictIsDeadLettered(s *suite) {
	s.setup()
	s.start(deduplicating(plain()), succeed)
	s.publish(handler.Outgoing{ID: "shared", Body: []byte("one")})
	s.awaitHandled("shared")
	s.publish(handler.Outgoing{ID: "shared", Body: []byte("another")})
	if l := s.awaitLetter("shared"); l.Record.Reason != deadletter.ReasonConflict || string(l.Message.Body) != "another" {
		s.Errorf("the dead letter has reason %q and body %q", l.Record.Reason, l.Message.Body)
	}

	m := s.dlq()
	if r := s.redrive(m, deadletter.Options{}); r.Done != 0 || r.Skipped.Conflicts != 1 {
		s.Errorf("a bulk redrive gave %+v, want the conflict left out", r)
	}
	s.redrive(m, deadletter.Options{Filter: deadletter.Filter{IDs: []string{"shared"}}})
	if c := s.awaitCalls("shared", 2)[1]; string(c.Body) != "another" {
		s.Errorf("the second run had body %q", c.Body)
	}
}

func equalBodiesAreNotDuplicates(s *suite) {
	s.setup()
	s.need(s.PublishBare != nil, "PublishBare")
	s.start(deduplicating(s.viaBroker()), func(_ context.Context, m *handler.Message) error {
		if m.Attempt == 1 {
			return errFailed
		}
		return nil
	})
	for range 2 {
		s.hook(func() { s.PublishBare([]byte("same")) })
	}
	s.await("both to be retried", func() bool { return len(s.calls()) >= 4 })
	for _, c := range s.calls() {
		if c.ID != "" {
			s.wantAttempts(c.ID, 1, 2)
		}
	}
}
