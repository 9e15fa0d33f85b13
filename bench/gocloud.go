package main

import (
	"cmp"
	"context"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	amqp "github.com/rabbitmq/amqp091-go"
	"gocloud.dev/pubsub"
	"gocloud.dev/pubsub/azuresb"
	"gocloud.dev/pubsub/batcher"
	"gocloud.dev/pubsub/kafkapubsub"
	"gocloud.dev/pubsub/rabbitpubsub"
	"golang.org/x/sync/errgroup"
)

// gocloudKafka keeps no order by key.
func gocloudKafka(ctx context.Context, t trial, m *meter) error {
	subscription, err := kafkapubsub.OpenSubscription(seeds(t.URL), tunedSarama(kafkapubsub.MinimalConfig(), t), t.Group, t.Sources, nil)
	if err != nil {
		return err
	}
	return receiveAll(ctx, m, t.InFlight, subscription)
}

// gocloudRabbitMQ needs a very large prefetch: with 512 it stays near 4,000 messages a second.
func gocloudRabbitMQ(ctx context.Context, t trial, m *meter) error {
	conn, err := amqp.Dial(t.URL)
	if err != nil {
		return err
	}
	defer conn.Close()
	return receiveAll(ctx, m, t.InFlight, rabbitpubsub.OpenSubscription(conn, t.Sources[0], &rabbitpubsub.SubscriptionOptions{PrefetchCount: new(8192)}))
}

// gocloudServiceBus can spread its handlers over several receivers, since each takes only 50
// messages in a round trip.
func gocloudServiceBus(ctx context.Context, t trial, m *meter) error {
	client, err := azservicebus.NewClientFromConnectionString(t.URL, nil)
	if err != nil {
		return err
	}
	receivers := cmp.Or(t.Receivers, 1)
	group, ctx := errgroup.WithContext(ctx)
	for range receivers {
		group.Go(func() error {
			receiver, err := client.NewReceiverForQueue(t.Sources[0], nil)
			if err != nil {
				return err
			}
			// The SDK refuses a second receive while one is in progress.
			subscription, err := azuresb.OpenSubscription(ctx, client, receiver, &azuresb.SubscriptionOptions{ReceiveBatcherOptions: batcher.Options{MaxHandlers: 1}})
			if err != nil {
				return err
			}
			return receiveAll(ctx, m, t.InFlight/receivers, subscription)
		})
	}
	return group.Wait()
}

// receiveAll is gocloud's documented loop: one receiver, and a goroutine for each message unless
// the handler does nothing.
func receiveAll(ctx context.Context, m *meter, inFlight int, subscription *pubsub.Subscription) error {
	defer subscription.Shutdown(ctx) //nolint:errcheck // the process is ending
	var handlers errgroup.Group
	handlers.SetLimit(max(inFlight, 1))
	for {
		message, err := subscription.Receive(ctx)
		if err != nil {
			return cmp.Or(handlers.Wait(), err)
		}
		handle := func() error {
			defer message.Ack()
			return m.handle(message.Body)
		}
		if inFlight > 0 {
			handlers.Go(handle)
		} else if err := handle(); err != nil {
			return err
		}
	}
}
