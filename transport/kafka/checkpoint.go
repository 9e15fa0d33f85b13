package kafka

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"math"
	"strings"

	"github.com/settle/settle/transport"
)

// A commit is what Kafka stores for one partition and group.
type commit struct {
	offset   int64
	epoch    int32
	metadata string
}

// A checkpoint is the meaning of a commit.
type checkpoint struct {
	// offset is the lowest unfinished one, and epoch its leader epoch or -1.
	offset int64
	epoch  int32
	// reach is an offset below which any unfinished record may be in a handler. An owner
	// stores it before it delivers up to it, and draws it back on leaving in good order.
	reach    int64
	finished spans
	marks    []markAt // by offset
	// lastEpoch is the highest leader epoch of any record in finished and marks.
	lastEpoch int32
}

type markAt struct {
	offset int64
	mark   *transport.Mark
}

func (m markAt) watched() bool { return len(m.mark.Runners) > 0 }

const (
	metadataVersion = "settle1"
	plainPrefix     = metadataVersion + ":"
	deflatedPrefix  = metadataVersion + "z"
	// metadataLimit is the default of the broker's offset.metadata.max.bytes.
	metadataLimit = 4096
	// payloadLimit bounds what metadata inflates to.
	payloadLimit = 1 << 20
)

// An encoder writes checkpoints. It keeps its compressor, which is costly to make.
type encoder struct{ deflater *flate.Writer }

// encode returns metadata of at most limit bytes. What it leaves out to get there
// only causes replay. It reports whether every mark of a watched run is in.
func (e *encoder) encode(c checkpoint, topicID [16]byte, limit int) (metadata string, watchedKept bool) {
	var watched int
	for _, m := range c.marks {
		if m.watched() {
			watched++
		}
	}
	others, keptWatched := max(len(c.finished), len(c.marks)-watched), watched
	for {
		if metadata, ok := e.fit(c.first(others, keptWatched), topicID, limit); ok {
			return metadata, keptWatched == watched
		}
		switch {
		case others > 0:
			others = others * 2 / 3
		case keptWatched > 0:
			keptWatched = keptWatched * 2 / 3
		default:
			return "", watched == 0
		}
	}
}

// first keeps only the lowest spans and marks. A key's later record then never counts
// as finished while its earlier one does not.
func (c checkpoint) first(others, watched int) checkpoint {
	c.finished = c.finished[:min(others, len(c.finished))]
	var marks []markAt
	for _, m := range c.marks {
		left := &others
		if m.watched() {
			left = &watched
		}
		if *left > 0 {
			*left--
			marks = append(marks, m)
		}
	}
	c.marks = marks
	return c
}

func (e *encoder) fit(c checkpoint, topicID [16]byte, limit int) (string, bool) {
	payload := c.payload()
	fits := func(b []byte) bool {
		return len(plainPrefix)+base64.RawURLEncoding.EncodedLen(len(b)+crc32.Size) <= limit
	}
	if len(payload) > payloadLimit {
		return "", false
	}
	prefix := plainPrefix
	if !fits(payload) {
		if prefix, payload = deflatedPrefix, e.deflate(payload); !fits(payload) {
			return "", false
		}
	}
	payload = binary.BigEndian.AppendUint32(payload, checksum(topicID, c.offset, payload))
	return prefix + base64.RawURLEncoding.EncodeToString(payload), true
}

// deflate cannot fail: the level is valid and the writer is a buffer.
func (e *encoder) deflate(payload []byte) []byte {
	var out bytes.Buffer
	if e.deflater == nil {
		e.deflater, _ = flate.NewWriter(nil, 4)
	}
	e.deflater.Reset(&out)
	_, _ = e.deflater.Write(payload)
	_ = e.deflater.Close()
	return out.Bytes()
}

// checksum also ties metadata to its topic and offset, which other tools may change under it.
func checksum(topicID [16]byte, offset int64, payload []byte) uint32 {
	place := binary.BigEndian.AppendUint64(topicID[:], uint64(offset))
	return crc32.Update(crc32.ChecksumIEEE(place), crc32.IEEETable, payload)
}

