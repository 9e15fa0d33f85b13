package tap

import (
	"bytes"
	"fmt"

	"github.com/Azure/go-amqp"
)

// Flaw is the key of the footer that a mended message gains. Its value says what was wrong.
const Flaw = "x-settle-flaw"

// mend returns the message in a form that the SDK can read, and whether it has a
// sequence number. One that has none is a reply, and may hold peeked messages.
func mend(message []byte) (mended []byte, numbered bool) {
	var m mender
	for rest := message; ; {
		var section []byte
		if section, rest = split(rest); section == nil {
			break
		}
		if fixed := m.section(section); fixed != nil {
			if mended == nil {
				mended = append([]byte{}, message[:len(message)-len(rest)-len(section)]...)
			}
			mended = append(mended, fixed...)
		} else if mended != nil {
			mended = append(mended, section...)
		}
	}
	switch {
	case mended != nil:
		footer := appendSized(appendSized(nil, typeSymbol32, []byte(Flaw)), typeString32, []byte(m.flaw))
		return appendSection(mended, codeFooter, typeMap32, 2, footer), m.numbered
	case m.numbered:
		return message, true
	}
	return mendPeeked(message), false
}

func mendPeeked(encoded []byte) []byte {
	var reply amqp.Message
	if !bytes.Contains(encoded, []byte("messages")) || reply.UnmarshalBinary(encoded) != nil {
		return encoded
	}
	body, _ := reply.Value.(map[string]any)
	list, _ := body["messages"].([]any)
	changed := false
	for _, element := range list {
		entry, _ := element.(map[string]any)
		if message, ok := entry["message"].([]byte); ok {
			mended, _ := mend(message)
			entry["message"], changed = mended, changed || !bytes.Equal(mended, message)
		}
	}
	if changed {
		if mended, err := reply.MarshalBinary(); err == nil {
			return mended
		}
	}
	return encoded
}

type mender struct {
	numbered bool
	flaw     string
}

// section returns a replacement, or nil if none is needed.
func (m *mender) section(section []byte) []byte {
	switch code, value := described(section); code {
	case codeDeliveryAnnotations, codeAnnotations, codeApplicationProperties, codeFooter:
		for k, v := range entries(value) {
			if !m.sound(code, k, v) {
				return m.rebuild(code, value)
			}
		}
	case codeValue, codeSequence:
		if m.numbered && !decodable(value) {
			m.flaw = "the body holds an AMQP type that the Go SDK cannot decode"
			return appendSection(nil, codeSequence, typeList32, 1, appendSized(nil, typeBinary32, value))
		}
	}
	return nil
}

// rebuild turns a property that is not sound into its encoding in hexadecimal, and drops such an annotation.
func (m *mender) rebuild(code uint64, table []byte) []byte {
	var values []byte
	count := 0
	for k, v := range entries(table) {
		if !m.sound(code, k, v) {
			m.flaw = fmt.Sprintf("property %.64q has a value of %s, which the Go SDK cannot read there; have the producer send a string", text(k), typeName(v[0]))
			if code != codeApplicationProperties || text(k) == nil {
				continue
			}
			v = appendSized(nil, typeString32, fmt.Appendf(nil, "amqp:%x", v))
		}
		values, count = append(append(values, k...), v...), count+2
	}
	return appendSection(nil, byte(code), typeMap32, count, values)
}

// sound reports whether the SDK can take an entry. It asserts the types of those that it knows.
func (m *mender) sound(code uint64, key, value []byte) bool {
	name := text(key)
	switch code {
	case codeApplicationProperties:
		if name == nil {
			return false
		}
		if string(name) == "DeadLetterReason" || string(name) == "DeadLetterErrorDescription" {
			return text(value) != nil
		}
	case codeAnnotations:
		switch string(name) {
		case "x-opt-sequence-number":
			m.numbered = true
			fallthrough
		case "x-opt-enqueue-sequence-number":
			return value[0] == typeLong || value[0] == typeSmallLong
		case "x-opt-locked-until", "x-opt-enqueued-time", "x-opt-scheduled-enqueue-time":
			return value[0] == typeTimestamp
		case "x-opt-partition-key", "x-opt-deadletter-source":
			return value[0] == typeNull || text(value) != nil
		}
	}
	return (name != nil || key[0] != typeDescribed && key[0] <= typeLong && decodable(key)) && decodable(value)
}

// decodable asks go-amqp about all but the commonest types.
func decodable(value []byte) (ok bool) {
	switch value[0] {
	case typeString8, typeString32, typeLong, typeSmallLong, typeInt, typeSmallInt, typeTimestamp, typeUUID, typeSymbol8, typeSymbol32:
		return true
	}
	defer func() { ok = recover() == nil && ok }()
	return new(amqp.Message).UnmarshalBinary(append([]byte{typeDescribed, typeSmallUlong, codeValue}, value...)) == nil
}

func typeName(constructor byte) string {
	switch constructor {
	case typeChar:
		return "type char"
	case typeDecimal32, typeDecimal64, typeDecimal128:
		return "type decimal"
	}
	return fmt.Sprintf("AMQP type %#02x", constructor)
}
