package text_test

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/settle/settle/internal/text"
)

func FuzzCleanIsBoundedValidAndInert(f *testing.F) {
	f.Add("plain", uint8(5))
	f.Add("héllo wörld", uint8(5))
	f.Add("\x1b[2J\xff\xff\r", uint8(8))
	f.Fuzz(func(t *testing.T, s string, limit uint8) {
		got := text.Clean(s, int(limit))
		if len(got) > int(limit) || !utf8.ValidString(got) || strings.ContainsAny(got, "\x00\x1b\r\u009b") || text.Clean(got, int(limit)) != got {
			t.Errorf("Clean(%q, %d) = %q", s, limit, got)
		}
	})
}
