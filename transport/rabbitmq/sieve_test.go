package rabbitmq

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"testing"
	"testing/iotest"
)

// propertiesWith gives the frame of a message with these headers, a content type and a delivery mode.
func propertiesWith(entries []byte) []byte {
	payload := append(appendSized(append(make([]byte, 12), 0xB0, 0, 1, 'x'), entries), 2)
	return append(appendSized([]byte{propertiesFrame, 0, 1}, payload), frameEnd)
}

func nested(depth int) []byte {
	field := []byte{'V'}
	for range depth {
		field = appendSized([]byte{'A'}, field)
	}
	return append([]byte("\x01n"), field...)
}

func sieveOf(r io.Reader) *sieve {
	s := &sieve{in: bufio.NewReaderSize(r, 64)}
	s.frameSize.Store(minFrameSize)
	return s
}

func FuzzSieveLeavesReadableFramesAndLosesNoByte(f *testing.F) {
	for _, entries := range [][]byte{nil, []byte("\x01aI1234\x01bV"), []byte("\x01a?"), nested(maxReadDepth), nested(maxReadDepth + 1), bytes.Repeat([]byte("\x01aV"), 3000)} {
		f.Add(entries)
	}
	f.Fuzz(func(t *testing.T, entries []byte) {
		_, _ = io.ReadAll(sieveOf(bytes.NewReader(append(appendSized([]byte{propertiesFrame, 0, 1}, entries), frameEnd))))

		heartbeat, frame := []byte{8, 0, 0, 0, 0, 0, 0, frameEnd}, propertiesWith(entries)
		stream := slices.Concat(heartbeat, frame, heartbeat)
		out, _ := io.ReadAll(sieveOf(bytes.NewReader(stream)))
		if slow, _ := io.ReadAll(sieveOf(iotest.OneByteReader(bytes.NewReader(stream)))); !bytes.Equal(out, slow) {
			t.Fatal("the result depends on how the bytes arrive")
		}
		if len(frame) <= minFrameSize && readable(frame) {
			if !bytes.Equal(out, stream) {
				t.Fatal("a readable frame was changed")
			}
			return
		}
		out = out[len(heartbeat):]
		sifted := out[:int(binary.BigEndian.Uint32(out[3:]))+frameOverhead]
		start, end := headerTable(sifted)
		inBody := int(binary.BigEndian.Uint64(sifted[bodySizeAt:]))
		added := 1 + len(headerUndecodable) + 5
		if inBody > 0 {
			added += 4
		}
		if len(sifted) > minFrameSize || !readable(sifted) || end-start-added+inBody != len(entries) || !bytes.HasSuffix(out, heartbeat) {
			t.Fatalf("%d bytes of headers became a frame of %d, and %d in the body", len(entries), len(sifted), inBody)
		}
	})
}
