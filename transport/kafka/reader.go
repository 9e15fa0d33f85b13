package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// A reader reads a topic page by page, in no group. It sends fetches itself: that
// tells it where a page ends even if no record lies there, and reads nothing ahead.
type reader struct {
	client       *kgo.Client
	topic        *topic
	decompressor kgo.Decompressor
}

const pageBytes = 256 << 10

func newReader(ctx context.Context, client *kgo.Client, name string) (*reader, error) {
	t, err := describeOne(ctx, client, name, kadm.OpRead)
	if err != nil {
		return nil, err
	}
	decompressor, _ := client.OptValue(kgo.WithDecompressor).(kgo.Decompressor)
	return &reader{client, t, decompressor}, nil
}

// A stretch is the part of a partition that is to be read.
type stretch struct {
	partition int32
	span
}

// stretches returns what each partition holds now, in the order of the partitions.
func (r *reader) stretches(ctx context.Context) ([]stretch, error) {
	logs, err := bounds(ctx, r.client, true, r.topic.name)
	var all []stretch
	for at, log := range logs {
		all = append(all, stretch{at.partition, log})
	}
	slices.SortFunc(all, func(a, b stretch) int { return cmp.Compare(a.partition, b.partition) })
	return all, err
}

// page returns the first committed records of s that are not in skip, and moves s past them.
// There may be none although s goes on. A stretch that ends beyond the log is cut to it.
func (r *reader) page(ctx context.Context, s *stretch, skip spans) ([]*kgo.Record, error) {
	if s.start = skip.skip(s.start); s.start >= s.end {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, 3*requestTimeout)
	defer cancel()
	var records []*kgo.Record
	err := persist(ctx, isPassingRead, func() (err error) {
		if records, err = r.fetch(ctx, s); isPassingRead(err) {
			if now, err := describeOne(ctx, r.client, r.topic.name, kadm.OpRead); err == nil && now.id == r.topic.id {
				r.topic = now // the leader may have moved
			}
		}
		return err
	})
	return slices.DeleteFunc(records, func(record *kgo.Record) bool {
		return record.Offset >= s.end || skip.skip(record.Offset) > record.Offset
	}), named("topic", r.topic.name, "READ", err)
}

var errNoAnswer = errors.New("the partition's leader did not answer")

func isPassingRead(err error) bool {
	return errors.Is(err, errNoAnswer) || kerr.IsRetriable(err) && !isMissing(err)
}

func (r *reader) fetch(ctx context.Context, s *stretch) ([]*kgo.Record, error) {
	if int(s.partition) >= len(r.topic.leaders) {
		return nil, errNoAnswer
	}
	wanted := kmsg.NewFetchRequestTopicPartition()
	wanted.Partition, wanted.FetchOffset, wanted.PartitionMaxBytes = s.partition, s.start, pageBytes
	request := kmsg.NewPtrFetchRequest()
	request.IsolationLevel, request.MaxBytes = readCommitted, pageBytes
	request.Topics = []kmsg.FetchRequestTopic{{Topic: r.topic.name, TopicID: r.topic.id, Partitions: []kmsg.FetchRequestTopicPartition{wanted}}}
	response, err := request.RequestWith(ctx, r.client.Broker(int(r.topic.leaders[s.partition])))
	switch {
	case errors.Is(err, kgo.ErrClientClosed):
		return nil, errClosed
	case err != nil:
		return nil, fmt.Errorf("%w: %w", errNoAnswer, err)
	case len(response.Topics) != 1 || len(response.Topics[0].Partitions) != 1:
		return nil, errNoAnswer
	}
	got, next := kgo.ProcessFetchPartition(
		kgo.ProcessFetchPartitionOpts{Topic: r.topic.name, Partition: s.partition, Offset: s.start, IsolationLevel: kgo.ReadCommitted()},
		&response.Topics[0].Partitions[0], r.decompressor, nil)
	switch {
	case errors.Is(got.Err, kerr.OffsetOutOfRange):
		return nil, r.clamp(ctx, s)
	case got.Err != nil:
		return nil, got.Err
	case next == s.start && next < got.LastStableOffset:
		return nil, errNoAnswer
	}
	s.start, s.end = next, min(s.end, max(got.LastStableOffset, next))
	return got.Records, nil
}

// clamp cuts a stretch to what is left after records were deleted.
func (r *reader) clamp(ctx context.Context, s *stretch) error {
	logs, err := bounds(ctx, r.client, true, r.topic.name)
	if err == nil {
		log := logs[place{r.topic.name, s.partition}]
		s.start, s.end = max(s.start, log.start), min(s.end, log.end)
	}
	return err
}

// Peek yields the records of the source that its group has not finished, one partition
// after another. It joins no group and commits nothing.
func (t *Transport) Peek(ctx context.Context, source transport.Source) iter.Seq2[*handler.Message, error] {
	return func(yield func(*handler.Message, error) bool) {
		if err := t.peek(ctx, source, yield); err != nil {
			yield(nil, t.failed("peek", err))
		}
	}
}

func (t *Transport) peek(ctx context.Context, source transport.Source, yield func(*handler.Message, error) bool) error {
	l, client, err := t.locate(source)
	if err != nil {
		return err
	}
	r, err := newReader(ctx, client, l.Topic)
	if err != nil {
		return err
	}
	committed, err := commits(ctx, client, l.Group, r.topic)
	if err != nil {
		return err
	}
	stretches, err := r.stretches(ctx)
	if err != nil {
		return err
	}
	for _, s := range stretches {
		from, _, _ := l.position(r.topic, s.partition, committed, s.span)
		for s.start = from.offset; s.start < s.end; {
			records, err := r.page(ctx, &s, from.finished)
			if err != nil {
				return err
			}
			for _, record := range records {
				if !yield(new(messageOf(r.topic, record)), nil) {
					return nil
				}
			}
		}
	}
	return nil
}
