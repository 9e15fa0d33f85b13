package postgres

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/idempotency/internal/sqlstore"
)

// A transaction is the store's side of a handler's transaction.
type transaction struct {
	session
	link
	db       *database
	scope    scope
	inserted int64
	// preamble is more expressions to select before the queued statements run.
	preamble string
	// applied counts the queued statements that ran without error.
	applied int
}

func (t *transaction) attach(l link) {
	t.link, t.session = l, session{l.conn}
	t.scope.tx = &handlerTx{inner: l.tx, scope: &t.scope}
}

func (t *transaction) Context(ctx context.Context) context.Context { return t.scope.context(ctx) }

var errRowsOpen = errors.New("the handler returned with a query still open; close its rows")

// state returns what stands in the way of a commit.
func (t *transaction) state() error {
	switch conn := t.conn.Conn().PgConn(); {
	case conn.IsClosed():
		return sqlstore.ErrLost
	case conn.IsBusy():
		return errRowsOpen
	case t.scope.ended.Load() || conn.TxStatus() == 'I':
		return sqlstore.ErrEnded
	case conn.TxStatus() == 'E':
		return sqlstore.ErrAborted
	default:
		return nil
	}
}

func (t *transaction) Rollback(ctx context.Context) error {
	_, _ = t.scope.close()
	state := t.state()
	err := t.release(ctx)
	<-t.db.slots
	if err != nil && !errors.Is(state, errRowsOpen) {
		return sqlstore.Lost(err)
	}
	return state
}

// release rolls back whatever is open and gives the connection back to the pool,
// which drops it if it is not clean.
func (t *transaction) release(ctx context.Context) error {
	defer t.conn.Release()
	if conn := t.conn.Conn().PgConn(); conn.TxStatus() == 'I' && !conn.IsClosed() {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), t.db.timeout)
	defer cancel()
	_, err := t.conn.Exec(ctx, "rollback")
	return err
}

func (t *transaction) Commit(ctx context.Context) error {
	queued, refused := t.scope.close()
	if refused != nil || t.state() != nil {
		if err := t.Rollback(ctx); err != nil {
			return err
		}
		return refused
	}

	var batch pgx.Batch
	t.queueWrites(&batch, queued)
	commit, committed := "commit", false
	next := t.db.successor(t.link)
	if next != nil {
		commit = "commit and chain"
	}
	batch.Queue(commit).Exec(func(tag pgconn.CommandTag) error {
		if committed = tag.String() == "COMMIT"; !committed {
			return sqlstore.ErrAborted
		}
		return nil
	})
	var opened *transaction
	if next != nil {
		opened = t.db.queueOpening(&batch, next.opening)
	}

	err := t.send(ctx, &batch)
	if err == nil && next != nil {
		opened.attach(t.link)
		next.opened <- opened
		return nil
	}
	lost := t.release(ctx) != nil
	if next != nil {
		next.opened <- nil
	} else {
		<-t.db.slots
	}
	switch {
	case committed:
		return nil
	case lost && !unencodable(err):
		return sqlstore.Lost(err)
	default:
		return err
	}
}

// unencodable reports whether a queued statement's arguments did not fit it. pgx
// then closes the connection, though nothing is wrong with the database.
func unencodable(err error) bool {
	e, ok := errors.AsType[pgx.ErrPreprocessingBatch](err)
	return ok && strings.Contains(e.Error(), "(build)")
}

// queueWrites puts a limit ahead of the statements, so that a slow one fails its
// own message before the store's timeout takes it for an outage.
func (t *transaction) queueWrites(batch *pgx.Batch, queued []sqlstore.Statement) {
	if len(queued) == 0 {
		return
	}
	limits := fmt.Sprintf("select set_config('statement_timeout', '%d', true)", (t.db.timeout / 2).Milliseconds())
	batch.QueuedQueries = make([]*pgx.QueuedQuery, 0, len(queued)+4)
	batch.Queue(limits + t.preamble)
	count := func(results pgx.BatchResults) error {
		_, err := results.Exec()
		if err == nil {
			t.applied++
		}
		return err
	}
	for _, st := range queued {
		batch.Queue(st.SQL, st.Args...).Fn = count
	}
}

func (t *transaction) send(ctx context.Context, batch *pgx.Batch) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), t.db.timeout)
	defer cancel()
	return t.conn.SendBatch(ctx, batch).Close()
}
