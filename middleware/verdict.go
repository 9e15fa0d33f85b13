// Package middleware holds the stages that a worker puts around every handler,
// outermost first:
//
//	Tracing > Retry > LockRenewal > Idempotency > Timeout > Recover
//
// The worker builds that pipeline itself. Applications add their own stages, which
// run inside all of these, with a handler.Middleware in the worker's settings.
package middleware

import (
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/enum"
)

// A Decision is what follows a run. Its name is the settle.outcome attribute of
// spans and metrics.
type Decision int

const (
	// Success completes the message. It has no [Verdict].
	Success Decision = iota
	// Duplicate completes a message that was done already.
	Duplicate
	// Discard completes a message that is dropped on purpose.
	Discard
	// DeadLetter gives up on it.
	DeadLetter
	// Again spends an attempt, and runs it after the delay.
	Again
	// Outage is Again without spending an attempt.
	Outage
	// Busy waits for another delivery of the same message to end.
	Busy
	// Interrupted is a run that a shutdown, a rebalance or a lost lock cut short,
	// or that another message of its batch held up. It costs nothing.
	Interrupted
)

func (d Decision) String() string {
	return enum.Name(d, []string{"success", "duplicate", "discard", "dead_letter", "retry", "unavailable", "busy", "interrupted"})
}

// A Verdict is the error with which [Retry] reports any result but success.
type Verdict struct {
	Decision Decision
	// Reason is set for Discard and DeadLetter.
	Reason string
	// Delay is set for Again and Outage.
	Delay time.Duration
	// Pause is how long the whole consumer should wait.
	Pause time.Duration
	// Unavailable is set if a dependency was down, even when that has gone on so
	// long that it costs an attempt.
	Unavailable bool
	// Err is the cause, and is never nil.
	Err error

	// TraceID is set by [Tracing], as is Trace if the message carried no context.
	// Later attempts join the trace by carrying those headers.
	TraceID trace.TraceID
	Trace   handler.Headers
}

func (v *Verdict) Error() string { return v.Err.Error() }

func (v *Verdict) Unwrap() error { return v.Err }

// ErrorType is the error.type attribute: the reason for a dead letter, the
// decision for another failure, and "" if the run did not fail.
func (v *Verdict) ErrorType() string {
	switch v.Decision {
	case DeadLetter:
		return v.Reason
	case Again, Outage:
		return v.Decision.String()
	default:
		return ""
	}
}
