package tap

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/Azure/go-amqp"
	"go.uber.org/goleak"
	"pgregory.net/rapid"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// numbered encodes a message as the broker would deliver it. The int32 0x41414141 becomes a char.
func numbered(properties map[string]any, body []byte) []byte {
	encoded, _ := (&amqp.Message{Annotations: amqp.Annotations{"x-opt-sequence-number": int64(1)}, ApplicationProperties: properties, Data: [][]byte{body}}).MarshalBinary()
	return bytes.ReplaceAll(encoded, []byte("\x71AAAA"), []byte("\x73AAAA"))
}

func frame(channel uint16, code byte, fields []string, payload []byte) []byte {
	body := append(appendSection(nil, code, typeList32, len(fields), []byte(strings.Join(fields, ""))), payload...)
	return append(binary.BigEndian.AppendUint16(append(binary.BigEndian.AppendUint32(nil, uint32(frameHeader+len(body))), 2, 0), channel), body...)
}

func transfer(channel uint16, more bool, payload []byte) []byte {
	return frame(channel, codeTransfer, []string{"\x43", "\x43", "\xa0\x01t", "\x43", "\x42", map[bool]string{true: "\x41", false: "\x42"}[more]}, payload)
}

// A script is a socket that gives its input in pieces, and keeps its output.
type script struct {
	net.Conn
	input  []byte
	piece  int
	output bytes.Buffer
}

func (s *script) Read(p []byte) (int, error) {
	if len(s.input) == 0 {
		return 0, io.EOF
	}
	n := copy(p, s.input[:min(s.piece, len(s.input))])
	s.input = s.input[n:]
	return n, nil
}

func (s *script) Write(p []byte) (int, error) { return s.output.Write(p) }

func play(input []byte, piece int, hooks Hooks) []byte {
	pipe, _ := net.Pipe()
	c := New(&script{Conn: pipe, input: input, piece: piece}, hooks)
	defer c.Close()
	output, _ := io.ReadAll(c)
	return output
}

func TestMessagesComeWholeAndCountedHoweverTheyAreCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		body := rapid.SliceOfN(rapid.ByteRange(0, 0x40), 1, 300).Draw(t, "body")
		sound, flawed := numbered(map[string]any{"n": int32(1)}, body), numbered(map[string]any{"n": int32(0x41414141)}, body)
		a, b := rapid.IntRange(0, len(sound)).Draw(t, "a"), rapid.IntRange(0, len(flawed)).Draw(t, "b")
		input := slices.Concat([]byte("AMQP\x00\x01\x00\x00"), transfer(1, true, sound[:a]), transfer(2, true, flawed[:b]), transfer(1, false, sound[a:]), transfer(2, false, flawed[b:]))

		announced := 0
		output := play(input, rapid.IntRange(1, len(input)).Draw(t, "piece"), Hooks{Arriving: func(d []Delivery) { announced += len(d) }})
		var payloads [][]byte
		for rest := output[frameHeader:]; len(rest) > 0; {
			size := binary.BigEndian.Uint32(rest)
			_, _, payload := performative(rest[:size])
			payloads, rest = append(payloads, payload), rest[size:]
		}
		if announced != 2 || len(payloads) != 4 || !bytes.Equal(slices.Concat(payloads[0], payloads[2]), sound) {
			t.Fatalf("%d announced, in the frames %q", announced, payloads)
		}
		var m amqp.Message
		if err := m.UnmarshalBinary(slices.Concat(payloads[1], payloads[3])); err != nil || m.ApplicationProperties["n"] != "amqp:7341414141" || !bytes.Equal(m.GetData(), body) || m.Footer[Flaw] == nil {
			t.Errorf("the mended message is %+v (%v)", m, err)
		}
	})
}

// The next link, or the next session, is given the same numbers.
func TestAMessageThatWasCutShortIsNoPartOfTheNext(t *testing.T) {
	first, next := numbered(nil, bytes.Repeat([]byte("a"), 100)), numbered(nil, []byte("b"))
	for name, end := range map[string][]byte{
		"detach": frame(1, codeDetach, []string{"\x43"}, nil),
		"end":    frame(1, codeEnd, nil, nil),
	} {
		other := frame(2, codeEnd, nil, nil)
		input := slices.Concat(transfer(1, true, first[:len(first)-len(next)]), end, transfer(1, false, next))
		if output := play(input, len(input), Hooks{}); !bytes.HasSuffix(output, slices.Concat(end, transfer(1, false, next))) {
			t.Errorf("after %s the SDK was given %q", name, output)
		}
		input = slices.Concat(transfer(1, true, first[:10]), other, transfer(1, false, first[10:]))
		if output := play(input, len(input), Hooks{}); !bytes.HasSuffix(output, transfer(1, false, first)) {
			t.Errorf("after another session's end the SDK was given %q", output)
		}
	}
}

