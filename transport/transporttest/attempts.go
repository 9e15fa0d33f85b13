package transporttest

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

// wantWaits checks that each attempt after the first came at least so long after the one before.
func (s *suite) wantWaits(id string, waits ...time.Duration) {
	s.Helper()
	calls := slices.CompactFunc(s.callsOf(id), func(a, b call) bool { return a.Attempt == b.Attempt })
	if len(calls) != len(waits)+1 {
		s.Fatalf("%s had %d attempts, want %d", id, len(calls), len(waits)+1)
	}
	for i, want := range waits {
		// Due times cross the broker as wall-clock times, which drift from the monotonic clock.
		const drift = 5 * time.Millisecond
		if got := calls[i+1].start.Sub(calls[i].end); got < want-drift || calls[i+1].Attempt != i+2 {
			s.Errorf("attempt %d of %s came after %v, want attempt %d after at least %v", calls[i+1].Attempt, id, got, i+2, want)
		}
	}
}

func (s *suite) exhaust(mode retry.Mode) *process {
	s.setup()
	c := plain()
	c.Retry = retry.Policy{MaxAttempts: 3, Initial: 300 * time.Millisecond, Multiplier: 4, Mode: mode}
	p := s.start(c, byKind)
	s.send("failing")
	s.awaitSettled(p, transport.DeadLetter, "failing")
	if r := s.awaitLetter("failing").Record; r.Reason != deadletter.ReasonExhausted || r.Attempts != 3 {
		s.Errorf("the dead letter has reason %q and %d attempts", r.Reason, r.Attempts)
	}
	s.wantWaits("failing", 300*time.Millisecond, 1200*time.Millisecond)
	return p
}

func retryInPlace(s *suite) {
	if n := s.exhaust(retry.InPlace).client.count(transport.Retry, "failing"); n > 0 {
		s.Errorf("%d retry copies were sent", n)
	}
}

func retryThroughBroker(s *suite) {
	s.need(s.BrokerRetry, "BrokerRetry")
	if n := s.exhaust(retry.Broker).client.count(transport.Retry, "failing"); n < 2 {
		s.Errorf("%d retry copies were sent, want one for each retry", n)
	}
}

// RabbitMQ 4 deletes a message on its 21st delivery unless told otherwise, and Service Bus
// dead-letters it on its 11th. Each copy may wait a second, so copies are for the full size.
func manyRetriesReachNoDeliveryLimit(s *suite) {
	const attempts = 25
	s.setup()
	c := plain()
	if fullSize() {
		c = s.viaBroker()
	}
	c.Retry.MaxAttempts, c.Retry.Multiplier = attempts, 1
	p := s.start(c, byKind)
	s.send("failing")
	s.awaitSettled(p, transport.DeadLetter, "failing")
	if r := s.awaitLetter("failing").Record; r.Attempts != attempts {
		s.Errorf("it was dead-lettered as %s after %d attempts, want %d", r.Reason, r.Attempts, attempts)
	}
}

// restartDuringWait checks that a second worker takes up a retry where the first left it.
func (s *suite) restartDuringWait(mode retry.Mode, stored transport.Action) {
	const wait = 2 * time.Second
	s.setup()
	c := plain()
	c.Retry = retry.Policy{Initial: wait, Mode: mode}
	first := s.start(c, byKind)
	s.send("flaky")
	s.awaitCalls("flaky", 1)
	s.awaitSettled(first, stored, "flaky")
	s.must(first.stop())

	s.start(c, byKind)
	s.awaitHandled("flaky")
	s.wantWaits("flaky", wait)
	if n := len(s.callsOf("flaky")); n != 2 {
		s.Errorf("it ran %d times, want once before the restart and once after", n)
	}
}

func retryCopyOutlivesItsWorker(s *suite) {
	s.need(s.BrokerRetry, "BrokerRetry")
	s.restartDuringWait(retry.Broker, transport.Retry)
}

func attemptsInPlaceSurviveRestart(s *suite) {
	s.need(s.Marks, "Marks")
	s.restartDuringWait(retry.InPlace, transport.Note)
}

func waitingMessageHoldsNoSlot(s *suite) {
	s.setup()
	c := plain()
	c.Concurrency = 1
	s.start(c, func(_ context.Context, m *handler.Message) error {
		if strings.HasPrefix(m.ID, "waiting") {
			return handler.RetryAfter(30*time.Minute, errFailed)
		}
		return nil
	})
	s.publish(append(named("held", "waiting-keyed", "follower"), named("", "waiting-free")...)...)
	s.awaitCalls("waiting-keyed", 1)
	s.awaitCalls("waiting-free", 1)
	s.awaitHandled(s.publish(numbered("other", 20, 2)...)...)
	s.wantAttempts("waiting-keyed", 1)
	s.wantAttempts("waiting-free", 1)
	s.wantAttempts("follower")
}

func shutdownFinishesRunningHandler(s *suite) {
	s.setup()
	finish := make(gate)
	first := s.start(plain(), func(ctx context.Context, _ *handler.Message) error { return finish.wait(ctx) })
	ids := s.publish(numbered("m", 5, 1)...)
	s.awaitCalls(ids[0], 1)
	first.signal()
	s.awaitState(first, worker.Stopping)
	time.Sleep(linger)
	close(finish)
	s.must(first.stop())
	if calls := s.calls(); len(calls) != 1 || calls[0].err != nil {
		s.Fatal("want the running handler to finish, and no other to start")
	}

	s.start(plain(), succeed)
	s.awaitHandled(ids...)
	if n := len(s.callsOf(ids[0])); n != 1 {
		s.Errorf("the message that finished during the shutdown ran %d times", n)
	}
	s.wantNoAttemptSpent()
	s.wantKeyOrder()
}

