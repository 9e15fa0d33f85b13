package wire_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/Azure/go-amqp"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// A sample is a value as go-amqp takes it, as this package encodes it and as Scalar reads it.
type sample struct {
	native  any
	encoded wire.Value
	scalar  any
}

func drawSample(t *rapid.T) sample {
	n, text := rapid.Int64().Draw(t, "number"), rapid.StringN(0, 300, -1).Draw(t, "text")
	at := time.UnixMilli(n % 1e12)
	return rapid.SampledFrom([]sample{
		{nil, nil, nil},
		{n > 0, wire.Bool(n > 0), n > 0},
		{uint8(n), wire.Ubyte(uint8(n)), int64(uint8(n))},
		{uint16(n), wire.Ushort(uint16(n)), int64(uint16(n))},
		{uint32(n), wire.Uint(uint32(n)), int64(uint32(n))},
		{int32(n), wire.Int(int32(n)), int64(int32(n))},
		{uint64(n), wire.Ulong(uint64(n)), n},
		{n, wire.Long(n), n},
		{text, wire.String(text), text},
		{at, wire.Time(at), at},
		{[]byte(text), wire.Binary([]byte(text)), nil},
		{amqp.UUID{byte(n)}, wire.UUID([16]byte{byte(n)}), nil},
		// go-amqp cuts large negative numbers in an array to one byte.
		{[]int64{max(n, 0), 1}, wire.Array(wire.Long(max(n, 0)), wire.Long(1)), nil},
		{[]string{text, "b"}, wire.Array(wire.String(text), wire.String("b")), nil},
		{[]any{text, n}, wire.List(wire.String(text), wire.Long(n)), nil},
		{map[string]any{text: n}, wire.Map(wire.String(text), wire.Long(n)), nil},
	}).Draw(t, "sample")
}

func TestAnotherCodecReadsWhatIsWritten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := drawSample(t)
		m := wire.Message{Body: wire.Describe(wire.SectionValue, s.encoded)}
		var theirs amqp.Message
		if err := theirs.UnmarshalBinary(m.Append(nil)); err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(s.native, theirs.Value, cmpopts.EquateEmpty()); diff != "" {
			t.Fatal(diff)
		}
	})
}

func TestWhatAnotherCodecWritesIsReadAndKept(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := drawSample(t)
		b, err := (&amqp.Message{ApplicationProperties: map[string]any{"p": s.native}, Data: [][]byte{{1}, {2}}}).MarshalBinary()
		if err != nil {
			t.Fatal(err)
		}
		m, err := wire.ParseMessage(b)
		if err != nil {
			t.Fatal(err)
		}
		got := m.Application.Get("p")
		if diff := cmp.Diff(s.scalar, got.Scalar()); diff != "" {
			t.Fatal(diff)
		}
		if !slices.EqualFunc(slices.Collect(got.Items()), slices.Collect(s.encoded.Items()), func(a, b wire.Value) bool { return a.Scalar() == b.Scalar() }) {
			t.Fatalf("the items of %x differ from those of %x", got, s.encoded)
		}
		if !bytes.Equal(m.Append(nil), b) || len(m.Sections(wire.SectionData)) != 2 {
			t.Fatalf("%x became %x", b, m.Append(nil))
		}
	})
}

func TestWithSetsReplacesAndRemovesKeys(t *testing.T) {
	s := wire.String
	got := wire.Map(wire.Symbol("a"), s("old"), s("b"), s("gone"), s("c"), s("kept")).With(s("a"), s("new"), s("b"), nil, s("d"), s("added"))
	if want := wire.Map(s("c"), s("kept"), s("a"), s("new"), s("d"), s("added")); !bytes.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestMalformedValuesAreRefused(t *testing.T) {
	deep := wire.List()
	for range 100 {
		deep = wire.List(deep)
	}
	for name, b := range map[string]string{
		"empty":               "",
		"unknown code":        "\x10",
		"short string":        "\xa1\x05abc",
		"huge string":         "\xb1\xff\xff\xff\xff",
		"missing item":        "\xc0\x02\x02\x40",
		"spare item":          "\xc0\x03\x01\x40\x40",
		"odd map":             "\xc1\x02\x01\x40",
		"descriptor alone":    "\x00\x53\x10",
		"billions of nothing": "\xf0\x00\x00\x00\x05\xff\xff\xff\xff\x40",
		"deep":                string(deep),
	} {
		if _, _, err := wire.Split([]byte(b)); !errors.Is(err, wire.ErrMalformed) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	value := wire.Map(wire.Symbol("k"), wire.Array(wire.String("a")), wire.Long(1), wire.Composite(wire.Error, wire.Time(time.Unix(1, 0))))
	m := wire.Message{Header: wire.List(wire.Bool(true)), Annotations: value, Body: wire.Describe(wire.SectionData, wire.Binary([]byte("body")))}
	f.Add([]byte(value))
	f.Add(m.Append(nil))
	f.Add(wire.AppendFrame(nil, 1, wire.Transfer, m.Append(nil), wire.Uint(1), nil, value))
	f.Fuzz(func(t *testing.T, b []byte) {
		// No reader may panic, even on bytes that were never checked.
		v := wire.Value(b)
		_, _, _, _, _ = v.Scalar(), v.UUID(), v.Fields(), v.Get("k"), v.With(wire.String("k"), nil)

		if first, rest, err := wire.Split(b); err == nil && !bytes.Equal(slices.Concat(first, rest), b) {
			t.Errorf("split into %x and %x", first, rest)
		}
		if m, err := wire.ParseMessage(b); err == nil {
			if again, err := wire.ParseMessage(m.Append(nil)); err != nil || !cmp.Equal(m, again) {
				t.Errorf("message %v became %v, %v", m, again, err)
			}
		}
		var frame wire.Frame
		if size, err := wire.ParseFrame(b, &frame); err == nil && size <= len(b) && !bytes.HasSuffix(b[:size], frame.Payload) {
			t.Errorf("the payload %x is not the end of the frame", frame.Payload)
		}
	})
}
