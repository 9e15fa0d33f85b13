package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/worker"
)

// withDeadLetters has a worker dead-letter the whole backlog, and then runs use on them.
func withDeadLetters(ctx context.Context, t trial, use func(*deadletter.Manager) error) error {
	broker, err := settleTransport(t)
	if err != nil {
		return err
	}
	defer broker.Close()
	failing, stop := context.WithCancel(ctx)
	defer stop()
	var failed atomic.Int64
	c := consumerOf(t, t.Sources[0])
	c.Name, c.Idempotency = "failing", idempotency.Off
	w := worker.New(broker, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	w.Handle(c, handler.Func(func(context.Context, *handler.Message) error {
		if failed.Add(1) == int64(t.Shape.Messages) {
			stop()
		}
		return handler.Permanent("Invalid", errFlaky)
	}))
	if err := w.Run(failing); err != nil {
		return err
	}

	manager, err := w.DeadLetters(ctx, c.Name)
	if err != nil {
		return err
	}
	defer manager.Queue.Close()
	if err = use(manager); err == nil {
		<-ctx.Done()
	}
	return cmp.Or(ctx.Err(), err)
}

func settleRedrive(ctx context.Context, t trial, m *meter) error {
	return withDeadLetters(ctx, t, func(manager *deadletter.Manager) error {
		manager.Queue = countingQueue{manager.Queue, m}
		_, err := manager.Redrive(ctx, deadletter.RedriveOptions{Trial: -1})
		return err
	})
}

// A countingQueue counts a letter once it is both sent and removed.
type countingQueue struct {
	deadletter.Queue
	meter *meter
}

func (q countingQueue) Remove(ctx context.Context, letters []*deadletter.Letter) error {
	return q.meter.countUnless(q.Queue.Remove(ctx, letters), len(letters))
}

// copyHeaders are about those that a redriven copy of m has, for a raw client to send as well.
func copyHeaders(source string, m message) [][2]string {
	return [][2]string{
		{"settle-version", "1"}, {"settle-source", source}, {"settle-id", m.id}, {"settle-redrives", "1"},
		{"settle-enqueued", sentAt(m.body).UTC().Format(time.RFC3339Nano)},
		{"settle-origin", source}, {"settle-origin-position", "0:" + strconv.FormatInt(numberOf(m.body), 10)},
	}
}

// tellsOfFailure picks the headers that a hand-written loop drops.
func tellsOfFailure(key string) bool {
	switch key {
	case "settle-reason", "settle-error", "settle-error-chain", "settle-attempts", "settle-consumer", "settle-host", "settle-dead-at", "settle-first-failure":
		return true
	}
	return strings.HasPrefix(key, "x-")
}

// rawMove is the least that a redrive must do: read, drop the failure, send with
// confirmation and remove, all overlapped. It parses and filters nothing, and on Kafka removes nothing.
func rawMove(ctx context.Context, t trial, m *meter) error {
	return withDeadLetters(ctx, t, func(manager *deadletter.Manager) error {
		stats, err := manager.Queue.Stats(ctx)
		if err != nil {
			return err
		}
		if t.Broker == onKafka {
			return moveKafka(ctx, t, m, stats.Name)
		}
		if t.Broker == onServiceBus {
			return moveServiceBus(ctx, t, m)
		}
		return moveRabbitMQ(ctx, t, m, stats.Name)
	})
}

func moveKafka(ctx context.Context, t trial, m *meter, from string) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(seeds(t.URL)...), kgo.ConsumeTopics(from), kgo.FetchMaxPartitionBytes(256<<10), kgo.ProducerLinger(0))
	if err != nil {
		return err
	}
	defer client.Close()
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(4)
	for ctx.Err() == nil {
		records := client.PollFetches(ctx).Records()
		for i, r := range records {
			kept := slices.DeleteFunc(r.Headers, func(h kgo.RecordHeader) bool { return tellsOfFailure(h.Key) })
			records[i] = &kgo.Record{Topic: t.Sources[0], Key: r.Key, Value: r.Value, Headers: kept}
		}
		group.Go(func() error { return m.countUnless(client.ProduceSync(ctx, records...).FirstErr(), len(records)) })
	}
	return group.Wait()
}

func moveRabbitMQ(ctx context.Context, t trial, m *meter, from string) error {
	const prefetch, ackEvery = 4096, 250
	reader, err := newRabbitProducer(t.URL)
	if err != nil {
		return err
	}
	defer reader.close()
	writer, err := newRabbitProducer(t.URL)
	if err != nil {
		return err
	}
	defer writer.close()
	in, out := reader.(rabbitProducer).channel, writer.(rabbitProducer).channel
	if err := in.Qos(prefetch, 0, false); err != nil {
		return err
	}
	deliveries, err := in.ConsumeWithContext(ctx, from, "", false, false, false, false, nil)
	if err != nil {
		return err
	}

	var group errgroup.Group
	confirms := make(chan *amqp.DeferredConfirmation, prefetch)
	group.Go(func() (err error) {
		for confirm := range confirms { // both channels number their messages from 1
			if !confirm.Wait() {
				err = errors.New("the broker refused a message")
			} else if err == nil && confirm.DeliveryTag%ackEvery == 0 {
				err = m.countUnless(in.Ack(confirm.DeliveryTag, true), ackEvery)
			}
		}
		return err
	})
	group.Go(func() error {
		defer close(confirms)
		for d := range deliveries {
			maps.DeleteFunc(d.Headers, func(key string, _ any) bool { return tellsOfFailure(key) })
			confirm, err := out.PublishWithDeferredConfirm("", t.Sources[0], false, false,
				amqp.Publishing{MessageId: d.MessageId, Body: d.Body, Headers: d.Headers, DeliveryMode: amqp.Persistent})
			if err != nil {
				return err
			}
			confirms <- confirm
		}
		return nil
	})
	return group.Wait()
}
