package handler

import (
	"iter"
	"math"
	"reflect"
	"slices"
	"strconv"
)

// A Header is one key and value.
//
// The value keeps the type that it had on the broker: nil, a bool, a sized
// integer or float, string, []byte, time.Time, []any, map[string]any, or a type
// of the broker's client. Kafka has only []byte.
type Header struct {
	Key   string
	Value any
}

// Headers is a list in which keys are case-sensitive and may repeat. No method
// changes the receiver.
type Headers []Header

// Get returns the last value of key.
func (h Headers) Get(key string) (any, bool) {
	for _, e := range slices.Backward(h) {
		if e.Key == key {
			return e.Value, true
		}
	}
	return nil, false
}

// Text returns the last value of key if it is a string or bytes, and otherwise "".
func (h Headers) Text(key string) string {
	v, _ := h.Get(key)
	switch v := v.(type) {
	case string:
		return v
	case []byte:
		return string(v)
	}
	return ""
}

// Int returns the last value of key if it is an integer of any width, or decimal text.
func (h Headers) Int(key string) (int64, bool) {
	v, _ := h.Get(key)
	switch r := reflect.ValueOf(v); {
	case r.CanInt():
		return r.Int(), true
	case r.CanUint() && r.Uint() <= math.MaxInt64:
		return int64(r.Uint()), true
	}
	n, err := strconv.ParseInt(h.Text(key), 10, 64)
	if err != nil {
		return 0, false
	}
	return n, true
}

// Values yields every value of key, in order.
func (h Headers) Values(key string) iter.Seq[any] {
	return func(yield func(any) bool) {
		for _, e := range h {
			if e.Key == key && !yield(e.Value) {
				return
			}
		}
	}
}

// With returns a copy in which key has only the given value.
func (h Headers) With(key string, value any) Headers {
	return append(h.Without(key), Header{key, value})
}

// Without returns a copy that lacks key.
func (h Headers) Without(key string) Headers {
	return slices.DeleteFunc(slices.Clone(h), func(e Header) bool { return e.Key == key })
}

// Size is about how many bytes the keys and values hold.
func (h Headers) Size() int {
	n := 0
	for _, e := range h {
		n += len(e.Key) + valueSize(e.Value)
	}
	return n
}

func valueSize(v any) int {
	n := 8
	switch v := v.(type) {
	case string:
		n += len(v)
	case []byte:
		n += len(v)
	case []any:
		for _, e := range v {
			n += valueSize(e)
		}
	case map[string]any:
		for k, e := range v {
			n += len(k) + valueSize(e)
		}
	}
	return n
}
