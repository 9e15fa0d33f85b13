package worker_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	broker := memory.New(memory.Config{})
	defer broker.Close()

	w := worker.New(broker, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	w.Handle(worker.Consumer{Source: "greetings"}, handler.JSON(func(ctx context.Context, name string) error {
		attempt := handler.MessageFrom(ctx).Attempt
		if attempt == 1 {
			return errors.New("not yet")
		}
		fmt.Printf("hello, %s, on attempt %d\n", name, attempt)
		stop()
		return nil
	}))

	if err := w.Publish(ctx, "greetings", handler.Outgoing{Body: []byte(`"world"`)}); err != nil {
		log.Fatal(err)
	}
	if err := w.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output: hello, world, on attempt 2
}
