package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/idempotency/internal/sqlstore"
)

// A handlerTx is the handler's side of its transaction, or a savepoint in it. The
// connection goes on to serve other messages, so each call checks the scope.
type handlerTx struct {
	inner     pgx.Tx
	scope     *scope
	savepoint bool
}

func (h *handlerTx) live() pgx.Tx {
	if !h.scope.closed.Load() && !h.scope.ended.Load() {
		return h.inner
	}
	// This is how pgx gives out a transaction whose every method says ErrTxClosed.
	var batch pgx.Batch
	batch.BeginTx(pgx.TxOptions{})
	return pgx.FailedBatchResults(&batch, pgx.ErrTxClosed).Tx()
}

func (h *handlerTx) Begin(ctx context.Context) (pgx.Tx, error) {
	inner, err := h.live().Begin(ctx)
	if err != nil {
		return nil, err
	}
	return &handlerTx{inner: inner, scope: h.scope, savepoint: true}, nil
}

func (h *handlerTx) Commit(ctx context.Context) error {
	if h.savepoint {
		return h.live().Commit(ctx)
	}
	return h.refuse()
}

func (h *handlerTx) Rollback(ctx context.Context) error {
	if h.savepoint {
		return h.live().Rollback(ctx)
	}
	return h.refuse()
}

func (h *handlerTx) refuse() error {
	h.scope.ended.Store(true)
	return sqlstore.ErrEnded
}

func (h *handlerTx) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	tag, err := h.live().Exec(ctx, sql, args...)
	if err != nil {
		return tag, err
	}
	// The connection's status alone would not show an end followed by a new beginning.
	switch tag.String() {
	case "COMMIT", "BEGIN", "START TRANSACTION":
		return tag, h.refuse()
	case "ROLLBACK": // to a savepoint, unless the transaction that wrote the record is gone
		var wrote bool
		if err := h.inner.QueryRow(ctx, "select txid_current_if_assigned() is not null").Scan(&wrote); err != nil {
			return tag, err
		}
		if !wrote {
			return tag, h.refuse()
		}
	}
	if h.inner.Conn().PgConn().TxStatus() == 'I' {
		return tag, h.refuse()
	}
	return tag, nil
}

func (h *handlerTx) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return h.live().Query(ctx, sql, args...)
}

func (h *handlerTx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return h.live().QueryRow(ctx, sql, args...)
}

func (h *handlerTx) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	return h.live().SendBatch(ctx, b)
}

func (h *handlerTx) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	return h.live().CopyFrom(ctx, table, columns, rows)
}

func (h *handlerTx) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	return h.live().Prepare(ctx, name, sql)
}

func (h *handlerTx) LargeObjects() pgx.LargeObjects { return h.live().LargeObjects() }

func (h *handlerTx) Conn() *pgx.Conn { return h.live().Conn() }
