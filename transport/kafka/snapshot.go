package kafka

import (
	"context"
	"iter"
	"slices"

	"github.com/settle/settle/deadletter"
)

// A snapshot is the letters that were there at one moment.
type snapshot struct {
	*reader
	parser letterParser
	ledger *ledger
	unread []stretch
}

// snapshot does without a state topic that is missing, or that the client may not even
// see, unless letters are to be removed. Removed letters then show, and none is hidden.
func (q *deadLetters) snapshot(ctx context.Context, removing bool) (*snapshot, error) {
	r, err := newReader(ctx, q.client, q.layout.DeadLetterTopic)
	if err != nil {
		return nil, err
	}
	s := &snapshot{reader: r, parser: letterParser{layout: q.layout, topic: r.topic}}
	if s.unread, err = r.stretches(ctx); err != nil {
		return nil, err
	}
	s.ledger, err = newLedger(ctx, q.client, q.layout.StateTopic, r.topic)
	if !removing && s.ledger.reader == nil && (isMissing(err) || isDenied(err)) {
		err = nil
	}
	return s, err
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
