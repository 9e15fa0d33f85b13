package sqlstore

import (
	"bytes"
	"cmp"
	"encoding/hex"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/settle/settle/idempotency/internal/inbox"
)

// A Dialect is a family of databases.
type Dialect int

// The dialects.
const (
	Postgres Dialect = iota + 1
	MySQL
	SQLite
)

// A Statement is SQL with its arguments.
type Statement struct {
	SQL  string
	Args []any
}

// An Opening is how a transaction starts.
type Opening struct {
	// Insert adds the records that are absent.
	Insert Statement
	// Then, unless empty, is to run after it.
	Then string
	// Idle is how long it may go without a statement. On PostgreSQL, Insert sets that.
	Idle time.Duration
}

// RivalWait is how long an insert waits for another process's transaction on the
// same message before the answer is "busy". It is the least that MySQL takes.
const RivalWait = time.Second

// statements writes the SQL for one table. Only hashes, numbers and the checked
// table name are ever written into it.
type statements struct {
	dialect Dialect
	config  Config
	table   string
	// restore is an expression that puts PostgreSQL's own lock_timeout back.
	restore string
	limits  atomic.Pointer[limits]
}

// limits holds the idle limit, and the PostgreSQL inserts that set it for every message.
type limits struct {
	idle                 time.Duration
	recordOne, recordAll string
}

// allowIdle raises the idle limit to d.
func (s *statements) allowIdle(d time.Duration) {
	raised := &limits{d, s.postgresInsert(true, true, d), s.postgresInsert(false, true, d)}
	for {
		if old := s.limits.Load(); old != nil && old.idle >= d || s.limits.CompareAndSwap(old, raised) {
			return
		}
	}
}

func newStatements(d Dialect, c Config, lockTimeout int64) *statements {
	s := &statements{dialect: d, config: c}
	s.table = s.quote(c.Table)
	if d == Postgres {
		s.restore = fmt.Sprintf("set_config('lock_timeout', '%d', true)", lockTimeout)
	}
	s.allowIdle(cmp.Or(c.IdleTimeout, defaultIdle))
	return s
}

func (s *statements) quote(name string) string {
	mark := `"`
	if s.dialect == MySQL {
		mark = "`"
	}
	return mark + strings.ReplaceAll(name, ".", mark+"."+mark) + mark
}

// after returns the time d from now, by the database's clock.
func (s *statements) after(d time.Duration) string {
	switch s.dialect {
	case Postgres:
		return fmt.Sprintf("now() + interval '%d milliseconds'", d.Milliseconds())
	case MySQL:
		return fmt.Sprintf("utc_timestamp(3) + interval %d microsecond", d.Microseconds())
	default:
		return fmt.Sprintf("cast((julianday('now') - 2440587.5) * 86400000 as integer) + %d", d.Milliseconds())
	}
}

// expiry returns when a row written now may be deleted.
func (s *statements) expiry(done bool) string {
	if done {
		return s.after(s.config.Retention)
	}
	return s.after(s.config.Lease)
}

func (s *statements) lapsed() string { return "not done and expires_at < " + s.after(0) }

const columns = " (id, digest, owner, done, expires_at) "

// insert adds the absent records. They go in sorted, so that two overlapping
// batches cannot deadlock.
func (s *statements) insert(owner inbox.Owner, records []inbox.Record, done bool) Opening {
	one, limits := len(records) == 1, s.limits.Load()
	if !one {
		records = slices.Clone(records)
		slices.SortFunc(records, func(a, b inbox.Record) int { return bytes.Compare(a.ID[:], b.ID[:]) })
	}
	if s.dialect != Postgres {
		return Opening{Insert: Statement{SQL: s.literalInsert(owner, records, done)}, Idle: limits.idle}
	}
	o := Opening{Insert: Statement{Args: []any{pack(records), int64(owner)}}, Idle: limits.idle}
	switch {
	case !done:
		o.Insert.SQL = s.postgresInsert(one, false, limits.idle)
	case one:
		o.Insert.SQL = limits.recordOne
	default:
		o.Insert.SQL, o.Then = limits.recordAll, "select "+s.restore
	}
	return o
}

