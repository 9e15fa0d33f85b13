package sqlstore_test

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"path/filepath"
	"testing"

	"go.uber.org/goleak"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/idempotency/sqldb/drivers"
	"github.com/settle/settle/idempotency/storetest"
	"github.com/settle/settle/internal/testenv"
)

func TestMain(m *testing.M) {
	testenv.RunRole(testenv.Roles{"holder": holdTransaction})
	goleak.VerifyTestMain(m)
}

// A backend is one of the ways to reach a SQL database.
type backend string

const (
	pgxBackend backend = "pgx"
	postgresDB backend = "postgres"
	mysqlDB    backend = "mysql"
	sqliteDB   backend = "sqlite"
)

func eachBackend(t *testing.T, test func(*testing.T, backend)) {
	for _, b := range []backend{pgxBackend, postgresDB, mysqlDB, sqliteDB} {
		t.Run(string(b), func(t *testing.T) { test(t, b) })
	}
}

func eachServer(t *testing.T, test func(*testing.T, backend)) {
	for _, b := range []backend{pgxBackend, postgresDB, mysqlDB} {
		t.Run(string(b), func(t *testing.T) { test(t, b) })
	}
}

func (b backend) server() testenv.Server {
	if b == mysqlDB {
		return testenv.MySQL
	}
	return testenv.Postgres
}

func (b backend) url(t *testing.T) string {
	if b == sqliteDB {
		return "sqlite:" + filepath.Join(t.TempDir(), "inbox.db")
	}
	return testenv.URL(t, b.server())
}

type store interface {
	idempotency.Store
	Close() error
}

func (b backend) open(ctx context.Context, url string, c sqldb.Config) (store, error) {
	c.Logger = slog.New(slog.DiscardHandler)
	if b == pgxBackend {
		return postgres.Open(ctx, url, postgres.Config(c))
	}
	return drivers.Open(ctx, url, c)
}

// exec runs a statement in the handler's transaction.
func (b backend) exec(ctx context.Context, statement string) error {
	if b == pgxBackend {
		tx, err := postgres.Tx(ctx)
		if err == nil {
			_, err = tx.Exec(ctx, statement)
		}
		return err
	}
	tx, err := sqldb.Tx(ctx)
	if err == nil {
		_, err = tx.ExecContext(ctx, statement)
	}
	return err
}

// A site is a test's own tables: the inbox, and one for the handlers' effects.
type site struct {
	backend
	t                   *testing.T
	url, table, effects string
	admin               *sql.DB
}

func (b backend) site(t *testing.T) *site { return b.siteAt(t, b.url(t)) }

func (b backend) siteAt(t *testing.T, url string) *site {
	name := testenv.Name(t)
	s := &site{backend: b, t: t, url: url, table: name, effects: name + "_effects"}
	admin, err := drivers.Open(t.Context(), url, sqldb.Config{Table: name, MaxConns: 2})
	if err != nil {
		t.Fatal(err)
	}
	s.admin = admin.DB()
	admin.Store.Close() // only the pool is wanted
	t.Cleanup(func() {
		s.dropInbox()
		s.run("drop table " + s.effects)
		admin.Close()
	})
	s.run("create table " + s.effects + " (name varchar(40) not null)")
	return s
}

func (s *site) dropInbox() {
	s.run("drop table if exists " + s.table)
	s.run("drop table if exists " + s.table + "_version")
}

func (s *site) run(statement string) {
	s.t.Helper()
	if _, err := s.admin.ExecContext(context.Background(), statement); err != nil {
		s.t.Fatal(err)
	}
}

func (s *site) count(from string) (n int) {
	s.t.Helper()
	if err := s.admin.QueryRowContext(s.t.Context(), "select count(*) from "+from).Scan(&n); err != nil {
		s.t.Fatal(err)
	}
	return n
}

func (s *site) wantRows(records, effects int) {
	s.t.Helper()
	if r, e := s.count(s.table), s.count(s.effects); r != records || e != effects {
		s.t.Errorf("there are %d records and %d effects, want %d and %d", r, e, records, effects)
	}
}

func (s *site) store(c sqldb.Config) store {
	s.t.Helper()
	c.Table = s.table
	store, err := s.open(s.t.Context(), s.url, c)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { store.Close() })
	return store
}

func (s *site) inbox(mode idempotency.Mode, c sqldb.Config) idempotency.Inbox {
	s.t.Helper()
	inbox, err := s.store(c).Inbox(mode)
	if err != nil {
		s.t.Fatal(err)
	}
	return inbox
}

func (s *site) insert(effect string) string {
	return fmt.Sprintf("insert into %s values ('%s')", s.effects, effect)
}

func (s *site) write(ctx context.Context) error { return s.exec(ctx, s.insert("effect")) }

func do(ctx context.Context, inbox idempotency.Inbox, id string, fn func(context.Context) error) error {
	return inbox.Do(ctx, idempotency.Key{ID: id}, &handler.Message{}, handler.Func(func(ctx context.Context, _ *handler.Message) error { return fn(ctx) }))
}

func succeed(context.Context) error { return nil }

func wantKind(t *testing.T, err error, want handler.Kind) {
	t.Helper()
	if got := handler.OutcomeOf(err).Kind; got != want {
		t.Fatalf("got an outcome of kind %d, want %d; the error is: %v", got, want, err)
	}
}

func TestConformance(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		t.Parallel()
		h := storetest.Harness{
			Modes:     []idempotency.Mode{idempotency.Transaction, idempotency.Claim},
			OneWriter: b == sqliteDB,
			Setup:     func(t *testing.T) storetest.Fixture { return b.site(t).fixture() },
		}
		if b == pgxBackend {
			h.Modes = append(h.Modes, idempotency.Queued)
		}
		storetest.Run(t, h)
	})
}

func (s *site) fixture() storetest.Fixture {
	f := storetest.Fixture{
		Open: func(ctx context.Context, o storetest.Options) (idempotency.Store, error) {
			if s.backend == sqliteDB {
				o.URL = s.url
			}
			return s.open(ctx, o.URL, sqldb.Config{
				Table: s.table, Lease: o.Lease, Timeout: o.Timeout, Retention: o.Retention, SweepInterval: o.Retention / 10, MaxConns: o.Conns,
			})
		},
		Write: func(ctx context.Context, mode idempotency.Mode, effect string) error {
			if mode == idempotency.Queued {
				return postgres.Queue(ctx, "insert into "+s.effects+" values ($1)", effect)
			}
			return s.exec(ctx, s.insert(effect))
		},
		Count: func(_ context.Context, effect string) (int, error) {
			return s.count(s.effects + " where name = '" + effect + "'"), nil
		},
	}
	if s.backend != sqliteDB {
		f.URL = s.url
		return f
	}
	f.Stall = func(store idempotency.Store) func() {
		db := store.(*drivers.Store).DB()
		db.SetMaxOpenConns(1)
		only, err := db.Conn(s.t.Context())
		if err != nil {
			s.t.Fatal(err)
		}
		return func() { only.Close() }
	}
	return f
}
