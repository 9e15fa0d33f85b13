package handler

import (
	"cmp"
	"errors"
	"net"
	"syscall"
	"time"
)

// A Kind is what an error asks the worker to do.
type Kind int

// The kinds of [Outcome].
const (
	KindSuccess     Kind = iota // complete the message
	KindFailure                 // spend an attempt and retry
	KindPermanent               // dead-letter now
	KindUnavailable             // retry without spending an attempt
	KindDiscard                 // drop the message
)

// An Outcome is the meaning of a handler's error.
type Outcome struct {
	Kind Kind
	// Reason is what was given to [Permanent] or [Discard].
	Reason string
	// Delay is what was given to [RetryAfter] or [Throttled].
	Delay time.Duration
}

// Permanent dead-letters the message now. The reason is a short, fixed label
// such as "ValidationFailed"; details belong in err, which may be nil.
func Permanent(reason string, err error) error {
	return &outcomeError{Outcome{Kind: KindPermanent, Reason: cmp.Or(reason, "PermanentFailure")}, err}
}

// RetryAfter spends an attempt and retries no sooner than d.
func RetryAfter(d time.Duration, err error) error {
	return &outcomeError{Outcome{Kind: KindFailure, Delay: max(d, 0)}, err}
}

// Unavailable says that a dependency is down, so the message is not at fault.
// It is retried without spending an attempt, up to the policy's MaxOutage.
func Unavailable(err error) error {
	return &outcomeError{Outcome{Kind: KindUnavailable}, err}
}

// Throttled is [Unavailable], and also pauses the whole consumer for d.
func Throttled(d time.Duration, err error) error {
	return &outcomeError{Outcome{Kind: KindUnavailable, Delay: max(d, 0)}, err}
}

// Discard drops the message on purpose. It is logged and counted, and is not
// recorded as done.
func Discard(reason string) error {
	return &outcomeError{Outcome{Kind: KindDiscard, Reason: cmp.Or(reason, "Discarded")}, nil}
}

// OutcomeOf finds the outermost outcome in err's chain. Without one, a refused,
// reset or unroutable connection and a failed DNS lookup are [KindUnavailable],
// and any other error, timeouts included, is [KindFailure].
func OutcomeOf(err error) Outcome {
	if err == nil {
		return Outcome{}
	}
	if o, ok := errors.AsType[*outcomeError](err); ok {
		return o.outcome
	}
	if isOutage(err) {
		return Outcome{Kind: KindUnavailable}
	}
	return Outcome{Kind: KindFailure}
}

func isOutage(err error) bool {
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return true
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	switch errno {
	case syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EHOSTUNREACH, syscall.ENETUNREACH:
		return true
	default:
		return false
	}
}

type outcomeError struct {
	outcome Outcome
	cause   error
}

func (e *outcomeError) Error() string {
	switch {
	case e.cause != nil:
		return e.cause.Error()
	case e.outcome.Reason != "":
		return e.outcome.Reason
	case e.outcome.Kind == KindUnavailable:
		return "a dependency is unavailable"
	}
	return "the handler asked for a retry"
}

func (e *outcomeError) Unwrap() error { return e.cause }

// A PanicError is the failure of a handler that panicked.
type PanicError struct {
	// Value is what was passed to panic, as text.
	Value string
	// Stack is the panicking goroutine's stack trace.
	Stack string
}

func (e *PanicError) Error() string { return "panic: " + e.Value }
