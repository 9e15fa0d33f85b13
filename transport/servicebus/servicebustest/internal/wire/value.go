// Package wire reads and writes AMQP 1.0 values, frames and messages.
//
// Values stay in their encoded form and are read in place, so whatever a client
// sends, including types that Go has no use for, is passed on unchanged.
package wire

import (
	"errors"
	"iter"
	"math"
	"time"
)

// Format codes, from section 1.6 of the AMQP 1.0 specification.
const (
	codeDescribed  = 0x00
	codeNull       = 0x40
	codeTrue       = 0x41
	codeFalse      = 0x42
	codeUint0      = 0x43
	codeUlong0     = 0x44
	codeList0      = 0x45
	codeUbyte      = 0x50
	codeByte       = 0x51
	codeSmallUint  = 0x52
	codeSmallUlong = 0x53
	codeSmallInt   = 0x54
	codeSmallLong  = 0x55
	codeBool       = 0x56
	codeUshort     = 0x60
	codeShort      = 0x61
	codeUint       = 0x70
	codeInt        = 0x71
	codeFloat      = 0x72
	codeUlong      = 0x80
	codeLong       = 0x81
	codeDouble     = 0x82
	codeTimestamp  = 0x83
	codeUUID       = 0x98
	codeBinary8    = 0xa0
	codeString8    = 0xa1
	codeSymbol8    = 0xa3
	codeList8      = 0xc0
	codeMap8       = 0xc1
	codeArray8     = 0xe0

	// wide, added to a code ending in 8, gives the form with 32-bit sizes.
	wide = 0x10
)

const maxDepth = 32

// ErrMalformed reports bytes that are not valid AMQP.
var ErrMalformed = errors.New("malformed AMQP encoding")

// A Value is one encoded AMQP value. The nil Value is null. Its methods accept any
// bytes, and return zero for a value of another type.
type Value []byte

// Split checks the first value in b, to its full depth, and returns it with the rest.
func Split(b []byte) (v Value, rest []byte, err error) {
	n := length(b)
	if n < 0 || !Value(b[:n]).valid(maxDepth) {
		return nil, nil, ErrMalformed
	}
	return Value(b[:n:n]), b[n:], nil
}

// length returns the size of the first value in b, or -1 if it is cut short.
func length(b []byte) int {
	at := 0
	for wanted := 1; wanted > 0; wanted-- {
		if at >= len(b) {
			return -1
		}
		code := b[at]
		at++
		if code == codeDescribed {
			wanted += 2
			continue
		}
		n := contentLength(code, b[at:])
		if n < 0 {
			return -1
		}
		at += n
	}
	return at
}

// contentLength returns how much of b belongs to a value whose code came before it.
func contentLength(code byte, b []byte) int {
	var n uint64
	switch class := code >> 4; {
	case class < 4:
		return -1
	case class == 4:
	case class <= 9:
		n = 1 << (class - 5)
	default:
		w := sizeWidth(code)
		if len(b) < w {
			return -1
		}
		n = uint64(w) + bigEndian(b[:w])
	}
	if n > uint64(len(b)) {
		return -1
	}
	return int(n)
}

func sizeWidth(code byte) int {
	if code&wide != 0 {
		return 4
	}
	return 1
}

func bigEndian(b []byte) (n uint64) {
	for _, c := range b {
		n = n<<8 | uint64(c)
	}
	return n
}

func (v Value) valid(depth int) bool {
	switch {
	case depth == 0:
		return false
	case v.code() == codeDescribed:
		n := 1 + length(v[1:])
		return v[1:n].valid(depth-1) && v[n:].valid(depth-1)
	case v.code() < codeList8:
		return true
	}
	ok := true
	return v.walk(func(item Value) bool {
		ok = item.valid(depth - 1)
		return ok
	}) && ok
}

func (v Value) code() byte {
	if len(v) == 0 {
		return codeNull
	}
	return v[0]
}

// is reports whether v has the narrow or the wide form of a variable-size type.
func (v Value) is(narrow byte) bool { return v.code()&^wide == narrow }

// content returns what follows the code and the size.
func (v Value) content() []byte {
	if len(v) == 0 || contentLength(v[0], v[1:]) != len(v)-1 {
		return nil
	}
	if v[0] >= codeBinary8 {
		return v[1+sizeWidth(v[0]):]
	}
	return v[1:]
}

// IsNull reports whether v is null or absent.
func (v Value) IsNull() bool { return v.code() == codeNull }

// IsText reports whether v is a string or a symbol.
func (v Value) IsText() bool { return v.is(codeString8) || v.is(codeSymbol8) }

// IsBinary reports whether v is a run of bytes.
func (v Value) IsBinary() bool { return v.is(codeBinary8) }

// IsCompound reports whether v is a list, a map or an array.
func (v Value) IsCompound() bool { return v.code() == codeList0 || v.code() >= codeList8 }

// Bool reads a boolean.
func (v Value) Bool() bool {
	return v.code() == codeTrue || v.code() == codeBool && bigEndian(v.content()) != 0
}

