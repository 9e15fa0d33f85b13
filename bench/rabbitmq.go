package main

import (
	"context"
	"errors"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/worker"
)

// A rabbitBroker has Settle create each queue, so that every client gets one of the same kind.
type rabbitBroker struct {
	address string
	admin   *rabbitmq.Transport
	conn    *amqp.Connection
}

func newRabbitBroker() (broker, error) {
	address, err := serverURL(onRabbitMQ)
	if err != nil {
		return nil, err
	}
	admin, err := rabbitmq.New(rabbitmq.Config{URL: address})
	if err != nil {
		return nil, err
	}
	conn, err := amqp.Dial(address)
	return &rabbitBroker{address, admin, conn}, err
}

func (b *rabbitBroker) url() string { return b.address }

func (b *rabbitBroker) close() { _, _ = b.admin.Close(), b.conn.Close() }

func defaultPlan() transport.Plan { return worker.Consumer{}.Plan(worker.Config{}) }

func (b *rabbitBroker) create(ctx context.Context, queues []string, _ shape) error {
	for _, queue := range queues {
		if err := b.admin.Provision(ctx, transport.Source{Name: queue}, defaultPlan()); err != nil {
			return err
		}
	}
	return nil
}

func (b *rabbitBroker) clean(_ context.Context, t trial) error {
	channel, err := b.conn.Channel()
	if err != nil {
		return err
	}
	defer channel.Close()
	for _, queue := range t.Sources {
		entities, err := b.admin.Entities(transport.Source{Name: queue}, defaultPlan())
		for _, e := range entities {
			if err != nil {
				break
			} else if e.Kind == "exchange" {
				err = channel.ExchangeDelete(e.Name, false, false)
			} else {
				_, err = channel.QueueDelete(e.Name, false, false, false)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type rabbitProducer struct {
	conn    *amqp.Connection
	channel *amqp.Channel
}

func newRabbitProducer(url string) (producer, error) {
	conn, err := amqp.Dial(url)
	if err != nil {
		return nil, err
	}
	channel, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	return rabbitProducer{conn, channel}, channel.Confirm(false)
}

func (p rabbitProducer) close() { _ = p.conn.Close() }

func (p rabbitProducer) send(ctx context.Context, queue string, messages []message) (err error) {
	confirms := make([]*amqp.DeferredConfirmation, len(messages))
	for i, m := range messages {
		publishing := amqp.Publishing{MessageId: m.id, Body: m.body, DeliveryMode: amqp.Persistent, Headers: amqp.Table{"tenant": "acme"}}
		for _, h := range m.headers {
			publishing.Headers[h[0]] = h[1]
		}
		if confirms[i], err = p.channel.PublishWithDeferredConfirmWithContext(ctx, "", queue, false, false, publishing); err != nil {
			return err
		}
	}
	for _, confirm := range confirms {
		if !confirm.Wait() {
			return errors.New("the broker refused a message")
		}
	}
	return nil
}

// prefetchFor gives peers and the raw loop what suits them: ample, but not gigabytes.
func prefetchFor(t trial) int { return min(max(2*t.InFlight, 1024), max((64<<20)/t.Shape.Bytes, 1)) }

// rawRabbitMQ acks the finished prefix of its deliveries every 64 messages or 2 ms.
func rawRabbitMQ(ctx context.Context, t trial, m *meter) error {
	conn, err := amqp.Dial(t.URL)
	if err != nil {
		return err
	}
	defer conn.Close()
	channel, err := conn.Channel()
	if err != nil {
		return err
	}
	if err := channel.Qos(prefetchFor(t), 0, false); err != nil {
		return err
	}
	deliveries, err := channel.ConsumeWithContext(ctx, t.Sources[0], "", false, false, false, false, nil)
	if err != nil {
		return err
	}

	finished := make(chan uint64, prefetchFor(t))
	var handlers sync.WaitGroup
	for range max(t.InFlight, 1) {
		handlers.Go(func() {
			for d := range deliveries {
				_ = m.handle(d.Body) // only the peers are given handlers that fail
				select {
				case finished <- d.DeliveryTag:
				case <-ctx.Done():
				}
			}
		})
	}
	defer handlers.Wait()

	early := map[uint64]bool{}
	var prefix, acked uint64
	var flush <-chan time.Time
	for {
		select {
		case tag := <-finished:
			for early[tag] = true; early[prefix+1]; prefix++ {
				delete(early, prefix+1)
			}
			if flush == nil && prefix > acked {
				flush = time.After(2 * time.Millisecond)
			}
			if prefix-acked < min(64, uint64(prefetchFor(t)/4)) {
				continue
			}
		case <-flush:
		case <-ctx.Done():
			return nil
		}
		if err := channel.Ack(prefix, true); err != nil {
			return err
		}
		acked, flush = prefix, nil
	}
}
