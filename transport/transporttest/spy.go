package transporttest

import (
	"context"
	"sync"

	"github.com/settle/settle/transport"
)

type settled struct {
	action transport.Action
	id     string
}

// A spy is a client that notes settlements, and can die.
type spy struct {
	transport.Transport

	mu        sync.Mutex
	settled   map[settled]int
	delivered int
	receivers []*spyReceiver
	dead      bool
}

func (c *spy) count(action transport.Action, id string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.settled[settled{action, id}]
}

func (c *spy) total(action transport.Action) (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for s, times := range c.settled {
		if s.action == action {
			n += times
		}
	}
	return n
}

func (c *spy) deliveries() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.delivered
}

func (c *spy) receiver() transport.Receiver {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.receivers[len(c.receivers)-1]
}

func (c *spy) crashed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.dead
}

func (c *spy) crash() {
	c.mu.Lock()
	c.dead = true
	receivers := c.receivers
	c.mu.Unlock()
	for _, r := range receivers {
		r.kill()
		_ = r.Close(r.life)
	}
}

func (c *spy) Open(ctx context.Context, source transport.Source, plan transport.Plan) (transport.Receiver, error) {
	if c.crashed() {
		return nil, errCrashed
	}
	inner, err := c.Transport.Open(ctx, source, plan)
	if err != nil {
		return nil, err
	}
	r := &spyReceiver{Receiver: inner, client: c}
	r.life, r.kill = context.WithCancel(context.Background())
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receivers = append(c.receivers, r)
	return r, nil
}

type spyReceiver struct {
	transport.Receiver
	client *spy
	life   context.Context
	kill   func()
	closed sync.Once
}

// mortal returns a context that also ends with a crash.
func (r *spyReceiver) mortal(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(r.life, cancel)
	return ctx, func() { stop(); cancel() }
}

func (r *spyReceiver) Receive(ctx context.Context, sink transport.Sink) error {
	ctx, done := r.mortal(ctx)
	defer done()
	return r.Receiver.Receive(ctx, spySink{sink, r.client})
}

type spySink struct {
	transport.Sink
	client *spy
}

func (s spySink) Deliver(deliveries ...*transport.Delivery) {
	s.client.mu.Lock()
	s.client.delivered += len(deliveries)
	s.client.mu.Unlock()
	s.Sink.Deliver(deliveries...)
}

func (r *spyReceiver) Settle(ctx context.Context, settlements []transport.Settlement) {
	if r.client.crashed() {
		for i := range settlements {
			settlements[i].Err = errCrashed
		}
		return
	}
	ctx, done := r.mortal(ctx)
	defer done()
	r.Receiver.Settle(ctx, settlements)
	r.client.mu.Lock()
	defer r.client.mu.Unlock()
	for _, s := range settlements {
		if s.Err == nil {
			r.client.settled[settled{s.Action, s.Delivery.Message.ID}]++
		}
	}
}

func (r *spyReceiver) Close(ctx context.Context) (err error) {
	if r.client.crashed() {
		r.kill()
		ctx = r.life
	}
	r.closed.Do(func() { err = r.Receiver.Close(ctx) })
	return err
}
