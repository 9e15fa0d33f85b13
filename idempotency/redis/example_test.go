package redis_test

import (
	"context"
	"log"
	"os"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/redis"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

func Example() {
	ctx := context.Background()
	store, err := redis.Open(ctx, os.Getenv("REDIS_URL"), redis.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	w := worker.New(memory.New(memory.Config{}), worker.Config{Store: store})
	w.Handle(worker.Consumer{Source: "payments"}, handler.Func(func(ctx context.Context, _ *handler.Message) error {
		log.Println("charging with Idempotency-Key", idempotency.KeyFrom(ctx).Token())
		return nil
	}))
	if err := w.Run(ctx); err != nil {
		log.Fatal(err)
	}
}