func (c checkpoint) payload() []byte {
	var b []byte
	put := func(n int64) { b = binary.AppendUvarint(b, uint64(n)) }
	put(c.reach - c.offset)
	put(int64(max(c.lastEpoch, -1)) + 1)
	put(int64(len(c.finished)))
	at := c.offset
	for _, s := range c.finished {
		put(s.start - at)
		put(s.end - s.start)
		at = s.end
	}
	at = c.offset
	for _, m := range c.marks {
		text, _ := m.mark.MarshalText() // never fails
		put(m.offset - at)
		put(int64(len(text)))
		b, at = append(b, text...), m.offset+1
	}
	return b
}

var errDamagedMetadata = errors.New("the commit's metadata is damaged, or for another offset")

// decode always returns a checkpoint that is safe to start from. It returns an error
// as well if the metadata looks like Settle's and had to be ignored.
func (c commit) decode(topicID [16]byte) (checkpoint, error) {
	bare := checkpoint{offset: c.offset, epoch: c.epoch, reach: c.offset}
	if !strings.HasPrefix(c.metadata, metadataVersion) {
		return bare, nil
	}
	if payload, ok := c.payload(topicID); ok {
		if full := bare; full.parse(payload) {
			return full, nil
		}
	}
	return bare, errDamagedMetadata
}

func (c commit) payload(topicID [16]byte) ([]byte, bool) {
	text, plain := strings.CutPrefix(c.metadata, plainPrefix)
	text, deflated := strings.CutPrefix(text, deflatedPrefix)
	b, err := base64.RawURLEncoding.DecodeString(text)
	if plain == deflated || err != nil || len(b) < crc32.Size {
		return nil, false
	}
	payload, sum := b[:len(b)-crc32.Size], b[len(b)-crc32.Size:]
	if binary.BigEndian.Uint32(sum) != checksum(topicID, c.offset, payload) {
		return nil, false
	}
	if deflated {
		payload, err = io.ReadAll(io.LimitReader(flate.NewReader(bytes.NewReader(payload)), payloadLimit+1))
	}
	return payload, err == nil && len(payload) <= payloadLimit
}

func (c *checkpoint) parse(b []byte) bool {
	ok := true
	// add reads a number and adds it to base, unless that would overflow.
	add := func(base int64) int64 {
		n, size := binary.Uvarint(b)
		if ok = ok && size > 0 && base >= 0 && n < uint64(math.MaxInt64-base); !ok {
			return base
		}
		b = b[size:]
		return base + int64(n)
	}
	c.reach = add(c.offset)
	c.lastEpoch = int32(min(add(0)-1, math.MaxInt32))
	at := c.offset
	for n := add(0); ok && n > 0; n-- {
		start := add(at)
		at = add(start)
		c.finished = c.finished.extend(span{start, at})
	}
	for at = c.offset; ok && len(b) > 0; at++ {
		at = add(at)
		size, mark := add(0), new(transport.Mark)
		if !ok || size > int64(len(b)) || mark.UnmarshalText(b[:size]) != nil {
			return false
		}
		c.marks, b = append(c.marks, markAt{at, mark}), b[size:]
	}
	return ok
}

// resume says where a group goes on in a partition that now holds the offsets in log.
// Without a commit, c is nil. skipped counts offsets that were deleted unread.
func resume(c *checkpoint, log span, start Start) (from checkpoint, skipped int64) {
	switch {
	case c == nil && start == StartLatest:
		return checkpoint{offset: log.end, epoch: -1, reach: log.end}, 0
	case c == nil || c.offset > log.end: // the log was cut short, and nothing is known of it
		return checkpoint{offset: log.start, epoch: -1, reach: log.start}, 0
	}
	from = *c
	if n := len(from.finished); n > 0 && from.finished[n-1].end > log.end {
		from.finished, from.marks = nil, nil
	}
	if from.offset < log.start {
		lost := span{from.offset, log.start}
		skipped = lost.end - lost.start - from.finished.count(lost)
		from.offset, from.epoch, from.finished = log.start, -1, from.finished.from(log.start)
		for len(from.marks) > 0 && from.marks[0].offset < log.start {
			from.marks = from.marks[1:]
		}
	}
	from.reach = max(min(from.reach, log.end), from.offset)
	return from, skipped
}
