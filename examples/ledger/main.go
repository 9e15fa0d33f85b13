// Ledger books each transfer exactly once, however often it is delivered and
// whenever the process dies. It runs unchanged on every broker:
//
//	export SETTLE_STORE=postgres://localhost/ledger
//	psql "$SETTLE_STORE" -f examples/ledger/schema.sql
//	SETTLE_BROKER=amqp://localhost SETTLE_PROVISION=all go run ./examples/ledger
//
// Each message on "transfers" has an id, and a body such as
//
//	{"source": "sales", "target": "cash", "cents": 1250}
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/settle/settle/config"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/worker"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, "transfers"); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, source string) error {
	w, err := config.Open(ctx, config.Options{})
	if err != nil {
		return err
	}
	// With the mode named, a store that has no transactions is an error at start.
	w.Handle(worker.Consumer{Source: source, Idempotency: idempotency.Transaction}, handler.JSON(book))
	return w.Run(ctx)
}

type transfer struct {
	Source string `json:"source"`
	Target string `json:"target"`
	Cents  int64  `json:"cents"`
}

// book writes in the transaction that also marks the message as done.
func book(ctx context.Context, t transfer) error {
	if t.Cents <= 0 || t.Source == t.Target {
		return handler.Permanent("InvalidTransfer", nil)
	}
	tx, err := postgres.Tx(ctx)
	if err != nil {
		return err
	}

	// Locking in order of name keeps opposite transfers from deadlocking.
	locked, err := tx.Exec(ctx, "select from accounts where name in ($1, $2) order by name for update", t.Source, t.Target)
	if err != nil {
		return fmt.Errorf("locking the accounts: %w", err)
	}
	if locked.RowsAffected() != 2 {
		return handler.Permanent("UnknownAccount", nil)
	}

	_, err = tx.Exec(ctx, "insert into transfers values ($1, $2, $3, $4)", handler.MessageFrom(ctx).ID, t.Source, t.Target, t.Cents)
	if err != nil {
		return fmt.Errorf("recording the transfer: %w", err)
	}
	for account, change := range map[string]int64{t.Source: -t.Cents, t.Target: t.Cents} {
		if _, err := tx.Exec(ctx, "update accounts set cents = cents + $1 where name = $2", change, account); err != nil {
			return fmt.Errorf("changing a balance: %w", err)
		}
	}
	return nil
}
