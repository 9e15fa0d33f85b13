package rabbitmq

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/settle/settle/internal/stamp"
)

// headerUndecodable holds the headers that the client cannot read, as the entries of an
// AMQP table. If they fit no frame they start the body, and it holds their length.
const headerUndecodable = "amqp-undecodable"

var errUndecodable = errors.New("some of its headers are too large, too many or nested too deep for the AMQP client; header " + headerUndecodable +
	" holds them as bytes, or says how many bytes of the body they are; export the letter, remove them and that header, and import it")

// The layout of AMQP's frames.
const (
	frameHead     = 7 // type, channel and size
	frameOverhead = frameHead + 1
	frameEnd      = 0xCE
	minFrameSize  = 4096

	propertiesFrame = 2
	bodyFrame       = 3
	bodySizeAt      = frameHead + 4
	flagsAt         = bodySizeAt + 8

	// The client's own limit on nesting.
	maxReadDepth = 32
)

// A sieve stands between the broker and the client, which drops its connection on
// headers that it cannot read, and so could never settle their message. It passes on
// all else as it is.
type sieve struct {
	net.Conn
	frameSize atomic.Int64 // once it is agreed

	in     *bufio.Reader
	sound  int    // bytes of in that may pass
	sifted []byte // what passes before them
}

// newSieve reads more at a time than the client does, which repays its own work.
func newSieve(conn net.Conn) *sieve { return &sieve{Conn: conn, in: bufio.NewReaderSize(conn, 32<<10)} }

func (s *sieve) Read(p []byte) (int, error) {
	for s.sound == 0 && len(s.sifted) == 0 {
		if err := s.examine(); err != nil {
			return 0, err
		}
	}
	if len(s.sifted) > 0 {
		n := copy(p, s.sifted)
		if s.sifted = s.sifted[n:]; len(s.sifted) == 0 {
			s.sifted = nil
		}
		return n, nil
	}
	n, err := s.in.Read(p[:min(len(p), s.sound)])
	s.sound -= n
	return n, err
}

// examine passes the frames that have arrived, up to one that needs sifting.
func (s *sieve) examine() error {
	const largestMessage = 512 << 20
	if _, err := s.in.Peek(frameHead); err != nil {
		return err
	}
	arrived, _ := s.in.Peek(s.in.Buffered())
	most := int(s.frameSize.Load())
	for s.sound <= len(arrived)-frameHead {
		next := arrived[s.sound:]
		size := int(min(binary.BigEndian.Uint32(next[3:]), largestMessage)) + frameOverhead
		switch {
		case next[0] != propertiesFrame, most == 0, size <= min(len(next), most) && readable(next[:size]):
			s.sound += size
		case s.sound > 0:
			return nil
		default:
			frame := make([]byte, size)
			if _, err := io.ReadFull(s.in, frame); err != nil {
				return err
			}
			if s.sifted = frame; size > most || !readable(frame) {
				s.sifted = sift(frame, most)
			}
			return nil
		}
	}
	return nil
}

// headerTable finds the entries of the headers in a properties frame. There are none if it is malformed.
func headerTable(frame []byte) (start, end int) {
	const hasContentType, hasEncoding, hasHeaders = 0x80, 0x40, 0x20
	at := flagsAt + 2
	if len(frame) <= at || frame[flagsAt]&hasHeaders == 0 {
		return 0, 0
	}
	for _, flag := range [...]byte{hasContentType, hasEncoding} {
		if frame[flagsAt]&flag != 0 && at < len(frame) {
			at += 1 + int(frame[at])
		}
	}
	entries, ok := sized(frame[min(at, len(frame)):])
	if !ok {
		return 0, 0
	}
	return at + 4, at + 4 + len(entries)
}

// sized gives the content that follows a 32-bit length.
func sized(b []byte) (content []byte, ok bool) {
	if len(b) < 4 || uint64(binary.BigEndian.Uint32(b)) > uint64(len(b)-4) {
		return nil, false
	}
	return b[4 : 4+binary.BigEndian.Uint32(b)], true
}

