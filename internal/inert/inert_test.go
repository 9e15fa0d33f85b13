package inert_test

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/settle/settle/internal/inert"
)

func TestContentIsShownAsText(t *testing.T) {
	for _, c := range [][2]string{
		{inert.Line("é\x1b[2J\n\u202e\u009b\xff", 99), `é\x1b[2J\n\u202e\u009b\xff`},
		{inert.Line("abcdef", 3), "abc…"},
		{inert.Block("a\r\n\tb\rc", 99), "a\n\tb\\rc"},
		{inert.Body([]byte(`{"a":1.10}`), 99), "{\n  \"a\": 1.10\n}"},
		{inert.Body([]byte{0, 1, 2}, 8), "00000000  00 01                                             |..|\n…"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}

func FuzzNothingHiddenGetsThrough(f *testing.F) {
	f.Add("\x1b]0;x\a\x7f\u009b\u202e\U000e0001\xff")
	f.Add("\x7f\u009b\u202e\U000e0001")
	f.Fuzz(func(t *testing.T, s string) {
		data, err := inert.JSON(s)
		var back string
		if err != nil || json.Unmarshal(data, &back) != nil || utf8.ValidString(s) && back != s {
			t.Errorf("JSON gave %q, %v", data, err)
		}
		all := inert.Line(s, 50) + inert.Block(s, 50) + inert.Body([]byte(s), 50) + string(data)
		if !utf8.ValidString(all) || strings.ContainsFunc(all, func(r rune) bool { return !unicode.IsGraphic(r) && r != '\n' && r != '\t' }) {
			t.Errorf("got %q", all)
		}
	})
}
