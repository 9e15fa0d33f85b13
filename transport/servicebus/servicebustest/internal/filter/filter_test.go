package filter_test

import (
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/filter"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

func order() *wire.Message {
	s := wire.String
	return &wire.Message{
		Properties: wire.List(s("id-1"), nil, nil, s("OrderPlaced")),
		Application: wire.Map(s("Region"), s("eu"), s("total"), wire.Int(10), s("paid"), wire.Bool(true),
			s("odd-name]"), s("it's 100%"), s("none"), nil, s("at"), wire.Time(time.Unix(100, 0))),
	}
}

func evaluate(text string) (bool, error) {
	f, err := filter.SQL(text, map[string]any{"@Min": int64(5), "@like": "e_", "@then": time.Unix(99, 0)})
	if err != nil {
		return false, err
	}
	return f(order())
}

func TestSQLHasThreeTruthValues(t *testing.T) {
	for want, texts := range map[string][]string{
		"true": {
			"1=1", "region = 'eu'", "user.Region <> 'EU'", "SYS.label = 'OrderPlaced'", "paid = TRUE", "total >= 10 AND total < 10.5",
			"total - 2 * 3 = 4", "(total + 2) / 5 = 2", "total % 3 = 1", "-total = -1E1", "10 - 3 - 2 = 5", "total > @Min", "at > @then",
			"region IN ('us', 'eu')", "region NOT IN ('us')", "region LIKE @like", "sys.Label LIKE 'Order%'", "region + 'x' = 'eux'",
			"[odd-name]]] LIKE 'it''s%!%' ESCAPE '!'", `"odd-name]" != ''`, "missing IS NULL", "none IS NULL", "region IS NOT NULL",
			"EXISTS(none)", "missing = 1 OR paid", "1=0 AND 1=0 OR 1=1",
		},
		"false":   {"1=0", "region LIKE 'e'", "region LIKE '.%'", "EXISTS(sys.To)", "missing = 1 AND 1=0", "region IN ('us')", "NOT total = 10"},
		"unknown": {"missing = 1", "missing <> 1", "none = NULL", "missing IN (1)", "missing LIKE '%'", "missing = 1 AND 1=1", "missing = 1 OR 1=0", "region = 1"},
	} {
		for _, text := range texts {
			holds, err := evaluate(text)
			fails, _ := evaluate("NOT (" + text + ")")
			if err != nil || holds != (want == "true") || fails != (want == "false") {
				t.Errorf("%s: is %v and its negation %v (%v); want %s", text, holds, fails, err, want)
			}
		}
	}
}

func TestBadSQLIsRefusedWithItsCause(t *testing.T) {
	for text, mention := range map[string]string{
		"":                        "ends too soon",
		"a = 'open":               "expected a string",
		"a = 1 b":                 `unexpected "b"`,
		"a == 1":                  `unexpected "="`,
		"(a = 1":                  `expected ")"`,
		"a NOT 1":                 "IN or LIKE",
		"a = @unset":              "no value",
		"sys.Size > 1":            "not modelled",
		"newid() = 1":             "not modelled",
		"other.a = 1":             "neither sys nor user",
		"a LIKE 'x!' ESCAPE '!'":  "not a valid pattern",
		"total / 0 = 1":           "divides by zero",
		strings.Repeat("(", 2000): "limit is 1024",
	} {
		if _, err := evaluate(text); err == nil || !strings.Contains(err.Error(), mention) {
			t.Errorf("%.40s: got %v, want a mention of %q", text, err, mention)
		}
	}
}

func FuzzSQL(f *testing.F) {
	f.Add("NOT (sys.Label LIKE 'O!%_' ESCAPE '!' OR -total % 2.5 IN (@Min, 1)) AND EXISTS([a]) AND \"b\" IS NOT NULL")
	f.Fuzz(func(t *testing.T, text string) {
		holds, _ := evaluate(text)
		if fails, _ := evaluate("NOT (" + text + ")"); holds && fails {
			t.Errorf("%q holds and so does its negation", text)
		}
	})
}
