// Package stamp reads and writes the settle-* headers that carry a message's
// identity and retry state from one copy to the next. docs/formats.md lists them.
package stamp

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/handler"
)

// Prefix starts the name of every header that Settle owns.
const Prefix = "settle-"

// Header names. The failure record adds its own.
const (
	Version      = Prefix + "version"
	Source       = Prefix + "source"
	Group        = Prefix + "group"
	ID           = Prefix + "id"
	Key          = Prefix + "key"
	Attempt      = Prefix + "attempt"
	Due          = Prefix + "due"
	Expires      = Prefix + "expires"
	Redrives     = Prefix + "redrives"
	Distinct     = Prefix + "distinct"
	OutageSince  = Prefix + "outage-since"
	FirstFailure = Prefix + "first-failure"
	Enqueued     = Prefix + "enqueued"
	Origin       = Prefix + "origin"
	OriginKey    = Prefix + "origin-routing-key"
	Position     = Prefix + "origin-position"
	Reason       = Prefix + "reason"
	Error        = Prefix + "error"
)

const version = "1"

// State is what a copy carries besides the fields of its message.
type State struct {
	// Source and Group name the consumer that made the copy. They are empty on a
	// message that comes straight from a publisher.
	Source, Group string
	// Attempts counts those spent.
	Attempts                       int
	Due, FirstFailure, OutageSince time.Time
	// Distinct marks a conflict that an operator chose to run anyway.
	Distinct bool
}

// Owned reports whether the header is one of Settle's.
func Owned(h handler.Header) bool { return strings.HasPrefix(h.Key, Prefix) }

// Strip removes Settle's headers in place.
func Strip(h handler.Headers) handler.Headers { return slices.DeleteFunc(h, Owned) }

// AppendOthers appends the headers that are not Settle's.
func AppendOthers(to, h handler.Headers) handler.Headers {
	for _, e := range h {
		if !Owned(e) {
			to = append(to, e)
		}
	}
	return to
}

// Write returns the headers for a copy of m, most important first.
func Write(m *handler.Message, s State) handler.Headers {
	return Append(make(handler.Headers, 0, Most), m, s)
}

// Most is how many headers [Write] can return.
const Most = 16

// Append appends what [Write] returns.
func Append(to handler.Headers, m *handler.Message, s State) handler.Headers {
	b := Builder{Headers: to}
	b.Headers = append(b.Headers, handler.Header{Key: Version, Value: version})
	b.Text(Source, s.Source)
	b.Text(Group, s.Group)
	b.Text(ID, m.ID)
	if s.Attempts > 0 {
		b.Int(Attempt, s.Attempts+1)
	}
	b.Time(Due, s.Due)
	b.Time(Expires, m.ExpiresAt)
	b.Int(Redrives, m.Redrives)
	if s.Distinct {
		b.Text(Distinct, "true")
	}
	b.Time(OutageSince, s.OutageSince)
	b.Time(FirstFailure, s.FirstFailure)
	b.Time(Enqueued, m.EnqueuedAt)
	b.Text(Origin, m.Origin.Entity)
	b.Text(OriginKey, m.Origin.RoutingKey)
	if m.Origin.Entity != "" && m.Origin.Offset != handler.NoOffset {
		b.Plain(Position, Place(m.Origin.Partition, m.Origin.Offset))
	}
	b.Text(Key, m.Key)
	return b.Headers
}

// Read returns the state in h. It reports false if h has none in a known version.
// A damaged value reads as absent, which at worst repeats an attempt.
func Read(h handler.Headers) (State, bool) {
	if h.Text(Version) != version {
		return State{}, false
	}
	return State{
		Source:       Text(h, Source),
		Group:        Text(h, Group),
		Attempts:     max(Int(h, Attempt)-1, 0),
		Due:          Time(h, Due),
		FirstFailure: Time(h, FirstFailure),
		OutageSince:  Time(h, OutageSince),
		Distinct:     h.Text(Distinct) == "true",
	}, true
}

// Restore sets the fields of m that its headers record.
func Restore(m *handler.Message) {
	h := m.Headers
	if id := Text(h, ID); id != "" {
		m.ID = id
	}
	if key := Text(h, Key); key != "" {
		m.Key = key
	}
	if t := Time(h, Expires); !t.IsZero() {
		m.ExpiresAt = t
	}
	if t := Time(h, Enqueued); !t.IsZero() {
		m.EnqueuedAt = t
	}
	m.Redrives = Int(h, Redrives)
	if entity := Text(h, Origin); entity != "" {
		m.Origin = handler.Origin{Entity: entity, RoutingKey: Text(h, OriginKey), Offset: handler.NoOffset}
		partition, offset, _ := strings.Cut(h.Text(Position), ":")
		p, badPartition := strconv.ParseInt(partition, 10, 32)
		o, badOffset := strconv.ParseInt(offset, 10, 64)
		if badPartition == nil && badOffset == nil {
			m.Origin.Partition, m.Origin.Offset = int32(p), o
		}
	}
}
