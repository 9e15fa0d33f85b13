package sqlstore_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/internal/testenv"
)

func TestMessageThatAlwaysLosesItsConnectionIsFoundOut(t *testing.T) {
	eachServer(t, func(t *testing.T, b backend) {
		s := b.site(t)
		inbox := s.inbox(idempotency.Transaction, sqldb.Config{})
		endOwnSession := "select pg_terminate_backend(pg_backend_pid())"
		if b == mysqlDB {
			endOwnSession = "kill connection_id()"
		}
		run := func(ids ...string) error {
			keys, batch := make([]idempotency.Key, len(ids)), make([]*handler.Message, len(ids))
			for i, id := range ids {
				keys[i].ID, batch[i] = id, &handler.Message{}
			}
			return inbox.DoBatch(t.Context(), keys, batch, handler.BatchFunc(func(ctx context.Context, _ []*handler.Message) error {
				if slices.Contains(ids, "bad") {
					return s.exec(ctx, endOwnSession)
				}
				return s.write(ctx)
			}), make([]error, len(ids)))
		}
		wantKind(t, run("a", "bad"), handler.KindUnavailable)
		wantKind(t, run("a", "bad"), handler.KindUnavailable)
		wantKind(t, run("b", "bad"), handler.KindFailure) // which the worker bisects
		wantKind(t, run("bad"), handler.KindFailure)
		wantKind(t, run("a", "b"), handler.KindSuccess)
		s.wantRows(2, 1)
	})
}

func TestNULInAStatementIsNoOutage(t *testing.T) {
	for _, b := range []backend{pgxBackend, postgresDB} {
		s := b.site(t)
		err := do(t.Context(), s.inbox(idempotency.Transaction, sqldb.Config{}), "a", func(ctx context.Context) error {
			return s.exec(ctx, s.insert("a\x00b"))
		})
		wantKind(t, err, handler.KindFailure)
	}
}

func TestSlashInAPasswordDoesNotPutItInAnError(t *testing.T) {
	// The user and the start of the password read as a host and port.
	url := "postgres://" + testenv.Host(t, testenv.Postgres) + "/hunter2@127.0.0.1/orders"
	for _, b := range []backend{pgxBackend, postgresDB} {
		if _, err := b.open(t.Context(), url, sqldb.Config{}); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s gave %v, want a refusal without the password", b, err)
		}
	}
}

func TestDefaultIdleTimeoutOutlastsTheLongestConsumer(t *testing.T) {
	eachServer(t, func(t *testing.T, b backend) {
		s := b.site(t)
		seconds := "extract(epoch from current_setting('idle_in_transaction_session_timeout')::interval)::int"
		if b == mysqlDB {
			seconds = "@@session.wait_timeout"
		}
		for set, want := range map[time.Duration]string{0: "3660", 2 * time.Minute: "120"} {
			inbox := s.inbox(idempotency.Transaction, sqldb.Config{IdleTimeout: set})
			for _, timeout := range []time.Duration{time.Hour, time.Second} {
				inbox.(idempotency.Patient).Outlast(timeout)
			}
			wantKind(t, do(t.Context(), inbox, want, func(ctx context.Context) error {
				return s.exec(ctx, "insert into "+s.effects+" values ("+seconds+")")
			}), handler.KindSuccess)
			if s.count(s.effects+" where name = '"+want+"'") != 1 {
				t.Errorf("with an IdleTimeout of %v, the limit was not %s seconds", set, want)
			}
		}
	})
}
