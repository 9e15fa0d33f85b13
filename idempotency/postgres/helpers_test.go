package postgres_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/goleak"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/internal/testenv"
)

// What all SQL stores promise, storetest included, is tested in internal/sqlstore.
func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A site is a schema of a test's own.
type site struct {
	t     testing.TB
	url   string
	admin *pgxpool.Pool
}

func newSite(t testing.TB, tables string) *site {
	schema := testenv.Name(t)
	s := &site{t: t, url: testenv.URL(t, testenv.Postgres) + "&search_path=" + schema}
	s.admin = s.pool("")
	s.run("create schema " + schema + "; " + tables)
	t.Cleanup(func() { s.run("drop schema " + schema + " cascade") })
	return s
}

func (s *site) pool(options string) *pgxpool.Pool {
	pool, err := pgxpool.New(context.Background(), s.url+options)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(pool.Close)
	return pool
}

func (s *site) run(sql string) {
	s.t.Helper()
	if _, err := s.admin.Exec(context.Background(), sql); err != nil {
		s.t.Fatal(err)
	}
}

func (s *site) number(query string) (n int) {
	s.t.Helper()
	if err := s.admin.QueryRow(s.t.Context(), query).Scan(&n); err != nil {
		s.t.Fatal(err)
	}
	return n
}

func (s *site) want(query string, want int) {
	s.t.Helper()
	if got := s.number(query); got != want {
		s.t.Errorf("%s gave %d, want %d", query, got, want)
	}
}

func (s *site) inbox(mode idempotency.Mode, c postgres.Config) idempotency.Inbox {
	store, err := postgres.Open(s.t.Context(), s.url, c)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { store.Close() })
	inbox, err := store.Inbox(mode)
	if err != nil {
		s.t.Fatal(err)
	}
	return inbox
}

func do(ctx context.Context, inbox idempotency.Inbox, id string, fn func(context.Context) error) error {
	return inbox.Do(ctx, idempotency.Key{ID: id}, &handler.Message{}, handler.Func(func(ctx context.Context, _ *handler.Message) error { return fn(ctx) }))
}

func exec(ctx context.Context, sql string, args ...any) error {
	tx, err := postgres.Tx(ctx)
	if err != nil {
		return err
	}
	_, err = tx.Exec(ctx, sql, args...)
	return err
}
