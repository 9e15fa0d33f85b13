package main

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/inert"
)

// shownBody is how much of a body goes to the terminal, in bytes.
const shownBody = 64 << 10

// take prints up to limit items, or all if that is zero, and returns how many.
func take[T any](items iter.Seq2[T, error], limit int, show func(T) error) (n int, _ error) {
	for item, err := range items {
		if err == nil {
			err = show(item)
		}
		if err != nil {
			return n, err
		}
		if n++; n == limit {
			break
		}
	}
	return n, nil
}

// ended says if a listing was empty or cut short.
func (a *app) ended(n, limit int, what string, err error) error {
	switch {
	case err != nil:
	case n == 0:
		a.say("No %s found.", what)
	case n == limit:
		a.say("Stopped after %s; there may be more. See --limit.", number(n))
	}
	return err
}

// A sheet is a page of labelled values, which it makes inert.
type sheet struct{ strings.Builder }

func (s *sheet) field(label, value string) {
	if value != "" {
		fmt.Fprintf(s, "%-16s%s\n", label, inert.Line(value, 1000))
	}
}

func (s *sheet) section(title string, lines ...string) {
	if text := strings.TrimRight(strings.Join(lines, "\n"), "\n"); text != "" {
		fmt.Fprintf(s, "\n%s\n  %s\n", title, strings.ReplaceAll(inert.Block(text, 2*shownBody), "\n", "\n  "))
	}
}

func (s *sheet) envelope(m *handler.Message) {
	s.field("Id", cmp.Or(m.ID, "(none)"))
	s.field("Type", m.Type)
	s.field("Key", m.Key)
	s.field("Correlation id", m.CorrelationID)
	s.field("Content type", m.ContentType)
	s.field("Origin", m.Origin.String())
	s.field("Enqueued", moment(m.EnqueuedAt))
	s.field("Expires", moment(m.ExpiresAt))
}

func (s *sheet) content(m *handler.Message, withBody bool) {
	var headers []string
	for _, h := range m.Headers {
		kind, text := inert.Value(h.Value)
		headers = append(headers, inert.Line(fmt.Sprintf("%s (%s): %s", h.Key, kind, text), 1000))
	}
	s.section("Headers", headers...)
	switch size := humanize.IBytes(uint64(len(m.Body))); {
	case m.Body == nil:
		s.section("Body", "none, as in a tombstone")
	case len(m.Body) == 0:
		s.section("Body", "empty")
	case withBody:
		s.section("Body, "+size, inert.Body(m.Body, shownBody))
	default:
		s.section("Body", size+"; --body shows it")
	}
}

func (a *app) printLetter(l *deadletter.Letter, withBody bool) error {
	var s sheet
	r := &l.Record
	s.envelope(&l.Message)
	s.field("Ref", l.Ref)
	s.field("Reason", r.Reason)
	s.field("Cause", l.Cause().ID)
	s.field("Attempts", strconv.Itoa(r.Attempts))
	s.field("Redrives", strconv.Itoa(l.Message.Redrives))
	s.field("First failed", moment(r.FirstFailure))
	s.field("Died", moment(r.DeadAt))
	s.field("Consumer", cmp.Or(r.Consumer, r.Source))
	s.field("Host", r.Host)
	s.field("Trace id", r.TraceID)
	s.field("Cannot be sent", l.Unsendable)
	if l.Foreign {
		s.field("Belongs to", "another consumer that shares this queue")
	}
	s.section("Error", r.Error)
	s.section("Error chain", r.Chain...)
	s.section("Stack", r.Stack)
	var properties []string
	for _, name := range slices.Sorted(maps.Keys(l.Properties)) {
		properties = append(properties, inert.Line(name+": "+l.Properties[name], 1000))
	}
	s.section("Broker properties", properties...)
	s.content(&l.Message, withBody)
	_, err := fmt.Fprintln(a.out, s.String())
	return err
}
