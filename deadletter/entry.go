package deadletter

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

const formatVersion = 1

// An entry is one line of an export or a journal. docs/dead-letters.md describes it.
type entry struct {
	Version int    `json:"version"`
	Source  string `json:"source,omitempty"`
	Group   string `json:"group,omitempty"`

	ID            blob            `json:"id,omitempty"`
	Type          blob            `json:"type,omitempty"`
	Key           blob            `json:"key,omitempty"`
	CorrelationID blob            `json:"correlation_id,omitempty"`
	ContentType   blob            `json:"content_type,omitempty"`
	Body          json.RawMessage `json:"body"`
	Headers       []field         `json:"headers,omitempty"`
	Properties    map[string]blob `json:"properties,omitempty"`
	Redrives      uint32          `json:"redrives,omitempty"`
	EnqueuedAt    instant         `json:"enqueued_at,omitzero"`
	ExpiresAt     instant         `json:"expires_at,omitzero"`
	Origin        place           `json:"origin,omitzero"`

	Failure    failure  `json:"failure,omitzero"`
	Ref        blob     `json:"ref,omitempty"`
	Foreign    bool     `json:"foreign,omitempty"`
	Unsendable string   `json:"unsendable,omitempty"`
	Removed    *removal `json:"removed,omitempty"`
}

type place struct {
	Entity     blob  `json:"entity,omitempty"`
	RoutingKey blob  `json:"routing_key,omitempty"`
	Partition  int32 `json:"partition,omitempty"`
	// Offset is text, since many JSON tools round numbers past 2^53, as Service Bus has them.
	Offset *int64 `json:"offset,omitempty,string"`
}

type failure struct {
	Reason       string   `json:"reason,omitempty"`
	Error        string   `json:"error,omitempty"`
	Chain        []string `json:"chain,omitempty"`
	Stack        string   `json:"stack,omitempty"`
	Attempts     int      `json:"attempts,omitempty"`
	Consumer     string   `json:"consumer,omitempty"`
	Source       string   `json:"source,omitempty"`
	Group        string   `json:"group,omitempty"`
	Host         string   `json:"host,omitempty"`
	TraceID      string   `json:"trace_id,omitempty"`
	FirstFailure instant  `json:"first_failure,omitzero"`
	DeadAt       instant  `json:"dead_at,omitzero"`
}

type removal struct {
	Action string  `json:"action"`
	By     string  `json:"by"`
	At     instant `json:"at"`
	Why    string  `json:"why"`
}

func newEntry(l *Letter) *entry {
	m, r := &l.Message, &l.Record
	e := &entry{
		Version: formatVersion,
		ID:      blob(m.ID), Type: blob(m.Type), Key: blob(m.Key),
		CorrelationID: blob(m.CorrelationID), ContentType: blob(m.ContentType),
		Redrives: uint32(m.Redrives), EnqueuedAt: instant(m.EnqueuedAt), ExpiresAt: instant(m.ExpiresAt),
		Origin: place{Entity: blob(m.Origin.Entity), RoutingKey: blob(m.Origin.RoutingKey), Partition: m.Origin.Partition},
		Failure: failure{
			Reason: r.Reason, Error: r.Error, Chain: r.Chain, Stack: r.Stack, Attempts: r.Attempts,
			Consumer: r.Consumer, Source: r.Source, Group: r.Group, Host: r.Host, TraceID: r.TraceID,
			FirstFailure: instant(r.FirstFailure), DeadAt: instant(r.DeadAt),
		},
		Ref: blob(l.Ref), Foreign: l.Foreign, Unsendable: l.Unsendable,
		Properties: convertValues[blob](l.Properties),
	}
	if m.Origin.Offset != handler.NoOffset {
		e.Origin.Offset = &m.Origin.Offset
	}
	if m.Body != nil {
		e.Body = blob(m.Body).encode()
	}
	for _, h := range m.Headers {
		e.Headers = append(e.Headers, newField(h.Key, h.Value))
	}
	return e
}

