package handler

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/url"
	"reflect"
)

// Reasons with which this package dead-letters a message.
const (
	ReasonMalformedBody = "MalformedBody"
	ReasonMissingValue  = "MissingValue"
	ReasonUnknownType   = "UnknownType"
)

// A Decoder turns a message's body into a T.
//
// Its error dead-letters the message as malformed, unless the error carries an
// outcome or comes from the network or the context: a schema registry that is
// down says nothing about the body.
type Decoder[T any] func(ctx context.Context, m *Message) (T, error)

// Decode calls fn with the decoded body. The envelope is at [MessageFrom].
//
// A message with no value never passes for a zero T and never reaches decode:
// a pointer T is nil, and for any other T the message is dead-lettered.
func Decode[T any](decode Decoder[T], fn func(context.Context, T) error) Handler {
	return Func(func(ctx context.Context, m *Message) error {
		v, err := decode.value(ctx, m)
		if err != nil {
			return err
		}
		return fn(withMessage(ctx, m), v)
	})
}

// JSON is [Decode] for a JSON body. It accepts a UTF-8 byte-order mark, and
// treats an empty body and null as no value.
func JSON[T any](fn func(context.Context, T) error) Handler {
	return Decode(decodeJSON[T], fn)
}

func decodeJSON[T any](_ context.Context, m *Message) (v T, err error) {
	body := bytes.TrimPrefix(m.Body, []byte("\ufeff"))
	if content := bytes.TrimSpace(body); len(content) == 0 || string(content) == "null" {
		return v, noValue[T]()
	}
	err = json.Unmarshal(body, &v)
	return v, err
}

func (decode Decoder[T]) value(ctx context.Context, m *Message) (T, error) {
	if m.Body == nil {
		return *new(T), noValue[T]()
	}
	v, err := decode(ctx, m)
	if err != nil && blamesBody(err) {
		err = Permanent(ReasonMalformedBody, &decodeError{reflect.TypeFor[T](), err})
	}
	return v, err
}

// noValue returns nil if a zero T can stand for a message with no value.
func noValue[T any]() error {
	if t := reflect.TypeFor[T](); t.Kind() != reflect.Pointer {
		return Permanent(ReasonMissingValue, fmt.Errorf("the message has no value; take a *%v to accept that", t))
	}
	return nil
}

func blamesBody(err error) bool {
	_, decided := errors.AsType[*outcomeError](err)
	return !decided && !fromNetwork(err) && !errors.Is(err, context.Canceled)
}

// fromNetwork takes in deadlines and errnos, but not an address that does not parse,
// although that is a net.Error too.
func fromNetwork(err error) bool {
	cause, ok := errors.AsType[net.Error](err)
	switch cause := cause.(type) {
	case *net.ParseError, *net.AddrError:
		return false
	case *url.Error:
		return cause.Op != "parse"
	}
	return ok
}

// A decodeError keeps the codec's text, which may quote the body, out of logs
// and spans. The dead letter's error chain has it.
type decodeError struct {
	target reflect.Type
	cause  error
}

func (e *decodeError) Error() string {
	if s, ok := errors.AsType[*json.SyntaxError](e.cause); ok {
		return fmt.Sprintf("the body is not valid JSON at byte %d", s.Offset)
	}
	if t, ok := errors.AsType[*json.UnmarshalTypeError](e.cause); ok && t.Field != "" {
		return fmt.Sprintf("the body does not decode as %v: field %s must be %v", e.target, t.Field, t.Type)
	}
	return fmt.Sprintf("the body does not decode as %v", e.target)
}

func (e *decodeError) Unwrap() error { return e.cause }
