package wire

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"time"
)

// Bool encodes a boolean.
func Bool(b bool) Value {
	if b {
		return Value{codeTrue}
	}
	return Value{codeFalse}
}

// Ubyte encodes a ubyte.
func Ubyte(n uint8) Value { return Value{codeUbyte, n} }

// Ushort encodes a ushort.
func Ushort(n uint16) Value { return Value{codeUshort, byte(n >> 8), byte(n)} }

// Uint encodes a uint.
func Uint(n uint32) Value { return fixed32(codeUint, n) }

// Int encodes an int.
func Int(n int32) Value { return fixed32(codeInt, uint32(n)) }

// Ulong encodes a ulong.
func Ulong(n uint64) Value { return fixed64(codeUlong, n) }

// Long encodes a long.
func Long(n int64) Value { return fixed64(codeLong, uint64(n)) }

// Time encodes a timestamp, to the millisecond.
func Time(t time.Time) Value { return fixed64(codeTimestamp, uint64(t.UnixMilli())) }

// UUID encodes a uuid.
func UUID(id [16]byte) Value { return append(Value{codeUUID}, id[:]...) }

// String encodes a string.
func String(s string) Value { return variable(codeString8, s) }

// Symbol encodes a symbol.
func Symbol(s string) Value { return variable(codeSymbol8, s) }

// Binary encodes a run of bytes.
func Binary(b []byte) Value { return variable(codeBinary8, b) }

func fixed32(code byte, n uint32) Value {
	return Value{code, byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)}
}

func fixed64(code byte, n uint64) Value {
	v := make(Value, 9)
	v[0] = code
	binary.BigEndian.PutUint64(v[1:], n)
	return v
}

func variable[T string | []byte](narrow byte, content T) Value {
	if len(content) > math.MaxUint8 {
		return append(fixed32(narrow|wide, uint32(len(content))), content...)
	}
	return append(append(make(Value, 0, 2+len(content)), narrow, byte(len(content))), content...)
}

// List encodes a list.
func List(items ...Value) Value { return appendCompound(nil, codeList8, items) }

// Map encodes a map from keys and values in turn.
func Map(pairs ...Value) Value { return appendCompound(nil, codeMap8, pairs) }

// Array encodes an array of values that have one type and are not described.
func Array(items ...Value) Value {
	code := byte(codeNull)
	var b []byte
	for _, item := range items {
		if code = item.code(); code >= codeBinary8 {
			code |= wide
			b = binary.BigEndian.AppendUint32(b, uint32(len(item.content())))
		}
		b = append(b, item.content()...)
	}
	v := binary.BigEndian.AppendUint32(fixed32(codeArray8|wide, uint32(5+len(b))), uint32(len(items)))
	return append(append(v, code), b...)
}

// Describe puts a descriptor on v.
func Describe(d Descriptor, v Value) Value { return appendValue(appendDescriptor(nil, d), v) }

// Composite encodes a described list.
func Composite(d Descriptor, fields ...Value) Value { return appendComposite(nil, d, fields) }

// With returns the map v with the given keys and values, in turn, set. A nil value
// removes its key.
func (v Value) With(pairs ...Value) Value {
	merged := make([]Value, 0, 32)
	for key, value := range v.Pairs() {
		if !hasKey(pairs, key) {
			merged = append(merged, key, value)
		}
	}
	for i := 0; i+1 < len(pairs); i += 2 {
		if pairs[i+1] != nil {
			merged = append(merged, pairs[i], pairs[i+1])
		}
	}
	return Map(merged...)
}

func hasKey(pairs []Value, key Value) bool {
	name := key.Bytes()
	for i := 0; i < len(pairs); i += 2 {
		if bytes.Equal(pairs[i].Bytes(), name) {
			return true
		}
	}
	return false
}

func appendValue(b []byte, v Value) []byte {
	if len(v) == 0 {
		return append(b, codeNull)
	}
	return append(b, v...)
}

func appendDescriptor(b []byte, d Descriptor) []byte {
	if d > math.MaxUint8 {
		return append(append(b, codeDescribed), Ulong(uint64(d))...)
	}
	return append(b, codeDescribed, codeSmallUlong, byte(d))
}

func appendComposite(b []byte, d Descriptor, fields []Value) []byte {
	for len(fields) > 0 && fields[len(fields)-1].IsNull() {
		fields = fields[:len(fields)-1]
	}
	return appendCompound(appendDescriptor(b, d), codeList8, fields)
}

func appendCompound(b []byte, narrow byte, items []Value) []byte {
	size := 0
	for _, item := range items {
		size += max(len(item), 1)
	}
	b = slices.Grow(b, 9+size)
	if size < math.MaxUint8 {
		b = append(b, narrow, byte(1+size), byte(len(items)))
	} else {
		b = append(b, fixed32(narrow|wide, uint32(4+size))...)
		b = binary.BigEndian.AppendUint32(b, uint32(len(items)))
	}
	for _, item := range items {
		b = appendValue(b, item)
	}
	return b
}
