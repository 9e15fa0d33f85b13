package postgres_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/internal/testenv"
)

// together is concurrently, with handlers that all return at the same moment.
func together(t *testing.T, inbox idempotency.Inbox, n int, fn func(context.Context, int) error) []error {
	var ready sync.WaitGroup
	ready.Add(n)
	return concurrently(t, inbox, n, func(ctx context.Context, i int) error {
		defer ready.Wait()
		defer ready.Done()
		return fn(ctx, i)
	})
}

func TestQueuedMessagesShareCommits(t *testing.T) {
	s := newSite(t, checkedTables)
	results := together(t, s.inbox(idempotency.Queued, postgres.Config{}), 200, func(ctx context.Context, i int) error {
		return postgres.Queue(ctx, "insert into t values ($1, 1)", i)
	})
	if err := errors.Join(results...); err != nil {
		t.Fatal(err)
	}
	s.want("select count(distinct n) from t", 200)
	if commits := s.number("select count(distinct tx) from t"); commits > 50 {
		t.Errorf("200 messages took %d commits", commits)
	}
}

func TestQueuedFailureSparesItsNeighbours(t *testing.T) {
	for name, c := range map[string]struct {
		sql   string
		args  []any
		every int
	}{
		"constraint":          {"insert into t values (-1, 1)", nil, 25},
		"many constraints":    {"insert into t values (-1, 1)", nil, 2},
		"deferred constraint": {"insert into t values (0, 2)", nil, 25},
		"syntax":              {"insert into", nil, 25},
		"argument":            {"insert into t values ($1, 1)", []any{struct{}{}}, 25},
		"hidden commit":       {"select 1; commit", nil, 25},
		"refused":             {"commit", nil, 25},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, checkedTables)
			results := together(t, s.inbox(idempotency.Queued, postgres.Config{MaxConns: 4}), 50, func(ctx context.Context, i int) error {
				_ = postgres.Queue(ctx, "insert into t values ($1, 1)", i)
				if i%c.every == 1 {
					_ = postgres.Queue(ctx, c.sql, c.args...)
				}
				return nil
			})
			for i, err := range results {
				if want := map[bool]handler.Kind{true: handler.KindFailure}[i%c.every == 1]; handler.OutcomeOf(err).Kind != want {
					t.Errorf("message %d gave %v", i, err)
				}
			}
			good := 50 - 50/c.every
			s.want("select count(*) from t", good)
			s.want("select count(distinct n) from t where n % "+strconv.Itoa(c.every)+" <> 1", good)
			s.want("select count(*) from settle_inbox", good)
		})
	}
}

func TestSlowQueuedStatementFailsOnlyItsMessage(t *testing.T) {
	s := newSite(t, checkedTables)
	results := together(t, s.inbox(idempotency.Queued, postgres.Config{Timeout: 4 * time.Second}), 10, func(ctx context.Context, i int) error {
		return postgres.Queue(ctx, "select pg_sleep($1)", map[int]int{5: 60}[i])
	})
	for i, err := range results {
		if i == 5 && sqlState(err) != "57014" || i != 5 && err != nil {
			t.Errorf("message %d gave %v", i, err)
		}
	}
}

const accounts = "create table accounts (id int primary key, balance int); insert into accounts select generate_series(0, 19), 0"

func TestQueuedMessageWaitingForALockHoldsUpNoOther(t *testing.T) {
	s := newSite(t, accounts)
	holder, err := s.admin.Begin(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer holder.Rollback(context.Background()) //nolint:errcheck // the second rollback
	if _, err := holder.Exec(t.Context(), "select from accounts where id = 7 for update"); err != nil {
		t.Fatal(err)
	}
	inbox := s.inbox(idempotency.Queued, postgres.Config{Timeout: 10 * testenv.Patience})
	results := make(chan []error, 1)
	go func() {
		results <- together(t, inbox, 20, func(ctx context.Context, i int) error {
			return postgres.Queue(ctx, "update accounts set balance = balance + 1 where id = $1", i)
		})
	}()
	testenv.Eventually(t, "the others to commit", func() bool { return s.number("select sum(balance) from accounts") == 19 })
	if err := errors.Join(holder.Rollback(t.Context()), errors.Join(<-results...)); err != nil {
		t.Fatal(err)
	}
	s.want("select count(*) from accounts where balance = 1", 20)
}

func TestGroupsThatDeadlockFailNoMessage(t *testing.T) {
	s := newSite(t, accounts)
	var workers sync.WaitGroup
	for w := range 3 {
		inbox := s.inbox(idempotency.Queued, postgres.Config{MaxConns: 4})
		for caller := range 30 {
			workers.Go(func() {
				random := rand.New(rand.NewPCG(uint64(w), uint64(caller)))
				for range 10 {
					if err := do(t.Context(), inbox, strconv.Itoa(random.Int()), func(ctx context.Context) error {
						return postgres.Queue(ctx, "update accounts set balance = balance + 1 where id = $1", random.IntN(20))
					}); err != nil {
						t.Error(err)
					}
				}
			})
		}
	}
	workers.Wait()
	s.want("select sum(balance) from accounts", 900)
}

func TestGroupMayIdleOnlyForTheTimeout(t *testing.T) {
	inbox := newSite(t, "").inbox(idempotency.Queued, postgres.Config{Timeout: 50 * time.Second})
	if err := do(t.Context(), inbox, "a", func(ctx context.Context) error {
		return postgres.Queue(ctx, "select 1 / (current_setting('idle_in_transaction_session_timeout') = '50s')::int")
	}); err != nil {
		t.Error(err)
	}
}

func TestQueueLooksPastComments(t *testing.T) {
	s := newSite(t, checkedTables)
	inbox := s.inbox(idempotency.Queued, postgres.Config{})
	for sql, refused := range map[string]bool{
		"-- name: Add :exec\r\nINSERT INTO t VALUES (1, 1)": false,
		"/* a /* nested */ commit */ (select 1)":            false,
		"/* select */ commit":                               true,
		"-- select\rcommit":                                 true,
		"/* /* */ select */ rollback":                       true,
		"set local role none":                               true,
		"":                                                  true,
	} {
		err := do(t.Context(), inbox, sql, func(ctx context.Context) error { return postgres.Queue(ctx, sql) })
		if refused != (err != nil) || refused && !strings.Contains(err.Error(), "Queue takes") {
			t.Errorf("%q gave %v", sql, err)
		}
	}
}

func TestQueuedDuplicateIsNotFailedByItsHandler(t *testing.T) {
	inbox := newSite(t, "").inbox(idempotency.Queued, postgres.Config{})
	refusal := handler.Permanent("TooLate", nil)
	for i, step := range []struct{ returns, want error }{{refusal, refusal}, {nil, nil}, {refusal, idempotency.ErrDuplicate}} {
		if err := do(t.Context(), inbox, "a", func(context.Context) error { return step.returns }); !errors.Is(err, step.want) {
			t.Errorf("delivery %d gave %v, want %v", i, err, step.want)
		}
	}
}
