// Payments books transfers from a Service Bus subscription into PostgreSQL.
//
// The subscription exists, has a session for each account, and grants this service
// only Listen. Create the tables in schema.sql, and then in this directory:
//
//	export SERVICEBUS_CONNECTION='Endpoint=sb://...' DATABASE_URL=postgres://...
//	go run .
//	go run . -replay   # after a top-up, try the dead letters again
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

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/config"
	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/worker"
)

// A payment is a credit to an account or, if negative, a debit.
type payment struct {
	Account string `json:"account"`
	Cents   int64  `json:"cents"`
}

// book runs for one payment of an account at a time, in the order they were sent. What it
// writes commits with the record that the message is done, so each is booked once.
func book(ctx context.Context, p payment) error {
	tx, err := postgres.Tx(ctx)
	if err != nil {
		return err
	}
	var balance int64
	err = tx.QueryRow(ctx, "update accounts set balance = balance + $2 where id = $1 returning balance", p.Account, p.Cents).Scan(&balance)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return fmt.Errorf("account %s is not open yet", p.Account) // retried, while its later payments wait
	case err != nil:
		return err
	case balance < 0:
		return handler.Permanent("InsufficientFunds", fmt.Errorf("%d cents short", -balance)) // rolled back
	}
	_, err = tx.Exec(ctx, "insert into entries (payment, account, cents, balance) values ($1, $2, $3, $4)",
		handler.MessageFrom(ctx).ID, p.Account, p.Cents, balance)
	return err
}

func run(ctx context.Context, replay bool) error {
	w, err := config.Open(ctx, config.Options{Defaults: config.Defaults{File: "settle.yaml"}})
	if err != nil {
		return err
	}
	defer w.Close()
	w.Handle(worker.Consumer{Source: "payments", Group: "ledger", Idempotency: idempotency.Transaction}, handler.JSON(book))
	if !replay {
		return w.Run(ctx)
	}

	// A redrive needs the Send right. A replay runs the handler here instead.
	result, err := w.Replay(ctx, "payments.ledger", deadletter.RedriveOptions{OutOfOrder: true})
	slog.Info("replayed the dead letters", "booked", result.Done, "failed", result.Failed)
	return err
}

func main() {
	replay := flag.Bool("replay", false, "run the handler on the dead letters, and exit")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, *replay); err != nil {
		log.Fatal(err)
	}
}
