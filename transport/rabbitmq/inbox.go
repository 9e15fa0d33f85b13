package rabbitmq

import (
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// A receipt is a delivery with all that settling it needs, in one allocation.
type receipt struct {
	delivery transport.Delivery
	envelope
	slot
	lease *transport.Lease
	size  int
	// reject is set while it is being dead-lettered by a rejection, and not by a copy.
	reject bool

	marked     atomic.Bool // set once it has had a mark
	markKey    string      // guarded by marks.mu
	markStored bool        // guarded by marks.mu
}

func (r *receipt) Lease() *transport.Lease { return r.lease }

func newReceipt(d *amqp.Delivery) *receipt {
	r := &receipt{envelope: newEnvelope(d), slot: slot{tag: d.DeliveryTag, received: time.Now()}}
	r.delivery.Receipt, r.delivery.Redelivered = r, d.Redelivered
	r.size = len(d.Body) + propertiesSize(&r.Publishing)
	return r
}

// An inbox holds what the broker has pushed and nobody has asked for yet. Prefetch
// bounds only the count, so past a limit in bytes it stops the socket being read.
type inbox struct {
	socket  *socket
	limit   int
	arrived bell

	mu        sync.Mutex
	waiting   []*receipt
	bytes     int
	typical   int // moving average of sizes
	discarded bool
}

func newInbox(s *socket, limit int) *inbox {
	return &inbox{socket: s, limit: limit, arrived: newBell()}
}

func (in *inbox) put(r *receipt) {
	in.mu.Lock()
	if in.typical == 0 {
		in.typical = r.size
	}
	in.typical += (r.size - in.typical) / 16
	if !in.discarded {
		in.waiting = append(in.waiting, r)
		if in.bytes += r.size; in.bytes > in.limit {
			in.socket.holdReads()
		}
	} else {
		r.forget()
	}
	in.mu.Unlock()
	in.arrived.ring()
}

// forget frees the content of a message that will only be returned.
func (r *receipt) forget() { r.envelope, r.delivery.Message = envelope{}, handler.Message{} }

// take appends what fits the room to list. The last one may overrun its bytes.
func (in *inbox) take(list []*receipt, room transport.Room) []*receipt {
	in.mu.Lock()
	defer in.mu.Unlock()
	n := 0
	for ; n < min(len(in.waiting), room.Messages) && room.Bytes > 0; n++ {
		room.Bytes -= in.waiting[n].size
		in.bytes -= in.waiting[n].size
	}
	list = append(list, in.waiting[:n]...)
	clear(in.waiting[:n])
	if n == len(in.waiting) {
		in.waiting = in.waiting[:0]
	} else {
		in.waiting = in.waiting[n:]
	}
	if in.bytes <= in.limit && in.socket.readsHeld() {
		in.socket.resumeReads()
	}
	return list
}

// discard drops what waits and what is still to come. The broker keeps its own copy.
func (in *inbox) discard() {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, r := range in.waiting {
		r.forget()
	}
	in.waiting, in.bytes, in.discarded = nil, 0, true
	in.socket.resumeReads()
}

// peek gives what waits, and leaves it there.
func (in *inbox) peek() []envelope {
	in.mu.Lock()
	defer in.mu.Unlock()
	envelopes := make([]envelope, len(in.waiting))
	for i, r := range in.waiting {
		envelopes[i] = r.envelope
	}
	return envelopes
}

func (in *inbox) len() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	return len(in.waiting)
}

// fitting is how many messages like the latest, at most, it takes to fill the limit.
func (in *inbox) fitting(most int) int {
	in.mu.Lock()
	defer in.mu.Unlock()
	return min(most, in.limit/max(in.typical, 1)+1)
}
