package postgres_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

func Example() {
	ctx := context.Background()
	store, err := postgres.Open(ctx, os.Getenv("DATABASE_URL"), postgres.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	w := worker.New(memory.New(memory.Config{}), worker.Config{Store: store})
	w.Handle(worker.Consumer{Source: "orders"}, handler.Func(func(ctx context.Context, m *handler.Message) error {
		tx, err := postgres.Tx(ctx)
		if err != nil {
			return err
		}
		_, err = tx.Exec(ctx, "insert into orders (id, body) values ($1, $2)", m.ID, m.Body)
		return err
	}))
	if err := w.Run(ctx); err != nil {
		log.Fatal(err)
	}
}

func ExampleSchema() {
	script, err := postgres.Schema(postgres.Config{Table: "billing.inbox"})
	if err != nil {
		log.Fatal(err)
	}
	first, _, _ := strings.Cut(script, ";")
	fmt.Println(first)
	// Output:
	// create table "billing"."inbox" (
	//     id         bytea       primary key,
	//     digest     bytea       not null,
	//     owner      bigint      not null,
	//     done       boolean     not null,
	//     expires_at timestamptz not null
	// )
}
