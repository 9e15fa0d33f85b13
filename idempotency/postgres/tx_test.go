package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/internal/testenv"
)

// sqlcDBTX is the interface that sqlc's generated code asks for.
type sqlcDBTX interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
	Query(context.Context, string, ...any) (pgx.Rows, error)
	QueryRow(context.Context, string, ...any) pgx.Row
	CopyFrom(context.Context, pgx.Identifier, []string, pgx.CopyFromSource) (int64, error)
	SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
}

func useAll(ctx context.Context, db sqlcDBTX) []error {
	const insert = "insert into t values (1) returning n"
	var batch pgx.Batch
	batch.Queue(insert)
	_, execErr := db.Exec(ctx, insert)
	_, copyErr := db.CopyFrom(ctx, pgx.Identifier{"t"}, []string{"n"}, pgx.CopyFromRows([][]any{{1}}))
	rows, _ := db.Query(ctx, insert)
	_, queryErr := pgx.CollectRows(rows, pgx.RowTo[int])
	return []error{execErr, copyErr, queryErr, db.QueryRow(ctx, insert).Scan(new(int)), db.SendBatch(ctx, &batch).Close()}
}

func TestTxServesGeneratedCodeUntilTheHandlerReturns(t *testing.T) {
	s := newSite(t, "create table t (n int)")
	var leaked context.Context
	var savepoint pgx.Tx
	err := do(t.Context(), s.inbox(idempotency.Transaction, postgres.Config{}), "a", func(ctx context.Context) (err error) {
		tx, _ := postgres.Tx(ctx)
		_ = pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return errors.Join(append(useAll(ctx, tx), errors.New("undo"))...) })
		kept := pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return errors.Join(useAll(ctx, tx)...) })
		leaked = ctx
		savepoint, err = tx.Begin(ctx)
		return errors.Join(append(useAll(ctx, tx), kept, err)...)
	})
	if err != nil {
		t.Fatal(err)
	}
	tx, _ := postgres.Tx(leaked)
	for i, err := range append(append(useAll(leaked, tx), useAll(leaked, savepoint)...), postgres.Queue(leaked, "select 1")) {
		if !errors.Is(err, pgx.ErrTxClosed) {
			t.Errorf("late call %d gave %v, want ErrTxClosed", i, err)
		}
	}
	s.want("select count(*) from t", 10)
}

func TestModesWithoutATransactionSaySo(t *testing.T) {
	s := newSite(t, "")
	tx := func(ctx context.Context) error { return exec(ctx, "select 1") }
	queue := func(ctx context.Context) error { return postgres.Queue(ctx, "select 1") }
	for i, err := range []error{
		do(t.Context(), s.inbox(idempotency.Queued, postgres.Config{}), "a", tx),
		do(t.Context(), s.inbox(idempotency.Claim, postgres.Config{}), "a", tx),
		do(t.Context(), s.inbox(idempotency.Claim, postgres.Config{}), "a", queue),
	} {
		if !errors.Is(err, postgres.ErrNoTransaction) {
			t.Errorf("case %d gave %v, want ErrNoTransaction", i, err)
		}
	}
}

// concurrently delivers n messages at once, and returns their results.
func concurrently(t *testing.T, inbox idempotency.Inbox, n int, fn func(context.Context, int) error) []error {
	results := make([]error, n)
	var deliveries sync.WaitGroup
	for i := range n {
		deliveries.Go(func() {
			results[i] = do(t.Context(), inbox, strconv.Itoa(i), func(ctx context.Context) error { return fn(ctx, i) })
		})
	}
	deliveries.Wait()
	return results
}

const checkedTables = `create table parents (id int primary key); insert into parents values (1);
	create table t (n int check (n >= 0), parent int references parents deferrable initially deferred, tx bigint default txid_current())`

