package rabbitmq

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
)

// The client drops its connection on reading a header beyond these limits.
const (
	maxFieldDepth = 30
	maxElements   = 8192
)

// fromField gives a header's value with plain maps for tables.
func fromField(field any) any {
	switch field := field.(type) {
	case amqp.Table:
		m := make(map[string]any, len(field))
		for key, value := range field {
			m[key] = fromField(value)
		}
		return m
	case []any:
		list := make([]any, len(field))
		for i, value := range field {
			list[i] = fromField(value)
		}
		return list
	}
	return field
}

// toTable converts headers for the wire. A table has one value for a key, so the
// values of a repeated key become an array.
func toTable(headers handler.Headers) (amqp.Table, error) {
	if len(headers) == 0 {
		return nil, nil
	}
	values := make(map[string]any, len(headers))
	var repeated map[string][]any
	for _, h := range headers {
		first, seen := values[h.Key]
		if !seen {
			values[h.Key] = h.Value
			continue
		}
		if repeated == nil {
			repeated = make(map[string][]any)
		}
		if repeated[h.Key] == nil {
			repeated[h.Key] = []any{first}
		}
		repeated[h.Key] = append(repeated[h.Key], h.Value)
	}
	for key, all := range repeated {
		values[key] = all
	}
	return toFields(values, values, 0)
}

// toFields converts values into table, which may be the same map.
func toFields(table amqp.Table, values map[string]any, depth int) (amqp.Table, error) {
	if len(values) > maxElements {
		return nil, errTooComplex
	}
	for key, value := range values {
		field, err := toField(value, depth)
		if len(key) > maxShortString {
			err = fmt.Errorf("its name is longer than %d bytes", maxShortString)
		}
		if err != nil {
			return nil, fmt.Errorf("header %.60q: %w", key, err)
		}
		table[key] = field
	}
	return table, nil
}

var errTooComplex = fmt.Errorf("headers may nest %d deep, with %d elements in a table or array", maxFieldDepth, maxElements)

// toField keeps every type that AMQP has, and widens those that the client would
// cut short or refuse.
func toField(value any, depth int) (any, error) {
	if depth > maxFieldDepth {
		return nil, errTooComplex
	}
	switch v := value.(type) {
	case nil, bool, int8, int16, int32, int64, uint8, uint16, uint32, string, time.Time, amqp.Decimal:
		return value, nil
	case []byte:
		return slices.Clone(v), nil
	case amqp.Table:
		return toFields(make(amqp.Table, len(v)), v, depth+1)
	case map[string]any:
		return toFields(make(amqp.Table, len(v)), v, depth+1)
	}
	switch v := reflect.ValueOf(value); {
	case v.CanInt():
		return v.Int(), nil
	case v.CanUint() && v.Uint() <= math.MaxInt64:
		return int64(v.Uint()), nil
	case v.CanFloat() && (math.IsNaN(v.Float()) || math.IsInf(v.Float(), 0)):
		return nil, errors.New("RabbitMQ takes only finite numbers; send it as text")
	case v.Kind() == reflect.Float32:
		return float32(v.Float()), nil
	case v.Kind() == reflect.Float64:
		return v.Float(), nil
	case v.Kind() == reflect.String:
		return v.String(), nil
	case v.Kind() == reflect.Array && v.Type().Elem().Kind() == reflect.Uint8: // a UUID, say
		raw := make([]byte, v.Len())
		for i := range raw {
			raw[i] = byte(v.Index(i).Uint())
		}
		return raw, nil
	case v.Kind() == reflect.Slice:
		return toArray(v, depth+1)
	}
	return nil, fmt.Errorf("AMQP cannot hold this %T; send it as text", value)
}

func toArray(slice reflect.Value, depth int) ([]any, error) {
	if slice.Len() > maxElements {
		return nil, errTooComplex
	}
	array := make([]any, slice.Len())
	for i := range array {
		var err error
		if array[i], err = toField(slice.Index(i).Interface(), depth); err != nil {
			return nil, err
		}
	}
	return array, nil
}

// fieldSize is how many bytes a value takes on the wire, with its type tag.
func fieldSize(field any) int {
	const tag, length = 1, 4
	n := tag + length
	switch field := field.(type) {
	case nil:
		return tag
	case string:
		return n + len(field)
	case []byte:
		return n + len(field)
	case time.Time:
		return tag + 8
	case amqp.Decimal:
		return tag + 5
	case []any:
		for _, value := range field {
			n += fieldSize(value)
		}
		return n
	case amqp.Table:
		for key, value := range field {
			n += 1 + len(key) + fieldSize(value)
		}
		return n
	}
	return tag + int(reflect.TypeOf(field).Size())
}

// propertiesSize is at least the size of the one frame that all properties must fit.
func propertiesSize(p *amqp.Publishing) int {
	const fixed = 14 + 2 + 8 // the frame's own fields, mode and priority, timestamp
	n := fixed + fieldSize(p.Headers)
	for _, text := range shortStrings(p) {
		if text != "" {
			n += 1 + len(text)
		}
	}
	return n
}

func shortStrings(p *amqp.Publishing) [9]string {
	return [...]string{p.MessageId, p.Type, p.CorrelationId, p.ContentType, p.ContentEncoding, p.ReplyTo, p.Expiration, p.UserId, p.AppId}
}
