// Package postgres is an [idempotency.Store] on PostgreSQL 12 or later, through pgx.
//
// A handler writes through [Tx] or [Queue], and its writes commit together with
// the record that its message is done. The store also has [idempotency.Claim] mode.
package postgres

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/internal/inbox"
	"github.com/settle/settle/idempotency/internal/sqlstore"
)

// Config holds the store's settings. The zero value is ready to use.
type Config struct {
	// Table names the inbox table, as "name" or "schema.name". Empty means "settle_inbox".
	Table string `yaml:"table"`
	// ManualSchema leaves it to you to create the tables; see [Schema]. The store
	// still checks them at start.
	ManualSchema bool `yaml:"manual_schema"`
	// Retention is how long a done message is remembered at least. Zero means 7 days.
	Retention time.Duration `yaml:"retention"`
	// SweepInterval is how often expired records are deleted. Zero means a minute.
	SweepInterval time.Duration `yaml:"sweep_interval"`
	// Lease is how long a claim outlasts a worker that has died. A live worker
	// renews it. Zero means 30 seconds.
	Lease time.Duration `yaml:"lease"`
	// Timeout bounds each of the store's own calls. Zero means 10 seconds.
	Timeout time.Duration `yaml:"timeout"`
	// IdleTimeout is how long a handler's transaction may go without a statement
	// before the database ends it, which frees the locks of a frozen worker. Zero
	// means a minute more than the longest consumer's timeout, and at least 6 minutes.
	IdleTimeout time.Duration `yaml:"idle_timeout"`
	// MaxConns is the size of a pool that the store opens itself. Zero means 16.
	MaxConns int `yaml:"max_conns"`
	// Logger is told when clean-up fails. Nil means [slog.Default].
	Logger *slog.Logger `yaml:"-"`
}

// ErrClaimLost is the [context.Cause] of a handler that is cancelled because its
// claim could not be renewed.
var ErrClaimLost = inbox.ErrClaimLost

// A Store keeps its records in one table.
type Store struct {
	db       *database
	core     *sqlstore.Store
	groups   *groups
	ownsPool bool
}

// Open connects to url, which is anything that [pgxpool.ParseConfig] takes, and
// continues as [New]. Close closes the pool.
func Open(ctx context.Context, url string, c Config) (*Store, error) {
	config, err := sqlstore.Config(c).WithDefaults()
	if err != nil {
		return nil, fmt.Errorf("postgres: %w", err)
	}
	settings, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, sqlstore.PostgresURLError(err)
	}
	if err := sqlstore.CheckPostgresURL(url, settings.ConnConfig.Host, settings.ConnConfig.Database); err != nil {
		return nil, err
	}
	if c.MaxConns != 0 || !strings.Contains(url, "pool_max_conns") {
		settings.MaxConns = int32(config.MaxConns)
	}
	if settings.ConnConfig.ConnectTimeout == 0 {
		settings.ConnConfig.ConnectTimeout = config.Timeout
	}
	if settings.PingTimeout == 0 {
		settings.PingTimeout = config.Timeout
	}
	pool, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), settings)
	if err != nil {
		return nil, fmt.Errorf("postgres: %w", err)
	}
	s, err := New(ctx, pool, c)
	if err != nil {
		_ = closePool(pool, config.Timeout)
		return nil, err
	}
	s.ownsPool = true
	return s, nil
}

// New returns a store on the caller's pool, and creates its tables if they are
// missing. Transactions leave one of the pool's connections free.
func New(ctx context.Context, pool *pgxpool.Pool, c Config) (*Store, error) {
	if pool == nil {
		return nil, errors.New("postgres: the pool is nil; pass one, or use Open")
	}
	config, err := sqlstore.Config(c).WithDefaults()
	if err != nil {
		return nil, fmt.Errorf("postgres: %w", err)
	}
	db := newDatabase(pool, config.Timeout)
	core, err := sqlstore.New(ctx, db, sqlstore.Postgres, config)
	if err != nil {
		return nil, fmt.Errorf("postgres: %w", err)
	}
	return &Store{db: db, core: core, groups: newGroups(core, config.Table)}, nil
}

// Schema returns the SQL that creates the store's tables, for a migration tool.
func Schema(c Config) (string, error) {
	return sqlstore.Schema(sqlstore.Postgres, sqlstore.Config(c))
}

// Inbox accepts every mode. [idempotency.Auto] is [idempotency.Transaction].
func (s *Store) Inbox(mode idempotency.Mode) (idempotency.Inbox, error) {
	return s.core.Inbox(mode, s.groups)
}

// Pool returns the store's pool. What is written through it is not part of any
// handler's transaction.
func (s *Store) Pool() *pgxpool.Pool { return s.db.pool }

// Close stops the store's goroutines, and closes the pool if [Open] made it.
func (s *Store) Close() error {
	s.groups.waiting.Close()
	s.core.Close()
	if !s.ownsPool {
		return nil
	}
	return closePool(s.db.pool, s.db.timeout)
}

// closePool does not wait for ever for a handler that never returns.
func closePool(pool *pgxpool.Pool, limit time.Duration) error {
	if err := inbox.Within(limit, func() error { pool.Close(); return nil }); err != nil {
		return fmt.Errorf("postgres: closing the pool: %w", err)
	}
	return nil
}
