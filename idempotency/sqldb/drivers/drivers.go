// Package drivers opens a [sqldb.Store] from a URL. It links the drivers for
// MySQL, SQLite and PostgreSQL; to link just one, open the pool yourself and call
// [sqldb.New].
package drivers

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"modernc.org/sqlite"

	"github.com/settle/settle/idempotency/internal/inbox"
	"github.com/settle/settle/idempotency/internal/sqlstore"
	"github.com/settle/settle/idempotency/sqldb"
)

// A Store is a [sqldb.Store] that owns its pool.
type Store struct {
	*sqldb.Store
	timeout time.Duration
}

// Open connects to one of these, and continues as [sqldb.New]:
//
//	mysql://user:password@host:3306/database?tls=true
//	postgres://user:password@host:5432/database?sslmode=verify-full
//	sqlite:relative/file.db
//	sqlite:/absolute/file.db
//
// The query holds the driver's own options. Unless it says otherwise, SQLite runs
// with a write-ahead log, synchronous commits and foreign keys.
func Open(ctx context.Context, url string, c sqldb.Config) (*Store, error) {
	config, err := sqlstore.Config(c).WithDefaults()
	if err != nil {
		return nil, fmt.Errorf("sqldb: %w", err)
	}
	db, err := openPool(ctx, url, config.Timeout)
	if err != nil {
		return nil, fmt.Errorf("sqldb: %w", err)
	}
	db.SetMaxOpenConns(config.MaxConns)
	db.SetMaxIdleConns(config.MaxConns)
	store, err := sqldb.New(ctx, db, c)
	if err != nil {
		_ = inbox.Within(config.Timeout, db.Close)
		return nil, err
	}
	return &Store{store, config.Timeout}, nil
}

// Close stops the store's clean-up and closes its pool.
func (s *Store) Close() error {
	return errors.Join(s.Store.Close(), inbox.Within(s.timeout, s.DB().Close))
}

// openPool's errors never quote the URL, which may hold a password.
func openPool(ctx context.Context, address string, timeout time.Duration) (*sql.DB, error) {
	switch scheme, rest, _ := strings.Cut(strings.TrimSpace(address), ":"); strings.ToLower(scheme) {
	case "mysql", "mariadb":
		return openMySQL("mysql:" + rest)
	case "postgres", "postgresql":
		config, err := pgx.ParseConfig("postgres:" + rest)
		if err != nil {
			return nil, sqlstore.PostgresURLError(err)
		}
		if err := sqlstore.CheckPostgresURL(address, config.Host, config.Database); err != nil {
			return nil, err
		}
		return stdlib.OpenDB(*config), nil
	case "sqlite":
		return openSQLite(ctx, rest, timeout)
	default:
		return nil, errors.New("the URL must start with mysql://, postgres:// or sqlite: and a file name")
	}
}

func openMySQL(address string) (*sql.DB, error) {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || len(u.Path) < 2 || strings.Contains(u.Path+u.Fragment, "@") {
		return nil, errors.New("the MySQL URL is not valid; use mysql://user:password@host:3306/database, with special characters percent-encoded")
	}
	options, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return nil, fmt.Errorf("the MySQL URL's options are not valid: %w", err)
	}
	setDefault(options, "parseTime", "true")
	config, err := mysql.ParseDSN("tcp(" + u.Host + ")/?" + options.Encode())
	if err != nil {
		return nil, fmt.Errorf("the MySQL URL's options are not valid: %w", err)
	}
	config.User, config.DBName = u.User.Username(), u.Path[1:]
	config.Passwd, _ = u.User.Password()
	config.Logger = &mysql.NopLogger{} // its errors come back from the calls as well
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}
	return sql.OpenDB(connector), nil
}

func openSQLite(ctx context.Context, rest string, timeout time.Duration) (*sql.DB, error) {
	path, query, _ := strings.Cut(strings.TrimPrefix(rest, "//"), "?")
	options, err := url.ParseQuery(query)
	if err != nil {
		return nil, fmt.Errorf("the SQLite URL's options are not valid: %w", err)
	}
	if path == "" || strings.Contains(path, ":memory:") || options.Get("mode") == "memory" {
		return nil, errors.New("the SQLite URL needs a file, as in sqlite:inbox.db; for a store in memory use memory://")
	}
	setDefault(options, "_txlock", "immediate")
	pragmas := strings.ToLower(strings.Join(options["_pragma"], " "))
	for name, value := range map[string]string{
		"busy_timeout": strconv.FormatInt(timeout.Milliseconds(), 10),
		"journal_mode": "wal",
		"synchronous":  "full",
		"foreign_keys": "on",
	} {
		if !strings.Contains(pragmas, name) {
			setDefault(options, "_"+name, value)
		}
	}
	db, err := sql.Open("sqlite", "file:"+strings.ReplaceAll(path, "#", "%23")+"?"+options.Encode())
	if err != nil {
		return nil, err
	}
	// The switch to a write-ahead log does not wait for another process that makes it.
	pauses := backoff.NewExponentialBackOff(backoff.WithInitialInterval(5*time.Millisecond), backoff.WithMaxElapsedTime(timeout))
	err = backoff.Retry(func() error {
		const busy = 5
		err := db.PingContext(ctx)
		if e, ok := errors.AsType[*sqlite.Error](err); ok && e.Code()&0xff == busy {
			return err
		}
		return backoff.Permanent(err)
	}, backoff.WithContext(pauses, ctx))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("opening %q, whose directory must exist and be writable: %w", path, err), db.Close())
	}
	return db, nil
}

func setDefault(options url.Values, name, value string) {
	options.Set(name, cmp.Or(options.Get(name), value))
}
