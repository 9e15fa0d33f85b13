// Package text makes untrusted strings safe to store in headers and logs.
package text

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

const ellipsis = "…"

// Clean returns s as valid UTF-8 of at most limit bytes, with every control
// character but newline and tab replaced. A cut is marked with an ellipsis.
func Clean(s string, limit int) string {
	limit = max(limit, 0)
	long := len(s) > limit
	s = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return utf8.RuneError
		}
		return r
	}, s[:min(len(s), limit)])
	if !long && len(s) <= limit {
		return s
	}
	end := min(limit-len(ellipsis), len(s))
	if end < 0 {
		return ""
	}
	for end < len(s) && !utf8.RuneStart(s[end]) {
		end--
	}
	return s[:end] + ellipsis
}
