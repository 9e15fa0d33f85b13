package sqlstore

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/settle/settle/idempotency/internal/inbox"
)

const schemaVersion = 1

// In each script, %[1]s is the table, %[2]s its index and %[3]s the table of
// versions. The version is written last, so a script that was cut short runs again.
const (
	postgresSchema = `create table %[1]s (
    id         bytea       primary key,
    digest     bytea       not null,
    owner      bigint      not null,
    done       boolean     not null,
    expires_at timestamptz not null
);
create index %[2]s on %[1]s (expires_at);
create table if not exists %[3]s (version integer primary key);
insert into %[3]s values (1) on conflict do nothing;
`
	mysqlSchema = `create table if not exists %[1]s (
    id         binary(16)  primary key,
    digest     binary(16)  not null,
    owner      bigint      not null,
    done       boolean     not null,
    expires_at datetime(3) not null,
    index %[2]s (expires_at)
) engine = InnoDB;
create table if not exists %[3]s (version integer primary key) engine = InnoDB;
insert ignore into %[3]s values (1);
`
	sqliteSchema = `create table if not exists %[1]s (
    id         blob    primary key,
    digest     blob    not null,
    owner      integer not null,
    done       integer not null,
    expires_at integer not null
) without rowid;
create index if not exists %[2]s on %[1]s (expires_at);
create table if not exists %[3]s (version integer primary key);
insert or ignore into %[3]s values (1);
`
)

// Schema returns the script that creates the tables.
func Schema(d Dialect, c Config) (string, error) {
	c, err := c.WithDefaults()
	if err != nil {
		return "", err
	}
	return newStatements(d, c, 0).schema()
}

func (s *statements) schema() (string, error) {
	script, ok := map[Dialect]string{Postgres: postgresSchema, MySQL: mysqlSchema, SQLite: sqliteSchema}[s.dialect]
	if !ok {
		return "", errors.New("unknown dialect; use Postgres, MySQL or SQLite")
	}
	name := s.config.Table
	if _, bare, qualified := strings.Cut(name, "."); qualified {
		if s.dialect == SQLite {
			return "", fmt.Errorf("Config.Table is %q; on SQLite, leave the schema out", name)
		}
		name = bare
	}
	return fmt.Sprintf(script, s.table, s.quote(name+"_expiry"), s.versions()), nil
}

func (s *statements) versions() string { return s.quote(s.config.Table + "_version") }

// prepare makes sure that the tables exist at this release's version. It needs no
// right to create tables unless they are missing.
func (s *Store) prepare(ctx context.Context) error {
	script, err := s.sql.schema()
	if err != nil {
		return err
	}
	version, err := s.version(ctx)
	if err != nil && !s.config.ManualSchema {
		// Of several processes that start at once, all but one may fail here.
		failure := s.create(ctx, script)
		if version, err = s.version(ctx); err != nil && failure != nil {
			err = failure
		}
	}
	switch {
	case err == nil && version != schemaVersion:
		return fmt.Errorf("table %s has schema version %d, and this release knows version %d; upgrade Settle, or choose another Config.Table",
			s.config.Table, version, schemaVersion)
	case err == nil:
		return nil
	case s.dialect.FaultOf(err) == Down || ctx.Err() != nil:
		return inbox.Outage(err)
	default:
		return fmt.Errorf("table %s is not ready; create it with the script that Schema returns, and let this user read and write it: %w", s.config.Table, err)
	}
}

func (s *Store) version(ctx context.Context) (version int64, err error) {
	st := Statement{SQL: "select version from " + s.sql.versions() + " order by version desc limit 1"}
	if err := s.db.Query(ctx, st, []any{&version}, func() {}); err != nil {
		return 0, err
	}
	switch version {
	case 0:
		return 0, errors.New("no schema version is recorded")
	case schemaVersion:
		return version, s.probe(ctx)
	default:
		return version, nil
	}
}

func (s *Store) create(ctx context.Context, script string) error {
	steps := []string{script} // PostgreSQL runs it as one transaction
	if s.dialect != Postgres {
		steps = strings.Split(strings.TrimSuffix(script, ";\n"), ";\n")
	}
	for _, step := range steps {
		if _, err := s.db.Exec(ctx, Statement{SQL: step}); err != nil {
			return err
		}
	}
	return nil
}
