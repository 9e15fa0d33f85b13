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

// newStore makes an empty PostgreSQL schema for the trial. Redis keys only get a prefix, and expire.
func newStore(ctx context.Context, t trial) (address string, drop func() error, err error) {
	if address, err = serverURL(t.Store); err != nil || t.Store == inRedis {
		return address, func() error { return nil }, err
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
	return u.String(), func() error {
		ctx := context.WithoutCancel(ctx)
		_, err := conn.Exec(ctx, "drop schema "+t.Group+" cascade")
		return errors.Join(err, conn.Close(ctx))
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
		store, err = postgres.Open(ctx, t.StoreURL, postgres.Config{})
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
			defer m.count(1)
			id := rand.Text()
			return inbox.Do(ctx, idempotency.Key{ID: id}, &handler.Message{ID: id}, write)
		}
		defer m.count(batchSize)
		keys, batch, results := make([]idempotency.Key, batchSize), make([]*handler.Message, batchSize), make([]error, batchSize)
		for i := range keys {
			keys[i].ID = rand.Text()
			batch[i] = &handler.Message{ID: keys[i].ID}
		}
		return errors.Join(inbox.DoBatch(ctx, keys, batch, handler.BatchFunc(writeBatch), results), errors.Join(results...))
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
		defer m.count(1)
		return once(ctx, rand.Text())
	})
}
