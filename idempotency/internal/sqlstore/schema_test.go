package sqlstore_test

import (
	"context"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/internal/testenv"
)

func (s *site) wantRefusal(c sqldb.Config, says string) {
	s.t.Helper()
	store, err := s.open(s.t.Context(), s.url, c)
	if err == nil {
		store.Close()
	}
	if err == nil || !strings.Contains(err.Error(), says) {
		s.t.Errorf("got error %v, want one that says %q", err, says)
	}
}

func TestProcessesThatStartTogetherAllGetTheSchema(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		for range 3 {
			if s.dropInbox(); b == sqliteDB {
				s.url = b.url(t) // a file that does not exist yet
			}
			var starts sync.WaitGroup
			for i := range 6 {
				starts.Go(func() {
					store, err := b.open(t.Context(), s.url, sqldb.Config{Table: s.table})
					if err != nil {
						t.Error(err)
						return
					}
					defer store.Close()
					inbox, _ := store.Inbox(idempotency.Auto)
					if err := do(t.Context(), inbox, strconv.Itoa(i), succeed); err != nil {
						t.Error(err)
					}
				})
			}
			starts.Wait()
		}
	})
}

func TestPrintedSchemaServesAManualStart(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		s.dropInbox()
		c := sqldb.Config{Table: s.table, ManualSchema: true}
		s.wantRefusal(c, "Schema")

		script, err := postgres.Schema(postgres.Config(c))
		if b != pgxBackend {
			script, err = sqldb.Schema(map[backend]sqldb.Dialect{postgresDB: sqldb.Postgres, mysqlDB: sqldb.MySQL, sqliteDB: sqldb.SQLite}[b], c)
		}
		if err != nil {
			t.Fatal(err)
		}
		for statement := range strings.SplitSeq(strings.TrimSuffix(script, ";\n"), ";") {
			s.run(statement)
		}
		wantKind(t, do(t.Context(), s.inbox(idempotency.Auto, c), "a", s.write), handler.KindSuccess)
		s.wantRows(1, 1)
	})
}

func TestUnknownSchemaIsRefused(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		s.run("insert into " + s.table + "_version values (2)")
		s.wantRefusal(sqldb.Config{Table: s.table}, "schema version 2")

		s.dropInbox()
		s.run("create table " + s.table + " (id int)")
		s.wantRefusal(sqldb.Config{Table: s.table}, "is not ready")
	})
}

func TestTableMayBeInAnotherSchemaAndAKeyword(t *testing.T) {
	eachServer(t, func(t *testing.T, b backend) {
		s := b.site(t)
		s.run("create schema " + s.table)
		defer s.run("drop schema " + s.table + map[bool]string{true: " cascade"}[b != mysqlDB])
		other := *s
		other.table += ".order"
		wantKind(t, do(t.Context(), other.inbox(idempotency.Auto, sqldb.Config{}), "a", s.write), handler.KindSuccess)
		other.wantRows(1, 1)
	})
}

func TestBadConfigNamesItsField(t *testing.T) {
	for _, b := range []backend{pgxBackend, sqliteDB} {
		s := &site{backend: b, t: t, url: b.url(t)}
		for field, c := range map[string]sqldb.Config{
			"Table": {Table: "inbox; drop table x"}, "Retention": {Retention: 7}, "Lease": {Lease: -time.Second}, "Timeout": {Timeout: -1},
			"IdleTimeout": {IdleTimeout: -1}, "SweepInterval": {SweepInterval: -1}, "MaxConns": {MaxConns: -1},
		} {
			s.wantRefusal(c, "Config."+field)
		}
	}
}

func TestBadURLIsNotQuoted(t *testing.T) {
	for _, url := range []string{
		"postgres://u:hunter2@127.0.0.1:port/db", "postgres://u:hunter2%@127.0.0.1/db", "postgres://u:hunter2@127.0.0.1/db?sslmode=maybe",
		"mysql://u:hunter2/x@127.0.0.1/db", "mysql://u:hunter2@tcp(127.0.0.1:1)/db", "mysql://u:hunter2@127.0.0.1", "mysql://u:hunter2@127.0.0.1/db?tls=maybe",
		"u:hunter2@tcp(127.0.0.1:1)/db", "sqlite:", "sqlite::memory:", "sqlite:" + t.TempDir() + "/missing/inbox.db",
	} {
		b := mysqlDB
		if strings.HasPrefix(url, "postgres") {
			b = pgxBackend
		}
		_, err := b.open(t.Context(), url, sqldb.Config{})
		if err == nil || strings.Contains(err.Error(), "hunter2") || handler.OutcomeOf(err).Kind == handler.KindUnavailable {
			t.Errorf("%s gave %v, want a refusal without the password", url, err)
		}
	}
}

func TestWrongPasswordIsNoOutage(t *testing.T) {
	eachServer(t, func(t *testing.T, b backend) {
		u, _ := url.Parse(b.url(t))
		u.User = url.UserPassword(u.User.Username(), "hunter2")
		_, err := b.open(t.Context(), u.String(), sqldb.Config{})
		if wantKind(t, err, handler.KindFailure); strings.Contains(err.Error(), "hunter2") {
			t.Errorf("the error has the password: %v", err)
		}
	})
}

func TestSweepClearsABacklogWithoutWaitingForItsInterval(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		inbox := s.inbox(idempotency.Auto, sqldb.Config{SweepInterval: time.Hour})
		keys, batch := make([]idempotency.Key, 2500), make([]*handler.Message, 2500)
		for i := range keys {
			keys[i].ID, batch[i] = strconv.Itoa(i), &handler.Message{}
		}
		nothing := handler.BatchFunc(func(context.Context, []*handler.Message) error { return nil })
		wantKind(t, inbox.DoBatch(t.Context(), keys, batch, nothing, make([]error, len(keys))), handler.KindSuccess)
		s.expireAll()
		wantKind(t, do(t.Context(), inbox, "recent", succeed), handler.KindSuccess)

		s.store(sqldb.Config{SweepInterval: time.Hour})
		testenv.Eventually(t, "the expired rows to go", func() bool { return s.count(s.table) <= 1 })
		s.wantRows(1, 0)
	})
}
