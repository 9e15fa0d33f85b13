package main

import (
	"context"
	"io"
	"log/slog"
	"time"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/transport/servicebus"
	"github.com/settle/settle/worker"
)

func settleTransport(t trial) (transport.Transport, error) {
	switch t.Broker {
	case onKafka:
		return kafka.New(kafka.Config{URL: t.URL})
	case onRabbitMQ:
		return rabbitmq.New(rabbitmq.Config{URL: t.URL})
	default:
		return servicebus.New(servicebus.Config{URL: t.URL})
	}
}

// settleConfig formats its logs as a real worker would, and then drops them.
func settleConfig(t trial) worker.Config {
	config := worker.Config{Logger: slog.New(slog.NewTextHandler(io.Discard, nil))}
	if t.Telemetry {
		config.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithBatcher(tracetest.NewNoopExporter()))
		config.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	}
	return config
}

// consumerOf has default settings, but for the concurrency and back-off that a trial names.
func consumerOf(t trial, source string) worker.Consumer {
	c := worker.Consumer{Source: source, Concurrency: t.InFlight}
	if t.Broker == onKafka {
		c.Group = t.Group
	}
	if t.Flaky {
		c.Retry = retry.Policy{Initial: time.Second}
	}
	return c
}

func settleClient(ctx context.Context, t trial, m *meter) error {
	broker, err := settleTransport(t)
	if err != nil {
		return err
	}
	defer broker.Close()
	config := settleConfig(t)
	if t.Store != "" {
		store, err := postgres.Open(ctx, t.StoreURL, postgres.Config{MaxConns: t.Conns})
		if err != nil {
			return err
		}
		defer store.Close()
		config.Store = store
	}

	w := worker.New(broker, config)
	for _, source := range t.Sources {
		c := consumerOf(t, source)
		switch t.Mode {
		case "":
			w.Handle(c, handler.Func(func(_ context.Context, message *handler.Message) error { return m.handle(message.Body) }))
		case batches:
			c.Batch.Size = batchSize
			w.HandleBatch(c, handler.BatchFunc(func(ctx context.Context, batch []*handler.Message) error {
				return m.countUnless(writeBatch(ctx, batch), len(batch))
			}))
		default:
			c.Idempotency = modeOf(t)
			w.Handle(c, handler.Func(func(ctx context.Context, message *handler.Message) error {
				return m.countUnless(writeOne(ctx, t, message.ID), 1)
			}))
		}
	}
	return w.Run(ctx)
}

func settlePublish(ctx context.Context, t trial, m *meter) error {
	broker, err := settleTransport(t)
	if err != nil {
		return err
	}
	defer broker.Close()
	w := worker.New(broker, settleConfig(t))
	return sendAll(ctx, t, m, func(chunk []message) error {
		messages := make([]handler.Outgoing, len(chunk))
		for i, message := range chunk {
			messages[i] = handler.Outgoing{ID: message.id, Key: message.key, Body: message.body}
			if t.Broker != onKafka { // as the raw producers do
				messages[i].Headers = handler.Headers{{Key: "tenant", Value: "acme"}}
			}
		}
		return w.Publish(ctx, t.Sources[0], messages...)
	})
}