// parseEntry reads a line strictly: a slip of the editor must not change a message unnoticed.
func parseEntry(data []byte) (*entry, error) {
	if !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return nil, errors.New("it is not UTF-8 text; save the file as UTF-8")
	}
	if data[0] != '{' || len(data) == 1 {
		return nil, errors.New("it is not a whole JSON object; each letter takes one line, as jq -c writes it")
	}
	var e entry
	err := decodeStrictly(data, &e)
	if e.Version != formatVersion && (err == nil || e.Version != 0) {
		return nil, fmt.Errorf(`"version" is %d or missing; this release reads version %d`, e.Version, formatVersion)
	}
	if err != nil {
		return nil, explainJSON(err)
	}
	return &e, nil
}

func decodeStrictly(data []byte, into any) error {
	d := json.NewDecoder(bytes.NewReader(data))
	d.DisallowUnknownFields()
	if err := d.Decode(into); err != nil {
		return err
	}
	if d.InputOffset() < int64(len(data)) {
		return fmt.Errorf("text follows the letter after byte %d; each letter takes one line, with no comma", d.InputOffset())
	}
	return nil
}

func explainJSON(err error) error {
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf(`%w at byte %d; inside a string, write a quote as \"`, err, syntax.Offset)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%q cannot be a JSON %.40s", wrong.Field, wrong.Value)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("it is cut short; if it ends the journal of a run that was killed, that letter was not removed, so delete the line")
	}
	return fmt.Errorf("%.200s", strings.TrimPrefix(err.Error(), "json: "))
}

func (e *entry) letter(types map[string]reflect.Type) (*Letter, error) {
	f := &e.Failure
	l := &Letter{
		Ref: string(e.Ref), Foreign: e.Foreign, Unsendable: e.Unsendable,
		Message: handler.Message{
			ID: string(e.ID), Type: string(e.Type), Key: string(e.Key),
			CorrelationID: string(e.CorrelationID), ContentType: string(e.ContentType),
			Redrives: int(e.Redrives), EnqueuedAt: time.Time(e.EnqueuedAt), ExpiresAt: time.Time(e.ExpiresAt),
			Origin: handler.Origin{
				Entity: string(e.Origin.Entity), RoutingKey: string(e.Origin.RoutingKey),
				Partition: e.Origin.Partition, Offset: handler.NoOffset,
			},
		},
		Record: Record{
			Reason: f.Reason, Error: f.Error, Chain: f.Chain, Stack: f.Stack, Attempts: f.Attempts,
			Consumer: f.Consumer, Source: f.Source, Group: f.Group, Host: f.Host, TraceID: f.TraceID,
			FirstFailure: time.Time(f.FirstFailure), DeadAt: time.Time(f.DeadAt),
		},
		Properties: convertValues[string](e.Properties),
	}
	if e.Origin.Offset != nil {
		l.Message.Origin.Offset = *e.Origin.Offset
	}
	if e.Body == nil {
		return nil, errors.New(`"body" is missing; write "" for an empty body, or null for none`)
	}
	if !isNull(e.Body) {
		var body blob
		if err := body.UnmarshalJSON(e.Body); err != nil {
			return nil, fmt.Errorf(`"body": %w`, err)
		}
		l.Message.Body = append([]byte{}, body...)
	}
	for _, h := range e.Headers {
		value, err := h.decode(types, 0)
		if err == nil && strings.HasPrefix(string(h.Key), stamp.Prefix) {
			err = fmt.Errorf("names that start with %q are reserved", stamp.Prefix)
		}
		if err != nil {
			return nil, fmt.Errorf("header %.60q: %w", string(h.Key), err)
		}
		l.Message.Headers = append(l.Message.Headers, handler.Header{Key: string(h.Key), Value: value})
	}
	return l, nil
}

func convertValues[To, From ~string](from map[string]From) map[string]To {
	if len(from) == 0 {
		return nil
	}
	to := make(map[string]To, len(from))
	for k, v := range from {
		to[k] = To(v)
	}
	return to
}
