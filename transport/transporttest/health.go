package transporttest

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

// overfill offers a consumer ten times what its window holds, while every message waits
// in place. Links that ask for room at the same moment may each be given it, so up to
// twice the window passes.
func (s *suite) overfill(c worker.Consumer, window, size int) {
	s.setup()
	c.Concurrency = 2
	c.Retry = retry.Policy{MaxAttempts: 10_000, Initial: 500 * time.Millisecond, Multiplier: 1, Mode: retry.InPlace}
	var fixed atomic.Bool
	p := s.start(c, func(context.Context, *handler.Message) error {
		if fixed.Load() {
			return nil
		}
		return errFailed
	})
	messages := numbered("m", 10*window, 0)
	for i := range messages {
		messages[i].Body = make([]byte, size)
	}
	ids := s.publish(messages...)
	peak := 0
	s.await("third attempts", func() bool {
		peak = max(peak, p.status().Held)
		calls := s.calls()
		return len(calls) > 0 && calls[len(calls)-1].Attempt >= 3
	})
	if peak > 2*window {
		s.Errorf("the worker held %d messages with room for %d", peak, window)
	}
	fixed.Store(true)
	s.awaitHandled(ids...)
}

func windowBoundsMessages(s *suite) {
	c := plain()
	c.Window = 6
	s.overfill(c, c.Window, 1)
}

func windowBoundsBytes(s *suite) {
	const window, size = 6, 8 << 10
	c := plain()
	c.WindowBytes = window * size
	s.overfill(c, window, size)
}

func fullWindowNamesItsKey(s *suite) {
	s.need(!s.KeysRequired, "queue in which one key can shut out the others")
	s.setup()
	c := plain()
	c.Concurrency, c.Window = 2, 8
	p := s.start(c, func(context.Context, *handler.Message) error { return handler.RetryAfter(time.Hour, errFailed) })
	s.publish(numbered("m", 40, 1)...)
	if cause := s.awaitState(p, worker.Blocked); !strings.Contains(cause, "key-0") {
		s.Errorf("the cause does not name the key: %s", cause)
	}
}

// sendAfresh publishes on new clients until it works, since the old one shared the fault.
func (s *suite) sendAfresh(id string) {
	s.Helper()
	s.await("a publish to work", func() bool {
		s.operator = s.connect()
		return s.operator.Publish(s.ctx(), s.Source.Name, named("key", id)...) == nil
	})
}

func brokerOutageFailsReadinessOnly(s *suite) {
	s.setup()
	s.need(s.Down != nil, "Down")
	p := s.start(plain(), succeed)
	s.send("before")
	s.awaitSettled(p, transport.Complete, "before")
	s.awaitState(p, worker.Running)

	up := s.fault(s.Down)
	if cause := s.awaitState(p, worker.Unreachable); cause == "" || p.Live() != nil {
		s.Errorf("cause %q, Live %v; want a cause, and live", cause, p.Live())
	}
	up()
	s.sendAfresh("after")
	s.awaitHandled("after")
	s.await("readiness", func() bool { return p.Ready() == nil })
}

func silentLinkIsReplaced(s *suite) {
	s.setup()
	s.need(s.Silence != nil, "Silence")
	p := s.start(plain(), succeed)
	s.send("before")
	s.awaitSettled(p, transport.Complete, "before")
	s.must(s.operator.Close())
	s.hook(s.Silence)
	s.sendAfresh("after")
	s.awaitHandled("after")
	s.await("readiness", func() bool { return p.Ready() == nil })
}

func recreatedSourceIsConsumedAgain(s *suite) {
	s.setup()
	s.need(s.Recreate != nil, "Recreate")
	p := s.start(plain(), func(ctx context.Context, m *handler.Message) error {
		if m.ID == "deleted" {
			return gate(nil).wait(ctx)
		}
		return nil
	})
	s.publish(named("key", "before", "deleted")...)
	s.awaitCalls("deleted", 1)
	s.hook(s.Recreate)
	s.sendAfresh("after")
	s.awaitHandled("after")
	if cause := s.callsOf("deleted")[0].err; !errors.Is(cause, transport.ErrLeaseLost) {
		s.Errorf("the handler of a deleted message ended with %v, want ErrLeaseLost", cause)
	}
	s.await("readiness", func() bool { return p.Ready() == nil })
}

func missingSourceFailsAtStart(s *suite) {
	s.need(s.MissingSourceFails, "MissingSourceFails")
	s.setup()
	c := plain()
	c.Source = s.Source.Name + "x"
	p := s.prepare(worker.Config{})
	p.Handle(s.aim(c), handler.Func(succeed))
	if err := s.run(p); !errors.Is(err, transport.ErrNotFound) || !strings.Contains(err.Error(), c.Source) {
		s.Errorf("Run returned %v, want ErrNotFound and the source's name", err)
	}
}

func receiverIsAsDescribed(s *suite) {
	s.setup()
	c := s.aim(plain())
	c.Concurrency, c.Window = 1, 1
	p := s.start(c, func(context.Context, *handler.Message) error { return handler.RetryAfter(time.Hour, errFailed) })
	s.publish(numbered("m", 20, 1)...)
	s.awaitCalls("m-00000", 1)
	r := p.client.receiver()
	if traits := r.Traits(); traits.Retry != s.BrokerRetry || traits.Marks != s.Marks {
		s.Errorf("the traits are %+v, but the harness has BrokerRetry %v and Marks %v", traits, s.BrokerRetry, s.Marks)
	}
	s.await("a probe that counts the backlog", func() bool {
		backlog, err := r.Probe(s.ctx())
		s.must(err)
		return !s.Backlog || backlog > 0 && backlog <= 20
	})
}
