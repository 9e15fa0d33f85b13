package kafka

import (
	"cmp"
	"encoding/binary"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/internal/text"
)

// reasonUnknown is for a letter whose headers give none, as Kafka Connect's do by default.
const reasonUnknown = "Unknown"

// A letterParser reads the records of one dead-letter topic. It uses them up.
type letterParser struct {
	*layout
	topic     *topic
	refPrefix string
	headers   handler.Headers // reused
}

// message is [messageOf], but gives Settle's headers as the text that they are read as.
func (p *letterParser) message(r *kgo.Record) handler.Message {
	size := 0
	for _, h := range r.Headers {
		if isStamp(h) {
			size += len(h.Value)
		}
	}
	var s slab
	s.text.Grow(size)
	p.headers = p.headers[:0]
	for _, h := range r.Headers {
		if isStamp(h) {
			p.headers = append(p.headers, handler.Header{Key: h.Key, Value: s.string(h.Value)})
		}
	}
	r.Headers = slices.DeleteFunc(r.Headers, isStamp)
	m := messageOf(p.topic, r)
	p.headers = append(p.headers, m.Headers...)
	m.Headers = p.headers
	return m
}

func (p *letterParser) parse(r *kgo.Record) *deadletter.Letter {
	l, o := p.layout, ownerOf(r.Headers)
	letter := deadletter.Parse(p.refPrefix+stamp.Place(r.Partition, r.Offset), p.message(r))
	record := &letter.Record
	if o != (owner{}) {
		letter.Foreign = o != l.owner()
	} else if record.Source != "" {
		letter.Foreign = record.Source != l.source.Name || record.Group != l.source.Group
	} else if record.Reason == "" && (readSpring(letter) || readConnect(letter)) {
		// A source without a group says nothing of what the other framework's was called.
		otherGroup := record.Group != "" && record.Group != l.Group && l.Group != l.Topic
		letter.Foreign = record.Source != "" && record.Source != l.Topic || otherGroup
	}
	record.Reason = cmp.Or(record.Reason, reasonUnknown)
	if record.DeadAt.IsZero() {
		record.DeadAt = r.Timestamp
	}
	return letter
}

// address makes a record this consumer's alone, even in a retry topic that is shared.
// from is the headers that it was made of.
func (l *layout) address(r *kgo.Record, from handler.Headers, owner kgo.RecordHeader) {
	r.Headers = append(r.Headers, owner)
	if state, _ := stamp.Read(from); state.Source == l.source.Name && state.Group == l.source.Group {
		return
	}
	names := stamp.Write(&handler.Message{}, stamp.State{Source: l.source.Name, Group: l.source.Group})
	r.Headers = slices.DeleteFunc(r.Headers, func(h kgo.RecordHeader) bool {
		return h.Key == stamp.Version || h.Key == stamp.Source || h.Key == stamp.Group
	})
	r.Headers, _ = appendHeaders(r.Headers, names) // they are all text
}

// readSpring reads Spring Kafka's headers, under the names of its dead-letter publisher
// or of its retry topics. Each hop adds to them: the first origin is the real one, and
// the last exception.
func readSpring(letter *deadletter.Letter) bool {
	h := letter.Message.Headers
	first := func(name string) []byte {
		for _, e := range h {
			if e.Key == "kafka_dlt-"+name || e.Key == "kafka_"+name {
				value, _ := e.Value.([]byte)
				return value
			}
		}
		return nil
	}
	last := func(name string) string {
		return cmp.Or(h.Text("kafka_dlt-"+name), h.Text("kafka_"+name), h.Text("kafka_dlt-key-"+name), h.Text("kafka_key-"+name))
	}
	f := failure{
		topic: string(first("original-topic")), group: string(first("original-consumer-group")),
		class: last("exception-fqcn"), cause: last("exception-cause-fqcn"), message: last("exception-message"), stack: last("exception-stacktrace"),
		partition: bigEndian(first("original-partition")), offset: bigEndian(first("original-offset")),
	}
	if !f.apply(letter, "kafka_dlt-", "kafka_original-", "kafka_exception-", "kafka_key-exception-", "retry_topic-") {
		return false
	}
	if ms := bigEndian(first("original-timestamp")); ms > 0 && ms < 1<<47 {
		letter.Message.EnqueuedAt = time.UnixMilli(ms)
	}
	// It counts the delivery to the dead-letter topic too.
	letter.Record.Attempts = int(min(max(bigEndian([]byte(h.Text("retry_topic-attempts")))-1, 0), 1<<30))
	return true
}

// bigEndian reads an integer of up to 8 bytes, or gives -1.
func bigEndian(b []byte) int64 {
	var padded [8]byte
	if len(b) == 0 || len(b) > len(padded) {
		return -1
	}
	copy(padded[len(padded)-len(b):], b)
	return max(int64(binary.BigEndian.Uint64(padded[:])), -1)
}

func readConnect(letter *deadletter.Letter) bool {
	const prefix = "__connect.errors."
	get := func(name string) string { return letter.Message.Headers.Text(prefix + name) }
	decimal := func(name string) int64 {
		if n, err := strconv.ParseInt(get(name), 10, 64); err == nil {
			return n
		}
		return -1
	}
	f := failure{
		topic: get("topic"), consumer: get("connector.name"), partition: decimal("partition"), offset: decimal("offset"),
		class: get("exception.class.name"), message: get("exception.message"), stack: get("exception.stacktrace"),
	}
	if f.consumer != "" {
		f.group = "connect-" + f.consumer
	}
	return f.apply(letter, prefix)
}

// A failure is what another framework says of a letter.
type failure struct {
	topic, group, consumer       string
	partition, offset            int64
	class, cause, message, stack string
}

// apply moves the failure from the letter's headers to its record, if there is one.
func (f failure) apply(letter *deadletter.Letter, prefixes ...string) bool {
	if f.topic == "" && f.class == "" {
		return false
	}
	const label, line, page = 256, 2048, 16 << 10
	class := cmp.Or(f.cause, f.class)
	r := deadletter.Record{
		Reason: text.Clean(class[strings.LastIndexByte(class, '.')+1:], label),
		Error:  text.Clean(f.message, line), Stack: text.Clean(f.stack, page),
		Source: text.Clean(f.topic, label), Group: text.Clean(f.group, label), Consumer: text.Clean(cmp.Or(f.consumer, f.group), label),
	}
	for _, c := range []string{f.class, f.cause} {
		if c != "" {
			r.Chain = append(r.Chain, text.Clean(c, label))
		}
	}
	letter.Record = r

	m := &letter.Message
	if r.Source != "" {
		m.Origin = handler.Origin{Entity: r.Source, Offset: handler.NoOffset}
		if f.partition >= 0 && f.partition < 1<<31 && f.offset >= 0 {
			m.Origin.Partition, m.Origin.Offset = int32(f.partition), f.offset
		}
	}
	m.Headers = slices.DeleteFunc(slices.Clone(m.Headers), func(h handler.Header) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(h.Key, prefix) })
	})
	return true
}
