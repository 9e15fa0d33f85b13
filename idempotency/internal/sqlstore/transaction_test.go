package sqlstore_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/idempotency/sqldb/drivers"
	"github.com/settle/settle/internal/testenv"
)

var errHandler = errors.New("the handler failed")

// end calls the transaction's Commit or Rollback method.
func (b backend) end(ctx context.Context, commit bool) {
	if b == pgxBackend {
		tx, _ := postgres.Tx(ctx)
		_ = map[bool]func(context.Context) error{true: tx.Commit, false: tx.Rollback}[commit](ctx)
		return
	}
	tx, _ := sqldb.Tx(ctx)
	_ = map[bool]func() error{true: tx.Commit, false: tx.Rollback}[commit]()
}

func TestHandlerCannotEndItsTransactionUnnoticed(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		statements := func(all ...string) func(context.Context) {
			return func(ctx context.Context) {
				for _, statement := range all {
					_ = b.exec(ctx, statement)
				}
			}
		}
		for _, way := range []struct {
			name    string
			end     func(context.Context)
			commits bool
		}{
			{"Commit", func(ctx context.Context) { b.end(ctx, true) }, b != pgxBackend && b != sqliteDB},
			{"Rollback", func(ctx context.Context) { b.end(ctx, false) }, false},
			{"commit statement", statements("commit"), b != sqliteDB},
			{"rollback statement", statements("rollback"), false},
			{"commit then begin", statements("commit", "begin"), b != sqliteDB},
			{"rollback then begin", statements("rollback", "begin"), false},
		} {
			t.Run(way.name, func(t *testing.T) {
				s := b.site(t)
				inbox := s.inbox(idempotency.Transaction, sqldb.Config{MaxConns: 1})
				for i, result := range []error{nil, errHandler} {
					err := do(t.Context(), inbox, strconv.Itoa(i), func(ctx context.Context) error {
						if err := s.write(ctx); err != nil {
							return err
						}
						way.end(ctx)
						return result
					})
					if result != nil && !way.commits {
						wantKind(t, err, handler.KindFailure)
					} else if reason := handler.OutcomeOf(err).Reason; reason != "TransactionEnded" {
						t.Errorf("a handler that returned %v gave %v with reason %q, want TransactionEnded", result, err, reason)
					}
				}
				wantKind(t, do(t.Context(), inbox, "next", s.write), handler.KindSuccess)
				if way.commits {
					s.wantRows(3, 3)
				} else {
					s.wantRows(1, 1)
				}
			})
		}
	})
}

func TestWritesAfterAnIgnoredRollbackOfSQLiteAreNotCommitted(t *testing.T) {
	s := sqliteDB.site(t)
	inbox := s.inbox(idempotency.Transaction, sqldb.Config{MaxConns: 1})
	for _, result := range []error{nil, errHandler} {
		err := do(t.Context(), inbox, "a", func(ctx context.Context) error {
			_ = s.exec(ctx, "insert or rollback into "+s.effects+" values (null)")
			_ = s.write(ctx)
			return result
		})
		if err == nil {
			t.Error("the message counts as done")
		}
		s.wantRows(0, 0)
	}
	err := do(t.Context(), inbox, "a", func(ctx context.Context) error { return s.exec(ctx, "commit") })
	if reason := handler.OutcomeOf(err).Reason; reason != "TransactionEnded" {
		t.Errorf("a refused commit gave %v with reason %q", err, reason)
	}
	wantKind(t, do(t.Context(), inbox, "a", s.write), handler.KindSuccess)
	s.wantRows(1, 1)
}

func TestBadStatementIsTheMessagesFault(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		inbox := s.inbox(idempotency.Transaction, sqldb.Config{})
		bad := "insert into " + s.effects + " values (null)"
		wantKind(t, do(t.Context(), inbox, "a", func(ctx context.Context) error { return s.exec(ctx, bad) }), handler.KindFailure)
		if b.server() == testenv.Postgres && b != sqliteDB {
			wantKind(t, do(t.Context(), inbox, "a", func(ctx context.Context) error { _ = s.exec(ctx, bad); return nil }), handler.KindFailure)
		}
		s.wantRows(0, 0)
	})
}

func TestSlowStatementIsTheMessagesFault(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		slow := map[backend]string{
			pgxBackend: "select pg_sleep(2)",
			postgresDB: "select pg_sleep(2)",
			mysqlDB:    "select sleep(2)",
			sqliteDB:   "with recursive n(i) as (select 1 union all select i + 1 from n) insert into " + s.effects + " select i from n where i < 0",
		}[b]
		err := do(t.Context(), s.inbox(idempotency.Transaction, sqldb.Config{}), "a", func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
			defer cancel()
			return errors.New(fmt.Sprint("unwrapped: ", s.exec(ctx, slow)))
		})
		wantKind(t, err, handler.KindFailure)
		s.wantRows(0, 0)
	})
}

