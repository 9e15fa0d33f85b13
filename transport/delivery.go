package transport

import (
	"context"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
)

// A Delivery is a message that a receiver holds on the worker's behalf.
type Delivery struct {
	// Message is filled in from what the broker gave, settle-* headers included,
	// leaving Attempt and Redrives alone. The worker then owns it and its Headers
	// slice: it restores the fields that those headers record, and removes them.
	Message handler.Message
	Receipt Receipt

	// Redelivered is set if a handler may have started on this very copy before,
	// in a process that did not give it back in good order.
	Redelivered bool
	// Mark is the last one stored for this copy, or nil. The worker then owns it.
	Mark *Mark
	// Unreadable, if set, has the message dead-lettered with this cause.
	Unreadable error
}

// A Receipt is a transport's own record of a delivery.
type Receipt interface {
	// Lease returns the same lease every time.
	Lease() *Lease
}

// DeliveryFrom returns the delivery being handled, or nil outside a worker and
// in a batch handler. Transports use it to offer handlers their own features.
func DeliveryFrom(ctx context.Context) *Delivery {
	d, _ := ctx.Value((*Delivery)(nil)).(*Delivery)
	return d
}

// An Action is what to do with a delivery.
type Action int

const (
	// Complete removes the message. The transport may still be telling the broker
	// when Settle returns, if it does so in order and before Close returns.
	Complete Action = iota
	// Retry stores a copy that only this consumer will get, waits for the broker to
	// confirm it, and then completes the original. The copy comes back at Due, or
	// after the tier that [TierFor] picks; the worker delays an early one again.
	Retry
	// DeadLetter is like Retry, with a copy in the dead-letter queue.
	DeadLetter
	// Release returns the message, storing Mark if that is set. It is asked only
	// during a drain, so it may take effect as late as the end of the lease.
	Release
	// Note stores Mark and leaves the message held. Unless Durable is set, it must
	// not wait for the broker, and the mark may be stored later, or on Release.
	Note
)

// A Settlement asks for one action on one delivery.
type Settlement struct {
	Delivery *Delivery
	Action   Action
	// Durable is set on the Note before a run that is watched for a crash, and on
	// whatever action follows that run. The mark must be stored, or for the first
	// three actions be gone for good, before Settle returns.
	Durable bool
	// Mark is set for Note, and for a Release that has something to remember.
	Mark *Mark
	// Copy is set for Retry and DeadLetter.
	Copy *Copy

	// Err is the result. One that wraps [ErrLeaseLost] ends the lease, and is right
	// whenever it is unknown whether the original is still held. After any other it
	// must still be held: the worker tries again, or for Retry, retries in place.
	Err error
}

// A Copy describes the successor of a message. Its body, headers and broker
// properties are the original's, with the settle-* headers replaced.
type Copy struct {
	// Due is when a retry copy is wanted.
	Due time.Time
	// Stamp holds a retry copy's settle-* headers. None may be left out.
	Stamp handler.Headers
	// Record is a dead letter's. [deadletter.Record.Headers] makes its headers,
	// within whatever room the broker leaves.
	Record *deadletter.Record
	// Trace holds headers to add to either kind of copy when the original carried
	// no trace context, so that its attempts still share a trace.
	Trace handler.Headers
}