func readable(frame []byte) bool {
	start, end := headerTable(frame)
	return readableFields(frame[start:end], true, 0)
}

// readableFields looks through the entries of a table, which are named, or of an array.
func readableFields(b []byte, named bool, depth int) bool {
	for count := 0; len(b) > 0; count++ {
		size, ok := nextField(b, named, depth)
		if !ok || count == maxElements {
			return false
		}
		b = b[size:]
	}
	return true
}

// nextField measures the first entry, and reports whether the client can read it. One
// whose end cannot be found takes up all of b.
func nextField(b []byte, named bool, depth int) (size int, ok bool) {
	if named {
		size = 1 + int(b[0])
	}
	if size >= len(b) {
		return len(b), false
	}
	tag := b[size]
	size, ok = size+1, true
	switch tag {
	case 'V':
	case 't', 'b', 'B':
		size++
	case 's', 'u':
		size += 2
	case 'I', 'i', 'f':
		size += 4
	case 'D':
		size += 5
	case 'l', 'd', 'T':
		size += 8
	case 'S', 'x', 'A', 'F':
		content, whole := sized(b[size:])
		if !whole {
			return len(b), false
		}
		size += 4 + len(content)
		ok = tag == 'S' || tag == 'x' || depth < maxReadDepth && readableFields(content, tag == 'F', depth+1)
	default:
		return len(b), false
	}
	return min(size, len(b)), ok && size <= len(b)
}

// sift rewrites a properties frame with [headerUndecodable], and leaves a quarter of
// frameSize free for a failure record. A malformed one is left for the client to refuse.
func sift(frame []byte, frameSize int) []byte {
	start, end := headerTable(frame)
	if start == 0 {
		return frame
	}
	kept, aside := divide(frame[start:end], frameSize/4)
	kept = append(append(kept, byte(len(headerUndecodable))), headerUndecodable...)
	if len(frame)-(end-start)+len(kept)+len(aside) <= frameSize*3/4 {
		kept, aside = appendSized(append(kept, 'x'), aside), nil
	} else {
		kept = binary.BigEndian.AppendUint64(append(kept, 'l'), uint64(len(aside)))
	}

	out := append(appendSized(bytes.Clone(frame[:start-4]), kept), frame[end:]...)
	binary.BigEndian.PutUint32(out[3:], uint32(len(out)-frameOverhead))
	binary.BigEndian.PutUint64(out[bodySizeAt:], binary.BigEndian.Uint64(out[bodySizeAt:])+uint64(len(aside)))
	for part := range slices.Chunk(aside, minFrameSize-frameOverhead) {
		out = append(appendSized(append(out, bodyFrame, frame[1], frame[2]), part), frameEnd)
	}
	return out
}

// divide keeps the entries that the client can read, within room for the producer's and as
// much again for the broker's and Settle's. So what changes between deliveries moves no other.
func divide(entries []byte, room int) (kept, aside []byte) {
	var producers, others struct{ count, bytes int }
	for len(entries) > 0 {
		size, ok := nextField(entries, true, 0)
		entry := entries[:size]
		entries = entries[size:]
		if !ok {
			aside = append(aside, entry...)
			continue
		}
		share, key := &producers, string(entry[1:1+int(entry[0])])
		if isCounter(key) || isDeathHeader(key) || strings.HasPrefix(key, stamp.Prefix) {
			share = &others
		}
		if key == headerUndecodable || share.count == maxElements/4 || share.bytes+size > room {
			aside = append(aside, entry...)
			continue
		}
		share.count, share.bytes = share.count+1, share.bytes+size
		kept = append(kept, entry...)
	}
	return kept, aside
}

func appendSized(b, content []byte) []byte {
	return append(binary.BigEndian.AppendUint32(b, uint32(len(content))), content...)
}