func TestRowsLeftOpenAreNamed(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		inbox := s.inbox(idempotency.Transaction, sqldb.Config{MaxConns: 1})
		err := do(t.Context(), inbox, "a", func(ctx context.Context) (err error) {
			const query = "select 1 union all select 2"
			if tx, missing := postgres.Tx(ctx); missing == nil {
				_, err = tx.Query(ctx, query)
				return err
			}
			tx, _ := sqldb.Tx(ctx)
			_, err = tx.QueryContext(ctx, query) //nolint:rowserrcheck // the leak is the test
			return err
		})
		if err != nil && !strings.Contains(err.Error(), "rows") {
			t.Errorf("got %v, want an error about the rows", err)
		}
		if err != nil && b != mysqlDB {
			wantKind(t, err, handler.KindFailure)
		}
		wantKind(t, do(t.Context(), inbox, "b", s.write), handler.KindSuccess)
	})
}

func TestDeadlockedHandlerIsRetried(t *testing.T) {
	eachServer(t, func(t *testing.T, b backend) {
		s := b.site(t)
		locks := s.table + "_locks"
		s.run("create table " + locks + " (id int primary key, n int)")
		defer s.run("drop table " + locks)
		s.run("insert into " + locks + " values (0, 0), (1, 0)")
		inbox := s.inbox(idempotency.Transaction, sqldb.Config{})
		var holding, deliveries sync.WaitGroup
		holding.Add(2)
		results := make([]error, 2)
		for i := range results {
			deliveries.Go(func() {
				results[i] = do(t.Context(), inbox, strconv.Itoa(i), func(ctx context.Context) error {
					first := s.exec(ctx, fmt.Sprintf("update %s set n = 1 where id = %d", locks, i))
					holding.Done()
					holding.Wait()
					second := s.exec(ctx, fmt.Sprintf("update %s set n = 1 where id = %d", locks, 1-i))
					return errors.Join(first, second, s.write(ctx))
				})
			})
		}
		deliveries.Wait()
		wantKind(t, errors.Join(results...), handler.KindFailure)
		s.wantRows(1, 1)
	})
}

func TestHandlerWaitsForLocksAsLongAsThePoolSays(t *testing.T) {
	for _, b := range []backend{pgxBackend, postgresDB} {
		s := b.siteAt(t, b.url(t)+"&lock_timeout=7s")
		inbox := s.inbox(idempotency.Transaction, sqldb.Config{})
		check := handler.BatchFunc(func(ctx context.Context, _ []*handler.Message) error {
			return s.exec(ctx, "select 1 / (current_setting('lock_timeout') = '7s')::int")
		})
		for _, keys := range [][]idempotency.Key{{{ID: "a"}}, {{ID: "b"}, {ID: "c"}}} {
			err := inbox.DoBatch(t.Context(), keys, []*handler.Message{{}, {}}[:len(keys)], check, make([]error, len(keys)))
			wantKind(t, err, handler.KindSuccess)
		}
		s.run("update " + s.table + " set done = false, expires_at = now() + interval '1 hour'")
		s.run("update " + s.table + " set expires_at = now() where id = decode('" + fmt.Sprintf("%x", idempotency.Key{ID: "a"}.Sum()) + "', 'hex')")
		wantKind(t, do(t.Context(), inbox, "a", func(ctx context.Context) error { return check(ctx, nil) }), handler.KindSuccess)
	}
}

func TestConnectionGoesBackAsItCame(t *testing.T) {
	for b, query := range map[backend]string{
		postgresDB: "select current_setting('lock_timeout') || current_setting('idle_in_transaction_session_timeout')",
		mysqlDB:    "select concat(connection_id(), ' ', @@wait_timeout, ' ', @@autocommit, ' ', @@innodb_lock_wait_timeout)",
	} {
		s := b.site(t)
		store := s.store(sqldb.Config{MaxConns: 1}).(*drivers.Store)
		settings := func() (text string) {
			if err := store.DB().QueryRowContext(t.Context(), query).Scan(&text); err != nil {
				t.Fatal(err)
			}
			return text
		}
		before := settings()
		inbox, _ := store.Inbox(idempotency.Transaction)
		for _, fn := range []func(context.Context) error{func(context.Context) error { return errHandler }, succeed, succeed} {
			_ = do(t.Context(), inbox, "a", fn)
			if after := settings(); after != before {
				t.Errorf("%s: the connection's settings were %q and are %q", b, before, after)
			}
		}
	}
}