func TestMessagesThatShareAConnectionShareNothingElse(t *testing.T) {
	s := newSite(t, checkedTables)
	inbox := s.inbox(idempotency.Transaction, postgres.Config{MaxConns: 2})
	write := func(ctx context.Context, i int) error {
		parent := 1
		if i%3 == 0 {
			parent = 2 // fails at the commit
		}
		return errors.Join(
			exec(ctx, "select 1 / (coalesce(current_setting('test.tenant', true), '') = '')::int"),
			exec(ctx, "set local test.tenant = 'x'"),
			exec(ctx, "insert into t values ($1, $2)", i, parent),
		)
	}
	for _, good := range []error{nil, idempotency.ErrDuplicate} {
		for i, err := range concurrently(t, inbox, 90, write) {
			if i%3 == 0 && sqlState(err) != "23503" || i%3 != 0 && !errors.Is(err, good) {
				t.Errorf("message %d gave %v", i, err)
			}
		}
	}
	s.want("select count(distinct tx) from t", 60)
	s.want("select count(*) from settle_inbox", 60)
}

// sqlState returns the code of a failure that costs an attempt.
func sqlState(err error) string {
	if e, ok := errors.AsType[*pgconn.PgError](err); ok && handler.OutcomeOf(err).Kind == handler.KindFailure {
		return e.Code
	}
	return ""
}

func TestBusyStoreStillLendsItsOnlyConnection(t *testing.T) {
	s := newSite(t, "")
	pool := s.pool("&pool_max_conns=1")
	store, err := postgres.New(t.Context(), pool, postgres.Config{})
	if err != nil {
		t.Fatal(err)
	}
	inbox, _ := store.Inbox(idempotency.Transaction)
	ctx, stop := context.WithTimeout(t.Context(), testenv.Patience)
	var workers sync.WaitGroup
	for w := range 8 {
		workers.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				_ = do(ctx, inbox, fmt.Sprint(w, "-", i), func(context.Context) error { time.Sleep(time.Millisecond); return nil })
			}
		})
	}
	testenv.Eventually(t, "traffic", func() bool { return s.number("select count(*) from settle_inbox") > 20 })
	if err := pool.Ping(ctx); err != nil {
		t.Error(err)
	}
	stop()
	workers.Wait()
	if err := errors.Join(store.Close(), pool.Ping(t.Context())); err != nil {
		t.Errorf("the caller's pool after Close: %v", err)
	}
}

// Poolers such as PgBouncer are often used without prepared statements.
func TestEveryQueryModeWorks(t *testing.T) {
	for _, queryMode := range []string{"cache_describe", "describe_exec", "exec", "simple_protocol"} {
		for _, mode := range []idempotency.Mode{idempotency.Transaction, idempotency.Queued} {
			s := newSite(t, checkedTables)
			s.url += "&default_query_exec_mode=" + queryMode
			inbox := s.inbox(mode, postgres.Config{MaxConns: 2})
			for _, good := range []error{nil, idempotency.ErrDuplicate} {
				for i, err := range concurrently(t, inbox, 20, func(ctx context.Context, i int) error {
					return postgres.Queue(ctx, "insert into t values ($1, 1)", i-1)
				}) {
					if i == 0 && sqlState(err) != "23514" || i > 0 && !errors.Is(err, good) {
						t.Errorf("%s, %v mode: message %d gave %v", queryMode, mode, i, err)
					}
				}
			}
			s.want("select count(*) from t", 19)
		}
	}
}

func TestRollbackAndChainIsNotTakenForSuccess(t *testing.T) {
	s := newSite(t, "create table t (n int)")
	inbox := s.inbox(idempotency.Transaction, postgres.Config{})
	for rollback, reason := range map[string]string{"rollback and chain": "TransactionEnded", "rollback to mine": ""} {
		err := do(t.Context(), inbox, rollback, func(ctx context.Context) error {
			return errors.Join(exec(ctx, "savepoint mine"), exec(ctx, rollback), exec(ctx, "insert into t values (1)"))
		})
		if handler.OutcomeOf(err).Reason != reason || reason == "" && err != nil {
			t.Errorf("%s gave %v, want the reason %q", rollback, err, reason)
		}
	}
	s.want("select count(*) from t", 1)
	s.want("select count(*) from settle_inbox", 1)
}
