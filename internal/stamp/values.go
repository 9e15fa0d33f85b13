package stamp

import (
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/settle/settle/handler"
)

// A Builder collects headers with printable text values, leaving out zero ones.
type Builder struct{ Headers handler.Headers }

// Text adds any bytes, as a Go string literal if they would not read back plainly.
func (b *Builder) Text(key, value string) {
	if strings.HasPrefix(value, `"`) || !printable(value) {
		value = strconv.Quote(value)
	}
	b.Plain(key, value)
}

func printable(s string) bool {
	for i := range len(s) {
		if s[i] < ' ' || s[i] > '~' {
			return utf8.ValidString(s[i:]) && !strings.ContainsFunc(s[i:], unicode.IsControl)
		}
	}
	return true
}

// Place writes a partition and an offset as "3:1500".
func Place(partition int32, offset int64) string {
	var buffer [32]byte
	return string(strconv.AppendInt(append(strconv.AppendInt(buffer[:0], int64(partition), 10), ':'), offset, 10))
}

// Plain adds text that is already safe to print.
func (b *Builder) Plain(key, value string) {
	if value != "" {
		b.Headers = append(b.Headers, handler.Header{Key: key, Value: value})
	}
}

// Int adds a count in decimal.
func (b *Builder) Int(key string, n int) {
	if n != 0 {
		b.Plain(key, strconv.Itoa(n))
	}
}

// Time adds a time in RFC 3339, UTC.
func (b *Builder) Time(key string, t time.Time) {
	if !t.IsZero() {
		b.Plain(key, t.UTC().Format(time.RFC3339Nano))
	}
}

// Text reads what [Builder.Text] wrote.
func Text(h handler.Headers, key string) string {
	s := h.Text(key)
	if strings.HasPrefix(s, `"`) {
		if plain, err := strconv.Unquote(s); err == nil {
			return plain
		}
	}
	return s
}

// Int reads a count, or 0.
func Int(h handler.Headers, key string) int {
	if _, ok := h.Get(key); !ok {
		return 0
	}
	if n, _ := h.Int(key); n > 0 && n < math.MaxInt32 {
		return int(n)
	}
	return 0
}

// Time reads a time, or the zero time.
func Time(h handler.Headers, key string) (t time.Time) {
	if s := h.Text(key); s != "" {
		t, _ = time.Parse(time.RFC3339Nano, s)
	}
	return t
}