func shutdownPastGraceSpendsNoAttempt(s *suite) {
	s.setup()
	c := plain()
	c.Retry.MaxAttempts = 1
	first := s.startWith(worker.Config{Grace: 100 * time.Millisecond}, c, func(ctx context.Context, _ *handler.Message) error { return gate(nil).wait(ctx) })
	s.send("endless")
	s.awaitCalls("endless", 1)
	if err := first.stop(); !errors.Is(err, worker.ErrShutdown) {
		s.Errorf("Run returned %v, want ErrShutdown", err)
	}
	s.start(c, succeed)
	s.awaitHandled("endless")
	s.wantNoAttemptSpent()
	s.wantNoLetters()
}

func lockIsRenewedUntilSettlement(s *suite) {
	s.need(s.LockDuration > 0, "LockDuration")
	s.setup()
	long := 5 * s.LockDuration / 2
	c := plain()
	c.Retry.Mode = retry.InPlace
	p := s.start(c, func(ctx context.Context, m *handler.Message) error {
		switch {
		case m.ID == "slow":
			return work(ctx, long)
		case m.ID == "waiting" && m.Attempt == 1:
			return handler.RetryAfter(long, errFailed)
		}
		return nil
	})
	ids := s.publish(append(named("key", "slow", "follower"), named("", "waiting")...)...)
	s.awaitSettled(p, transport.Complete, ids...)
	if n := len(s.calls()); n != 4 {
		s.Errorf("there were %d runs, want 4", n)
	}
	if n := p.client.deliveries(); n != len(ids) {
		s.Errorf("%d messages took %d deliveries", len(ids), n)
	}
}

func lostLockCancelsAtNoCost(s *suite) {
	s.setup()
	s.need(s.LoseLocks != nil, "LoseLocks")
	c := plain()
	c.Retry.MaxAttempts = 1
	var ran atomic.Bool
	s.start(c, func(ctx context.Context, _ *handler.Message) error {
		if ran.Swap(true) {
			return nil
		}
		return gate(nil).wait(ctx)
	})
	s.send("m")
	s.awaitCalls("m", 1)
	s.hook(s.LoseLocks)
	s.await("the handler to be cancelled", func() bool { return !s.calls()[0].end.IsZero() })
	if cause := s.calls()[0].err; !errors.Is(cause, transport.ErrLeaseLost) {
		s.Errorf("the context ended with %v, want ErrLeaseLost", cause)
	}
	s.awaitHandled("m")
	s.wantNoAttemptSpent()
	s.operator = s.connect()
	s.wantNoLetters()
}

// The dependency here is a decoder's schema registry, whose failure must not pass for a malformed body.
func outageSpendsNoAttempt(s *suite) {
	s.setup()
	c := plain()
	c.Retry.MaxAttempts, c.Concurrency = 1, 4
	var back atomic.Bool
	decode := func(context.Context, *handler.Message) (string, error) {
		if back.Load() {
			return "value", nil
		}
		return "", &net.DNSError{Name: "registry.invalid", Err: "no such host"}
	}
	p := s.start(c, handler.Decode(decode, func(context.Context, string) error { return nil }).Handle)
	ids := s.publish(numbered("m", 40, 0)...)
	s.awaitState(p, worker.BreakerOpen)
	if p.Live() != nil {
		s.Errorf("an outage failed liveness: %v", p.Live())
	}
	before, since := len(s.calls()), time.Now()
	time.Sleep(time.Second)
	if n, took := len(s.calls())-before, time.Since(since); n > c.Concurrency*(2+int(took.Seconds())) {
		s.Errorf("%d calls in %v with the breaker open", n, took)
	}

	back.Store(true)
	s.awaitHandled(ids...)
	s.wantNoAttemptSpent()
	s.wantNoLetters()
}

func throttlePausesConsumer(s *suite) {
	const pause = time.Second
	s.setup()
	c := plain()
	c.Retry.MaxAttempts, c.Concurrency = 1, 1
	var calls atomic.Int32
	s.start(c, func(context.Context, *handler.Message) error {
		if calls.Add(1) <= 2 {
			return handler.Throttled(pause, errFailed)
		}
		return nil
	})
	s.awaitHandled(s.publish(numbered("m", 4, 0)...)...)
	all := s.calls()
	for i, c := range all[:2] {
		if gap := all[i+1].start.Sub(c.end); gap < pause {
			s.Errorf("a handler ran %v after the consumer was told to wait %v", gap, pause)
		}
	}
	s.wantNoAttemptSpent()
}

func endlessOutageEndsInDeadLetter(s *suite) {
	s.setup()
	c := s.viaBroker()
	c.Retry.MaxAttempts, c.Retry.MaxOutage = 1, 1500*time.Millisecond
	p := s.start(c, func(context.Context, *handler.Message) error { return handler.Unavailable(errFailed) })
	s.send("m")
	s.awaitSettled(p, transport.DeadLetter, "m")
	calls := s.calls()
	if lasted := s.awaitLetter("m").Record.DeadAt.Sub(calls[0].end); lasted < c.Retry.MaxOutage-10*time.Millisecond {
		s.Errorf("it was dead-lettered after an outage of %v, short of MaxOutage", lasted)
	}
}
