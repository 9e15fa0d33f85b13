package sqlstore

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"regexp"
	"strings"
	"time"

	"github.com/settle/settle/idempotency/internal/inbox"
)

// Config has the fields of the SQL stores' own Config types, which describe them.
type Config struct {
	Table         string
	ManualSchema  bool
	Retention     time.Duration
	SweepInterval time.Duration
	Lease         time.Duration
	Timeout       time.Duration
	IdleTimeout   time.Duration
	MaxConns      int
	Logger        *slog.Logger
}

// The name leaves room for a suffix within PostgreSQL's 63 bytes.
var tableName = regexp.MustCompile(`^([a-z_][a-z0-9_]{0,62}\.)?[a-z_][a-z0-9_]{0,49}$`)

const defaultIdle = 6 * time.Minute

// WithDefaults returns c with its zero fields filled in, or says what is wrong with it.
// A zero IdleTimeout stays zero, since it follows the consumers.
func (c Config) WithDefaults() (Config, error) {
	c.Table = cmp.Or(c.Table, "settle_inbox")
	c.MaxConns = cmp.Or(c.MaxConns, 16)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	err := errors.Join(
		inbox.Duration("Retention", &c.Retention, inbox.DefaultRetention),
		inbox.Duration("SweepInterval", &c.SweepInterval, time.Minute),
		inbox.Duration("Lease", &c.Lease, inbox.DefaultLease),
		inbox.Duration("Timeout", &c.Timeout, inbox.DefaultTimeout),
		inbox.Duration("IdleTimeout", new(c.IdleTimeout), defaultIdle),
	)
	if !tableName.MatchString(c.Table) {
		err = errors.Join(err, fmt.Errorf(`Config.Table is %.80q; use "name" or "schema.name", in up to 50 lower-case letters, digits and underscores`, c.Table))
	}
	if c.MaxConns < 0 || c.MaxConns > 10_000 {
		err = errors.Join(err, fmt.Errorf("Config.MaxConns is %d; use 0 for the default, or 1 to 10000", c.MaxConns))
	}
	return c, err
}

// Transactions returns how many transactions may be open on a pool of the given
// size. One connection stays free, so that handlers that also use the pool, claim
// renewals and clean-up cannot all be waiting for each other.
func Transactions(poolSize int) int { return max(poolSize-1, 1) }

// CheckPostgresURL refuses a URL in which an unescaped "/" or "@" has put part of the
// password in the host or database, which errors quote.
func CheckPostgresURL(url, host, database string) error {
	if strings.LastIndex(host, "@") > 0 && host[0] != '/' || strings.Contains(database, "@") && strings.Contains(url, "/"+database) {
		return errors.New(postgresAdvice)
	}
	return nil
}

const postgresAdvice = "the PostgreSQL URL is not valid; use postgres://user:password@host:5432/database, with special characters percent-encoded"

// PostgresURLError replaces pgx's error for a bad connection string. That quotes
// the string, and cannot always find the password in it to hide it.
func PostgresURLError(err error) error {
	if file, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("the PostgreSQL URL names a file that cannot be read: %w", file)
	}
	if option := postgresOption.FindString(err.Error()[strings.LastIndex(err.Error(), "`")+1:]); option != "" {
		return fmt.Errorf("%s, and check its %s", postgresAdvice, option)
	}
	return errors.New(postgresAdvice)
}

var postgresOption = regexp.MustCompile(`\b(port|sslmode|sslcert|sslkey|connect_timeout|target_session_attrs|default_query_exec_mode|pool_(max|min)_conns)\b`)
