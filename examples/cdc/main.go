// Cdc copies a shop's tables from Kafka change topics into PostgreSQL, in batches.
//
// Records hold protobuf rows, and a tombstone deletes one. The service signs in with
// SCRAM and cannot create topics: `settle plan --config settle.yaml` lists what to ask
// the cluster's owners for. Create the tables in schema.sql, and then in this directory:
//
//	export KAFKA_URL=kafkas://... KAFKA_USER=... KAFKA_PASSWORD=... DATABASE_URL=postgres://...
//	go run .
package main

import (
	"context"
	"log"
	"os"
	"os/signal"
	"syscall"

	"google.golang.org/protobuf/proto"

	"github.com/settle/settle/config"
	"github.com/settle/settle/examples/cdc/shoppb"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/worker"
)

func saveCustomer(ctx context.Context, id string, c *shoppb.Customer) error {
	if c == nil {
		return postgres.Queue(ctx, "delete from customers where id = $1", id)
	}
	return postgres.Queue(ctx, "insert into customers values ($1, $2) on conflict (id) do update set name = $2", id, c.GetName())
}

func saveStock(ctx context.Context, id string, s *shoppb.Stock) error {
	if s == nil {
		return postgres.Queue(ctx, "delete from stock where id = $1", id)
	}
	return postgres.Queue(ctx, "insert into stock values ($1, $2) on conflict (id) do update set units = $2", id, s.GetUnits())
}

// changes saves each row of a batch, which is nil for a tombstone. The statements are
// sent together, in the transaction that records the batch as done.
func changes[Row proto.Message](save func(ctx context.Context, id string, row Row) error) handler.BatchHandler {
	decode := func(_ context.Context, m *handler.Message) (row Row, err error) {
		row = row.ProtoReflect().New().Interface().(Row)
		return row, proto.Unmarshal(m.Body, row)
	}
	return handler.DecodeBatch(decode, func(ctx context.Context, batch []handler.Item[Row]) error {
		for _, item := range batch {
			if err := save(ctx, item.Message.Key, item.Value); err != nil {
				return err
			}
		}
		return nil
	})
}

func run(ctx context.Context) error {
	w, err := config.Open(ctx, config.Options{Defaults: config.Defaults{File: "settle.yaml"}})
	if err != nil {
		return err
	}
	w.HandleBatch(worker.Consumer{Source: "customers", Idempotency: idempotency.Transaction}, changes(saveCustomer))
	w.HandleBatch(worker.Consumer{Source: "stock", Idempotency: idempotency.Transaction}, changes(saveStock))
	return w.Run(ctx)
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx); err != nil {
		log.Fatal(err)
	}
}
