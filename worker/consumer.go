package worker

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/enum"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
)

// A Consumer says what to consume and how. Only Source is required. Settings that
// are particular to a broker go in its transport's Config.
type Consumer struct {
	// Source is a work queue or, with a Group, a topic.
	Source string
	// Group takes its own copy of every message on the topic.
	Group string
	// Name identifies the consumer in logs, metrics and idempotency records, so
	// changing it forgets what is done. Empty means "source" or "source.group".
	Name string

	// Concurrency is how many handlers run at once. Zero means 32, or 4 for batches.
	Concurrency int
	// Rate limits how many messages start each second in this process. Zero means no limit.
	Rate float64
	// Timeout ends a handler's context. A handler that runs on keeps its slot and
	// its key until it returns. Zero means 5 minutes.
	Timeout time.Duration
	// Window is the most messages held unsettled: running, waiting for a retry, or
	// behind another of their key. Zero means 4,096, or four times what can run at
	// once if that is more. Beyond those, only about a second's work is fetched ahead.
	Window int
	// WindowBytes bounds their bodies and headers too. Zero means 64 MiB.
	WindowBytes int
	// Batch is for [Worker.HandleBatch].
	Batch Batch

	Retry       retry.Policy
	OnExhausted Exhaustion

	Ordering Ordering
	// Key replaces the broker's key. An empty result means that the message has none.
	Key func(*handler.Message) string

	// ID replaces the producer's id, unless its result is empty. It must give the
	// same result for every copy of a message.
	ID func(*handler.Message) string
	// Idempotency is how the worker's store is used.
	Idempotency idempotency.Mode
	// SkipConflicts discards a message whose id is done with another body, instead
	// of dead-lettering it.
	SkipConflicts bool

	// Middleware runs inside the worker's own. A batch handler takes none.
	Middleware []handler.Middleware
}

// Batch says when a batch is handed to its handler: once it is full, or its oldest
// message has waited long enough.
type Batch struct {
	// Size is the most messages. Zero means 100.
	Size int
	// Bytes is the most content, unless one message alone has more. Zero means 4 MiB.
	Bytes int
	// Wait is how long a message waits for others. Zero means 50 ms.
	Wait time.Duration
}

// Ordering says whether keys order messages.
type Ordering int

const (
	// ByKey starts a message only when the one before it with the same key is settled.
	ByKey Ordering = iota
	// Unordered ignores keys.
	Unordered
)

func orderingNames() []string { return []string{"by_key", "unordered"} }

func (o Ordering) String() string { return enum.Name(o, orderingNames()) }

// UnmarshalText accepts "by_key" and "unordered".
func (o *Ordering) UnmarshalText(text []byte) error { return enum.Parse(o, text, orderingNames()) }

// Exhaustion says what becomes of a message that cannot be handled.
type Exhaustion int

const (
	// DeadLetter moves it to the dead-letter queue, and goes on.
	DeadLetter Exhaustion = iota
	// Halt stops the consumer at it, for streams that must not skip a record. Each
	// [Worker.Resume] or restart tries it once more. A message whose time to live ends
	// before its next attempt is still dead-lettered.
	Halt
)

func exhaustionNames() []string { return []string{"dead_letter", "halt"} }

func (e Exhaustion) String() string { return enum.Name(e, exhaustionNames()) }

// UnmarshalText accepts "dead_letter" and "halt".
func (e *Exhaustion) UnmarshalText(text []byte) error { return enum.Parse(e, text, exhaustionNames()) }

// maxInFlight keeps the arithmetic on limits from overflowing.
const maxInFlight = 1 << 24

func (c Consumer) source() transport.Source { return transport.Source{Name: c.Source, Group: c.Group} }

func (c Consumer) batched() bool { return c.Batch != Batch{} }

// slots is how many messages can be in handlers at once.
func (c Consumer) slots() int { return c.Concurrency * max(c.Batch.Size, 1) }

func (b Batch) withDefaults() Batch {
	return Batch{Size: cmp.Or(b.Size, 100), Bytes: cmp.Or(b.Bytes, 4<<20), Wait: cmp.Or(b.Wait, 50*time.Millisecond)}
}

