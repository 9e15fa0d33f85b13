package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/redact"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/internal/text"
	"github.com/settle/settle/middleware"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
)

// longestShortWait is the longest delay that is not worth a copy through the broker.
const longestShortWait = 5 * time.Second

// explain does the part of a verdict that needs no lock: logging, and the record of a dead letter.
func (s *scheduler) explain(it *item, v *middleware.Verdict) {
	if v.Trace != nil {
		it.trace = v.Trace
	}
	switch v.Decision {
	case middleware.Duplicate:
		s.logMessage(slog.LevelDebug, "skipped a duplicate", it, nil)
	case middleware.Discard:
		s.logMessage(slog.LevelInfo, "discarded a message", it, nil, slog.String("reason", text.Clean(v.Reason, maxLogged)))
	case middleware.Again:
		s.logMessage(slog.LevelWarn, "a message failed and will be retried", it, v, slog.Duration("delay", v.Delay))
	case middleware.Outage:
		s.logMessage(slog.LevelWarn, "a dependency is unavailable; the message keeps its attempts", it, v)
	case middleware.Interrupted:
		if !errors.Is(v, handler.ErrSkipped) {
			s.logMessage(slog.LevelWarn, "a message was interrupted; it keeps its attempts", it, v)
		}
	case middleware.DeadLetter:
		it.copy, it.cause = &transport.Copy{Record: s.record(it, v), Trace: it.trace}, redact.Error(v, maxLogged)
		if p, ok := errors.AsType[*handler.PanicError](v); ok {
			s.logMessage(slog.LevelError, "a handler panicked", it, v, slog.String("stack", p.Stack))
		}
	default:
	}
}

// maxLogged bounds each value from a message that goes into a log or a status.
const maxLogged = 1024

func (s *scheduler) logMessage(level slog.Level, event string, it *item, v *middleware.Verdict, extra ...slog.Attr) {
	if !s.log.Enabled(context.Background(), level) {
		return
	}
	attrs := append([]slog.Attr{slog.String("id", text.Clean(it.id, maxLogged)), slog.Int("attempt", it.mark().Attempts+1)}, extra...)
	if v != nil {
		attrs = append(attrs, slog.String("error", redact.Error(v, maxLogged)))
		if v.TraceID.IsValid() {
			attrs = append(attrs, slog.String("trace_id", v.TraceID.String()))
		}
	}
	s.log.LogAttrs(s.values, level, event, attrs...)
}

func (s *scheduler) record(it *item, v *middleware.Verdict) *deadletter.Record {
	r, mark := deadletter.NewRecord(v.Reason, v.Err), it.mark()
	r.Attempts, r.FirstFailure, r.DeadAt = mark.Attempts+1, mark.FirstFailure, time.Now()
	if errors.Is(v, errExpired) || v.Reason == deadletter.ReasonCrashed {
		r.Attempts = mark.Attempts + len(mark.Runners) // this one did not reach the handler
	}
	if r.FirstFailure.IsZero() {
		r.FirstFailure = r.DeadAt
	}
	r.Consumer, r.Source, r.Group, r.Host = s.Name, s.Source, s.Group, s.worker.config.Host
	if v.TraceID.IsValid() {
		r.TraceID = v.TraceID.String()
	}
	return &r
}

// conclude decides what becomes of an item after a run.
func (s *scheduler) conclude(it *item, v *middleware.Verdict) {
	decision := middleware.Success
	if v != nil {
		decision = v.Decision
	}
	s.counts.outcomes[decision]++
	s.pace.observe(it, v)
	it.ran = true
	it.acquit(v)
	if decision != middleware.Busy {
		it.stalls = 0
	}

	switch decision {
	case middleware.Success, middleware.Duplicate, middleware.Discard:
		it.decide(transport.Complete, nil)
	case middleware.DeadLetter:
		if s.OnExhausted == Halt && v.Reason != deadletter.ReasonExpired {
			s.halt(it, it.copy.Record)
		} else {
			it.decide(transport.DeadLetter, it.copy)
		}
	case middleware.Again, middleware.Outage:
		s.backOff(it, v)
	case middleware.Busy:
		it.stalls++
		s.runAgain(it, stallDelay(it.stalls))
	case middleware.Interrupted:
		if it.tenure.ctx.Err() != nil && !it.tenure.draining {
			s.lose(it.tenure)
		}
		s.runAgain(it, 0)
	}
}

