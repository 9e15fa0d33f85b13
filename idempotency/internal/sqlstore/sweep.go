package sqlstore

import (
	"context"
	"fmt"
	"time"
)

// sweepSize is how many rows one statement deletes at most.
const sweepSize = 1000

// sweep deletes expired rows, soon after the start and then at each interval.
func (s *Store) sweep(ctx context.Context) {
	for pause := min(s.config.SweepInterval, time.Second); rest(ctx, pause); pause = s.config.SweepInterval {
		if err := s.deleteExpired(ctx); err != nil && ctx.Err() == nil {
			s.config.Logger.WarnContext(ctx, "could not delete expired idempotency records", "table", s.config.Table, "error", err)
		}
	}
}

// deleteExpired rests three times as long as it works, so a busy database is asked for less.
func (s *Store) deleteExpired(ctx context.Context) error {
	for from := "-infinity"; ; {
		start := time.Now()
		deleted, err := s.deleteOldest(ctx, &from)
		if err != nil || deleted < sweepSize || !rest(ctx, 3*time.Since(start)) {
			return err
		}
	}
}

// deleteOldest advances *from on PostgreSQL, whose index keeps the entries of
// deleted rows until a vacuum: each statement would walk over them all again.
func (s *Store) deleteOldest(ctx context.Context, from *string) (deleted int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.config.Timeout)
	defer cancel()
	table := s.sql.table
	oldest := fmt.Sprintf("expires_at < %s order by expires_at limit %d", s.sql.after(0), sweepSize)
	switch s.dialect {
	case MySQL:
		return s.db.Exec(ctx, Statement{SQL: fmt.Sprintf("delete from %s where %s", table, oldest)})
	case SQLite:
		return s.db.Exec(ctx, Statement{SQL: fmt.Sprintf("delete from %[1]s where id in (select id from %[1]s where %s)", table, oldest)})
	default:
		const query = `with deleted as (
			delete from %[1]s where ctid = any(array(
				select ctid from %[1]s where expires_at >= $1::text::timestamptz and %s for update skip locked))
			returning expires_at)
			select count(*), coalesce(max(expires_at)::text, '') from deleted`
		err = s.db.Query(ctx, Statement{fmt.Sprintf(query, table, oldest), []any{*from}}, []any{&deleted, from}, func() {})
		return deleted, err
	}
}

// rest reports whether d passed before ctx ended.
func rest(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
