package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

// A publication is a message and where it goes.
type publication struct {
	route
	amqp.Publishing
	reserve int // bytes of the properties' frame to leave free
}

// check refuses what would make the client or the broker drop the connection.
func (p *publication) check(room int) error {
	texts := shortStrings(&p.Publishing)
	if len(p.key) > maxShortString || slices.ContainsFunc(texts[:], func(s string) bool { return len(s) > maxShortString }) {
		return fmt.Errorf("its id, type, correlation id, content type or routing key is longer than RabbitMQ's %d bytes", maxShortString)
	}
	if size := propertiesSize(&p.Publishing); size > room-p.reserve {
		return fmt.Errorf("its headers take %d bytes, and RabbitMQ has room for %d; move data to the body", size, room-p.reserve)
	}
	return nil
}

// A lane is a channel in confirm mode. It serves one batch at a time, because a
// returned message does not say which publication it was.
type lane struct {
	*amqp.Channel
	returns chan amqp.Return
	closes  chan *amqp.Error
}

type lanes struct {
	turns timing.Turn
	idle  chan *lane
}

func newLanes() lanes {
	const most = 128
	return lanes{turns: make(timing.Turn, most), idle: make(chan *lane, most)}
}

func (c *connection) lane() (*lane, error) {
	select {
	case l := <-c.lanes.idle:
		if !l.IsClosed() {
			return l, nil
		}
	default:
	}
	ch, err := c.client.Channel()
	if err != nil {
		return nil, err
	}
	l := &lane{ch, ch.NotifyReturn(make(chan amqp.Return, 1)), ch.NotifyClose(make(chan *amqp.Error, 1))}
	return l, ch.Confirm(false)
}

// send publishes a batch in order, and waits until the broker has stored it. It
// gives an error for each publication, nil for those that are stored.
func (t *Transport) send(ctx context.Context, batch []publication) []error {
	c, err := t.shared(ctx, &t.publishing)
	var errs []error
	if err == nil {
		errs, err = await(ctx, c, func() ([]error, error) { return c.send(ctx, batch) })
	}
	if err == nil {
		return errs
	}
	if alarm := t.alarm(); alarm != nil {
		err = fmt.Errorf("%w: %w", alarm, err)
	}
	return slices.Repeat([]error{err}, len(batch))
}

// sendAll is send for a caller that needs all or nothing more. It publishes
// nothing if any of the batch is malformed.
func (t *Transport) sendAll(ctx context.Context, batch []publication) error {
	const chunk = 4096 // the client's cost for each confirm grows with the number awaited
	c, err := t.shared(ctx, &t.publishing)
	if err != nil {
		return err
	}
	for i := range batch {
		if err := batch[i].check(c.headerRoom()); err != nil {
			return fmt.Errorf("message %d: %w", i, err)
		}
	}
	for part := range slices.Chunk(batch, chunk) {
		if err := cmp.Or(t.send(ctx, part)...); err != nil {
			return err
		}
	}
	return nil
}

func (c *connection) send(ctx context.Context, batch []publication) ([]error, error) {
	if err := c.lanes.turns.Take(ctx); err != nil {
		return nil, err
	}
	defer c.lanes.turns.Leave()
	l, err := c.lane()
	if err != nil {
		return nil, err
	}

	// The client drops a return that nobody takes, and the broker confirms it all the same.
	unroutable := make(map[route]bool)
	resolved, collected := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(collected)
		l.collectReturns(unroutable, resolved)
	}()
	errs := make([]error, len(batch))
	confirms := make([]*amqp.DeferredConfirmation, len(batch))
	c.socket.corked(func() {
		for i := range batch {
			p := &batch[i]
			if errs[i] = p.check(c.headerRoom()); errs[i] == nil {
				confirms[i], errs[i] = l.PublishWithDeferredConfirmWithContext(ctx, p.exchange, p.key, true, false, p.Publishing)
			}
		}
	})
	for i, confirm := range confirms {
		if confirm != nil {
			stored, err := confirm.WaitContext(ctx)
			if errs[i] = err; err == nil && !stored {
				errs[i] = errRefused
			}
		}
	}
	if ctx.Err() != nil {
		_ = l.Close() // its late answers must not reach another batch
	}
	close(resolved)
	<-collected

	l.explainFailures(batch, errs, unroutable)
	if !l.IsClosed() {
		c.lanes.idle <- l
	}
	return errs, nil
}

var errRefused = errors.New("the broker refused the message; a queue may be full or unavailable")

// collectReturns has seen every return once it ends, since each comes before its confirm.
func (l *lane) collectReturns(unroutable map[route]bool, resolved <-chan struct{}) {
	for open := true; open; {
		var r amqp.Return
		select {
		case r, open = <-l.returns:
		case <-resolved:
			if len(l.returns) == 0 {
				return
			}
			continue
		}
		if open {
			unroutable[route{r.Exchange, r.RoutingKey}] = true
		}
	}
}

func (l *lane) explainFailures(batch []publication, errs []error, unroutable map[route]bool) {
	var closed error
	if l.IsClosed() {
		closed = amqp.ErrClosed
		if reason := <-l.closes; reason != nil {
			closed = explain(reason)
		}
	}
	for i, err := range errs {
		switch to := batch[i].route; {
		case unroutable[to] && to.exchange == "":
			err = transport.ErrNotFound
		case unroutable[to]:
			err = fmt.Errorf("no queue is bound to it: %w", transport.ErrNotFound)
		case closed != nil && (errors.Is(err, errRefused) || errors.Is(err, amqp.ErrClosed)):
			err = closed
		}
		if err != nil {
			errs[i] = fmt.Errorf("publishing to %v: %w", batch[i].route, err)
		}
	}
}

// mayPublish tests the right to write to an exchange, in a transaction that it
// rolls back. A broker in alarm does not answer, and is given the benefit of the doubt.
func (t *Transport) mayPublish(ctx context.Context, exchange string) error {
	c, err := t.shared(ctx, &t.publishing)
	if err != nil || c.blocked() != nil {
		return err
	}
	answer := make(chan error, 1)
	c.spawn(func() {
		s := session{conn: c}
		defer s.close()
		answer <- s.do(func(ch *amqp.Channel) error {
			closes := ch.NotifyClose(make(chan *amqp.Error, 1))
			if cmp.Or(ch.Tx(), ch.Publish(exchange, "", false, false, amqp.Publishing{}), ch.TxRollback()) == nil {
				return nil
			}
			if reason := <-closes; reason != nil {
				return explain(reason)
			}
			return amqp.ErrClosed
		})
	})
	poll(ctx, time.Second*10, func() bool { return len(answer) > 0 || c.blocked() != nil })
	if len(answer) > 0 {
		return <-answer
	}
	return context.Cause(ctx)
}
