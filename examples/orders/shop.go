package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/worker"
)

// placeOrders plays the shop. Its orders share a key, so they are handled in turn.
func placeOrders(ctx context.Context, w *worker.Worker) error {
	customer := rand.Text()[:8] // new ids for each run
	place := func(o order) handler.Outgoing {
		body, _ := json.Marshal(o)
		return handler.Outgoing{ID: customer + "-" + o.Item, Key: customer, Body: body}
	}
	book := place(order{Item: "book", Quantity: 1})
	lamp := place(order{Item: "lamp", Quantity: 2, Card: "flaky"})
	sofa := place(order{Item: "sofa", Quantity: -1})

	slog.Info("ordering a book, a lamp on a flaky card, the same book again, and -1 sofas")
	if err := w.Publish(ctx, "orders", book, lamp, book, sofa); err != nil {
		return err
	}
	letter, err := awaitDeadLetter(ctx, w, sofa.ID)
	if err != nil {
		return err
	}
	slog.Info("found in the dead-letter queue", "id", letter.Message.ID, "reason", letter.Record.Reason, "body", string(letter.Message.Body))
	return nil
}

func awaitDeadLetter(ctx context.Context, w *worker.Worker, id string) (*deadletter.Letter, error) {
	dead, err := w.DeadLetters(ctx, "orders")
	if err != nil {
		return nil, err
	}
	defer dead.Queue.Close()
	for ctx.Err() == nil {
		for letter, err := range dead.List(ctx, deadletter.Filter{IDs: []string{id}}) {
			return letter, err
		}
		time.Sleep(100 * time.Millisecond)
	}
	return nil, ctx.Err()
}

// runWhile runs w until script, which starts once w has, returns.
func runWhile(ctx context.Context, w *worker.Worker, script func(context.Context, *worker.Worker) error) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return w.Run(ctx) })
	group.Go(func() error {
		select {
		case <-w.Started():
		case <-ctx.Done():
			return nil
		}
		if err := script(ctx, w); err != nil {
			return err
		}
		stop()
		return nil
	})
	return group.Wait()
}