func TestOnlyABareAbandonAndNoCreditAreRewritten(t *testing.T) {
	disposition := func(state string) []byte {
		return frame(0, codeDisposition, []string{"\x41", "\x43", "\x40", "\x40", state}, nil)
	}
	flow := func(credit string) []byte {
		return frame(0, codeFlow, []string{"\x43", "\x70\x00\x00\x13\x88", "\x43", "\x70\x00\x00\x13\x88", "\x43", "\x43", credit}, nil)
	}
	const deferral = "\x00\x53\x27\xc0\x03\x02\x40\x41"
	for _, c := range [][2][]byte{
		{disposition("\x00\x53\x27\x45"), disposition("\x00\x53\x26\x45")},
		{disposition(deferral), disposition(deferral)},
		{flow("\x70\x00\x00\x13\x88"), flow("\x70\x00\x00\x00\x00")},
		{flow("\x70\x00\x00\x13\x00"), flow("\x70\x00\x00\x00\x00")},
		{flow("\x70\x00\x00\x03\xe8"), flow("\x70\x00\x00\x03\xe8")},
		{transfer(0, false, []byte("\x00\x53\x27\x45")), transfer(0, false, []byte("\x00\x53\x27\x45"))},
	} {
		pipe, _ := net.Pipe()
		socket := &script{Conn: pipe}
		conn := New(socket, Hooks{})
		_, _ = conn.Write(c[0])
		_ = conn.Close()
		if got := socket.output.Bytes(); !bytes.Equal(got, c[1]) {
			t.Errorf("%x was sent as %x, want %x", c[0], got, c[1])
		}
	}
}

func TestAnSDKThatBehavesOtherwiseEndsTheConnection(t *testing.T) {
	whole := transfer(0, false, []byte("body"))
	for name, write := range map[string][]byte{
		"part of a frame":    whole[:len(whole)-1],
		"two frames":         slices.Concat(whole, whole),
		"TLS":                []byte("\x16\x03\x01\x00\x05hello"),
		"a release, unasked": frame(0, codeDisposition, []string{"\x41", "\x43", "\x40", "\x40", "\x00\x53\x26\x45"}, nil),
	} {
		pipe, _ := net.Pipe()
		socket := &script{Conn: pipe}
		var causes []error
		conn := New(socket, Hooks{Arriving: func([]Delivery) {}, Ended: func(err error) { causes = append(causes, err) }})
		_, _ = conn.Write(write)
		_, err := conn.Write(whole)
		_ = conn.Close()
		if !errors.Is(err, ErrUnknownSDK) || !errors.Is(causes[0], ErrUnknownSDK) || socket.output.Len() > 0 {
			t.Errorf("after %s: Write gave %v, the connection ended with %v, and %x was sent", name, err, causes[0], socket.output.Bytes())
		}
	}
}

func FuzzMend(f *testing.F) {
	flawed := numbered(map[string]any{"DeadLetterReason": true, "c": []any{int32(0x41414141)}}, []byte("body"))
	reply, _ := (&amqp.Message{Value: map[string]any{"messages": []any{map[string]any{"message": flawed}}}}).MarshalBinary()
	for _, seed := range [][]byte{numbered(nil, nil), flawed, reply} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		original := bytes.Clone(message)
		mended, isNumbered := mend(message)
		if !bytes.Equal(message, original) {
			t.Error("the input was changed")
		}
		if again, _ := mend(mended); isNumbered && !bytes.Equal(again, mended) {
			t.Errorf("%x needed mending again", mended)
		}
	})
}

func FuzzRead(f *testing.F) {
	f.Add(transfer(0, false, numbered(nil, []byte("body"))))
	f.Add(slices.Concat(begin(0, 0), answer(0, "\x43", "\x52\x02", rejected)))
	f.Add(frame(0, codeDetach, []string{"\x43", "\x41", "\x00\x53\x1d\xc0\x04\x01\xa3\x01x"}, nil))
	f.Fuzz(func(t *testing.T, input []byte) {
		hooks := Hooks{Detached: func(*amqp.Error) {}, Arriving: func([]Delivery) {}}
		if whole, single := play(input, len(input)+1, hooks), play(input, 1, hooks); !bytes.HasPrefix(single, whole) {
			t.Errorf("read at once it gives %x, and by the byte %x", whole, single)
		}
	})
}
