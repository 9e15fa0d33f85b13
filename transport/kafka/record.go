package kafka

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

// Headers that stand for the fields that a Kafka record lacks.
const (
	headerID            = "message-id"
	headerType          = "type"
	headerCorrelationID = "correlation-id"
	headerContentType   = "content-type"

	cloudEventID   = "ce_id"
	cloudEventType = "ce_type"
)

// An envelope holds the values of those headers.
type envelope struct{ id, kind, correlationID, contentType []byte }

func envelopeOf(headers []kgo.RecordHeader) envelope {
	var e envelope
	var eventID, eventType []byte
	for _, h := range headers {
		switch h.Key {
		case headerID:
			e.id = h.Value
		case headerType:
			e.kind = h.Value
		case headerCorrelationID:
			e.correlationID = h.Value
		case headerContentType:
			e.contentType = h.Value
		case cloudEventID:
			eventID = h.Value
		case cloudEventType:
			eventType = h.Value
		}
	}
	if len(e.id) == 0 {
		e.id = eventID
	}
	if len(e.kind) == 0 {
		e.kind = eventType
	}
	return e
}

// contentSize is how many bytes of content a record holds.
func contentSize(r *kgo.Record) int {
	n := len(r.Key) + len(r.Value)
	for _, h := range r.Headers {
		n += len(h.Key) + len(h.Value)
	}
	return n
}

// A slab holds the content of a few messages. A record points into the whole
// response that it was fetched in, so most messages must not; see [lender].
// Text is kept apart from bodies because ids and keys tend to be kept longest.
type slab struct {
	data    []byte
	text    strings.Builder
	headers handler.Headers
}

func (s *slab) reserve(records ...*kgo.Record) {
	const usualText = 48
	var data, text, headers int
	for _, r := range records {
		data += len(r.Value)
		text += len(r.Key) + usualText
		headers += len(r.Headers)
		for _, h := range r.Headers {
			data += len(h.Value)
		}
	}
	s.data, s.headers = make([]byte, 0, data), make(handler.Headers, 0, headers)
	s.text.Reset()
	s.text.Grow(text)
}

func (s *slab) bytes(b []byte) []byte {
	if b == nil {
		return nil
	}
	start := len(s.data)
	s.data = append(s.data, b...)
	return slices.Clip(s.data[start:])
}

func (s *slab) bytesOf(text string) []byte {
	start := len(s.data)
	s.data = append(s.data, text...)
	return slices.Clip(s.data[start:])
}

func (s *slab) string(b []byte) string {
	if len(b) == 0 {
		return ""
	}
	start := s.text.Len()
	s.text.Write(b)
	return s.text.String()[start:]
}

// fill sets m from r, and points r's value and headers at the same copies.
func (s *slab) fill(m *handler.Message, t *topic, r *kgo.Record) {
	e := envelopeOf(r.Headers)
	if len(e.id) == 0 {
		var buffer [64]byte
		m.ID = s.string(appendPosition(buffer[:0], t, r))
	} else {
		m.ID = s.string(e.id)
	}
	m.Key, m.Type = s.string(r.Key), s.string(e.kind)
	m.CorrelationID, m.ContentType = s.string(e.correlationID), s.string(e.contentType)
	r.Value = s.bytes(r.Value)
	m.Body = r.Value
	if len(r.Headers) > 0 {
		start := len(s.headers)
		for i := range r.Headers {
			h := &r.Headers[i]
			var value any
			if h.Value != nil {
				h.Value = s.bytes(h.Value)
				value = h.Value
			}
			s.headers = append(s.headers, handler.Header{Key: h.Key, Value: value})
		}
		m.Headers = slices.Clip(s.headers[start:])
	}
	m.Origin = handler.Origin{Entity: t.name, Partition: r.Partition, Offset: r.Offset}
	if r.Timestamp.Unix() > 0 {
		m.EnqueuedAt = r.Timestamp
	}
}

func messageOf(t *topic, r *kgo.Record) handler.Message {
	var s slab
	var m handler.Message
	s.reserve(r)
	s.fill(&m, t, r)
	return m
}

// appendPosition makes an id that no record of a topic created anew will have.
func appendPosition(b []byte, t *topic, r *kgo.Record) []byte {
	b = append(append(b, t.identity...), ':')
	b = append(strconv.AppendInt(b, int64(r.Partition), 10), ':')
	b = strconv.AppendInt(b, r.Offset, 10)
	if !t.hasID() {
		b = strconv.AppendInt(append(b, ':'), r.Timestamp.UnixMilli(), 10)
	}
	return b
}