// pack joins the records into one argument, since drivers disagree about arrays.
func pack(records []inbox.Record) []byte {
	b := make([]byte, 0, 32*len(records))
	for _, r := range records {
		b = append(append(b, r.ID[:]...), r.Digest[:]...)
	}
	return b
}

const unpack = "from generate_series(1, length($1::bytea), 32) i"

func idleLimit(d time.Duration) string {
	return fmt.Sprintf("set_config('idle_in_transaction_session_timeout', '%d', true)", min(d.Milliseconds(), math.MaxInt32))
}

// postgresInsert also sets the transaction's limits, which saves a statement.
func (s *statements) postgresInsert(one, done bool, idle time.Duration) string {
	limits := fmt.Sprintf("set_config('lock_timeout', '%d', true) || %s", RivalWait.Milliseconds(), idleLimit(idle))
	head, rest := "insert into "+s.table+columns, fmt.Sprintf("$2::bigint, %t, %s", done, s.expiry(done))
	if one {
		return fmt.Sprintf("%sselect substr($1::bytea, 1, 16), substr($1::bytea, 17), %s where %s is not null on conflict (id) do nothing returning %s",
			head, rest, limits, s.restore)
	}
	return fmt.Sprintf("%sselect substr($1::bytea, i, 16), substr($1::bytea, i + 16, 16), %s %s where (select %s) is not null on conflict (id) do nothing",
		head, rest, unpack, limits)
}

func (s *statements) literalInsert(owner inbox.Owner, records []inbox.Record, done bool) string {
	verb := "insert or ignore"
	if s.dialect == MySQL {
		verb = "insert ignore"
	}
	rest := fmt.Sprintf("%d, %t, %s", owner, done, s.expiry(done))
	rows := make([]string, len(records))
	for i, r := range records {
		rows[i] = "(" + s.literal(r.ID) + ", " + s.literal(r.Digest) + ", " + rest + ")"
	}
	return verb + " into " + s.table + columns + "values " + strings.Join(rows, ", ")
}

func (s *statements) literal(hash [16]byte) string {
	if s.dialect == Postgres {
		return "decode('" + hex.EncodeToString(hash[:]) + "', 'hex')"
	}
	return "x'" + hex.EncodeToString(hash[:]) + "'"
}

// where ends a statement with the condition that picks the records' rows.
func (s *statements) where(head string, records []inbox.Record) Statement {
	switch {
	case s.dialect != Postgres:
		ids := make([]string, len(records))
		for i, r := range records {
			ids[i] = s.literal(r.ID)
		}
		return Statement{SQL: head + " where id in (" + strings.Join(ids, ", ") + ")"}
	case len(records) == 1:
		return Statement{head + " where id = $1::bytea", []any{records[0].ID[:]}}
	default:
		return Statement{head + " where id = any(array(select substr($1::bytea, i, 16) " + unpack + "))", []any{pack(records)}}
	}
}

// whereClaimed is where, for rows that owner has claimed.
func (s *statements) whereClaimed(head string, owner inbox.Owner, records []inbox.Record) Statement {
	st := s.where(head, records)
	if s.dialect == Postgres {
		return Statement{st.SQL + " and not done and owner = $2", append(st.Args, int64(owner))}
	}
	return Statement{SQL: fmt.Sprintf("%s and not done and owner = %d", st.SQL, owner)}
}

func (s *statements) lookup(records []inbox.Record) Statement {
	return s.where("select id, digest, owner, done, "+s.lapsed()+" from "+s.table, records)
}

func (s *statements) takeOver(owner inbox.Owner, r inbox.Record, done bool) Statement {
	st := Statement{SQL: fmt.Sprintf("update %s set digest = %s, owner = %d, done = %t, expires_at = %s where id = %s and %s",
		s.table, s.literal(r.Digest), owner, done, s.expiry(done), s.literal(r.ID), s.lapsed())}
	if s.dialect == Postgres {
		st.SQL += " returning " + s.restore // which an insert that added no row has not done
	}
	return st
}

func (s *statements) extend(owner inbox.Owner, records []inbox.Record, done bool) Statement {
	return s.whereClaimed(fmt.Sprintf("update %s set done = %t, expires_at = %s", s.table, done, s.expiry(done)), owner, records)
}

func (s *statements) release(owner inbox.Owner, records []inbox.Record) Statement {
	return s.whereClaimed("delete from "+s.table, owner, records)
}
