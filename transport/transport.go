// Package transport is the contract between the worker and a broker.
//
// Policy lives in the worker: scheduling, counting attempts, the content of
// copies, reconnecting and quarantine. A transport only maps deliveries and
// settlements onto its broker. Package transporttest checks one against the
// promises that Settle makes.
package transport

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
)

// Causes that transports wrap, with the name of the entity and the fix.
var (
	ErrNotFound     = errors.New("not found")
	ErrUnauthorized = errors.New("not authorised")
)

// A Transport is a client of one broker. It connects when first used, is safe
// for concurrent use, and keeps secrets out of its errors.
type Transport interface {
	// System is the broker's OpenTelemetry name, such as "kafka".
	System() string

	// Open connects, creates what its [Provision] setting allows, and checks that
	// the source exists and that its dead letters have somewhere to go. The context
	// bounds only the call.
	Open(ctx context.Context, source Source, plan Plan) (Receiver, error)

	// DeadLetters opens the dead letters of a source.
	DeadLetters(ctx context.Context, source Source) (deadletter.Queue, error)

	// Publish passes its messages through [Prepare] first.
	handler.Publisher

	Close() error
}

// A Source is a work queue, or with a Group, that group's own copy of a topic.
type Source struct {
	Name, Group string
}

// String gives "name" or "name.group", which the names of side entities start with.
func (s Source) String() string {
	if s.Group == "" {
		return s.Name
	}
	return s.Name + "." + s.Group
}

// A Plan tells a transport how a source will be consumed.
type Plan struct {
	// Concurrency is how many messages may be in handlers at once.
	Concurrency int
	// Window and WindowBytes bound what the worker holds unsettled.
	Window, WindowBytes int
	// Ordered is set if messages with one key are to run in order.
	Ordered bool
	// BrokerRetry is false if the worker will never ask for [Retry].
	BrokerRetry bool
	// RetrySpan is how long the policy's delays add up to, outages aside.
	RetrySpan time.Duration
	// Timeout bounds a handler, and Grace a drain.
	Timeout, Grace time.Duration
	// Logger is never nil, and already names the consumer.
	Logger *slog.Logger
}

// A Receiver is one link to a source. When it breaks, the worker closes it and
// opens another.
type Receiver interface {
	Traits() Traits

	// Receive passes deliveries to sink, in the broker's order, and is called once.
	//
	// Ending ctx stops intake only: Receive returns, and leases and Settle keep
	// working until Close. If it returns before that, the worker gives up all of
	// its deliveries and opens another link, quietly if the error is nil.
	Receive(ctx context.Context, sink Sink) error

	// Settle applies each settlement and sets its Err. It returns soon after ctx
	// ends. Calls are concurrent, and one that waits for the broker to confirm must
	// not hold up another that only completes or releases.
	//
	// Messages with one key are in the same call, in order, or in calls that do not
	// overlap. The broker must never see the later one completed and the earlier not.
	Settle(ctx context.Context, settlements []Settlement)

	// Probe makes a round trip over the link, and returns how many messages wait on
	// the broker, or -1 if it cannot tell. The worker calls it now and then, and
	// replaces a link that keeps failing it.
	Probe(ctx context.Context) (backlog int64, err error)

	// Close flushes completions, returns all else to the broker, loses every lease,
	// and waits for the receiver's goroutines. Ending ctx makes it cut the link.
	Close(ctx context.Context) error
}

// Traits says what a receiver turned out to be able to do.
type Traits struct {
	// Retry is set if it can settle with [Retry].
	Retry bool
	// Marks is set if it can store a mark with [Note].
	Marks bool
	// AtMostOnce is set if the broker forgets a message on delivery. The worker
	// then runs what it holds before it stops, since nothing can be released.
	AtMostOnce bool
	// Settlers is how many Settle calls of one sort are worth overlapping. Zero means 1.
	Settlers int
	// Waiters is how many messages can wait in place before that slows the broker, and
	// so is worth a retry copy. Zero means half the window.
	Waiters int
}

// A Sink is the worker, as a receiver sees it. It is safe for concurrent use.
type Sink interface {
	// Room waits until the worker wants more, and says how much. It reserves
	// nothing, and fails only when ctx ends.
	Room(ctx context.Context) (Room, error)

	// Deliver hands deliveries over for good. It never waits or refuses, so the
	// bound on memory rests on the receiver keeping to Room.
	Deliver(deliveries ...*Delivery)

	// Drain gives up a lease in good order: running handlers finish and are settled,
	// and its other deliveries are released. If ctx ends first, the handlers are
	// cancelled and the lease is lost. Deliver nothing under the lease meanwhile.
	Drain(ctx context.Context, lease *Lease)

	// Report tells the worker's health why no messages can arrive although the link
	// is still trying. Nil clears it.
	Report(err error)
}

// Room is how much more the worker wants. Both counts are positive, and the
// last message may overrun Bytes.
type Room struct {
	Messages, Bytes int
}
