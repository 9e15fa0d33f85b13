package tap

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/Azure/go-amqp"
)

// ErrUnconfirmed says that the broker may or may not have settled a delivery.
var ErrUnconfirmed = errors.New("the broker did not confirm the settlement")

// errReleased is the one answer that confirms a release and not a completion.
var errReleased = fmt.Errorf("%w: it released the message", ErrUnconfirmed)

// An Outcome is a way to settle a delivery.
type Outcome byte

const (
	// Accepted completes a message.
	Accepted Outcome = codeAccepted
	// Released gives it back, and costs no delivery.
	Released Outcome = codeReleased
)

// A Delivery is a message as its AMQP session knows it.
type Delivery struct {
	// Tag is the message's delivery tag, which holds its lock token.
	Tag     [16]byte
	id      uint32
	session *session
}

// A session is an AMQP session, until it or any of its links ends. Delivery ids
// start again in the next one, which may have the same channel.
type session struct {
	channel uint16            // ours
	waiting map[uint32]waiter // by delivery id; nil once it has ended
}

// A waiter is one delivery of a call to Settle.
type waiter struct {
	call  *call
	index int
}

type call struct {
	outcome Outcome
	results []error
	left    int
	done    chan struct{}
}

// Settle gives for each delivery nil if the broker confirmed the outcome, the *amqp.Error
// with which it refused, or [ErrUnconfirmed]. It stops waiting once a whole period of
// patience brings no answer. It sends the SDK's own frames, one for each delivery, without
// the goroutine and the hand-overs that the SDK spends on each.
func (c *Conn) Settle(ctx context.Context, outcome Outcome, deliveries []Delivery, patience time.Duration) []error {
	k := &call{outcome: outcome, results: make([]error, len(deliveries)), done: make(chan struct{})}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, d := range deliveries {
		k.results[i] = ErrUnconfirmed
		if s := d.session; s != nil && s.waiting != nil && s.waiting[d.id].call == nil && c.err == nil && ctx.Err() == nil {
			s.waiting[d.id] = waiter{k, i}
			k.left++
			c.unsent = appendDisposition(c.unsent, s.channel, d.id, outcome)
		}
	}
	c.changed.Broadcast()

	for before := 0; k.left > 0 && k.left != before && ctx.Err() == nil; {
		before = k.left
		c.mu.Unlock()
		timer := time.NewTimer(patience)
		select {
		case <-k.done:
		case <-timer.C:
		case <-ctx.Done():
		}
		timer.Stop()
		c.mu.Lock()
	}
	for i := 0; k.left > 0; i++ {
		if d := deliveries[i]; d.session != nil && d.session.waiting[d.id].call == k {
			d.session.answer(d.id, ErrUnconfirmed)
		}
	}
	return k.results
}

// appendDisposition adds one that is unsettled, so that the broker must answer it.
func appendDisposition(b []byte, channel uint16, id uint32, outcome Outcome) []byte {
	fields := append(make([]byte, 0, 12), typeTrue)
	switch {
	case id == 0:
		fields = append(fields, typeUint0)
	case id <= math.MaxUint8:
		fields = append(fields, typeSmallUint, byte(id))
	default:
		fields = binary.BigEndian.AppendUint32(append(fields, typeUint), id)
	}
	fields = append(fields, typeNull, typeNull, typeDescribed, typeSmallUlong, byte(outcome), typeList0)

	start := len(b)
	b = binary.BigEndian.AppendUint16(append(b, 0, 0, 0, 0, frameHeader/4, 0), channel)
	b = appendSection(b, codeDisposition, typeList32, 5, fields)
	binary.BigEndian.PutUint32(b[start:], uint32(len(b)-start))
	return b
}

// track follows a frame of the broker's that may bear on a call to Settle.
func (c *Conn) track(channel uint16, code uint64, list []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch s := c.sessions[channel]; {
	case code == codeBegin:
		s.end()
		c.sessions[channel] = &session{channel: uint16(number(field(list, 0))), waiting: map[uint32]waiter{}}
	case code == codeDetach, code == codeEnd:
		s.end()
		delete(c.sessions, channel)
	case code == codeDisposition && s != nil:
		s.disposed(list)
	}
}

func (s *session) disposed(list []byte) {
	var f [5][]byte
	fields(list, f[:])
	fromReceiver, first, settled := isTrue(f[0]), uint32(number(f[1])), isTrue(f[3])
	var result error
	switch code, outcome := described(f[4]); {
	case fromReceiver, outcome == nil && !settled:
		return
	case code == codeAccepted:
	case code == codeReleased:
		result = errReleased
	case code == codeRejected && errorIn(field(outcome, 0)) != nil:
		result = errorIn(field(outcome, 0))
	default: // also one that is settled with no outcome, which says only that the broker has forgotten it
		result = ErrUnconfirmed
	}

	if len(f[2]) == 0 || f[2][0] == typeNull {
		s.answer(first, result)
		return
	}
	span := uint32(number(f[2])) - first // ids wrap
	if int64(span) < int64(len(s.waiting)) {
		for i := range span + 1 {
			s.answer(first+i, result)
		}
		return
	}
	for id := range s.waiting {
		if id-first <= span && span <= math.MaxInt32 {
			s.answer(id, result)
		}
	}
}

func (s *session) answer(id uint32, result error) {
	w, ok := s.waiting[id]
	if !ok {
		return
	}
	delete(s.waiting, id)
	if errors.Is(result, errReleased) && w.call.outcome == Released {
		result = nil
	}
	w.call.results[w.index] = result
	if w.call.left--; w.call.left == 0 {
		close(w.call.done)
	}
}

func (s *session) end() {
	if s == nil {
		return
	}
	for id := range s.waiting {
		s.answer(id, ErrUnconfirmed)
	}
	s.waiting = nil
}

// errorIn returns nil if v is not an AMQP error.
func errorIn(v []byte) *amqp.Error {
	_, cause := described(v)
	if cause == nil {
		return nil
	}
	return &amqp.Error{Condition: amqp.ErrCond(text(field(cause, 0))), Description: string(text(field(cause, 1)))}
}
