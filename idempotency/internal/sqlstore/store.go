// Package sqlstore is the inbox of the SQL stores, less their way of reaching the
// database.
package sqlstore

import (
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/internal/inbox"
)

// A Session runs statements, in a transaction or outside one.
type Session interface {
	// Exec returns the number of rows affected.
	Exec(context.Context, Statement) (int64, error)
	// Query scans each row into dest, then calls each.
	Query(ctx context.Context, st Statement, dest []any, each func()) error
}

// A DB is a pool of connections.
type DB interface {
	Session
	// Begin waits for its turn for as long as ctx lasts, then opens a transaction
	// within [Config.Timeout]. It returns the number of rows inserted.
	Begin(context.Context, Opening) (Tx, int64, error)
	// Width is how many connections the store may keep busy.
	Width() int
}

// A Store is one inbox table.
type Store struct {
	db      DB
	dialect Dialect
	config  Config
	sql     *statements
	running inbox.Running
	losses  losses
	// turns queues the calls of claim mode.
	turns chan struct{}

	stop    context.CancelFunc
	sweeper sync.WaitGroup
}

// New prepares the table and starts its clean-up. c has its defaults filled in.
func New(ctx context.Context, db DB, d Dialect, c Config) (*Store, error) {
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	var lockTimeout int64
	if d == Postgres {
		st := Statement{SQL: "select setting::bigint from pg_settings where name = 'lock_timeout'"}
		if err := db.Query(ctx, st, []any{&lockTimeout}, func() {}); err != nil {
			return nil, d.StartError(err)
		}
	}
	s := &Store{db: db, dialect: d, config: c, sql: newStatements(d, c, lockTimeout), turns: make(chan struct{}, db.Width())}
	if err := s.prepare(ctx); err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.sweeper.Go(func() { s.sweep(life) })
	return s, nil
}

// Close stops the clean-up.
func (s *Store) Close() {
	s.stop()
	s.sweeper.Wait()
}

// Inbox implements [idempotency.Store]. queued is nil for a store without that mode.
func (s *Store) Inbox(mode idempotency.Mode, queued inbox.Runner) (idempotency.Inbox, error) {
	switch {
	case mode == idempotency.Auto || mode == idempotency.Transaction:
		return patient{inbox.New(s.running.Exclusive(s)), s}, nil
	case mode == idempotency.Claim:
		return inbox.New(&inbox.Claims{Store: claims{s}, Lease: s.config.Lease, Timeout: s.config.Timeout}), nil
	case mode == idempotency.Queued && queued != nil:
		return patient{inbox.New(s.running.Exclusive(queued)), s}, nil
	default:
		return nil, fmt.Errorf("idempotency: this store has no %v mode; SQL stores have transaction and claim, and package postgres also has queued", mode)
	}
}

// A patient inbox runs handlers inside transactions.
type patient struct {
	idempotency.Inbox
	store *Store
}

// Outlast implements [idempotency.Patient]. It leaves alone a [Config.IdleTimeout] that is set.
func (p patient) Outlast(timeout time.Duration) {
	if p.store.config.IdleTimeout == 0 {
		p.store.sql.allowIdle(min(timeout, math.MaxInt32*time.Millisecond) + time.Minute)
	}
}

// exec runs one statement outside any transaction.
func (s *Store) exec(ctx context.Context, st Statement) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, s.config.Timeout)
	defer cancel()
	return s.db.Exec(ctx, st)
}

// probe reads from the table.
func (s *Store) probe(ctx context.Context) error {
	_, err := s.lookup(ctx, s.db, []inbox.Record{{}})
	return err
}
