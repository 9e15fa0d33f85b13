package sqlstore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency/internal/inbox"
)

// A Tx is an open transaction. Commit and Rollback end it within [Config.Timeout],
// whatever has become of their context. Their errors wrap [ErrEnded] or [ErrLost]
// where those apply.
type Tx interface {
	Session
	// Context returns ctx with the transaction in it, for the handler.
	Context(ctx context.Context) context.Context
	Commit(context.Context) error
	Rollback(context.Context) error
}

var (
	// ErrEnded means that the handler ended the transaction, or tried to.
	ErrEnded = errors.New("the transaction is the store's to end: a handler returns nil to commit and an error to roll back")
	// ErrLost means that the transaction's connection is dead or silent.
	ErrLost = errors.New("the connection was lost")
	// ErrAborted means that a statement failed and the handler carried on.
	ErrAborted = errors.New("the handler returned nil, but one of its statements had failed and aborted the transaction")
)

// Lost wraps err in [ErrLost].
func Lost(err error) error { return fmt.Errorf("%w: %w", ErrLost, err) }

// Transactional returns true: the store itself is the runner of transaction mode.
func (*Store) Transactional() bool { return true }

// BeginGroup opens a PostgreSQL transaction as begin does. No handler runs in it, so
// a frozen worker loses it after [Config.Timeout].
func (s *Store) BeginGroup(ctx context.Context, records []inbox.Record, results []error) (Tx, error) {
	owner := inbox.NewOwner()
	opening := s.sql.insert(owner, records, true)
	opening.Then = "select " + idleLimit(s.config.Timeout)
	return s.begin(ctx, opening, owner, records, results)
}

// begin opens a transaction that has recorded as done the records whose result it
// leaves nil. It returns no transaction if there are none.
func (s *Store) begin(ctx context.Context, opening Opening, owner inbox.Owner, records []inbox.Record, results []error) (Tx, error) {
	tx, inserted, err := s.db.Begin(ctx, opening)
	if err == nil {
		if inserted == int64(len(records)) {
			return tx, nil
		}
		err = s.resolve(ctx, tx, owner, records, results, true)
		if err == nil && len(inbox.Fresh(results)) > 0 {
			return tx, nil
		}
		_ = tx.Rollback(ctx) // the results hold either way
	}
	if err := s.busyIfContended(err, results); err != nil {
		return nil, inbox.Outage(err)
	}
	return nil, nil
}

// Run implements [inbox.Runner].
func (s *Store) Run(ctx context.Context, records []inbox.Record, results []error, work inbox.Work) error {
	owner := inbox.NewOwner()
	tx, err := s.begin(ctx, s.sql.insert(owner, records, true), owner, records, results)
	if tx == nil {
		return err
	}
	places := inbox.Fresh(results)
	end := ending{Store: s, owner: owner, records: records, places: places, began: time.Now()}
	returned := false
	defer func() {
		if !returned {
			_ = tx.Rollback(ctx)
		}
	}()
	err = work(tx.Context(ctx))
	returned = true

	ctx = context.WithoutCancel(ctx)
	failure := err
	for _, i := range places {
		if failure == nil || err == nil && results[i] != nil && errors.Is(failure, handler.ErrSkipped) {
			failure = results[i]
		}
	}
	if failure == nil {
		return end.committed(ctx, tx.Commit(ctx))
	}
	if verdict := end.rolledBack(ctx, failure, tx.Rollback(ctx)); verdict != nil {
		return verdict
	}
	return err
}

// An ending decides whose fault it is that a transaction did not commit.
type ending struct {
	*Store
	owner   inbox.Owner
	records []inbox.Record
	// places picks the records that the transaction wrote.
	places []int
	began  time.Time
}

func (e ending) committed(ctx context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrEnded):
		return ended(err)
	case errors.Is(err, ErrLost):
		return e.lost(ctx, err)
	case e.down(err):
		return inbox.Outage(err)
	default:
		return err
	}
}

// rolledBack returns what to report in place of the handler's failure, or nil if
// that stands. err is the result of the rollback.
func (e ending) rolledBack(ctx context.Context, failure, err error) error {
	switch {
	case errors.Is(failure, ErrEnded):
		return ended(failure)
	case errors.Is(err, ErrEnded) && commitRefused(failure):
		return ended(fmt.Errorf("%w; this one committed, or wrote on after a rollback, and SQLite refused: %w", ErrEnded, failure))
	case errors.Is(err, ErrEnded):
		// MySQL and SQLite roll back by themselves after some errors. Only a commit matters.
		record := e.records[e.places[0]]
		rows, err := e.lookup(ctx, e.db, []inbox.Record{record})
		if err != nil {
			return inbox.Outage(err)
		}
		if r, found := rows[string(record.ID[:])]; found && r.owner == e.owner {
			return ended(fmt.Errorf("%w; this one committed, then failed: %w", ErrEnded, failure))
		}
	case errors.Is(err, ErrLost):
		// Drivers close the connection when a statement's context ends. If the
		// database answers now, it was the statement that was slow.
		if interrupted(failure) {
			if err := e.probe(ctx); err != nil {
				return inbox.Outage(Lost(err))
			}
			return nil
		}
		return e.lost(ctx, Lost(failure))
	}
	if e.down(failure) && handler.OutcomeOf(failure) == (handler.Outcome{Kind: handler.KindFailure}) {
		return inbox.Outage(failure)
	}
	return nil
}

// interrupted also goes by the text, since handlers do not all wrap their errors.
func interrupted(err error) bool {
	return slices.ContainsFunc([]error{context.DeadlineExceeded, context.Canceled}, func(cause error) bool {
		return errors.Is(err, cause) || strings.Contains(err.Error(), cause.Error())
	})
}

func ended(err error) error { return handler.Permanent("TransactionEnded", err) }

// down is for an error on a connection that still works. A protocol violation then
// comes from the statement, such as one with a NUL in its text, and not from a pooler.
func (e ending) down(err error) bool {
	return e.dialect.FaultOf(err) == Down && SQLState(err) != "08P01"
}

// lost reports a dead connection as an outage, unless the database is well and the
// transaction was too old or its message keeps losing them.
func (e ending) lost(ctx context.Context, err error) error {
	var cause string
	if idle := e.sql.limits.Load().idle; time.Since(e.began) >= idle {
		cause = fmt.Sprintf("the database ended a transaction that sat idle for %v; use claim mode for slow handlers, or raise Config.IdleTimeout", idle)
	} else if n := e.losses.add(e.records, e.places); n >= suspectAfter {
		cause = fmt.Sprintf("the message has lost %d transactions on a database that is well; look for a statement that is too large or slow, or ends its session", n)
	}
	if cause == "" || e.probe(ctx) != nil {
		return inbox.Outage(err)
	}
	// RetryAfter, because a reset connection in err would count as an outage.
	return handler.RetryAfter(0, fmt.Errorf("%s: %w", cause, err))
}
