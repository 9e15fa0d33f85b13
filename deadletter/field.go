package deadletter

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A HeaderTyper is a [Queue] whose broker's client has types of its own for header
// values. An import restores those through encoding/json; on a queue that lacks such
// a type, the value becomes text.
type HeaderTyper interface {
	// HeaderTypes returns one value of each type.
	HeaderTypes() []any
}

// A field is a header, or an element of an array or table in one.
type field struct {
	Key blob `json:"key,omitempty"`
	// Type is empty for a string or null.
	Type  string          `json:"type,omitempty"`
	Value json.RawMessage `json:"value"`
}

const (
	typeBytes = "bytes"
	typeTime  = "time"
	typeArray = "array"
	typeTable = "table"
	// clientType starts the name of any type that is not one of the format's own.
	clientType = "go:"

	maxNesting = 100
)

func newField(key string, value any) field {
	f := field{Key: blob(key)}
	switch v := value.(type) {
	case nil:
	case string:
		f.Value = blob(v).encode()
	case []byte:
		f.Type = typeBytes
		if v != nil {
			f.Value = blob(v).encode()
		}
	case time.Time:
		f.Type, f.Value = typeTime, encodeAny(instant(v))
	case bool, int8, int16, int32, uint8, uint16, uint32:
		f.Type, f.Value = reflect.TypeOf(v).String(), fmt.Append(nil, v)
	case int, int64, uint, uint64, float32, float64:
		// These are quoted: many JSON tools round large numbers, and JSON has no NaN.
		f.Type, f.Value = reflect.TypeOf(v).String(), fmt.Appendf(nil, `"%v"`, v)
	case []any:
		elements := make([]field, len(v))
		for i, e := range v {
			elements[i] = newField("", e)
		}
		f.Type, f.Value = typeArray, encodeAny(elements)
	case map[string]any:
		elements := make([]field, 0, len(v))
		for _, k := range slices.Sorted(maps.Keys(v)) {
			elements = append(elements, newField(k, v[k]))
		}
		f.Type, f.Value = typeTable, encodeAny(elements)
	default:
		r, table := reflect.ValueOf(v), reflect.TypeFor[map[string]any]()
		if r.CanConvert(table) {
			return newField(key, r.Convert(table).Interface())
		}
		f.Type, f.Value = clientType+r.Type().String(), encodeAny(v)
	}
	return f
}

// encodeAny falls back on text, so that no header keeps a letter from being saved.
func encodeAny(v any) json.RawMessage {
	data, err := json.Marshal(v)
	if err != nil {
		return blob(fmt.Sprint(v)).encode()
	}
	return data
}

// headerTypes returns the types that a field can name, besides the constants above.
func headerTypes(q Queue) map[string]reflect.Type {
	types := map[string]reflect.Type{}
	for _, v := range []any{false, 0, int8(0), int16(0), int32(0), int64(0), uint(0), uint8(0), uint16(0), uint32(0), uint64(0), float32(0), 0.0} {
		types[reflect.TypeOf(v).String()] = reflect.TypeOf(v)
	}
	if typer, ok := q.(HeaderTyper); ok {
		for _, v := range typer.HeaderTypes() {
			types[clientType+reflect.TypeOf(v).String()] = reflect.TypeOf(v)
		}
	}
	return types
}

func (f *field) decode(types map[string]reflect.Type, depth int) (any, error) {
	if f.Value == nil {
		return nil, errors.New(`"value" is missing`)
	}
	if !strings.HasPrefix(f.Type, clientType) {
		f.Type = strings.ToLower(strings.TrimSpace(f.Type))
	}
	var b blob
	switch f.Type {
	case "", "string":
		if isNull(f.Value) {
			return nil, nil
		}
		if b.UnmarshalJSON(f.Value) != nil {
			return nil, errors.New(`the value is not a string; quote it, or give it a "type" such as "int64" or "bool"`)
		}
		return string(b), nil
	case typeBytes:
		if isNull(f.Value) {
			return []byte(nil), nil
		}
		err := b.UnmarshalJSON(f.Value)
		return append([]byte{}, b...), err
	case typeTime:
		var t instant
		err := t.UnmarshalText([]byte(strings.Trim(string(f.Value), `"`)))
		return time.Time(t), err
	case typeArray, typeTable:
		return f.decodeNested(types, depth)
	}
	t, known := types[f.Type]
	switch client := strings.HasPrefix(f.Type, clientType); {
	case client && known:
		v := reflect.New(t)
		if json.Unmarshal(f.Value, v.Interface()) != nil {
			return nil, fmt.Errorf("the value is not a valid %s", f.Type)
		}
		return v.Elem().Interface(), nil
	case client:
		if b.UnmarshalJSON(f.Value) != nil {
			b = blob(f.Value)
		}
		return string(b), nil
	case known:
		return parseScalar(t, strings.Trim(string(f.Value), `"`))
	}
	return nil, fmt.Errorf("the type %.40q is not one of string, bytes, bool, int8 to int64, uint8 to uint64, float32, float64, time, array and table", f.Type)
}

func (f *field) decodeNested(types map[string]reflect.Type, depth int) (any, error) {
	var elements []field
	if depth == maxNesting {
		return nil, fmt.Errorf("it is nested more than %d deep", maxNesting)
	}
	if decodeStrictly(f.Value, &elements) != nil {
		return nil, fmt.Errorf(`the value of the %s must be a list of {"key", "type", "value"} objects`, f.Type)
	}
	array, table := make([]any, len(elements)), map[string]any{}
	for i, e := range elements {
		value, err := e.decode(types, depth+1)
		if err != nil {
			return nil, err
		}
		array[i], table[string(e.Key)] = value, value
	}
	if f.Type == typeArray {
		return array, nil
	}
	return table, nil
}

func parseScalar(t reflect.Type, s string) (any, error) {
	var value any
	var err error
	switch zero := reflect.Zero(t); {
	case zero.CanInt():
		value, err = strconv.ParseInt(s, 10, t.Bits())
	case zero.CanUint():
		value, err = strconv.ParseUint(s, 10, t.Bits())
	case zero.CanFloat():
		value, err = strconv.ParseFloat(s, t.Bits())
	default:
		value, err = strconv.ParseBool(s)
	}
	if err != nil {
		return nil, fmt.Errorf("the value is not a valid %s", t)
	}
	return reflect.ValueOf(value).Convert(t).Interface(), nil
}
