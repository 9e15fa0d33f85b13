// Package inert shows message content to people. What it returns cannot move a
// terminal's cursor, hide itself or reverse the text around it.
package inert

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// IsText reports whether s is UTF-8 without control characters, other than tabs and line ends.
func IsText(s string) bool {
	return utf8.ValidString(s) && !strings.ContainsFunc(s, func(r rune) bool {
		return unicode.IsControl(r) && r != '\t' && r != '\n' && r != '\r'
	})
}

// Line returns s on one line, with Go's escapes for whatever is not visible. It
// is cut, with an ellipsis, after about limit characters.
func Line(s string, limit int) string { return escape(s, limit, false) }

// Block is like [Line], but keeps line ends and tabs.
func Block(s string, limit int) string { return escape(s, limit, true) }

func escape(s string, limit int, block bool) string {
	var b strings.Builder
	for shown := 0; s != ""; {
		if shown >= limit {
			return b.String() + "…"
		}
		r, size := utf8.DecodeRuneInString(s)
		switch {
		case block && strings.HasPrefix(s, "\r\n"):
		case unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1), block && (r == '\n' || r == '\t'):
			b.WriteString(s[:size])
			shown++
		default:
			quoted := strconv.Quote(s[:size])
			b.WriteString(quoted[1 : len(quoted)-1])
			shown += len(quoted) - 2
		}
		s = s[size:]
	}
	return b.String()
}

// Body shows up to limit bytes of a body: JSON indented, other text as it is, and
// anything else as a hex dump.
func Body(body []byte, limit int) string {
	if !IsText(string(body)) {
		if limit /= 4; len(body) > limit {
			return hex.Dump(body[:limit]) + "…"
		}
		return strings.TrimSuffix(hex.Dump(body), "\n")
	}
	// Indenting takes space in the square of the depth.
	shallow := bytes.Count(body, []byte("["))+bytes.Count(body, []byte("{")) < 1000
	var indented bytes.Buffer
	if len(body) <= limit && shallow && json.Indent(&indented, body, "", "  ") == nil && indented.Len() <= limit {
		body = indented.Bytes()
	}
	return Block(string(body), limit)
}

// Value returns the name of a header value's type, and the value as raw text.
func Value(v any) (kind, text string) {
	switch v := v.(type) {
	case nil:
		return "null", ""
	case string:
		return "string", v
	case []byte:
		return "bytes", string(v)
	case time.Time:
		return "time", v.UTC().Format(time.RFC3339Nano)
	case []any:
		return "array", fmt.Sprint(v)
	case map[string]any:
		return "table", fmt.Sprint(v)
	}
	return fmt.Sprintf("%T", v), fmt.Sprint(v)
}

// JSON returns v as one line of JSON, with an escape for each character that is not visible.
func JSON(v any) ([]byte, error) {
	var b bytes.Buffer
	e := json.NewEncoder(&b)
	e.SetEscapeHTML(false)
	if err := e.Encode(v); err != nil {
		return nil, err
	}
	// The encoder has escaped ASCII's control characters, all but DEL.
	hidden := func(r rune) bool { return r >= unicode.MaxASCII && !unicode.IsGraphic(r) }
	if !bytes.ContainsFunc(b.Bytes(), hidden) {
		return b.Bytes(), nil
	}
	var out []byte
	for _, r := range b.String() {
		if !hidden(r) {
			out = utf8.AppendRune(out, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return out, nil
}

// WholeRunes drops the part of a character at the end of text that was cut.
func WholeRunes(text []byte) []byte {
	for i := len(text) - 1; i >= max(len(text)-utf8.UTFMax, 0); i-- {
		if utf8.RuneStart(text[i]) && !utf8.FullRune(text[i:]) {
			return text[:i]
		}
	}
	return text
}
