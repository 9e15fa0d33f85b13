package config

import (
	"context"
	"errors"
	"io"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/idempotency/redis"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/idempotency/sqldb/drivers"
)

// Store returns the kind of store, which is "memory", "postgres", "mysql", "sqlite" or
// "redis", and the file's settings for a SQL one.
func (c *Config) Store() (kind string, sql sqldb.Config, err error) {
	kind, _, err = c.storeKind()
	return kind, c.settings.SQL, wrap(err)
}

func (c *Config) storeKind() (kind, section string, err error) {
	if err := c.need("store"); err != nil {
		return "", "", err
	}
	switch scheme(c.settings.Store) {
	case "postgres", "postgresql":
		kind, section = "postgres", "sql"
	case "mysql", "mariadb":
		kind, section = "mysql", "sql"
	case "sqlite":
		kind, section = "sqlite", "sql"
	case "redis", "rediss":
		kind, section = "redis", "redis"
	default:
		if c.settings.Store != "" && scheme(c.settings.Store) != "memory" {
			return "", "", c.from("store", errors.New("not a store's URL; use postgres://user:password@host/database, mysql://, redis://, sqlite:inbox.db or memory://"))
		}
		kind = "memory"
	}
	return kind, section, c.file.Need(section)
}

func (c *Config) openStore(ctx context.Context, opened *closers) (idempotency.Store, error) {
	s, log := c.settings, c.options.Logger
	if c.options.Store != nil {
		if s.Store != "" {
			log.Warn("the store's URL is not used, because the code passes a store of its own")
		}
		return c.options.Store, nil
	}
	kind, section, err := c.storeKind()
	if err != nil {
		return nil, err
	}
	var store interface {
		idempotency.Store
		io.Closer
	}
	switch s.SQL.Logger, s.Redis.Logger = log, log; kind {
	case "memory":
		return &idempotency.Memory{}, nil
	case "postgres":
		store, err = postgres.Open(ctx, s.Store, postgres.Config(s.SQL))
	case "redis":
		store, err = redis.Open(ctx, s.Store, s.Redis)
	default:
		store, err = drivers.Open(ctx, s.Store, s.SQL)
	}
	if err != nil {
		return nil, c.blame(err, section, "store")
	}
	opened.add(store.Close)
	return store, nil
}
