package tap

import (
	"encoding/binary"
	"iter"
)

// Descriptors and type constructors of AMQP 1.0.
const (
	codeOpen        = 0x10
	codeBegin       = 0x11
	codeFlow        = 0x13
	codeTransfer    = 0x14
	codeDisposition = 0x15
	codeDetach      = 0x16
	codeEnd         = 0x17
	codeClose       = 0x18
	codeAccepted    = 0x24
	codeRejected    = 0x25
	codeReleased    = 0x26
	codeModified    = 0x27

	codeDeliveryAnnotations   = 0x71
	codeAnnotations           = 0x72
	codeApplicationProperties = 0x74
	codeSequence              = 0x76
	codeValue                 = 0x77
	codeFooter                = 0x78

	typeDescribed  = 0x00
	typeNull       = 0x40
	typeTrue       = 0x41
	typeUint0      = 0x43
	typeList0      = 0x45
	typeSmallUint  = 0x52
	typeSmallUlong = 0x53
	typeSmallInt   = 0x54
	typeSmallLong  = 0x55
	typeBool       = 0x56
	typeUint       = 0x70
	typeInt        = 0x71
	typeChar       = 0x73
	typeDecimal32  = 0x74
	typeLong       = 0x81
	typeTimestamp  = 0x83
	typeDecimal64  = 0x84
	typeDecimal128 = 0x94
	typeUUID       = 0x98
	typeBinary8    = 0xa0
	typeString8    = 0xa1
	typeSymbol8    = 0xa3
	typeBinary32   = 0xb0
	typeString32   = 0xb1
	typeSymbol32   = 0xb3
	typeList8      = 0xc0
	typeList32     = 0xd0
	typeMap32      = 0xd1
)

// split cuts the first encoded value off b. The value is nil if b does not hold a whole one.
func split(b []byte) (value, rest []byte) {
	end := 0
	for wanted := 1; wanted > 0; wanted-- {
		if end >= len(b) {
			return nil, b
		}
		constructor := b[end]
		end++
		// The high four bits give the width, or the width of the size.
		switch class := constructor >> 4; {
		case constructor == typeDescribed:
			wanted += 2
		case class < 0x4:
			return nil, b
		case class == 0x4:
		case class <= 0x9:
			end += 1 << (class - 0x5)
		case class%2 == 0 && end < len(b):
			end += 1 + int(b[end])
		case class%2 == 1 && end+4 <= len(b):
			end += 4 + int(min(binary.BigEndian.Uint32(b[end:]), uint32(len(b))))
		default:
			return nil, b
		}
	}
	if end > len(b) {
		return nil, b
	}
	return b[:end], b[end:]
}

// content returns what a list or map holds.
func content(v []byte) []byte {
	switch {
	case len(v) >= 3 && v[0]>>4 == typeList8>>4:
		return v[3:]
	case len(v) >= 9 && v[0]>>4 == typeList32>>4:
		return v[9:]
	}
	return nil
}

// field returns an element of a list, or nil.
func field(list []byte, index int) (value []byte) {
	rest := content(list)
	for range index + 1 {
		value, rest = split(rest)
	}
	return value
}

// fields fills into with the first elements of a list, and nil for those that it lacks.
func fields(list []byte, into [][]byte) {
	rest := content(list)
	for i := range into {
		into[i], rest = split(rest)
	}
}

// entries yields the keys and values of a map.
func entries(m []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		for rest := content(m); ; {
			var key, value []byte
			key, rest = split(rest)
			if value, rest = split(rest); value == nil || !yield(key, value) {
				return
			}
		}
	}
}

// described takes a described value apart. The value is nil if v is not one.
func described(v []byte) (code uint64, value []byte) {
	if len(v) == 0 || v[0] != typeDescribed {
		return 0, nil
	}
	descriptor, value := split(v[1:])
	return number(descriptor), value
}

// performative takes an AMQP frame apart. The code is 0 for any other frame.
func performative(frame []byte) (code uint64, list, payload []byte) {
	if len(frame) <= frameHeader || frame[5] != 0 || frame[4] < 2 || 4*int(frame[4]) > len(frame) {
		return 0, nil, nil
	}
	body, payload := split(frame[4*int(frame[4]):])
	code, list = described(body)
	return code, list, payload
}

// number reads an unsigned integer of any width.
func number(v []byte) (n uint64) {
	if len(v) == 0 || v[0] > typeLong {
		return 0
	}
	for _, b := range v[1:] {
		n = n<<8 | uint64(b)
	}
	return n
}

func isTrue(v []byte) bool {
	return len(v) > 0 && (v[0] == typeTrue || v[0] == typeBool && v[1] != 0)
}

// text returns the bytes of a string or symbol, and nil for any other value.
func text(v []byte) []byte {
	switch {
	case len(v) == 0:
	case v[0] == typeString8 || v[0] == typeSymbol8:
		return v[2:]
	case v[0] == typeString32 || v[0] == typeSymbol32:
		return v[5:]
	}
	return nil
}

// octets returns the bytes of a binary value, and nil for any other.
func octets(v []byte) []byte {
	switch {
	case len(v) == 0:
	case v[0] == typeBinary8:
		return v[2:]
	case v[0] == typeBinary32:
		return v[5:]
	}
	return nil
}

func appendSized(b []byte, constructor byte, data []byte) []byte {
	return append(binary.BigEndian.AppendUint32(append(b, constructor), uint32(len(data))), data...)
}

// appendSection adds a section that holds a list or map of count encoded values.
func appendSection(b []byte, code, constructor byte, count int, values []byte) []byte {
	b = binary.BigEndian.AppendUint32(append(b, typeDescribed, typeSmallUlong, code, constructor), uint32(4+len(values)))
	return append(binary.BigEndian.AppendUint32(b, uint32(count)), values...)
}
