package sqldb_test

import (
	"context"
	"errors"
	"testing"

	gormpostgres "gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/internal/testenv"
)

// What all SQL stores promise, storetest included, is tested in internal/sqlstore.

type order struct{ Name string }

func TestGORMWritesInTheHandlersTransaction(t *testing.T) {
	schema := testenv.Name(t)
	admin, err := gorm.Open(gormpostgres.Open(testenv.URL(t, testenv.Postgres) + "&search_path=" + schema))
	if err != nil {
		t.Fatal(err)
	}
	pool, _ := admin.DB()
	defer pool.Close()
	defer admin.Exec("drop schema " + schema + " cascade")
	if err := errors.Join(admin.Exec("create schema "+schema).Error, admin.AutoMigrate(&order{})); err != nil {
		t.Fatal(err)
	}
	store, err := sqldb.New(t.Context(), pool, sqldb.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	inbox, _ := store.Inbox(idempotency.Auto)

	failure := errors.New("the handler failed")
	for _, step := range []struct{ returns, want error }{{failure, failure}, {nil, nil}, {nil, idempotency.ErrDuplicate}} {
		err := inbox.Do(t.Context(), idempotency.Key{ID: "a"}, &handler.Message{}, handler.Func(func(ctx context.Context, _ *handler.Message) error {
			tx, err := sqldb.Tx(ctx)
			if err != nil {
				return err
			}
			db := admin.WithContext(ctx)
			db.Statement.ConnPool = tx
			_ = db.Transaction(func(db *gorm.DB) error { return errors.Join(db.Create(&order{"undone"}).Error, failure) })
			return errors.Join(db.Create(&order{"kept"}).Error, step.returns)
		}))
		if !errors.Is(err, step.want) {
			t.Fatalf("got %v, want %v", err, step.want)
		}
	}
	var orders []order
	if err := admin.Find(&orders).Error; err != nil || len(orders) != 1 || orders[0].Name != "kept" {
		t.Errorf("the table holds %v, with error %v; want one kept order", orders, err)
	}
}
