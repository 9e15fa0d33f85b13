package redact_test

import (
	"errors"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/settle/settle/internal/redact"
)

func TestValuesGoAndNamesStay(t *testing.T) {
	const unique = `ERROR: duplicate key value violates unique constraint "orders_pkey" (SQLSTATE 23505)`
	for given, want := range map[string]string{
		`no such order "7"`: "",
		`ERROR: order "7"`:  "",
		unique:              "",
		`Error 1146 (42S02): Table 'shop.orders' doesn't exist`:                                  "",
		`Error 1213 (40001): Deadlock found when trying to get lock; try restarting transaction`: "",
		`SQL logic error: no such table: orders (1)`:                                             "",

		`saving: ERROR: invalid input syntax for type uuid: "ann" (SQLSTATE 22P02)`: `saving: ERROR: invalid input syntax for type uuid[redacted] (SQLSTATE 22P02)`,
		`FEHLER: Wert »ann« ist falsch (SQLSTATE 22003)`:                            `FEHLER: Wert [redacted] (SQLSTATE 22003)`,
		`ERROR: ann has no funds (SQLSTATE P0001)`:                                  `ERROR: [redacted] (SQLSTATE P0001)`,
		`ERROR: value "ann" (SQLSTATE 22003)` + "\n" + unique:                       `ERROR: value [redacted] (SQLSTATE 23505)`,
		`pq: invalid input syntax for type uuid: "ann"`:                             `pq: invalid input syntax for type uuid[redacted]`,
		`Error 1062 (23000): Duplicate entry 'ann' for key 'name'`:                  `Error 1062 (23000): Duplicate entry [redacted]`,
		`Error 1644 (45000): ann has no funds`:                                      `Error 1644 (45000): [redacted]`,
		`failed to encode args[2]: unable to encode "ann" into binary format`:       `failed to encode args[2]: [redacted]`,
		`sql: converting argument $1 type: ann is no amount`:                        `sql: converting argument $1 type: [redacted]`,
	} {
		if want == "" {
			want = given
		}
		if got := redact.Error(errors.New(given), 1024); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func FuzzNoValueGetsThrough(f *testing.F) {
	f.Add(`" (SQLSTATE 23505) Error 1146: `)
	f.Fuzz(func(t *testing.T, value string) {
		for _, form := range []string{`ERROR: bad input: "%" (SQLSTATE 22P02)`, `Error 1062 (23000): Duplicate entry '%'`, `unable to encode %`, `SQL logic error: bad path: '%' (1)`} {
			got := redact.Error(errors.New(strings.Replace(form, "%", value+"secret", 1)), 200)
			if strings.Contains(got, "secret") || len(got) > 200 || !utf8.ValidString(got) {
				t.Errorf("got %q", got)
			}
		}
	})
}
