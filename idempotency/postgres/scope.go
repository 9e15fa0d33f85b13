package postgres

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"unicode"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/idempotency/internal/sqlstore"
)

// ErrNoTransaction is returned by [Tx] and [Queue] for a context that has none.
var ErrNoTransaction = errors.New("postgres: the context has no transaction; run the consumer on this store in transaction mode, or in queued mode with Queue alone")

// Tx returns the transaction that records the handler's message. It commits if the
// handler returns nil, and is rolled back otherwise.
//
// Its Commit and Rollback are refused; its Begin makes a savepoint as usual. It is
// closed once the handler returns.
func Tx(ctx context.Context) (pgx.Tx, error) {
	s := scopeFrom(ctx)
	if s == nil || s.tx == nil {
		return nil, ErrNoTransaction
	}
	return s.tx, nil
}

// Queue adds a statement to run, after the handler has returned nil, in the
// transaction that records its message. If the statement fails, so does the message.
//
// It takes INSERT, UPDATE, DELETE, MERGE, WITH, SELECT and CALL. The arguments are
// read later, so do not change what they point to.
func Queue(ctx context.Context, sql string, args ...any) error {
	s := scopeFrom(ctx)
	if s == nil {
		return ErrNoTransaction
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return pgx.ErrTxClosed
	}
	if verb := firstWord(sql); !queueable(verb) {
		s.refused = fmt.Errorf("postgres: Queue takes INSERT, UPDATE, DELETE, MERGE, WITH, SELECT and CALL, not %.20q", verb)
		return s.refused
	}
	s.queued = append(s.queued, sqlstore.Statement{SQL: sql, Args: args})
	return nil
}

// queueable keeps out what would end or alter a transaction that messages share.
func queueable(verb string) bool {
	for _, allowed := range [...]string{"insert", "update", "delete", "merge", "with", "select", "call"} {
		if strings.EqualFold(verb, allowed) {
			return true
		}
	}
	return false
}

// firstWord returns the letters that follow any space, brackets and comments.
func firstWord(sql string) string {
	for depth := 0; sql != ""; {
		switch {
		case strings.HasPrefix(sql, "/*"):
			depth, sql = depth+1, sql[2:]
		case depth > 0 && strings.HasPrefix(sql, "*/"):
			depth, sql = depth-1, sql[2:]
		case depth > 0 || sql[0] <= ' ' || sql[0] == '(':
			sql = sql[1:]
		case strings.HasPrefix(sql, "--"):
			sql = strings.TrimLeftFunc(sql, func(r rune) bool { return r != '\n' && r != '\r' })
		default:
			return sql[:len(sql)-len(strings.TrimLeftFunc(sql, unicode.IsLetter))]
		}
	}
	return ""
}

// A scope is what one run of a handler may write to.
type scope struct {
	tx *handlerTx // nil in queued mode
	// closed is set once the handler has returned, and ended if it tried to end tx.
	closed, ended atomic.Bool

	mu      sync.Mutex
	queued  []sqlstore.Statement
	refused error // fails the message even if the handler ignores it
}

type scopeKey struct{}

func (s *scope) context(ctx context.Context) context.Context {
	return context.WithValue(ctx, scopeKey{}, s)
}

func scopeFrom(ctx context.Context) *scope {
	s, _ := ctx.Value(scopeKey{}).(*scope)
	return s
}

// close returns what the handler queued.
func (s *scope) close() ([]sqlstore.Statement, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed.Store(true)
	return s.queued, s.refused
}
