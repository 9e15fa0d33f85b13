package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	goredis "github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/idempotency/redis"
)

const (
	effect    = "insert into entries values ($1, 1)"
	batchSize = 128
)

// newStore makes an empty PostgreSQL schema for the trial. Its drop fails unless what was counted
// was committed. Redis keys only get a prefix, and expire.
func newStore(ctx context.Context, t trial) (address string, drop func(counted int64) error, err error) {
	if address, err = serverURL(t.Store); err != nil || t.Store == inRedis {
		return address, func(int64) error { return nil }, err
	}
	u, err := url.Parse(address)
	if err != nil {
		return "", nil, err
	}
	query := u.Query()
	query.Set("search_path", t.Group)
	u.RawQuery = query.Encode()
	conn, err := pgx.Connect(ctx, u.String())
	if err != nil {
		return "", nil, err
	}
	_, err = conn.Exec(ctx, "create schema "+t.Group+"; create table entries (id text, amount bigint); create table inbox (id text primary key)")
	return u.String(), func(counted int64) error {
		ctx := context.WithoutCancel(ctx)
		var rows int64
		checkErr := conn.QueryRow(ctx, "select count(distinct id) from entries").Scan(&rows)
		if checkErr == nil && rows < counted {
			checkErr = fmt.Errorf("%d messages were counted, but only %d are committed", counted, rows)
		}
		_, err := conn.Exec(ctx, "drop schema "+t.Group+" cascade")
		return errors.Join(checkErr, err, conn.Close(ctx))
	}, err
}

func modeOf(t trial) idempotency.Mode {
	if t.Mode == queued {
		return idempotency.Queued
	}
	return idempotency.Auto
}

func writeOne(ctx context.Context, t trial, id string) error {
	switch t.Mode {
	case queued:
		return postgres.Queue(ctx, effect, id)
	case inTx:
		tx, err := postgres.Tx(ctx)
		if err == nil {
			_, err = tx.Exec(ctx, effect, id)
		}
		return err
	}
	return nil
}

func writeBatch(ctx context.Context, batch []*handler.Message) error {
	for _, m := range batch {
		if err := postgres.Queue(ctx, effect, m.ID); err != nil {
			return err
		}
	}
	return nil
}

// repeat calls f from n goroutines until one fails.
func repeat(ctx context.Context, n int, f func(context.Context) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for range n {
		group.Go(func() (err error) {
			for err == nil && ctx.Err() == nil {
				err = f(ctx)
			}
			return err
		})
	}
	return group.Wait()
}

const redisRetention = 30 * time.Second

func settleStore(ctx context.Context, t trial, m *meter) (err error) {
	var store interface {
		idempotency.Store
		Close() error
	}
	if t.Store == inRedis {
		store, err = redis.Open(ctx, t.StoreURL, redis.Config{Prefix: t.Group, Retention: redisRetention})
	} else {
		store, err = postgres.Open(ctx, t.StoreURL, postgres.Config{MaxConns: t.Conns})
	}
	if err != nil {
		return err
	}
	defer store.Close()
	inbox, err := store.Inbox(modeOf(t))
	if err != nil {
		return err
	}

	write := handler.Func(func(ctx context.Context, message *handler.Message) error { return writeOne(ctx, t, message.ID) })
	return repeat(ctx, t.InFlight, func(ctx context.Context) error {
		if t.Mode != batches {
			id := rand.Text()
			return m.countUnless(inbox.Do(ctx, idempotency.Key{ID: id}, &handler.Message{ID: id}, write), 1)
		}
		keys, batch, results := make([]idempotency.Key, batchSize), make([]*handler.Message, batchSize), make([]error, batchSize)
		for i := range keys {
			keys[i].ID = rand.Text()
			batch[i] = &handler.Message{ID: keys[i].ID}
		}
		err := inbox.DoBatch(ctx, keys, batch, handler.BatchFunc(writeBatch), results)
		return m.countUnless(errors.Join(err, errors.Join(results...)), batchSize)
	})
}

// handWritten returns what a team would write to have one message's effect once.
func handWritten(ctx context.Context, t trial) (once func(ctx context.Context, id string) error, closeStore func(), err error) {
	if t.Store == inRedis {
		options, err := goredis.ParseURL(t.StoreURL)
		if err != nil {
			return nil, nil, err
		}
		options.PoolSize = t.InFlight
		client := goredis.NewClient(options)
		return func(ctx context.Context, id string) error {
			if claimed, err := client.SetNX(ctx, t.Group+id, "running", redisRetention).Result(); !claimed {
				return err
			}
			return client.Set(ctx, t.Group+id, "done", redisRetention).Err()
		}, func() { _ = client.Close() }, nil
	}

	pool, err := pgxpool.New(ctx, fmt.Sprintf("%s&pool_max_conns=%d", t.StoreURL, t.InFlight))
	if err != nil {
		return nil, nil, err
	}
	return func(ctx context.Context, id string) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			tag, err := tx.Exec(ctx, "insert into inbox values ($1) on conflict do nothing", id)
			if err == nil && tag.RowsAffected() == 1 {
				_, err = tx.Exec(ctx, effect, id)
			}
			return err
		})
	}, pool.Close, nil
}

func rawStore(ctx context.Context, t trial, m *meter) error {
	once, closeStore, err := handWritten(ctx, t)
	if err != nil {
		return err
	}
	defer closeStore()
	return repeat(ctx, t.InFlight, func(ctx context.Context) error {
		return m.countUnless(once(ctx, rand.Text()), 1)
	})
}
