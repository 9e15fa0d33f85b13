package deadletter

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/internal/text"
)

// Reasons that the worker gives. A handler gives its own with handler.Permanent.
const (
	ReasonExhausted  = "RetriesExhausted"
	ReasonExpired    = "Expired"
	ReasonConflict   = "IdempotencyConflict"
	ReasonMissingID  = "MissingID"
	ReasonCrashed    = "CrashLoop"
	ReasonUnreadable = "Unreadable"
)

// A Record says why a message was dead-lettered. The message itself has the id,
// origin, enqueue time and correlation id.
type Record struct {
	// Reason is a short label with few distinct values.
	Reason string
	// Error is the text of the last failure.
	Error string
	// Chain lists that error and its causes, outermost first, as "type: text".
	Chain []string
	// Stack is set if the handler panicked.
	Stack    string
	Attempts int

	// Consumer, Source and Group name who failed, and Host where it ran.
	Consumer, Source, Group, Host string
	TraceID                       string

	FirstFailure, DeadAt time.Time
}

// Limits on stored diagnostics, in bytes.
const (
	maxLabel  = 128
	maxError  = 2048
	maxCause  = 384
	maxCauses = 8
	maxStack  = 4096
)

const (
	headerAttempts = stamp.Prefix + "attempts"
	headerDeadAt   = stamp.Prefix + "dead-at"
	headerConsumer = stamp.Prefix + "consumer"
	headerHost     = stamp.Prefix + "host"
	headerTraceID  = stamp.Prefix + "trace-id"
	headerChain    = stamp.Prefix + "error-chain"
	headerStack    = stamp.Prefix + "stack"
)

// NewRecord fills in Reason, Error, Chain and Stack, as printable text of bounded size.
func NewRecord(reason string, err error) Record {
	r := Record{Reason: text.Clean(reason, maxLabel)}
	if err == nil {
		return r
	}
	r.Error = text.Clean(err.Error(), maxError)
	for todo := []error{err}; len(todo) > 0 && len(r.Chain) < maxCauses; {
		e := todo[0]
		todo = slices.Concat(causes(e), todo[1:])
		// An outcome only repeats the error that it wraps.
		if kind := fmt.Sprintf("%T", e); e != nil && kind != "*handler.outcomeError" {
			r.Chain = append(r.Chain, kind+": "+strings.ReplaceAll(text.Clean(e.Error(), maxCause), "\n", " "))
		}
	}
	if p, ok := errors.AsType[*handler.PanicError](err); ok {
		r.Stack = text.Clean(p.Stack, maxStack)
	}
	return r
}

func causes(err error) []error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return joined.Unwrap()
	}
	if cause := errors.Unwrap(err); cause != nil {
		return []error{cause}
	}
	return nil
}

// Headers returns the settle-* headers of m's dead letter, most important first,
// within budget bytes as [handler.Headers.Size] counts them. Diagnostics are cut
// to fit, and any other header that does not fit is left out.
func (r *Record) Headers(m *handler.Message, budget int) handler.Headers {
	var b stamp.Builder
	b.Plain(stamp.Reason, r.Reason)
	b.Headers = append(b.Headers, stamp.Write(m, stamp.State{Source: r.Source, Group: r.Group, FirstFailure: r.FirstFailure})...)
	b.Time(headerDeadAt, r.DeadAt)
	b.Int(headerAttempts, r.Attempts)
	b.Text(headerConsumer, r.Consumer)
	b.Text(headerHost, r.Host)
	b.Text(headerTraceID, r.TraceID)

	var fitted stamp.Builder
	for _, h := range b.Headers {
		if size := (handler.Headers{h}).Size(); size <= budget {
			fitted.Headers, budget = append(fitted.Headers, h), budget-size
		}
	}
	for _, d := range [][2]string{{stamp.Error, r.Error}, {headerStack, r.Stack}, {headerChain, strings.Join(r.Chain, "\n")}} {
		overhead := handler.Headers{{Key: d[0]}}.Size()
		if value := text.Clean(d[1], budget-overhead); value != "" {
			fitted.Plain(d[0], value)
			budget -= overhead + len(value)
		}
	}
	return fitted.Headers
}

func readRecord(h handler.Headers) Record {
	r := Record{
		Reason:       h.Text(stamp.Reason),
		Error:        h.Text(stamp.Error),
		Stack:        h.Text(headerStack),
		Attempts:     stamp.Int(h, headerAttempts),
		Consumer:     stamp.Text(h, headerConsumer),
		Source:       stamp.Text(h, stamp.Source),
		Group:        stamp.Text(h, stamp.Group),
		Host:         stamp.Text(h, headerHost),
		TraceID:      stamp.Text(h, headerTraceID),
		FirstFailure: stamp.Time(h, stamp.FirstFailure),
		DeadAt:       stamp.Time(h, headerDeadAt),
	}
	if chain := h.Text(headerChain); chain != "" {
		r.Chain = strings.Split(chain, "\n")
	}
	if r.Attempts == 0 { // a retry copy that the broker dead-lettered
		r.Attempts = max(stamp.Int(h, stamp.Attempt)-1, 0)
	}
	return r
}
