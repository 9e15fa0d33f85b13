package wire

import (
	"encoding/binary"
	"fmt"
)

// A Descriptor names a described type.
type Descriptor uint64

// The frame bodies and the types inside them.
const (
	Open        Descriptor = 0x10
	Begin       Descriptor = 0x11
	Attach      Descriptor = 0x12
	Flow        Descriptor = 0x13
	Transfer    Descriptor = 0x14
	Disposition Descriptor = 0x15
	Detach      Descriptor = 0x16
	End         Descriptor = 0x17
	Close       Descriptor = 0x18

	Error    Descriptor = 0x1d
	Accepted Descriptor = 0x24
	Rejected Descriptor = 0x25
	Released Descriptor = 0x26
	Modified Descriptor = 0x27
	Source   Descriptor = 0x28
	Target   Descriptor = 0x29

	SASLMechanisms Descriptor = 0x40
	SASLInit       Descriptor = 0x41
	SASLOutcome    Descriptor = 0x44
)

// What each side sends before SASL, before AMQP itself, and to show that it is alive.
const (
	SASLHeader = "AMQP\x03\x01\x00\x00"
	AMQPHeader = "AMQP\x00\x01\x00\x00"
	Heartbeat  = "\x00\x00\x00\x08\x02\x00\x00\x00"
)

const (
	// MaxFrameSize is the largest frame that ParseFrame accepts.
	MaxFrameSize = 65536

	frameHeaderSize = 8
)

// A Frame is one parsed frame. It points into the bytes that it came from.
type Frame struct {
	Channel uint16
	Kind    Descriptor // 0 for a heartbeat
	Fields  Fields
	Payload []byte
}

// ParseFrame reads the first frame in b and returns its size. A size above len(b)
// means that nothing was read, and that at least so many bytes are needed.
func ParseFrame(b []byte, f *Frame) (size int, err error) {
	if len(b) < frameHeaderSize {
		return frameHeaderSize, nil
	}
	declared, offset := binary.BigEndian.Uint32(b), 4*uint32(b[4])
	if declared > MaxFrameSize {
		return 0, fmt.Errorf("%w: a frame of %d bytes is over the limit of %d", ErrMalformed, declared, MaxFrameSize)
	}
	if offset < frameHeaderSize || offset > declared {
		return 0, ErrMalformed
	}
	if size = int(declared); size > len(b) {
		return size, nil
	}
	*f = Frame{Channel: binary.BigEndian.Uint16(b[6:])}
	if offset == declared {
		return size, nil
	}
	body, payload, err := Split(b[offset:size])
	if err != nil {
		return 0, err
	}
	if f.Kind, _ = body.Described(); f.Kind == 0 {
		return 0, fmt.Errorf("%w: a frame body needs a numeric descriptor", ErrMalformed)
	}
	f.Fields, f.Payload = body.Fields(), payload
	return size, nil
}

// AppendFrame appends one frame to b.
func AppendFrame(b []byte, channel uint16, kind Descriptor, payload []byte, fields ...Value) []byte {
	var frameType byte
	if kind >= SASLMechanisms {
		frameType = 1
	}
	start := len(b)
	b = append(b, 0, 0, 0, 0, 2, frameType, byte(channel>>8), byte(channel))
	b = append(appendComposite(b, kind, fields), payload...)
	binary.BigEndian.PutUint32(b[start:], uint32(len(b)-start))
	return b
}