func (c Consumer) withDefaults() Consumer {
	c.Name = cmp.Or(c.Name, c.source().String())
	if c.batched() {
		c.Batch, c.Concurrency = c.Batch.withDefaults(), cmp.Or(c.Concurrency, 4)
	}
	c.Concurrency = cmp.Or(c.Concurrency, 32)
	c.Timeout = cmp.Or(c.Timeout, 5*time.Minute)
	c.Window = cmp.Or(c.Window, max(4096, 4*c.slots()))
	c.WindowBytes = cmp.Or(c.WindowBytes, 64<<20)
	c.Retry = c.Retry.WithDefaults()
	return c
}

// Validate names each setting that cannot be used. [Worker.Run] calls it.
func (c Consumer) Validate() error {
	c = c.withDefaults()
	errs := []error{
		c.Retry.Validate(),
		enum.Check("Ordering", c.Ordering, orderingNames()),
		enum.Check("OnExhausted", c.OnExhausted, exhaustionNames()),
	}
	refuse := func(bad bool, problem, fix string) {
		if bad {
			errs = append(errs, fmt.Errorf("%s; %s", problem, fix))
		}
	}
	count := func(field string, n, most int) {
		refuse(n < 0 || n > most, fmt.Sprintf("%s is %d", field, n), fmt.Sprintf("use 0 for the default, or 1 to %d", most))
	}
	refuse(c.Source == "", "Source is empty", "name a queue or topic")
	count("Concurrency", c.Concurrency, 1<<16)
	count("Window", c.Window, maxInFlight)
	count("WindowBytes", c.WindowBytes, math.MaxInt)
	count("Batch.Size", c.Batch.Size, 1<<16)
	count("Batch.Bytes", c.Batch.Bytes, math.MaxInt)
	refuse(c.Window > 0 && c.Window < c.Batch.Size, fmt.Sprintf("Window is %d, so no batch of %d can fill", c.Window, c.Batch.Size), "raise it or lower Batch.Size")
	refuse(c.Batch.Wait < 0, fmt.Sprint("Batch.Wait is ", c.Batch.Wait), "use a positive duration")
	refuse(c.Timeout < time.Millisecond, fmt.Sprint("Timeout is ", c.Timeout), "use at least time.Millisecond")
	refuse(!(c.Rate >= 0) || math.IsInf(c.Rate, 0), fmt.Sprint("Rate is ", c.Rate), "use 0 for no limit, or messages a second")
	refuse(c.Idempotency < idempotency.Auto || c.Idempotency > idempotency.Off, fmt.Sprint("Idempotency is ", c.Idempotency), "use a constant of package idempotency")
	refuse(c.OnExhausted == Halt && c.Retry.Mode == retry.Broker, "OnExhausted is Halt, but Retry.Mode Broker lets later messages pass a failed one", "leave the mode unset")
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("consumer %q: %w", c.Name, err)
	}
	return nil
}

// Plan returns what a worker with the given settings tells its transport about
// the consumer, for use with a [transport.Administrator].
func (c Consumer) Plan(config Config) transport.Plan {
	c, config = c.withDefaults(), config.withDefaults()
	return transport.Plan{
		Concurrency: min(c.slots(), c.Window),
		Window:      c.Window,
		WindowBytes: c.WindowBytes,
		Ordered:     c.Ordering == ByKey,
		BrokerRetry: c.Retry.Mode != retry.InPlace && c.OnExhausted != Halt,
		RetrySpan:   retrySpan(c.Retry),
		Timeout:     c.Timeout,
		Grace:       config.Grace,
		Logger:      config.Logger.With("consumer", c.Name),
	}
}

// retrySpan adds up a policy's delays at their greatest jitter.
func retrySpan(p retry.Policy) time.Duration {
	total, delay, left := 0.0, float64(p.Initial), p.MaxAttempts-1
	for ; left > 0 && delay < float64(p.Max) && p.Multiplier > 1; left-- {
		total, delay = total+delay, delay*p.Multiplier
	}
	total += float64(left) * min(delay, float64(p.Max))
	return time.Duration(min(total*1.2, 1<<62))
}
