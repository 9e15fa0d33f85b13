package middleware

import (
	"context"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
)

// Rules decide what follows a run.
type Rules struct {
	Policy retry.Policy
	// SkipConflicts discards a message whose id is done with another body, instead
	// of dead-lettering it.
	SkipConflicts bool
}

// Retry turns every error into a [*Verdict]. It only decides: the worker does the
// waiting, so a message that backs off holds no goroutine.
func Retry(rules Rules) handler.Middleware {
	return func(next handler.Handler) handler.Handler {
		return handler.Func(func(ctx context.Context, m *handler.Message) error {
			err := next.Handle(ctx, m)
			if err == nil {
				return nil
			}
			var mark *transport.Mark
			if d := transport.DeliveryFrom(ctx); d != nil {
				mark = d.Mark
			}
			return rules.Judge(ctx, m, mark, err)
		})
	}
}

// Judge gives the verdict on a run of m that ended in err. The mark, which may be
// nil, says when m first met an outage. If ctx has ended, the run was interrupted.
func (r Rules) Judge(ctx context.Context, m *handler.Message, mark *transport.Mark, err error) *Verdict {
	if ctx.Err() != nil {
		return &Verdict{Decision: Interrupted, Err: context.Cause(ctx)}
	}
	switch err {
	case idempotency.ErrDuplicate: //nolint:errorlint // wrapped, these are a handler's own errors and not the store's answer
		return &Verdict{Decision: Duplicate, Err: err}
	case idempotency.ErrBusy:
		return &Verdict{Decision: Busy, Err: err}
	case idempotency.ErrConflict:
		if r.SkipConflicts {
			return &Verdict{Decision: Discard, Reason: deadletter.ReasonConflict, Err: err}
		}
		return &Verdict{Decision: DeadLetter, Reason: deadletter.ReasonConflict, Err: err}
	}

	err = r.Classify(err)
	switch outcome := handler.OutcomeOf(err); outcome.Kind {
	case handler.KindPermanent:
		return &Verdict{Decision: DeadLetter, Reason: outcome.Reason, Err: err}
	case handler.KindDiscard:
		return &Verdict{Decision: Discard, Reason: outcome.Reason, Err: err}
	default:
		return r.backOff(m, mark, outcome, err)
	}
}

// Classify applies the policy's own Classify, if it has one. A panic there is the result.
func (r Rules) Classify(err error) (classified error) {
	if r.Policy.Classify == nil {
		return err
	}
	defer recoverInto(&classified)
	if classified = r.Policy.Classify(err); classified == nil {
		return err
	}
	return readable(classified)
}

func (r Rules) backOff(m *handler.Message, mark *transport.Mark, outcome handler.Outcome, err error) *Verdict {
	policy, now := r.Policy.WithDefaults(), time.Now()
	v := &Verdict{Err: err, Unavailable: outcome.Kind == handler.KindUnavailable}
	if v.Unavailable {
		v.Pause = outcome.Delay
	}
	var outage time.Duration
	if mark != nil && !mark.OutageSince.IsZero() {
		outage = now.Sub(mark.OutageSince)
	}

	switch {
	case v.Unavailable && outage < policy.MaxOutage:
		v.Decision, v.Delay = Outage, policy.OutageDelay(outage)
		if !m.ExpiresAt.IsZero() { // leave it a chance, should the outage end first
			v.Delay = min(v.Delay, max(m.ExpiresAt.Sub(now)/2, policy.Initial))
		}
	case m.Attempt < policy.MaxAttempts:
		v.Decision, v.Delay = Again, policy.Delay(m.Attempt)
	default:
		v.Decision, v.Reason = DeadLetter, deadletter.ReasonExhausted
		return v
	}

	v.Delay = max(v.Delay, outcome.Delay)
	if !m.ExpiresAt.IsZero() && now.Add(v.Delay).After(m.ExpiresAt) {
		v.Decision, v.Reason, v.Delay = DeadLetter, deadletter.ReasonExpired, 0
	}
	return v
}
