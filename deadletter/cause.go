package deadletter

import (
	"crypto/sha256"
	"encoding/hex"
	"path"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/settle/settle/internal/text"
)

// A Cause is what the letters of one failure group have in common.
type Cause struct {
	// ID is a short digest of Reason and Pattern, the same in every process.
	ID     string
	Reason string
	// Pattern is the place of a panic, or else the error with its ids, numbers and
	// quoted values masked.
	Pattern string
}

const (
	maxPattern = 240
	masked     = "#"
)

// Cause tells which failure group the letter belongs to.
func (l *Letter) Cause() Cause {
	c := Cause{Reason: text.Clean(l.Record.Reason, maxLabel), Pattern: panicPlace(l.Record.Stack)}
	if c.Pattern == "" {
		c.Pattern = mask(l.Record.Error)
	}
	c.Pattern = text.Clean(c.Pattern, maxPattern)
	sum := sha256.Sum256([]byte(c.Reason + "\x00" + c.Pattern))
	c.ID = hex.EncodeToString(sum[:5])
	return c
}

// panicPlace finds the frame that panicked in a Go stack trace, or returns "".
func panicPlace(stack string) string {
	// Frames above the last call of panic belong to whoever recovered.
	if i := strings.LastIndex(stack, "\npanic("); i >= 0 {
		stack = stack[i+1:]
	}
	var function string
	for line := range strings.Lines(stack) {
		file, indented := strings.CutPrefix(strings.TrimSuffix(line, "\n"), "\t")
		if !indented {
			function = file
			if i := strings.LastIndexByte(file, '('); i > 0 && strings.HasSuffix(file, ")") {
				function = file[:i]
			}
			continue
		}
		inRuntime := function == "panic" || strings.HasPrefix(function, "runtime.") ||
			strings.HasPrefix(function, "runtime/") || strings.HasPrefix(function, "internal/")
		if !inRuntime && strings.Contains(file, ".go:") {
			file, _, _ = strings.Cut(path.Base(file), " ")
			return "panic in " + path.Base(function) + " at " + file
		}
	}
	return ""
}

// mask replaces the parts of an error that vary from one message to the next.
func mask(s string) string {
	out := make([]byte, 0, min(len(s), maxPattern)+1)
	// lastMask is where the last mask ended, if only separators have followed it.
	lastMask := -1
	for s != "" && len(out) <= maxPattern {
		var token string
		token, s = nextToken(s)
		first, _ := utf8.DecodeRuneInString(token)
		switch {
		case isQuote(first) && len(token) > 1:
			out, lastMask = append(out, token[:1]+masked+token[:1]...), -1
		case isWordRune(first) && varies(token):
			// A timestamp, an address or a list of ids becomes one mask.
			if lastMask < 0 {
				out = append(out, masked...)
				lastMask = len(out)
			}
			out = out[:lastMask]
		case unicode.IsSpace(first):
			if len(out) > 0 && out[len(out)-1] != ' ' {
				out = append(out, ' ')
			}
		default:
			out = append(out, token...)
			if len(token) > 1 || !strings.ContainsRune(":,./+=#", first) {
				lastMask = -1
			}
		}
	}
	return strings.TrimSpace(string(out))
}

// nextToken splits off a quoted value, a word or one other character.
func nextToken(s string) (token, rest string) {
	first, end := utf8.DecodeRuneInString(s)
	switch {
	case isQuote(first):
		for i := 1; i < len(s); i++ {
			switch s[i] {
			case '\\':
				i++
			case s[0]:
				return s[:i+1], s[i+1:]
			}
		}
	case isWordRune(first):
		end = strings.IndexFunc(s, func(r rune) bool { return !isWordRune(r) && r != '.' && r != '\'' })
		if end < 0 {
			end = len(s)
		}
		end = len(strings.TrimRight(s[:end], "."))
	}
	return s[:end], s[end:]
}

func isQuote(r rune) bool { return r == '"' || r == '\'' || r == '`' }

func isWordRune(r rune) bool {
	return unicode.IsLetter(r) || unicode.IsDigit(r) || r == '-' || r == '_' || r == '@'
}

// varies reports whether a word is a number, an address or an id. A random id can
// lack digits by chance, and would then make a group of its own.
func varies(word string) bool {
	if strings.ContainsFunc(word, func(r rune) bool { return unicode.IsDigit(r) || r == '@' }) {
		return true
	}
	i := strings.LastIndexAny(word, "_-.")
	tail, prefixed := word[i+1:], i > 0 && word[i] != '.'
	var upper, lower int
	for _, r := range tail {
		if unicode.IsUpper(r) {
			upper++
		} else {
			lower++
		}
	}
	switch {
	case len(tail) >= 6 && strings.Trim(tail, "abcdefABCDEF") == "":
		return true
	case lower == 0: // as against a code such as ECONNREFUSED
		return upper >= 16
	case prefixed: // such as cus_NffrFeUfNVoHib
		return upper > 0 && len(tail) >= 12
	}
	return len(tail) >= 12 && upper*10 >= len(tail)*3 // more capitals than CamelCase has
}
