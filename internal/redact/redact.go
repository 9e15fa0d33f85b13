// Package redact keeps the values that SQL drivers quote in their errors, which are
// often parts of a message, out of logs and spans.
//
// It goes by the text, since handlers do not all wrap their errors, and so links no driver.
package redact

import (
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/settle/settle/internal/text"
)

const marker = "[redacted]"

// Error returns the text of err as [text.Clean] does, but only up to the first place
// where a driver may quote a value. A PostgreSQL error keeps its code.
func Error(err error, limit int) string {
	s := err.Error()
	end, code := postgresValue(s)
	end = min(end, mysqlValue(s), otherValue(s))
	if end < len(s) {
		s = s[:end] + marker + code
	}
	return text.Clean(s, limit)
}

// afterWords skips the plain words from s[start] on. Drivers put a quote, bracket or
// colon before a value that is not a number.
func afterWords(s string, start int) int {
	return len(s) - len(strings.TrimLeftFunc(s[start:], func(r rune) bool { return unicode.IsLetter(r) || strings.ContainsRune(" ,;./_", r) }))
}

var (
	postgresCode     = regexp.MustCompile(` \(SQLSTATE (\w{5})\)`)
	postgresSeverity = regexp.MustCompile(`\p{Lu}{4,}: `)
)

// postgresValue looks at every code in s, since a value may itself hold one.
func postgresValue(s string) (at int, code string) {
	if !strings.Contains(s, "(SQLSTATE ") {
		return len(s), ""
	}
	quotes, raised := false, false
	for _, match := range postgresCode.FindAllStringSubmatch(s, -1) {
		// These classes name only connections, users, locks and parts of the schema.
		const syntaxError = "42601"
		names := slices.Contains([]string{"08", "23", "25", "28", "3D", "40", "42", "53", "55", "57"}, match[1][:2]) && match[1] != syntaxError
		code, quotes, raised = match[0], quotes || !names, raised || match[1][:2] == "P0"
	}
	if !quotes {
		return len(s), code
	}
	if severity := postgresSeverity.FindStringIndex(s); severity != nil {
		at = severity[1]
	}
	if raised { // by a procedure, in any words
		return at, code
	}
	return afterWords(s, at), code
}

var mysqlNumber = regexp.MustCompile(`Error (\d{4})(?: \(\w{5}\))?: `)

func mysqlValue(s string) int {
	for _, match := range mysqlNumber.FindAllStringSubmatchIndex(s, -1) {
		switch s[match[2]:match[3]] {
		case "1044", "1045", "1049", "1142", // rights, or no such database
			"1054", "1146", // no such column or table
			"1048", "1264", "1364", "1406", "1451", "1452", "3819", "4025": // a column or constraint, by name
		case "1644": // signalled by a procedure, in any words
			return match[1]
		default:
			if at := afterWords(s, match[1]); at < len(s) {
				return at
			}
		}
	}
	return len(s)
}

func otherValue(s string) int {
	at := len(s)
	const unencodable = "unable to encode " // by pgx, with the value next
	if i := strings.Index(s, unencodable); i >= 0 {
		at = i + len(unencodable)
	}
	// These say which argument or column, and after a colon give any error about its value.
	for _, lead := range []string{"failed to encode args[", "can't scan into dest[", "sql: converting argument ", "sql: Scan error on column "} {
		if _, rest, found := strings.Cut(s, lead); found {
			_, cause, _ := strings.Cut(rest, ": ")
			at = min(at, len(s)-len(cause))
		}
	}
	// These start a message of lib/pq or of SQLite, which names a missing table or column after a colon.
	for _, lead := range []string{"pq: ", "SQL logic error: "} {
		if i := strings.Index(s, lead); i >= 0 && !strings.HasPrefix(s[i+len(lead):], "no such ") {
			at = min(at, afterWords(s, i+len(lead)))
		}
	}
	return at
}
