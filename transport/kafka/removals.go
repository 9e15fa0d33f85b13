package kafka

import (
	"context"
	"crypto/sha256"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
)

// A removal is a record of the state topic: some letters of one partition are gone.
// Removals only add up, so operators who write at once need not agree on anything.
type removal struct {
	topic     string // its identity, so that a topic created anew starts afresh
	partition int32
	offsets   spans
}

const removalVersion = "1"

// record gives each removal a key of its own, or compaction would drop one for another.
func (r removal) record() *kgo.Record {
	value := fmt.Appendf(nil, "%s %s %d", removalVersion, r.topic, r.partition)
	for _, s := range r.offsets {
		value = strconv.AppendInt(append(value, ' '), s.start, 10)
		if s.end > s.start+1 {
			value = strconv.AppendInt(append(value, '-'), s.end-1, 10)
		}
	}
	sum := sha256.Sum256(value)
	return &kgo.Record{Key: fmt.Appendf(nil, "%x", sum[:12]), Value: value}
}

// parseRemoval refuses whatever [removal.record] did not write, so damage hides no letter.
func parseRemoval(record *kgo.Record) (removal, bool) {
	fields := strings.Split(string(record.Value), " ")
	if len(fields) < 4 || fields[0] != removalVersion {
		return removal{}, false
	}
	partition, _ := strconv.ParseUint(fields[2], 10, 31)
	r := removal{topic: fields[1], partition: int32(partition)}
	for _, field := range fields[3:] {
		first, last, isRange := strings.Cut(field, "-")
		if !isRange {
			last = first
		}
		start, _ := strconv.ParseUint(first, 10, 62)
		end, _ := strconv.ParseUint(last, 10, 62)
		r.offsets = r.offsets.extend(span{int64(start), int64(end) + 1})
	}
	again := r.record()
	return r, string(again.Key) == string(record.Key) && string(again.Value) == string(record.Value)
}

// A ledger is what has been read of the state topic about one dead-letter topic.
type ledger struct {
	reader  *reader // nil if there is no state topic to read
	unread  []stretch
	topic   string
	removed map[int32]spans
	// entries holds, by key, each removal's partition and the span that it lies within.
	entries map[string]stretch
}

func newLedger(ctx context.Context, client *kgo.Client, stateTopic string, letters *topic) (*ledger, error) {
	l := &ledger{topic: letters.identity, removed: map[int32]spans{}, entries: map[string]stretch{}}
	r, err := newReader(ctx, client, stateTopic)
	if err != nil {
		return l, err
	}
	l.reader = r
	if l.unread, err = r.stretches(ctx); err != nil {
		return l, err
	}
	return l, l.catchUp(ctx)
}

// catchUp reads the removals that were written since it was last called.
func (l *ledger) catchUp(ctx context.Context) error {
	for i := range l.unread {
		s := &l.unread[i]
		for s.end = math.MaxInt64; s.start < s.end; {
			records, err := l.reader.page(ctx, s, nil)
			if err != nil {
				return err
			}
			for _, record := range records {
				l.note(record)
			}
		}
	}
	return nil
}

func (l *ledger) note(record *kgo.Record) {
	if record.Value == nil {
		delete(l.entries, string(record.Key))
	} else if r, ok := parseRemoval(record); ok && r.topic == l.topic {
		l.entries[string(record.Key)] = stretch{r.partition, span{r.offsets[0].start, r.offsets[len(r.offsets)-1].end}}
		l.removed[r.partition] = l.removed[r.partition].union(r.offsets)
	}
}

// obsolete returns tombstones for the removals of letters that the broker no longer has.
func (l *ledger) obsolete(logs []stretch) []*kgo.Record {
	starts := map[int32]int64{}
	for _, log := range logs {
		starts[log.partition] = log.start
	}
	var tombstones []*kgo.Record
	for key, e := range l.entries {
		if e.end <= starts[e.partition] {
			tombstones = append(tombstones, &kgo.Record{Key: []byte(key)})
		}
	}
	return tombstones
}
