package servicebus_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport/servicebus"
	"github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

// Each key is a session, whose messages run in order and share its state.
func Example() {
	server, err := servicebustest.Start(servicebustest.Config{Queues: []servicebustest.Queue{{Name: "orders", Sessions: true}}})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	broker, err := servicebus.New(servicebus.Config{URL: server.ConnectionString()})
	if err != nil {
		log.Fatal(err)
	}
	defer broker.Close()

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	if err := broker.Publish(ctx, "orders", handler.Outgoing{Key: "order-7", Type: "Placed"}, handler.Outgoing{Key: "order-7", Type: "Paid"}); err != nil {
		log.Fatal(err)
	}

	w := worker.New(broker, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	w.Handle(worker.Consumer{Source: "orders"}, handler.Func(func(ctx context.Context, m *handler.Message) error {
		session, _ := servicebus.SessionFrom(ctx)
		before, err := session.State(ctx)
		if err != nil {
			return err
		}
		fmt.Printf("%s: %q, then %q\n", session.ID(), before, m.Type)
		if m.Type == "Paid" {
			stop()
		}
		return session.SetState(ctx, []byte(m.Type))
	}))
	if err := w.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output:
	// order-7: "", then "Placed"
	// order-7: "Placed", then "Paid"
}
