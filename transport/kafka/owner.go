package kafka

import (
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/internal/stamp"
)

// headerOwner says whose a copy is. The stamp cannot: it holds the names in the
// consumer's code, which Config.Sources may map to any topic and group.
const headerOwner = stamp.Prefix + "kafka-owner"

// An owner is a consumer as the broker knows it. The zero value means unknown.
type owner struct{ topic, group string }

func (l *layout) owner() owner { return owner{l.Topic, l.Group} }

func (o owner) header() kgo.RecordHeader {
	return kgo.RecordHeader{Key: headerOwner, Value: []byte(o.topic + " " + o.group)}
}

func ownerOf(headers []kgo.RecordHeader) (o owner) {
	for _, h := range headers {
		if h.Key != headerOwner {
			continue
		}
		if topic, group, ok := strings.Cut(string(h.Value), " "); ok {
			o = owner{topic, group}
		}
	}
	return o
}

// leaves reports whether a record of a retry topic is for another group, which reads
// it under offsets of its own.
func (l *layout) leaves(r *kgo.Record, state stamp.State) bool {
	if o := ownerOf(r.Headers); o != (owner{}) {
		return o.group != l.Group
	}
	return state.Source != "" && (state.Source != l.source.Name || state.Group != l.source.Group)
}

// misplaced returns an error for a record of a retry topic that is this group's, but of
// another source. It must not run here, and to skip it would commit it for its owner too.
func (l *layout) misplaced(r *kgo.Record) error {
	if o := ownerOf(r.Headers); o != (owner{}) && o != l.owner() {
		return l.sharingError(o.topic)
	}
	return nil
}

func (l *layout) sharingError(otherTopic string) error {
	return fmt.Errorf("group %q has the retries of both %q and %.249q in %s.*; give each source its own RetryPrefix",
		l.Group, l.Topic, otherTopic, l.RetryPrefix)
}
