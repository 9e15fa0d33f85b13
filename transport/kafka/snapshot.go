package kafka

import (
	"context"
	"iter"
	"slices"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/deadletter"
)

// A snapshot is the letters that were in one topic at one moment.
type snapshot struct {
	*reader
	parser letterParser
	ledger *ledger
	unread []stretch
}

// snapshots covers the dead-letter topic, and then the overflow topic if there is one.
func (q *deadLetters) snapshots(ctx context.Context, removing bool) ([]*snapshot, error) {
	usual, err := q.snapshot(ctx, q.layout.DeadLetterTopic, "", removing)
	if err != nil {
		return nil, err
	}
	if found, err := q.layout.hasOverflow(ctx, q.client); !found {
		return []*snapshot{usual}, err
	}
	large, err := q.snapshot(ctx, q.layout.overflowTopic(), overflowRef, removing)
	return []*snapshot{usual, large}, err
}

// snapshot does without a state topic that is missing, or that the client may not even
// see, unless letters are to be removed. Removed letters then show, and none is hidden.
func (q *deadLetters) snapshot(ctx context.Context, name, refPrefix string, removing bool) (*snapshot, error) {
	r, err := newReader(ctx, q.client, name)
	if err != nil {
		return nil, err
	}
	s := &snapshot{reader: r, parser: letterParser{layout: q.layout, topic: r.topic, refPrefix: refPrefix}}
	if s.unread, err = r.stretches(ctx); err != nil {
		return nil, err
	}
	s.ledger, err = newLedger(ctx, q.client, q.layout.StateTopic, r.topic)
	if !removing && s.ledger.reader == nil && (isMissing(err) || isDenied(err)) {
		err = nil
	}
	return s, err
}

// addTo counts the first page of each partition, and takes the rest to have no gaps.
func (s *snapshot) addTo(ctx context.Context, stats *deadletter.Stats) (err error) {
	for _, rest := range s.unread {
		removed := s.ledger.removed[rest.partition]
		var records []*kgo.Record
		for len(records) == 0 && rest.start < rest.end {
			if records, err = s.page(ctx, &rest, removed); err != nil {
				return err
			}
		}
		if len(records) > 0 {
			stats.Oldest = earliest(stats.Oldest, s.parser.parse(records[0]).Record.DeadAt)
		}
		stats.Depth += int64(len(records))
		if rest.start < rest.end {
			stats.Depth += rest.end - rest.start - removed.count(rest.span)
		}
	}
	return nil
}

// A letterPage is some letters of one partition.
type letterPage struct {
	partition int32
	letters   []*deadletter.Letter
	offsets   []int64
}

func (p letterPage) without(removed spans) []*deadletter.Letter {
	kept := p.letters[:0]
	for i, offset := range p.offsets {
		if removed.skip(offset) == offset {
			kept = append(kept, p.letters[i])
		}
	}
	return kept
}

// pages gathers fetches until it has length letters. It does not look at the ledger
// again, so the sequence may run beside [ledger.catchUp].
func (s *snapshot) pages(length int) func(context.Context) iter.Seq2[letterPage, error] {
	removed := map[int32]spans{}
	for partition, offsets := range s.ledger.removed {
		removed[partition] = slices.Clone(offsets)
	}
	return func(ctx context.Context) iter.Seq2[letterPage, error] {
		return func(yield func(letterPage, error) bool) {
			for _, rest := range s.unread {
				for rest.start < rest.end {
					if p, err := s.gather(ctx, &rest, removed[rest.partition], length); !yield(p, err) || err != nil {
						return
					}
				}
			}
		}
	}
}

func (s *snapshot) gather(ctx context.Context, rest *stretch, removed spans, length int) (letterPage, error) {
	p := letterPage{partition: rest.partition}
	for size := 0; rest.start < rest.end && len(p.letters) < length && size < claimBytes; {
		records, err := s.page(ctx, rest, removed)
		if err != nil {
			return p, err
		}
		for _, r := range records {
			size += contentSize(r)
			p.letters, p.offsets = append(p.letters, s.parser.parse(r)), append(p.offsets, r.Offset)
		}
	}
	return p, nil
}
