package kafka_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport/kafka"
	"github.com/settle/settle/worker"
)

func Example() {
	cluster := kfake.MustCluster(kfake.SeedTopics(1, "orders")) // stands in for Kafka
	defer cluster.Close()

	broker, err := kafka.New(kafka.Config{URL: "kafka://" + cluster.ListenAddrs()[0]})
	if err != nil {
		log.Fatal(err)
	}
	defer broker.Close()

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	w := worker.New(broker, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	w.Handle(worker.Consumer{Source: "orders", Group: "billing", Concurrency: 256}, handler.Func(func(_ context.Context, m *handler.Message) error {
		fmt.Printf("%s for %s from %v\n", m.Body, m.Key, m.Origin)
		stop()
		return nil
	}))

	if err := w.Publish(ctx, "orders", handler.Outgoing{Key: "customer-7", Body: []byte("two lamps")}); err != nil {
		log.Fatal(err)
	}
	if err := w.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output: two lamps for customer-7 from orders@0:0
}
