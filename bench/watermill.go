package main

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wmamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	wm "github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp "github.com/rabbitmq/amqp091-go"
)

// tunedSarama has a current protocol and deep buffers.
func tunedSarama(config *sarama.Config, t trial) *sarama.Config {
	config.Version = sarama.V3_6_0_0
	config.ChannelBufferSize = min(4096, max((32<<20)/t.Shape.Bytes/t.Shape.Partitions, 1))
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	return config
}

// watermillKafka runs one message of each partition at a time, which is all that Watermill does.
func watermillKafka(ctx context.Context, t trial, m *meter) error {
	subscriber, err := wmkafka.NewSubscriber(wmkafka.SubscriberConfig{
		Brokers:               seeds(t.URL),
		ConsumerGroup:         t.Group,
		Unmarshaler:           wmkafka.DefaultMarshaler{},
		OverwriteSaramaConfig: tunedSarama(wmkafka.DefaultSaramaSubscriberConfig(), t),
	}, watermill.NopLogger{})
	if err != nil {
		return err
	}
	return route(ctx, t, m, subscriber, 1)
}

// watermillRabbitMQ needs a subscription for each message in flight. Eight are best for a no-op.
func watermillRabbitMQ(ctx context.Context, t trial, m *meter) error {
	handlers := cmp.Or(t.InFlight, 8)
	config := wmamqp.NewDurableQueueConfig(t.URL)
	config.Consume.Qos.PrefetchCount = max(prefetchFor(t)/handlers, 2)
	config.TopologyBuilder = existingTopology{}
	subscriber, err := wmamqp.NewSubscriber(config, watermill.NopLogger{})
	if err != nil {
		return err
	}
	return route(ctx, t, m, subscriber, handlers)
}

type existingTopology struct{}

func (existingTopology) BuildTopology(*amqp.Channel, wmamqp.BuildTopologyParams, wmamqp.Config, watermill.LoggerAdapter) error {
	return nil
}

func (existingTopology) ExchangeDeclare(*amqp.Channel, string, wmamqp.Config) error { return nil }

// route uses no middleware, unless the trial needs retries. Timing waits for every handler to start.
func route(ctx context.Context, t trial, m *meter, subscriber wm.Subscriber, handlers int) error {
	router, err := wm.NewRouter(wm.RouterConfig{}, watermill.NopLogger{})
	if err != nil {
		return err
	}
	if t.Flaky {
		router.AddMiddleware(middleware.Retry{MaxRetries: 7, InitialInterval: time.Second, MaxInterval: time.Minute, Multiplier: 4}.Middleware)
	}
	for i := range handlers {
		router.AddConsumerHandler(strconv.Itoa(i), t.Sources[0], subscriber, func(message *wm.Message) error {
			if m.handled.Load() == 0 {
				<-router.Running()
			}
			return m.handle(message.Payload)
		})
	}
	return router.Run(ctx)
}
