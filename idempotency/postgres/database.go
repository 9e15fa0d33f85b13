package postgres

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/idempotency/internal/sqlstore"
)

// A session runs the store's own statements on a pool or a connection.
type session struct {
	on interface {
		Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
		Query(context.Context, string, ...any) (pgx.Rows, error)
	}
}

func (s session) Exec(ctx context.Context, st sqlstore.Statement) (int64, error) {
	tag, err := s.on.Exec(ctx, st.SQL, st.Args...)
	return tag.RowsAffected(), err
}

func (s session) Query(ctx context.Context, st sqlstore.Statement, dest []any, each func()) error {
	rows, err := s.on.Query(ctx, st.SQL, st.Args...)
	if err != nil {
		return err
	}
	_, err = pgx.ForEachRow(rows, dest, func() error { each(); return nil })
	return err
}

// database opens transactions on a pool.
//
// Each holds one of the slots. While messages wait for one, a transaction that
// commits opens the next in the same round trip, and passes on its slot and connection.
type database struct {
	session
	pool    *pgxpool.Pool
	timeout time.Duration
	slots   chan struct{}
	waiting chan *successor
}

// A successor waits for a slot. With the slot it gets its open transaction, or nil.
type successor struct {
	opening sqlstore.Opening
	opened  chan *transaction
}

// A link is a connection for as long as it is out of the pool.
type link struct {
	conn     *pgxpool.Conn
	tx       pgx.Tx
	acquired time.Time
}

// maxChain is how long a connection is passed on before the pool's other users get
// a chance at it.
const maxChain = 250 * time.Millisecond

func newDatabase(pool *pgxpool.Pool, timeout time.Duration) *database {
	return &database{
		session: session{pool},
		pool:    pool,
		timeout: timeout,
		slots:   make(chan struct{}, sqlstore.Transactions(int(pool.Stat().MaxConns()))),
		waiting: make(chan *successor),
	}
}

func (d *database) Width() int { return cap(d.slots) }

func (d *database) Begin(ctx context.Context, opening sqlstore.Opening) (sqlstore.Tx, int64, error) {
	if ctx.Err() != nil {
		return nil, 0, context.Cause(ctx)
	}
	next := &successor{opening, make(chan *transaction, 1)}
	select {
	case <-ctx.Done():
		return nil, 0, context.Cause(ctx)
	case d.waiting <- next:
		if t := <-next.opened; t != nil {
			return t, t.inserted, nil
		}
	case d.slots <- struct{}{}:
	}
	t, err := d.open(ctx, opening)
	if err != nil {
		<-d.slots
		return nil, 0, err
	}
	return t, t.inserted, nil
}

func (d *database) open(ctx context.Context, opening sqlstore.Opening) (*transaction, error) {
	ctx, cancel := context.WithTimeout(ctx, d.timeout)
	defer cancel()
	conn, err := d.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	var batch pgx.Batch
	batch.BeginTx(pgx.TxOptions{})
	t := d.queueOpening(&batch, opening)
	results := conn.SendBatch(ctx, &batch)
	t.attach(link{conn, results.Tx(), time.Now()})
	if err := results.Close(); err != nil {
		_ = t.release(ctx)
		return nil, err
	}
	return t, nil
}

// queueOpening returns the transaction that is open once batch has run.
func (d *database) queueOpening(batch *pgx.Batch, opening sqlstore.Opening) *transaction {
	t := &transaction{db: d}
	batch.Queue(opening.Insert.SQL, opening.Insert.Args...).Exec(func(tag pgconn.CommandTag) error {
		t.inserted = tag.RowsAffected()
		return nil
	})
	if opening.Then != "" {
		batch.Queue(opening.Then)
	}
	return t
}

// successor returns a message to pass l on to, or nil.
func (d *database) successor(l link) *successor {
	if time.Since(l.acquired) > maxChain {
		return nil
	}
	select {
	case next := <-d.waiting:
		return next
	default:
		return nil
	}
}
