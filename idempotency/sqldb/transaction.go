package sqldb

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"math"

	"github.com/settle/settle/idempotency/internal/inbox"
	"github.com/settle/settle/idempotency/internal/sqlstore"
)

// ErrNoTransaction is returned by [Tx] for a context that has none.
var ErrNoTransaction = errors.New("sqldb: the context has no transaction; run the consumer on this store in transaction mode")

type txKey struct{}

// Tx returns the transaction that records the handler's message. It commits if the
// handler returns nil, and is rolled back otherwise.
//
// The handler must not end it. If it does, the message is dead-lettered with the
// reason "TransactionEnded".
func Tx(ctx context.Context) (*sql.Tx, error) {
	tx, ok := ctx.Value(txKey{}).(*sql.Tx)
	if !ok {
		return nil, ErrNoTransaction
	}
	return tx, nil
}

const (
	// The savepoint outlives the handler only if the transaction does.
	savepoint = "savepoint settle_handler"

	// MySQL has no settings local to a transaction. With autocommit off, what a
	// handler writes after a deadlock has ended the transaction is not committed.
	mysqlSet = "set @settle_wait = @@session.wait_timeout, @settle_autocommit = @@session.autocommit, " +
		"@settle_lock_wait = @@session.innodb_lock_wait_timeout, " +
		"session wait_timeout = %.0f, session autocommit = 0, session innodb_lock_wait_timeout = %.0f"
	mysqlRestoreLockWait = "set session innodb_lock_wait_timeout = @settle_lock_wait"
	mysqlRestore         = mysqlRestoreLockWait + ", session wait_timeout = @settle_wait, session autocommit = @settle_autocommit"
)

// A transaction is the store's side of a handler's transaction.
type transaction struct {
	session
	db   *database
	conn *sql.Conn
	tx   *sql.Tx
	// kill ends the context that tx began with, which outlives the message's.
	kill context.CancelFunc
	// hooked is set while SQLite refuses commits on the connection.
	hooked bool
}

func (t *transaction) open(ctx context.Context, opening sqlstore.Opening) (inserted int64, err error) {
	var life context.Context
	life, t.kill = context.WithCancel(context.WithoutCancel(ctx))
	if t.db.dialect == sqlstore.MySQL {
		set := fmt.Sprintf(mysqlSet, math.Ceil(opening.Idle.Seconds()), sqlstore.RivalWait.Seconds())
		if _, err := t.conn.ExecContext(ctx, set); err != nil {
			return 0, err
		}
		opening.Then = mysqlRestoreLockWait
	}
	stop := context.AfterFunc(ctx, t.kill)
	t.tx, err = t.conn.BeginTx(life, nil)
	if !stop() {
		return 0, context.Cause(ctx)
	}
	if err != nil {
		return 0, err
	}
	t.session = session{t.tx}
	if inserted, err = t.Exec(ctx, opening.Insert); err != nil {
		return 0, err
	}
	if opening.Then != "" {
		if _, err := t.tx.ExecContext(ctx, opening.Then); err != nil {
			return 0, err
		}
	}
	if _, err := t.tx.ExecContext(ctx, savepoint); err != nil {
		return 0, err
	}
	if t.db.dialect == sqlstore.SQLite {
		t.refuseCommits(true)
	}
	return inserted, nil
}

func (t *transaction) Context(ctx context.Context) context.Context {
	return context.WithValue(ctx, txKey{}, t.tx)
}

func (t *transaction) Commit(ctx context.Context) error {
	return t.end(ctx, func(ctx context.Context) error {
		if _, err := t.tx.ExecContext(ctx, "release "+savepoint); err != nil {
			return t.diagnose(ctx, err)
		}
		t.refuseCommits(false)
		err := t.tx.Commit()
		if err != nil && t.unanswered(err) {
			return sqlstore.Lost(err)
		}
		return err
	})
}

func (t *transaction) Rollback(ctx context.Context) error {
	return t.end(ctx, func(ctx context.Context) error {
		if _, err := t.tx.ExecContext(ctx, "rollback to "+savepoint); err != nil {
			return t.diagnose(ctx, err)
		}
		return t.abandon(ctx)
	})
}

// diagnose rolls back, and says why the savepoint could not be reached.
func (t *transaction) diagnose(ctx context.Context, err error) error {
	rollback := t.abandon(ctx)
	switch {
	case errors.Is(err, sql.ErrTxDone):
		return sqlstore.ErrEnded
	case t.db.dialect.FaultOf(err) == sqlstore.Down:
		return sqlstore.Lost(err)
	case t.unanswered(err) && rollback != nil:
		// The MySQL driver gives the same error for both.
		return sqlstore.Lost(fmt.Errorf("%w (unless the handler left a query's rows open)", err))
	case t.unanswered(err):
		return fmt.Errorf("the handler may have left a query open; close its rows: %w", err)
	}
	switch sqlstore.SQLState(err) {
	case "25P02":
		return sqlstore.ErrAborted
	case "25P03": // idle for too long
		return sqlstore.Lost(err)
	default:
		return sqlstore.ErrEnded
	}
}

// unanswered reports whether err may come from the connection. SQLite has none.
func (t *transaction) unanswered(err error) bool {
	if t.db.dialect == sqlstore.SQLite {
		return errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
	}
	return t.db.dialect.FaultOf(err) == sqlstore.Unanswered
}

func (t *transaction) abandon(context.Context) error {
	if t.tx == nil {
		return nil
	}
	return t.tx.Rollback()
}

// end calls finish and gives the connection back, within the store's timeout. Not
// every driver lets a commit or rollback be interrupted.
func (t *transaction) end(ctx context.Context, finish func(context.Context) error) error {
	defer t.db.leave()
	defer t.kill()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), t.db.config.Timeout)
	defer cancel()
	err := inbox.Within(t.db.config.Timeout, func() error {
		err := finish(ctx)
		t.release(ctx, err == nil)
		return err
	})
	if errors.Is(err, inbox.ErrSilent) {
		return sqlstore.Lost(err)
	}
	return err
}

func (t *transaction) release(ctx context.Context, clean bool) {
	defer t.conn.Close()
	t.refuseCommits(false)
	if t.db.dialect != sqlstore.MySQL {
		return
	}
	// Turning autocommit on would commit whatever an unclean end has left open.
	if clean {
		if _, err := t.conn.ExecContext(ctx, mysqlRestore); err == nil {
			return
		}
	}
	_ = t.conn.Raw(func(any) error { return driver.ErrBadConn }) // drops it from the pool
}