// runAgain is for a run that told nothing about the message.
func (s *scheduler) runAgain(it *item, delay time.Duration) {
	it.undecide()
	if delay == 0 && !it.watched {
		return
	}
	mark := it.mark()
	mark.Due = time.Now().Add(delay)
	if it.Mark, it.due = &mark, mark.Due; it.watched {
		it.decide(transport.Note, nil)
	}
}

func (s *scheduler) backOff(it *item, v *middleware.Verdict) {
	mark, now := it.mark(), time.Now()
	mark.Runners = nil
	if mark.FirstFailure.IsZero() {
		mark.FirstFailure = now
	}
	if v.Unavailable && mark.OutageSince.IsZero() {
		mark.OutageSince = now
	}
	if v.Decision == middleware.Again {
		mark.Attempts++
	}

	delay := v.Delay
	byCopy := s.canCopy(it) && (s.Retry.Mode == retry.Broker || it.key == "" && (delay > longestShortWait || s.crowded(it.tenure.link)))
	if !byCopy && v.Decision == middleware.Outage {
		// The breaker spares the dependency, and a long wait here would hold up the
		// window and the key well past the end of the outage.
		delay = min(delay, max(longestShortWait, s.Retry.Initial, v.Pause))
	}
	mark.Due = now.Add(delay)
	if it.Mark = &mark; byCopy {
		s.retryByCopy(it)
	} else {
		s.retryInPlace(it)
	}
}

func (s *scheduler) canCopy(it *item) bool { return s.plan.BrokerRetry && it.tenure.link.traits.Retry }

// crowded reports whether messages that wait in place are about to slow the others.
// A broker that minds waiters is slowed by even one, so it gets a rest after too many.
func (s *scheduler) crowded(l *link) bool {
	const rest = 30 // seconds
	now := s.clock.Load()
	if most := l.traits.Waiters; most > 0 && s.lingering.messages >= most {
		l.crowdedUntil = now + rest
	}
	return now < l.crowdedUntil || s.lingering.messages >= s.Window/2 || s.lingering.bytes >= s.WindowBytes/2
}

func (s *scheduler) retryByCopy(it *item) {
	mark := it.mark()
	it.marked = true
	it.decide(transport.Retry, &transport.Copy{Due: mark.Due, Trace: it.trace, Stamp: stamp.Write(&it.Message, stamp.State{
		Source: s.Source, Group: s.Group, Distinct: it.distinct,
		Attempts: mark.Attempts, Due: mark.Due, FirstFailure: mark.FirstFailure, OutageSince: mark.OutageSince,
	})})
}

// retryInPlace stores the item's mark if it can. The item then waits until the mark's due time.
func (s *scheduler) retryInPlace(it *item) {
	it.marked = true
	s.linger(it, true)
	if it.undecide(); it.tenure.link.traits.Marks {
		it.decide(transport.Note, nil)
	}
}

// halt stops the consumer, and leaves the item one step short of its end, so that
// it gets one more try.
func (s *scheduler) halt(it *item, r *deadletter.Record) {
	if s.pace.halted == "" {
		s.pace.halted = fmt.Sprintf("at %s: %s: %s", describe(it), r.Reason, it.cause)
	}
	mark := it.mark()
	mark.Due, mark.Runners = time.Time{}, mark.Runners[:min(len(mark.Runners), transport.MaxRunners-1)]
	it.Mark, it.ran = &mark, true
	s.retryInPlace(it)
}

// describe names a message for someone who has to find it.
func describe(it *item) string {
	return fmt.Sprintf("message %.200q (%s)", it.id, text.Clean(it.Message.Origin.String(), 200))
}

// accepted notes a settlement that the broker took.
func (s *scheduler) accepted(it *item) {
	s.health.accepted(it.action)
	if it.action != transport.DeadLetter {
		return
	}
	id, r, cause := it.id, it.copy.Record, it.cause
	s.counts.deadLettered(r.Reason)
	s.mu.afterUnlock(func() {
		var trace slog.Attr // a zero one is left out
		if r.TraceID != "" {
			trace = slog.String("trace_id", r.TraceID)
		}
		s.log.ErrorContext(s.values, "dead-lettered a message", "id", text.Clean(id, maxLogged), "reason", r.Reason, "attempts", r.Attempts, "error", cause, trace)
	})
}