// Int reads an integer of any width, signed or not.
func (v Value) Int() int64 {
	n, _ := v.integer()
	return n
}

func (v Value) integer() (int64, bool) {
	switch v.code() {
	case codeUint0, codeUlong0, codeUbyte, codeSmallUint, codeSmallUlong, codeUshort, codeUint, codeUlong:
		return int64(bigEndian(v.content())), true
	case codeByte, codeSmallInt, codeSmallLong, codeShort, codeInt, codeLong:
		b := v.content()
		spare := 64 - 8*len(b)
		return int64(bigEndian(b)<<spare) >> spare, true
	}
	return 0, false
}

// Uint reads an unsigned integer of up to 32 bits.
func (v Value) Uint() uint32 { return uint32(v.Int()) }

// Bytes reads a binary, a string or a symbol without copying it.
func (v Value) Bytes() []byte {
	if v.IsBinary() || v.IsText() {
		return v.content()
	}
	return nil
}

// Text reads a string or a symbol.
func (v Value) Text() string { return string(v.Bytes()) }

// Time reads a timestamp.
func (v Value) Time() time.Time {
	if v.code() != codeTimestamp {
		return time.Time{}
	}
	return time.UnixMilli(int64(bigEndian(v.content())))
}

// UUID reads a uuid.
func (v Value) UUID() (id [16]byte) {
	if v.code() == codeUUID {
		copy(id[:], v.content())
	}
	return id
}

// Scalar reads a property value as a bool, int64, float64, string or time.Time.
// It returns nil for any other type.
func (v Value) Scalar() any {
	if n, ok := v.integer(); ok {
		return n
	}
	if v.IsText() {
		return v.Text()
	}
	switch v.code() {
	case codeTrue, codeFalse, codeBool:
		return v.Bool()
	case codeFloat:
		return float64(math.Float32frombits(uint32(bigEndian(v.content()))))
	case codeDouble:
		return math.Float64frombits(bigEndian(v.content()))
	case codeTimestamp:
		return v.Time()
	}
	return nil
}

// Described returns the numeric descriptor of v and the value that it describes.
// A value without a descriptor is returned as it is, with 0.
func (v Value) Described() (Descriptor, Value) {
	if v.code() != codeDescribed {
		return 0, v
	}
	n := 1 + length(v[1:])
	if n == 0 {
		return 0, nil
	}
	return Descriptor(v[1:n].Int()), v[n:]
}

// Items yields the elements of a list or an array, or the keys and values of a map in turn.
func (v Value) Items() iter.Seq[Value] {
	return func(yield func(Value) bool) { v.walk(yield) }
}

// walk yields each element and reports whether they fill v exactly.
func (v Value) walk(yield func(Value) bool) bool {
	array := v.is(codeArray8)
	if !array && !v.is(codeList8) && !v.is(codeMap8) {
		return false
	}
	b, w := v.content(), sizeWidth(v[0])
	if len(b) < w {
		return false
	}
	count, b := bigEndian(b[:w]), b[w:]
	if array {
		return walkArray(count, b, yield)
	}
	for range count {
		n := length(b)
		if n < 0 || !yield(Value(b[:n:n])) {
			return false
		}
		b = b[n:]
	}
	return len(b) == 0 && (count%2 == 0 || v.is(codeList8))
}

// walkArray gives each element a copy of the format code that they share. Their
// shared descriptor, if any, is left off.
func walkArray(count uint64, b []byte, yield func(Value) bool) bool {
	if len(b) > 0 && b[0] == codeDescribed {
		n := length(b[1:])
		if n < 0 {
			return false
		}
		b = b[1+n:]
	}
	if len(b) == 0 {
		return count == 0
	}
	// Elements can take no space at all, so the size alone does not bound the work.
	if count > uint64(max(len(b), math.MaxUint8)) {
		return false
	}
	code, b := b[0], b[1:]
	for range count {
		n := contentLength(code, b)
		if n < 0 || !yield(append(Value{code}, b[:n]...)) {
			return false
		}
		b = b[n:]
	}
	return len(b) == 0
}

// Fields holds the fields of a composite type by position. Absent ones are null.
type Fields [14]Value

// Fields reads a list, described or not.
func (v Value) Fields() (f Fields) {
	_, list := v.Described()
	i := 0
	list.walk(func(item Value) bool {
		f[i] = item
		i++
		return i < len(f)
	})
	return f
}

// Pairs yields the entries of a map.
func (v Value) Pairs() iter.Seq2[Value, Value] {
	return func(yield func(key, value Value) bool) {
		var key Value
		v.walk(func(item Value) bool {
			if key == nil {
				key = item
				return true
			}
			more := yield(key, item)
			key = nil
			return more
		})
	}
}

// Get returns the entry of a map whose key is the given string or symbol, or nil.
func (v Value) Get(key string) Value {
	for k, value := range v.Pairs() {
		if string(k.Bytes()) == key {
			return value
		}
	}
	return nil
}
