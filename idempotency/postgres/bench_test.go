package postgres_test

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
)

const (
	benchTables = "create table entries (id text, amount bigint); create table inbox (id text primary key)"
	benchWrite  = "insert into entries values ($1, $2)"
	batchSize   = 128
)

// newID is spread over the same range as the ids that fill the large tables.
func newID() string {
	var id [16]byte
	rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

// drive has workers goroutines handle b.N messages, size at a time.
func drive(b *testing.B, workers, size int, handle func(context.Context) error) {
	run := func(messages int) {
		var left atomic.Int64
		left.Store(int64(messages))
		var running sync.WaitGroup
		for range workers {
			running.Go(func() {
				for left.Add(int64(-size))+int64(size) > 0 {
					if err := handle(b.Context()); err != nil {
						b.Error(err)
						return
					}
				}
			})
		}
		running.Wait()
	}
	run(4 * workers * size) // opens the connections
	b.ResetTimer()
	run(b.N)
	b.StopTimer()
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msgs/s")
}

// handWritten keeps its ids for ever, so unlike the store it has no index on time.
func (s *site) handWritten(b *testing.B, workers int) {
	pool := s.pool(fmt.Sprintf("&pool_max_conns=%d", workers))
	drive(b, workers, 1, func(ctx context.Context) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			id := newID()
			tag, err := tx.Exec(ctx, "insert into inbox values ($1) on conflict do nothing", id)
			if err == nil && tag.RowsAffected() == 1 {
				_, err = tx.Exec(ctx, benchWrite, id, 1)
			}
			return err
		})
	})
}

// benchStore has as many connections as the hand-written code is fastest on.
func (s *site) benchStore(b *testing.B) *postgres.Store {
	store, err := postgres.Open(b.Context(), s.url, postgres.Config{MaxConns: 64})
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = store.Close() })
	return store
}

func single(b *testing.B, store *postgres.Store, mode idempotency.Mode, workers int, write func(context.Context, string, ...any) error) {
	inbox, _ := store.Inbox(mode)
	drive(b, workers, 1, func(ctx context.Context) error {
		id := newID()
		return do(ctx, inbox, id, func(ctx context.Context) error { return write(ctx, benchWrite, id, 1) })
	})
}

func batches(b *testing.B, store *postgres.Store) {
	inbox, _ := store.Inbox(idempotency.Transaction)
	write := handler.BatchFunc(func(ctx context.Context, batch []*handler.Message) error {
		for _, m := range batch {
			if err := postgres.Queue(ctx, benchWrite, m.ID, 1); err != nil {
				return err
			}
		}
		return nil
	})
	drive(b, 4, batchSize, func(ctx context.Context) error {
		keys, batch := make([]idempotency.Key, batchSize), make([]*handler.Message, batchSize)
		for i := range keys {
			keys[i].ID = newID()
			batch[i] = &handler.Message{ID: keys[i].ID}
		}
		return inbox.DoBatch(ctx, keys, batch, write, make([]error, batchSize))
	})
}

func benchModes(b *testing.B, store func(*testing.B) *postgres.Store) {
	b.Run("Batch/4x128", func(b *testing.B) { batches(b, store(b)) })
	b.Run("Queued/512", func(b *testing.B) { single(b, store(b), idempotency.Queued, 512, postgres.Queue) })
	b.Run("Tx/128", func(b *testing.B) { single(b, store(b), idempotency.Transaction, 128, exec) })
}

func BenchmarkInbox(b *testing.B) {
	empty := func(b *testing.B) *site { return newSite(b, benchTables) }
	for _, workers := range []int{16, 32, 64} {
		b.Run(fmt.Sprintf("HandWritten/%d", workers), func(b *testing.B) { empty(b).handWritten(b, workers) })
	}
	benchModes(b, func(b *testing.B) *postgres.Store { return empty(b).benchStore(b) })
}

// BenchmarkHotRows has two stores, as two workers would, update the same few rows.
func BenchmarkHotRows(b *testing.B) {
	s := newSite(b, "create table accounts (id int primary key, balance bigint); insert into accounts select generate_series(0, 999), 0")
	inboxes := []idempotency.Inbox{s.inbox(idempotency.Queued, postgres.Config{}), s.inbox(idempotency.Queued, postgres.Config{})}
	var turn atomic.Int64
	drive(b, 256, 1, func(ctx context.Context) error {
		id := newID()
		return do(ctx, inboxes[turn.Add(1)%2], id, func(ctx context.Context) error {
			return postgres.Queue(ctx, "update accounts set balance = balance + 1 where id = $1", mathrand.IntN(1000))
		})
	})
}

// BenchmarkTenMillionRows fills about 3 GB and takes minutes. The inbox starts with
// four million expired rows more, so that the first round runs during their clean-up.
func BenchmarkTenMillionRows(b *testing.B) {
	if os.Getenv("SETTLE_TEST_FULL") == "" {
		b.Skip("set SETTLE_TEST_FULL=1")
	}
	s := newSite(b, benchTables)
	schema, _ := postgres.Schema(postgres.Config{})
	s.run(schema + `
		alter table settle_inbox drop constraint settle_inbox_pkey;
		insert into settle_inbox
		select id, id, i, true, now() + case when i <= 4000000 then interval '-1 day' else interval '1 day' end + i * interval '1 ms'
		from generate_series(1, 14000000) i, decode(md5(i::text), 'hex') id;
		alter table settle_inbox add primary key (id);
		alter table inbox drop constraint inbox_pkey;
		insert into inbox select md5(i::text) from generate_series(1, 10000000) i;
		alter table inbox add primary key (id)`)
	s.run("vacuum analyze settle_inbox, inbox")
	s.run("checkpoint")
	full := func(b *testing.B) *site { return &site{t: b, url: s.url, admin: s.admin} }
	store := s.benchStore(b) // sweeps from now on
	round := func(b *testing.B) {
		benchModes(b, func(*testing.B) *postgres.Store { return store })
		b.Run("HandWritten/64", func(b *testing.B) { full(b).handWritten(b, 64) })
	}
	expired := func() int { return s.number("select count(*) from settle_inbox where expires_at < now()") }

	start := time.Now()
	time.Sleep(2 * time.Second)
	b.Run("Sweeping", round)
	fmt.Printf("%d expired rows are left after %v\n", expired(), time.Since(start).Round(time.Second))
	for expired() > 0 {
		time.Sleep(5 * time.Second)
	}
	fmt.Printf("none is left after %v\n", time.Since(start).Round(time.Second))
	b.Run("AtRest", round)
}