func TestHandlersThatAlsoUseThePoolDoNotDeadlock(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		store := s.store(sqldb.Config{MaxConns: 3})
		inbox, _ := store.Inbox(idempotency.Transaction)
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		defer cancel()
		var deliveries sync.WaitGroup
		for i := range 30 {
			deliveries.Go(func() {
				err := do(ctx, inbox, strconv.Itoa(i), func(ctx context.Context) error {
					time.Sleep(5 * time.Millisecond)
					if store, ok := store.(*postgres.Store); ok {
						return store.Pool().Ping(ctx)
					}
					return store.(*drivers.Store).DB().PingContext(ctx)
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
		deliveries.Wait()
		s.wantRows(30, 0)
	})
}

func TestWaitingForASmallPoolIsNoOutage(t *testing.T) {
	s := postgresDB.site(t)
	s.run(fmt.Sprintf(`create function %[1]s() returns trigger language plpgsql as 'begin perform pg_sleep(0.2); return new; end';
		create trigger slow before insert on %[1]s for each row execute function %[1]s()`, s.table))
	defer s.run("drop function " + s.table + " cascade")
	inbox := s.inbox(idempotency.Claim, sqldb.Config{MaxConns: 1, Timeout: 3 * time.Second, Lease: time.Hour})
	var deliveries sync.WaitGroup
	for i := range 20 {
		deliveries.Go(func() {
			if err := do(t.Context(), inbox, strconv.Itoa(i), succeed); err != nil {
				t.Error(err)
			}
		})
	}
	deliveries.Wait()
}

func holdTransaction(ctx context.Context) error {
	s := &site{backend: backend(os.Getenv("BACKEND")), effects: os.Getenv("TABLE") + "_effects"}
	store, err := s.open(ctx, os.Getenv("URL"), sqldb.Config{Table: os.Getenv("TABLE"), IdleTimeout: 2 * time.Second})
	if err != nil {
		return err
	}
	inbox, err := store.Inbox(idempotency.Transaction)
	if err != nil {
		return err
	}
	return do(context.WithoutCancel(ctx), inbox, "a", func(txCtx context.Context) error {
		if err := s.write(txCtx); err != nil {
			return err
		}
		fmt.Println("holding")
		<-ctx.Done()
		return nil
	})
}

func TestStoppedWorkerLosesItsTransaction(t *testing.T) {
	eachServer(t, func(t *testing.T, b backend) {
		t.Parallel()
		s := b.site(t)
		inbox := s.inbox(idempotency.Transaction, sqldb.Config{})
		holder := testenv.Spawn(t, "holder", "BACKEND="+string(b), "URL="+s.url, "TABLE="+s.table)
		holder.Await("holding")
		holder.Pause()
		var err error
		testenv.Eventually(t, "the message to be free", func() bool {
			err = do(t.Context(), inbox, "a", s.write)
			return !errors.Is(err, idempotency.ErrBusy)
		})
		wantKind(t, err, handler.KindSuccess)
		holder.Resume()
		if holder.Stop() == nil || !strings.Contains(holder.Output(), "IdleTimeout") {
			t.Errorf("the holder said %q, want an error that names IdleTimeout", holder.Output())
		}
		s.wantRows(1, 1)
	})
}

func TestTransactionTakesOverALapsedClaim(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		inbox := s.inbox(idempotency.Transaction, sqldb.Config{})
		wantKind(t, do(t.Context(), inbox, "a", succeed), handler.KindSuccess)
		s.run("update " + s.table + " set done = false")
		if err := do(t.Context(), inbox, "a", s.write); !errors.Is(err, idempotency.ErrBusy) {
			t.Errorf("a claimed message gave %v, want ErrBusy", err)
		}
		s.expireAll()
		for _, want := range []error{nil, idempotency.ErrDuplicate} {
			if err := do(t.Context(), inbox, "a", s.write); !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
		}
		s.wantRows(1, 1)
	})
}

func (s *site) expireAll() {
	past := "'2001-01-01'"
	if s.backend == sqliteDB {
		past = "0"
	}
	s.run("update " + s.table + " set expires_at = " + past)
}

func TestReadOnlyDatabaseIsAnOutage(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		s.url += map[backend]string{
			pgxBackend: "&default_transaction_read_only=on",
			postgresDB: "&default_transaction_read_only=on",
			mysqlDB:    "?tx_read_only=1",
			sqliteDB:   "?_query_only=1",
		}[b]
		store := s.store(sqldb.Config{})
		for _, mode := range []idempotency.Mode{idempotency.Transaction, idempotency.Claim, idempotency.Queued} {
			if inbox, err := store.Inbox(mode); err == nil {
				wantKind(t, do(t.Context(), inbox, "a", succeed), handler.KindUnavailable)
			}
		}
	})
}

func TestEffectsHappenOnceThroughRestarts(t *testing.T) {
	for server, backends := range map[testenv.Server][]backend{testenv.Postgres: {pgxBackend, postgresDB}, testenv.MySQL: {mysqlDB}} {
		t.Run(string(server), func(t *testing.T) {
			t.Parallel()
			instance := testenv.Private(t, server)
			var loads []*load
			for _, b := range backends {
				s := b.siteAt(t, instance.URL())
				loads = append(loads, startLoad(s, idempotency.Transaction, s.write))
			}
			if server == testenv.Postgres {
				s := pgxBackend.siteAt(t, instance.URL())
				loads = append(loads, startLoad(s, idempotency.Queued, func(ctx context.Context) error { return postgres.Queue(ctx, s.insert("effect")) }))
			}
			for _, stop := range []func(context.Context) error{instance.Stop, instance.Kill} {
				for _, l := range loads {
					l.awaitProgress()
				}
				if err := errors.Join(stop(t.Context()), instance.Start(t.Context())); err != nil {
					t.Fatal(err)
				}
			}
			for _, l := range loads {
				l.awaitProgress()
				l.finish()
			}
		})
	}
}
