package deadletter

import (
	"bytes"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/inert"
)

// A Filter selects letters. A letter must pass every field that is set, and passes
// a list by matching any entry. The zero Filter selects all. A list that is empty
// but not nil selects none.
type Filter struct {
	Reasons, Types []string
	// IDs and Refs name single letters. Only a letter that is named is redriven
	// although it is a conflict, or has been redriven too often.
	IDs, Refs []string
	// Causes lists the ids of failure groups, as [Letter.Cause] gives them.
	Causes []string
	// Since and Before bound when the letter died. One whose time is not known passes neither.
	Since, Before time.Time
	// Headers gives the value that each header must have, as text. An empty value
	// asks only that the header be present.
	Headers map[string]string
	// Text is looked for in the ids, type, key, failure, header values and body, ignoring case.
	Text string
	// Match, if set, is a further test. It is called on each letter that passes the others.
	Match func(*Letter) bool
}

// A sieve is a filter in use.
type sieve struct {
	Filter
	ids map[string]bool
	// refs holds those not yet met.
	refs map[string]bool
}

func newSieve(f Filter) *sieve {
	f.Text = strings.ToLower(f.Text)
	return &sieve{Filter: f, ids: setOf(f.IDs), refs: setOf(f.Refs)}
}

func setOf(list []string) map[string]bool {
	set := make(map[string]bool, len(list))
	for _, s := range list {
		set[s] = true
	}
	return set
}

// names reports whether the filter picks letters one by one.
func (s *sieve) names() bool { return len(s.IDs) > 0 || len(s.Refs) > 0 }

// exhausted reports whether no further letter can match.
func (s *sieve) exhausted() bool { return len(s.Refs) > 0 && len(s.refs) == 0 }

func (s *sieve) match(l *Letter) bool {
	if s.Refs != nil {
		if !s.refs[l.Ref] {
			return false
		}
		delete(s.refs, l.Ref)
	}
	return (s.IDs == nil || s.ids[l.Message.ID]) &&
		(s.Reasons == nil || slices.Contains(s.Reasons, l.Record.Reason)) &&
		(s.Types == nil || slices.Contains(s.Types, l.Message.Type)) &&
		s.matchTime(l.Record.DeadAt) &&
		s.matchHeaders(l.Message.Headers) &&
		(s.Causes == nil || slices.Contains(s.Causes, l.Cause().ID)) &&
		(s.Text == "" || s.matchText(l)) &&
		(s.Match == nil || s.Match(l))
}

func (s *sieve) matchTime(t time.Time) bool {
	if t.IsZero() {
		return s.Since.IsZero() && s.Before.IsZero()
	}
	return (s.Since.IsZero() || !t.Before(s.Since)) && (s.Before.IsZero() || t.Before(s.Before))
}

func (s *sieve) matchHeaders(headers handler.Headers) bool {
	for key, want := range s.Headers {
		if !slices.ContainsFunc(headers, func(h handler.Header) bool {
			return h.Key == key && (want == "" || valueText(h.Value) == want)
		}) {
			return false
		}
	}
	return true
}

func (s *sieve) matchText(l *Letter) bool {
	m, r := &l.Message, &l.Record
	holds := func(field string) bool { return strings.Contains(strings.ToLower(field), s.Text) }
	return slices.ContainsFunc([]string{m.ID, m.Type, m.Key, m.CorrelationID, r.Reason, r.Error, r.TraceID, r.Stack}, holds) ||
		slices.ContainsFunc(m.Headers, func(h handler.Header) bool { return holds(valueText(h.Value)) }) ||
		bytes.Contains(bytes.ToLower(m.Body), []byte(s.Text))
}

func valueText(v any) string {
	_, text := inert.Value(v)
	return text
}
