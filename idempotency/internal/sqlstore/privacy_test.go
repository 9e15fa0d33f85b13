package sqlstore_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

const card = "4111-1111"

// quoting gives calls that fail with an error that quotes the card.
func (s *site) quoting() map[string]func(context.Context) error {
	statement := func(sql string, arg any) func(context.Context) error {
		return func(ctx context.Context) error {
			if s.backend == pgxBackend {
				return postgres.Queue(ctx, sql, arg)
			}
			tx, _ := sqldb.Tx(ctx)
			if err := tx.QueryRowContext(ctx, sql, arg).Scan(new(int)); err != nil {
				return fmt.Errorf("saving: %v", err) //nolint:errorlint // not every handler wraps
			}
			return nil
		}
	}
	switch s.backend {
	case mysqlDB:
		s.run("create unique index names on " + s.effects + " (name)")
		s.run(s.insert(card))
		return map[string]func(context.Context) error{
			"duplicate": statement("insert into "+s.effects+" values (?)", card), "scan": statement("select ?", card),
		}
	case sqliteDB:
		return map[string]func(context.Context) error{
			"path": statement("select json_extract('{}', ?)", card), "scan": statement("select ?", card),
		}
	default:
		return map[string]func(context.Context) error{
			"cast":   statement("select $1::text::int", "a\n (SQLSTATE 23505) "+card+strings.Repeat("x", 5000)),
			"encode": statement("select $1::int", []string{card}),
		}
	}
}

func TestValuesThatADriverQuotesReachOnlyTheDeadLetter(t *testing.T) {
	eachBackend(t, func(t *testing.T, b backend) {
		s := b.site(t)
		for name, call := range s.quoting() {
			t.Run(name, func(t *testing.T) {
				broker := memory.New(memory.Config{})
				defer broker.Close()
				var log bytes.Buffer
				spans := tracetest.NewSpanRecorder()
				w := worker.New(broker, worker.Config{
					Store: s.store(sqldb.Config{}), Logger: slog.New(slog.NewTextHandler(&log, nil)),
					TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)),
				})
				w.Handle(worker.Consumer{Source: "orders", Idempotency: idempotency.Transaction, Retry: retry.Policy{MaxAttempts: 2, Initial: time.Millisecond}},
					handler.Func(func(ctx context.Context, _ *handler.Message) error { return call(ctx) }))
				ctx, stop := context.WithCancel(t.Context())
				defer stop()
				done := make(chan error, 1)
				go func() { done <- w.Run(ctx) }()
				<-w.Started()
				if err := broker.Publish(ctx, "orders", handler.Outgoing{ID: "a"}); err != nil {
					t.Fatal(err)
				}
				letters, err := broker.DeadLetters(ctx, transport.Source{Name: "orders"})
				if err != nil {
					t.Fatal(err)
				}
				var recorded string
				testenv.Eventually(t, "a dead letter", func() bool {
					for l := range letters.Browse(ctx) {
						recorded = l.Record.Error
					}
					return recorded != ""
				})
				stop()
				<-done

				if !strings.Contains(recorded, card) {
					t.Errorf("the dead letter's error lacks the value: %.300s", recorded)
				}
				for _, span := range spans.Ended() {
					fmt.Fprintln(&log, "span:", span.Status().Description)
				}
				for line := range strings.Lines(log.String()) {
					if strings.Contains(line, card) {
						t.Errorf("the value is in %.300s", line)
					}
				}
				if n := strings.Count(log.String(), "[redacted]"); n != 4 {
					t.Errorf("%d of two lines and two spans say that something was left out", n)
				}
			})
		}
	})
}
