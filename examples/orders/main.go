// Orders shows a success, a retry, a duplicate and a dead letter, and exits.
//
//	go run ./examples/orders
//	SETTLE_BROKER=amqp://guest:guest@localhost go run ./examples/orders
//	go run ./examples/orders -console
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/settle/settle/config"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

type order struct {
	Item     string `json:"item"`
	Quantity int    `json:"quantity"`
	Card     string `json:"card"`
}

func charge(ctx context.Context, o order) error {
	if o.Quantity < 1 {
		return handler.Permanent("ValidationFailed", fmt.Errorf("the quantity is %d", o.Quantity))
	}
	m := handler.MessageFrom(ctx)
	if o.Card == "flaky" && m.Attempt == 1 {
		return errors.New("the gateway timed out") // any other error is retried
	}
	slog.Info("charged", "id", m.ID, "attempt", m.Attempt)
	return nil
}

func run(ctx context.Context) error {
	w, err := config.Open(ctx, config.Options{
		// For when SETTLE_BROKER and SETTLE_PROVISION are not set.
		Defaults: config.Defaults{Broker: "memory://", Provision: transport.ProvisionAll},
	})
	if err != nil {
		return err
	}
	w.Handle(worker.Consumer{Source: "orders"}, handler.JSON(charge))

	// A service would end with: return w.Run(ctx)
	return runWhile(ctx, w, placeOrders)
}

func main() {
	withConsole := flag.Bool("console", false, "fill a dead-letter queue in memory and serve the console on it")
	flag.Parse()
	log.SetFlags(0)
	slog.SetLogLoggerLevel(slog.LevelDebug) // duplicates are logged at this level

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	demo := run
	if *withConsole {
		demo = runConsole
	}
	if err := demo(ctx); err != nil {
		log.Fatal(err)
	}
}
