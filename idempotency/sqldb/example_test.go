package sqldb_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/idempotency/sqldb/drivers"
)

func Example() {
	ctx := context.Background()
	dir, _ := os.MkdirTemp("", "settle")
	defer os.RemoveAll(dir)
	store, err := drivers.Open(ctx, "sqlite:"+filepath.Join(dir, "shop.db"), sqldb.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	if _, err := store.DB().ExecContext(ctx, "create table orders (id text)"); err != nil {
		log.Fatal(err)
	}

	save := handler.Func(func(ctx context.Context, m *handler.Message) error {
		tx, err := sqldb.Tx(ctx)
		if err != nil {
			return err
		}
		_, err = tx.ExecContext(ctx, "insert into orders values (?)", m.ID)
		return err
	})

	// A worker whose Config.Store is store makes these calls for you.
	inbox, _ := store.Inbox(idempotency.Transaction)
	for range 2 {
		fmt.Println(inbox.Do(ctx, idempotency.Key{Consumer: "orders", ID: "42"}, &handler.Message{ID: "42"}, save))
	}
	// Output:
	// <nil>
	// the message is done already
}
