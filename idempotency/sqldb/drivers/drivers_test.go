package drivers_test

import (
	"context"
	"log"
	"os"
	"path/filepath"
	"testing"

	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/idempotency/sqldb/drivers"
)

func ExampleOpen() {
	store, err := drivers.Open(context.Background(), "mysql://app:secret@db.example.com:3306/shop?tls=true", sqldb.Config{MaxConns: 32})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
}

func TestSQLiteURLsNameTheirFileAndAreDurable(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	const settings = "select journal_mode || ' ' || synchronous || ' ' || foreign_keys from pragma_journal_mode, pragma_synchronous, pragma_foreign_keys"
	for url, want := range map[string]struct{ file, settings string }{
		"sqlite:a.db":                          {"a.db", "wal 2 1"},
		"SQLite://b.db":                        {"b.db", "wal 2 1"},
		"sqlite:" + dir + "/c #1.db":           {"c #1.db", "wal 2 1"},
		"sqlite://" + dir + "/d%20e.db":        {"d e.db", "wal 2 1"},
		"sqlite:f.db?_pragma=synchronous(1)":   {"f.db", "wal 1 1"},
		"sqlite:g.db?_journal_mode=delete\r\n": {"g.db", "delete 2 1"},
	} {
		store, err := drivers.Open(t.Context(), url, sqldb.Config{})
		if err != nil {
			t.Fatal(err)
		}
		var got string
		if err := store.DB().QueryRowContext(t.Context(), settings).Scan(&got); err != nil || got != want.settings {
			t.Errorf("%q has settings %q, with error %v; want %q", url, got, err, want.settings)
		}
		if err := store.Close(); err != nil {
			t.Error(err)
		}
		if _, err := os.Stat(filepath.Join(dir, want.file)); err != nil {
			t.Errorf("%q: %v", url, err)
		}
	}
}
