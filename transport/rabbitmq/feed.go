package rabbitmq

import (
	"errors"
	"fmt"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"
)

// A feed is a channel that consumes one queue into an inbox. One goroutine at a
// time may use its methods, since the client cannot tell overlapping replies apart.
type feed struct {
	conn    *connection
	channel *amqp.Channel
	queue   string
	acks    acks
	inbox   *inbox
	// prepare sees each delivery first. fail hears, perhaps twice, why the feed ended by itself.
	prepare func(*receipt)
	fail    func(error)

	current atomic.Pointer[subscription]
	started int
}

// A subscription is one AMQP consumer. Its prefetch is fixed.
type subscription struct {
	tag       string
	prefetch  int
	after     uint64 // its deliveries have higher tags
	cancelled atomic.Bool
	ended     chan struct{}
}

var errCancelled = errors.New("the broker cancelled the consumer: the queue was deleted or failed over, or consumer_timeout passed")

func (f *feed) open() (err error) {
	if f.channel, err = f.conn.client.Channel(); err != nil {
		return err
	}
	f.acks.send = f.sendAcks
	closes := f.channel.NotifyClose(make(chan *amqp.Error, 1))
	f.conn.spawn(func() {
		if reason := <-closes; reason != nil {
			f.fail(reason)
		} else if f.conn.client.IsClosed() {
			f.fail(amqp.ErrClosed)
		}
	})
	return nil
}

// sendAcks ignores errors: each means that the channel is closed, which fail reports.
func (f *feed) sendAcks(prefix uint64, stragglers []uint64) {
	f.conn.socket.corked(func() {
		if prefix != 0 {
			_ = f.channel.Ack(prefix, true)
		}
		for _, tag := range stragglers {
			_ = f.channel.Ack(tag, false)
		}
	})
}

// subscribe starts a consumer. Any earlier one must be cancelled or out of credit.
func (f *feed) subscribe(prefetch int, args amqp.Table) error {
	f.started++
	// An older quorum queue takes back its consumers' messages in the order of their tags.
	s := &subscription{tag: fmt.Sprintf("settle-%06d", f.started), prefetch: prefetch, after: f.acks.tally(0).lastTag, ended: make(chan struct{})}
	if err := f.channel.Qos(prefetch, 0, false); err != nil {
		return err
	}
	deliveries, err := f.channel.Consume(f.queue, s.tag, false, false, false, false, args)
	if err != nil {
		return err
	}
	f.acks.setPrefetch(prefetch)
	if !f.conn.spawn(func() { f.pump(s, deliveries) }) {
		return amqp.ErrClosed
	}
	f.current.Store(s)
	return nil
}

func (f *feed) pump(s *subscription, deliveries <-chan amqp.Delivery) {
	defer close(s.ended)
	for d := range deliveries {
		r := newReceipt(&d)
		f.prepare(r)
		f.acks.hold(&r.slot)
		f.inbox.put(r)
	}
	if !s.cancelled.Load() && !f.channel.IsClosed() {
		f.fail(errCancelled)
	}
}

// cancel ends a consumer. What it delivered stays held.
func (f *feed) cancel(s *subscription) error {
	if s.cancelled.Swap(true) {
		return nil
	}
	if err := f.channel.Cancel(s.tag, false); err != nil {
		return err
	}
	<-s.ended
	return nil
}

// credit is how many more messages the current consumer may be sent.
func (f *feed) credit() int {
	s := f.current.Load()
	return s.prefetch - f.acks.tally(s.after).heldAfter
}
