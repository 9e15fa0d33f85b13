package sqldb

import (
	"cmp"
	"context"
	"database/sql"

	"github.com/settle/settle/idempotency/internal/sqlstore"
)

// A session runs the store's own statements on a pool or in a transaction.
type session struct {
	on interface {
		ExecContext(context.Context, string, ...any) (sql.Result, error)
		QueryContext(context.Context, string, ...any) (*sql.Rows, error)
	}
}

func (s session) Exec(ctx context.Context, st sqlstore.Statement) (int64, error) {
	result, err := s.on.ExecContext(ctx, st.SQL, st.Args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (s session) Query(ctx context.Context, st sqlstore.Statement, dest []any, each func()) error {
	rows, err := s.on.QueryContext(ctx, st.SQL, st.Args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := rows.Scan(dest...); err != nil {
			return err
		}
		each()
	}
	return rows.Err()
}

// database opens transactions on a pool. Each holds one of the slots.
type database struct {
	session
	pool    *sql.DB
	dialect sqlstore.Dialect
	config  sqlstore.Config
	slots   chan struct{}
}

func newDatabase(pool *sql.DB, dialect sqlstore.Dialect, config sqlstore.Config) *database {
	slots := sqlstore.Transactions(cmp.Or(pool.Stats().MaxOpenConnections, config.MaxConns))
	if dialect == sqlstore.SQLite {
		slots = 1
	}
	return &database{session{pool}, pool, dialect, config, make(chan struct{}, slots)}
}

func (d *database) enter(ctx context.Context) error {
	select {
	case d.slots <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (d *database) leave() { <-d.slots }

// Exec takes the slot on SQLite, whose writers would otherwise poll for its one lock.
func (d *database) Exec(ctx context.Context, st sqlstore.Statement) (int64, error) {
	if d.dialect == sqlstore.SQLite {
		if err := d.enter(ctx); err != nil {
			return 0, err
		}
		defer d.leave()
	}
	return d.session.Exec(ctx, st)
}

func (d *database) Width() int { return cap(d.slots) }

func (d *database) Begin(ctx context.Context, opening sqlstore.Opening) (sqlstore.Tx, int64, error) {
	if err := d.enter(ctx); err != nil {
		return nil, 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, d.config.Timeout)
	defer cancel()
	conn, err := d.pool.Conn(ctx)
	if err != nil {
		d.leave()
		return nil, 0, err
	}
	t := &transaction{db: d, conn: conn}
	inserted, err := t.open(ctx, opening)
	if err != nil {
		_ = t.end(ctx, t.abandon)
		return nil, 0, err
	}
	return t, inserted, nil
}
