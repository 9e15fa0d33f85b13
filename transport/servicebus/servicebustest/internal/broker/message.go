package broker

import (
	"encoding/hex"
	"math"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// A state has the value that x-opt-message-state gives it.
type state int32

const (
	active state = iota
	deferred
	scheduled
)

const (
	maxIDLength     = 128
	maxPropertySize = 32 << 10
	maxHeaderSize   = 64 << 10

	scheduledTimeKey = "x-opt-scheduled-enqueue-time"
	partitionKey     = "x-opt-partition-key"
)

// The application properties that say why a message is a dead letter.
const (
	ReasonKey      = "DeadLetterReason"
	DescriptionKey = "DeadLetterErrorDescription"
)

// An envelope is what travels with a message from one entity to the next.
type envelope struct {
	content wire.Message
	ttl     time.Duration
	origin  int64  // the sequence number in the entity that it was sent to
	source  string // where it was dead-lettered, once forwarded from there
	hops    int
	raw     bool // its annotations override the service's
}

// A Message is a message in one queue.
type Message struct {
	envelope
	queue    *Queue
	session  *Session
	sequence int64
	enqueued time.Time
	state    state
	failures int    // deliveries that counted
	timer    *Timer // for its schedule, its lock or its TTL: only one applies at a time

	token       uuid.UUID // zero unless locked
	lockedUntil time.Time
	holder      *Consumer
}

// Token is the lock token of m, or zero.
func (m *Message) Token() uuid.UUID { return m.token }

func (m *Message) locked() bool { return m.token != uuid.Nil }

// admit checks a message from a client and completes it as the service does.
func admit(content wire.Message) (envelope, error) {
	properties := content.Properties.Fields()
	for _, id := range []wire.Value{properties[wire.MessageID], properties[wire.GroupID], content.Annotations.Get(partitionKey)} {
		if utf8.RuneCount(id.Bytes()) > maxIDLength {
			return envelope{}, Errorf(NotAllowed, "a message id, session id or partition key is longer than %d characters", maxIDLength)
		}
	}
	if err := checkProperties(&content); err != nil {
		return envelope{}, err
	}
	if properties[wire.MessageID].IsNull() {
		id := uuid.New()
		properties[wire.MessageID] = wire.String(hex.EncodeToString(id[:]))
		content.Properties = wire.List(properties[:wire.ReplyToGroupID+1]...)
	}
	return envelope{content: content, ttl: requestedTTL(&content)}, nil
}

func checkProperties(content *wire.Message) error {
	if size := content.Size() - len(content.Body); size > maxHeaderSize {
		return Errorf(TooLarge, "the properties of the message take %d bytes; the limit is %d", size, maxHeaderSize)
	}
	for key, value := range content.Application.Pairs() {
		switch {
		case !key.IsText():
			return Errorf(NotAllowed, "the name of an application property is not a string")
		case len(key.Bytes())+len(value.Bytes()) > maxPropertySize:
			return Errorf(TooLarge, "the property %.64q is over the limit of %d bytes", key.Text(), maxPropertySize)
		case value.IsCompound() || value.IsBinary():
			return Errorf(NotAllowed, "the property %.64q is binary, a list or a map, which the service does not store", key.Text())
		}
	}
	return nil
}

func requestedTTL(content *wire.Message) time.Duration {
	millis := content.Header.Fields()[wire.HeaderTTL].Uint()
	if millis == 0 {
		return Forever
	}
	// A TTL too long for the header is given by two properties.
	if millis == math.MaxUint32 {
		p := content.Properties.Fields()
		if from, to := p[wire.CreationTime].Time(), p[wire.AbsoluteExpiryTime].Time(); !from.IsZero() && to.After(from) {
			return to.Sub(from)
		}
	}
	return time.Duration(millis) * time.Millisecond
}

func (v *envelope) sessionID() (id string, ok bool) {
	group := v.content.Properties.Fields()[wire.GroupID]
	return group.Text(), group.IsText()
}

// partition is the key that a partitioned entity would place the message by.
func (v *envelope) partition() string {
	if id, ok := v.sessionID(); ok {
		return id
	}
	return v.content.Annotations.Get(partitionKey).Text()
}

// A Snapshot is a copy of a message. The public type Message documents it.
type Snapshot struct {
	SequenceNumber              int64
	ID, SessionID, Subject      string
	Properties                  map[string]any
	Body                        []byte
	DeliveryCount               int
	Locked, Deferred, Scheduled bool
}

func (m *Message) snapshot() Snapshot {
	p := m.content.Properties.Fields()
	s := Snapshot{
		SequenceNumber: m.sequence, ID: p[wire.MessageID].Text(), SessionID: p[wire.GroupID].Text(), Subject: p[wire.Subject].Text(),
		Properties: map[string]any{}, DeliveryCount: m.failures,
		Locked: m.locked(), Deferred: m.state == deferred, Scheduled: m.state == scheduled,
	}
	for key, value := range m.content.Application.Pairs() {
		s.Properties[key.Text()] = value.Scalar()
	}
	for _, data := range m.content.Sections(wire.SectionData) {
		s.Body = append(s.Body, data.Bytes()...)
	}
	return s
}

// Append appends m as a receiver sees it. The lock is shown only to its owner.
func (m *Message) Append(b []byte, owner bool) []byte {
	ns, out := m.queue.ns, m.content
	enqueued := ns.Reported(m.enqueued)

	header, properties := out.Header.Fields(), out.Properties.Fields()
	header[wire.HeaderDeliveryCount] = wire.Uint(uint32(m.failures))
	header[wire.HeaderTTL], properties[wire.AbsoluteExpiryTime] = nil, nil
	if m.ttl != Forever {
		header[wire.HeaderTTL] = wire.Uint(uint32(min(m.ttl.Milliseconds(), math.MaxUint32)))
		properties[wire.CreationTime], properties[wire.AbsoluteExpiryTime] = wire.Time(enqueued), wire.Time(enqueued.Add(m.ttl))
	}
	out.Header = wire.List(header[:wire.HeaderDeliveryCount+1]...)
	out.Properties = wire.List(properties[:wire.ReplyToGroupID+1]...)

	// What stays nil is left out, even if the sender set it.
	var token, lockedUntil, origin, state, source wire.Value
	if owner && m.locked() {
		token, lockedUntil = wire.UUID(m.token), wire.Time(ns.Reported(m.lockedUntil))
	}
	if m.hops > 0 || m.queue.Entity.Kind == KindSubscription {
		origin = wire.Long(m.origin)
	}
	if m.state != active {
		state = wire.Int(int32(m.state))
	}
	if m.source != "" {
		source = wire.String(m.source)
	}
	if token != nil || out.DeliveryAnnotations != nil {
		out.DeliveryAnnotations = out.DeliveryAnnotations.With(wire.Symbol("x-opt-lock-token"), token)
	}
	out.Annotations = out.Annotations.With(
		wire.Symbol("x-opt-sequence-number"), wire.Long(m.sequence),
		wire.Symbol("x-opt-enqueued-time"), wire.Time(enqueued),
		wire.Symbol("x-opt-locked-until"), lockedUntil,
		wire.Symbol("x-opt-enqueue-sequence-number"), origin,
		wire.Symbol("x-opt-message-state"), state,
		wire.Symbol("x-opt-deadletter-source"), source,
	)
	if m.raw {
		for key, value := range m.content.Annotations.Pairs() {
			out.Annotations = out.Annotations.With(key, value)
		}
	}
	return out.Append(b)
}
