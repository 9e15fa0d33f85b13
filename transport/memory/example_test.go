package memory_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

// A broken link costs a message no attempt.
func ExampleTransport_Cut() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	broker := memory.New(memory.Config{})
	defer broker.Close()
	if err := broker.Publish(ctx, "orders", handler.Outgoing{ID: "order-1"}); err != nil {
		log.Fatal(err)
	}

	cut := false
	w := worker.New(broker, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	w.Handle(worker.Consumer{Source: "orders"}, handler.Func(func(ctx context.Context, m *handler.Message) error {
		fmt.Println(m.ID, "attempt", m.Attempt)
		if !cut {
			cut = true
			broker.Cut()
			<-ctx.Done()
			return ctx.Err()
		}
		stop()
		return nil
	}))
	if err := w.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output:
	// order-1 attempt 1
	// order-1 attempt 1
}
