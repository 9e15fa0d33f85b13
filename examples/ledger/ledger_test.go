package main

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/config"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

func TestMain(m *testing.M) {
	testenv.RunRole(testenv.Roles{"ledger": func(ctx context.Context) error {
		fmt.Println("starting")
		return run(ctx, os.Getenv("SOURCE"))
	}})
	os.Exit(m.Run())
}

func TestBalancesAreExactThroughDuplicatesAndKills(t *testing.T) {
	transfers, kills := 600, 3
	if os.Getenv("SETTLE_TEST_FULL") != "" {
		transfers, kills = 10_000, 20
	}
	for name, open := range map[string]func(*testing.T, string) broker{"RabbitMQ": rabbitMQ, "Kafka": kafka, "ServiceBus": serviceBus} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			seed := rand.Uint64()
			t.Logf("seed %d", seed)
			random, source := rand.New(rand.NewPCG(seed, 0)), testenv.Name(t)
			books, b := newBooks(t, source), open(t, source)
			messages, balances := plan(random, transfers)
			publish(t, b, source, messages)

			start := func() *testenv.Child {
				return testenv.Spawn(t, "ledger", "SOURCE="+source, "SETTLE_BROKER="+b.url, "SETTLE_STORE="+books.url, "SETTLE_CONFIG="+b.file)
			}
			workers := []*testenv.Child{start(), start()}
			for k := range kills {
				books.await(transfers * (k*100 + 10 + random.IntN(90)) / (100 * (kills + 1)))
				// The worker that has lived longer is the likelier to be in a transaction.
				workers[0].Kill()
				t.Logf("killed a worker at %d rows", books.rows())
				workers = append(workers[1:], start())
			}
			books.await(transfers)
			drain(t, b, workers, start)

			if rows, ids := books.rows(), books.number("select count(distinct id) from transfers"); rows != transfers || ids != transfers {
				t.Errorf("%d messages left %d rows with %d ids, want %d of each", len(messages), rows, ids, transfers)
			}
			if diff := cmp.Diff(balances, books.balances()); diff != "" {
				t.Errorf("balances (-want +got):\n%s", diff)
			}
		})
	}
}

// plan returns n transfers with as many duplicates, and the balances that they make.
func plan(random *rand.Rand, n int) (messages []handler.Outgoing, balances map[string]int64) {
	accounts := []string{"cash", "fees", "payroll", "sales", "tax"}
	balances = map[string]int64{}
	for i := range n {
		pair := random.Perm(len(accounts))
		t := transfer{Source: accounts[pair[0]], Target: accounts[pair[1]], Cents: 1 + random.Int64N(1_000_000)}
		balances[t.Source] -= t.Cents
		balances[t.Target] += t.Cents
		body, _ := json.Marshal(t)
		messages = append(messages, handler.Outgoing{ID: fmt.Sprint("transfer-", i), Body: body})
		// Half of the duplicates race with their original, and half come long after.
		back := random.IntN(2) * random.IntN(len(messages))
		messages = append(messages, messages[len(messages)-1-back])
	}
	return messages, balances
}

func publish(t *testing.T, b broker, source string, messages []handler.Outgoing) {
	c, err := config.Load(config.Options{Broker: b.url})
	check(t, err)
	client, err := c.Transport()
	check(t, err)
	defer client.Close()
	admin, from, plan := client.(transport.Administrator), transport.Source{Name: source}, c.Plan(worker.Consumer{Source: source})
	entities, err := admin.Entities(from, plan)
	check(t, err)
	t.Cleanup(func() {
		for _, e := range entities {
			check(t, b.remove(e))
		}
	})
	check(t, admin.Provision(t.Context(), from, plan))
	for chunk := range slices.Chunk(messages, 200) {
		check(t, client.Publish(t.Context(), source, chunk...))
	}
}

// drain returns when the last duplicate has been settled and no worker runs.
func drain(t *testing.T, b broker, workers []*testenv.Child, start func() *testenv.Child) {
	for {
		testenv.Eventually(t, "the backlog to clear", func() bool { return b.backlog() == 0 })
		for _, w := range workers {
			w.Await("starting")
			if err := w.Stop(); err != nil {
				t.Logf("a worker stopped with %v", err) // it may still have been connecting
			}
		}
		if b.backlog() == 0 {
			return
		}
		workers = []*testenv.Child{start()}
	}
}

// books are the ledger's tables, in a schema of their own.
type books struct {
	t    *testing.T
	url  string
	conn *pgx.Conn
}

// The pause keeps transactions open for long enough that kills land inside them.
const slowly = `
	create function pause() returns trigger language plpgsql as 'begin perform pg_sleep(0.002); return null; end';
	create constraint trigger pause after insert on transfers initially deferred for each row execute function pause()`

func newBooks(t *testing.T, schema string) *books {
	b := &books{t: t, url: testenv.URL(t, testenv.Postgres) + "&search_path=" + schema}
	tables, err := os.ReadFile("schema.sql")
	check(t, err)
	b.conn, err = pgx.Connect(t.Context(), b.url)
	check(t, err)
	_, err = b.conn.Exec(t.Context(), "create schema "+schema+";"+string(tables)+slowly)
	check(t, err)
	t.Cleanup(func() {
		defer b.conn.Close(context.Background())
		_, err := b.conn.Exec(context.Background(), "drop schema "+schema+" cascade")
		check(t, err)
	})
	return b
}

func (b *books) number(query string) (n int) {
	check(b.t, b.conn.QueryRow(b.t.Context(), query).Scan(&n))
	return n
}

func (b *books) rows() int { return b.number("select count(*) from transfers") }

func (b *books) await(rows int) {
	testenv.Eventually(b.t, fmt.Sprint(rows, " rows"), func() bool { return b.rows() >= rows })
}

func (b *books) balances() (balances map[string]int64) {
	check(b.t, b.conn.QueryRow(b.t.Context(), "select json_object_agg(name, cents) from accounts").Scan(&balances))
	return balances
}
