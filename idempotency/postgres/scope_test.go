package postgres

import (
	"strings"
	"testing"
)

func FuzzFirstWord(f *testing.F) {
	f.Add("select 1")
	f.Add("/* /* */ -- \n*/ (x")
	f.Fuzz(func(t *testing.T, sql string) {
		word := firstWord(sql)
		if !strings.Contains(sql, word) {
			t.Errorf("firstWord(%q) = %q", sql, word)
		}
		if got := firstWord("/* a /* b */ c */ -- d\n\t(" + sql); got != word {
			t.Errorf("comments before %q changed its first word from %q to %q", sql, word, got)
		}
	})
}
