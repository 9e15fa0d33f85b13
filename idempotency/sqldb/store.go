// Package sqldb is an [idempotency.Store] on database/sql, for PostgreSQL, MySQL,
// MariaDB and SQLite.
//
// A handler writes through [Tx], and its writes commit together with the record
// that its message is done. The store also has [idempotency.Claim] mode.
//
// This package links no driver. Package drivers, below it, opens a store from a URL.
package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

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

// A Dialect is a family of databases.
type Dialect int

// The dialects. MariaDB is [MySQL].
const (
	Postgres = Dialect(sqlstore.Postgres)
	MySQL    = Dialect(sqlstore.MySQL)
	SQLite   = Dialect(sqlstore.SQLite)
)

// A Store keeps its records in one table.
type Store struct {
	db   *sql.DB
	core *sqlstore.Store
}

// New returns a store on the caller's pool, and creates its tables if they are
// missing. It asks the database for its dialect.
//
// Set the pool's limit first: transactions leave one of its connections free. On a
// pool with no limit they keep within [Config.MaxConns].
func New(ctx context.Context, db *sql.DB, c Config) (*Store, error) {
	if db == nil {
		return nil, errors.New("sqldb: the pool is nil; pass one, or use drivers.Open")
	}
	config, err := sqlstore.Config(c).WithDefaults()
	if err != nil {
		return nil, fmt.Errorf("sqldb: %w", err)
	}
	dialect, err := detect(ctx, db, config.Timeout)
	if err != nil {
		return nil, fmt.Errorf("sqldb: %w", err)
	}
	core, err := sqlstore.New(ctx, newDatabase(db, dialect, config), dialect, config)
	if err != nil {
		return nil, fmt.Errorf("sqldb: %w", err)
	}
	return &Store{db: db, core: core}, nil
}

func detect(ctx context.Context, db *sql.DB, limit time.Duration) (sqlstore.Dialect, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var version string
	err := db.QueryRowContext(ctx, "select version()").Scan(&version)
	switch {
	case err == nil && strings.HasPrefix(version, "PostgreSQL"):
		return sqlstore.Postgres, nil
	case err == nil:
		return sqlstore.MySQL, nil
	case strings.Contains(err.Error(), "no such function"):
		return sqlstore.SQLite, nil
	case sqlstore.SQLState(err) != "":
		return 0, sqlstore.Postgres.StartError(err)
	default:
		return 0, sqlstore.MySQL.StartError(err)
	}
}

// Schema returns the SQL that creates the store's tables, for a migration tool.
func Schema(d Dialect, c Config) (string, error) {
	return sqlstore.Schema(sqlstore.Dialect(d), sqlstore.Config(c))
}

// Inbox accepts [idempotency.Transaction], which is also [idempotency.Auto], and
// [idempotency.Claim].
func (s *Store) Inbox(mode idempotency.Mode) (idempotency.Inbox, error) {
	return s.core.Inbox(mode, nil)
}

// DB returns the store's pool. What is written through it is not part of any
// handler's transaction.
func (s *Store) DB() *sql.DB { return s.db }

// Close stops the store's clean-up. It leaves the pool open.
func (s *Store) Close() error {
	s.core.Close()
	return nil
}