// newRecord shares nothing with m, since the client may hold a record after its sender gave up.
func newRecord(m *handler.Message) (*kgo.Record, error) {
	s := slab{data: make([]byte, 0, len(m.Body)+len(m.Key)+len(m.ID)+len(m.Type)+len(m.CorrelationID)+len(m.ContentType)+textSize(m.Headers))}
	r := &kgo.Record{Value: s.bytes(m.Body), Headers: make([]kgo.RecordHeader, 0, len(m.Headers)+2)}
	if m.Key != "" {
		r.Key = s.bytesOf(m.Key)
	}
	var err error
	if r.Headers, err = s.appendHeaders(r.Headers, m.Headers); err != nil {
		return nil, err
	}
	e := envelopeOf(r.Headers)
	set := func(key, value string, has []byte) {
		if value != "" && value != string(has) {
			r.Headers = slices.DeleteFunc(r.Headers, func(h kgo.RecordHeader) bool { return h.Key == key })
			r.Headers = append(r.Headers, kgo.RecordHeader{Key: key, Value: s.bytesOf(value)})
		}
	}
	if stamp.Text(m.Headers, stamp.ID) != m.ID {
		set(headerID, m.ID, e.id)
	}
	set(headerType, m.Type, e.kind)
	set(headerCorrelationID, m.CorrelationID, e.correlationID)
	set(headerContentType, m.ContentType, e.contentType)
	return r, nil
}

// textSize is how many bytes the values hold that are text or bytes already.
func textSize(headers handler.Headers) (n int) {
	for _, h := range headers {
		switch v := h.Value.(type) {
		case []byte:
			n += len(v)
		case string:
			n += len(v)
		}
	}
	return n
}

func appendHeaders(to []kgo.RecordHeader, headers handler.Headers) ([]kgo.RecordHeader, error) {
	s := slab{data: make([]byte, 0, textSize(headers))}
	return s.appendHeaders(to, headers)
}

func (s *slab) appendHeaders(to []kgo.RecordHeader, headers handler.Headers) ([]kgo.RecordHeader, error) {
	for _, h := range headers {
		value, err := s.headerBytes(h.Value)
		if err != nil {
			return nil, fmt.Errorf("header %.60q has a %T, which cannot be written as text; give it as []byte", h.Key, h.Value)
		}
		to = append(to, kgo.RecordHeader{Key: h.Key, Value: value})
	}
	return to, nil
}

func (s *slab) headerBytes(value any) ([]byte, error) {
	switch v := value.(type) {
	case nil:
		return nil, nil
	case []byte:
		return s.bytes(v), nil
	case string:
		return s.bytesOf(v), nil
	case time.Time:
		return []byte(v.Format(time.RFC3339Nano)), nil
	case float32, float64:
		return fmt.Append(nil, v), nil
	}
	return json.Marshal(value)
}

func isStamp(h kgo.RecordHeader) bool { return strings.HasPrefix(h.Key, stamp.Prefix) }

// stampOf returns the state in a record's settle-* headers.
func stampOf(r *kgo.Record) stamp.State {
	var buffer [4]handler.Header
	headers := buffer[:0]
	for _, h := range r.Headers {
		switch h.Key {
		case stamp.Version, stamp.Source, stamp.Group, stamp.Due:
			headers = append(headers, handler.Header{Key: h.Key, Value: h.Value})
		}
	}
	state, _ := stamp.Read(headers)
	return state
}

// An original is what a copy needs of the record that it follows.
type original struct {
	key     string
	keyed   bool // an empty key is not the same as none
	value   []byte
	headers []kgo.RecordHeader
}

// copy returns the original with its settle-* headers replaced by the added ones.
func (o *original) copy(added handler.Headers) (*kgo.Record, error) {
	r := &kgo.Record{Value: o.value, Headers: make([]kgo.RecordHeader, 0, len(o.headers)+len(added))}
	if o.keyed {
		r.Key = []byte(o.key)
	}
	for _, h := range o.headers {
		if !isStamp(h) {
			r.Headers = append(r.Headers, h)
		}
	}
	var err error
	r.Headers, err = appendHeaders(r.Headers, added)
	return r, err
}

// earliest returns the earlier time, where the zero time means never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || b.IsZero() {
		return cmp.Or(a, b)
	}
	if b.Before(a) {
		return b
	}
	return a
}
