package sqlstore

import (
	"context"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/internal/inbox"
)

type row struct {
	digest string
	owner  inbox.Owner
	done   bool
	// lapsed is set on a claim whose lease has ended.
	lapsed bool
}

// answer is for a row that is done.
func (r row) answer(record inbox.Record) error {
	if r.digest == string(record.Digest[:]) {
		return idempotency.ErrDuplicate
	}
	return idempotency.ErrConflict
}

// UnlessDone returns the failure of a handler that ran before its record was looked
// at, unless the message is done already: then it sets results instead.
func (s *Store) UnlessDone(ctx context.Context, record inbox.Record, results []error, failure error) error {
	rows, err := s.lookup(ctx, s.db, []inbox.Record{record})
	if err != nil {
		return inbox.Outage(err)
	}
	if r := rows[string(record.ID[:])]; r.done {
		results[0] = r.answer(record)
		return nil
	}
	return failure
}

// lookup returns the rows that the session can see, by id.
func (s *Store) lookup(ctx context.Context, session Session, records []inbox.Record) (map[string]row, error) {
	ctx, cancel := context.WithTimeout(ctx, s.config.Timeout)
	defer cancel()
	rows := make(map[string]row, len(records))
	var id, digest []byte
	var r row
	err := session.Query(ctx, s.sql.lookup(records), []any{&id, &digest, (*int64)(&r.owner), &r.done, &r.lapsed}, func() {
		r.digest = string(digest)
		rows[string(id)] = r
	})
	return rows, err
}

// resolve follows an insert that found some rows present. It takes over lapsed
// claims, and sets the result of each record that owner does not then hold.
func (s *Store) resolve(ctx context.Context, session Session, owner inbox.Owner, records []inbox.Record, results []error, done bool) error {
	ctx, cancel := context.WithTimeout(ctx, s.config.Timeout)
	defer cancel()
	rows, err := s.lookup(ctx, session, records)
	if err != nil {
		return err
	}
	for i, record := range records {
		switch r, found := rows[string(record.ID[:])]; {
		case found && r.owner == owner:
		case r.done:
			results[i] = r.answer(record)
		case r.lapsed:
			taken, err := session.Exec(ctx, s.sql.takeOver(owner, record, done))
			if err != nil {
				return err
			}
			if taken == 0 {
				results[i] = idempotency.ErrBusy
			}
		default: // claimed, or deleted since the insert
			results[i] = idempotency.ErrBusy
		}
	}
	return nil
}

// busyIfContended turns a failure to get the rows' locks into an answer. The
// database does not say which row it was, so the answer is for them all.
func (s *Store) busyIfContended(err error, results []error) error {
	if err == nil || s.dialect.FaultOf(err) != Contended {
		return err
	}
	for i := range results {
		results[i] = idempotency.ErrBusy
	}
	return nil
}

// claims is the table as an [inbox.ClaimStore].
type claims struct{ *Store }

// inTurn keeps the wait for a small pool out of call's timeout, where it would
// pass for an outage.
func (c claims) inTurn(ctx context.Context, call func() error) error {
	select {
	case c.turns <- struct{}{}:
		defer func() { <-c.turns }()
		return call()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (c claims) Take(ctx context.Context, owner inbox.Owner, records []inbox.Record, results []error) error {
	return c.inTurn(ctx, func() error {
		inserted, err := c.exec(ctx, c.sql.insert(owner, records, false).Insert)
		if err == nil && inserted != int64(len(records)) {
			err = c.resolve(ctx, c.db, owner, records, results, false)
		}
		return c.busyIfContended(err, results)
	})
}

// Renew cannot afford to wait its turn.
func (c claims) Renew(ctx context.Context, owner inbox.Owner, records []inbox.Record) error {
	return c.extend(ctx, owner, records, false)
}

func (c claims) Complete(ctx context.Context, owner inbox.Owner, records []inbox.Record) error {
	return c.inTurn(ctx, func() error { return c.extend(ctx, owner, records, true) })
}

func (c claims) extend(ctx context.Context, owner inbox.Owner, records []inbox.Record, done bool) error {
	changed, err := c.exec(ctx, c.sql.extend(owner, records, done))
	if err != nil || changed == int64(len(records)) {
		return err
	}
	// An earlier call, whose answer was lost, may have made the change.
	rows, err := c.lookup(ctx, c.db, records)
	if err != nil {
		return err
	}
	for _, record := range records {
		if r, found := rows[string(record.ID[:])]; !found || r.owner != owner {
			return inbox.ErrClaimLost
		}
	}
	return nil
}

func (c claims) Release(ctx context.Context, owner inbox.Owner, records []inbox.Record) error {
	return c.inTurn(ctx, func() error {
		_, err := c.exec(ctx, c.sql.release(owner, records))
		return err
	})
}
