package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/transport"
)

// deadLetters is a dead-letter topic and its overflow topic, less what the state topic says was removed.
type deadLetters struct {
	transport *Transport
	layout    *layout
	client    *kgo.Client
	// claimed gives, by the prefix of its letters' references, each topic's identity as the latest Claim found it.
	claimed sync.Map
	// untidy is set by Remove.
	untidy atomic.Bool
}

// A claimed page ends with the fetch that reaches either of these.
const claimLetters, claimBytes = 2048, 4 << 20

// DeadLetters opens the dead-letter topic of a source. It joins no group.
func (t *Transport) DeadLetters(ctx context.Context, source transport.Source) (deadletter.Queue, error) {
	l, client, err := t.locate(source)
	if err != nil {
		return nil, t.failed("open dead letters", err)
	}
	// It creates nothing, so that a misspelt group leaves no topics behind.
	if _, err := describeOne(ctx, client, l.DeadLetterTopic, kadm.OpDescribe); err != nil {
		return nil, t.failed("open dead letters", err)
	}
	return &deadLetters{transport: t, layout: l, client: client}, nil
}

// ensure checks a side topic, and creates it as a worker would if it is missing.
func (q *deadLetters) ensure(ctx context.Context, name string, right kadm.ACLOperation) error {
	_, err := describeOne(ctx, q.client, name, right)
	if !isMissing(err) || q.transport.config.Provision == transport.ProvisionNone {
		return err
	}
	s, err := q.layout.survey(ctx, q.client, transport.Plan{}, q.transport.config.Provision, false)
	if err != nil {
		return err
	}
	if err := s.need(name, right); err != nil {
		return errors.Join(s.need(q.layout.Topic, kadm.OpDescribe), err)
	}
	return nil
}

func (q *deadLetters) Stats(ctx context.Context) (deadletter.Stats, error) {
	stats := deadletter.Stats{Name: q.layout.DeadLetterTopic}
	snapshots, err := q.snapshots(ctx, false)
	for i := 0; err == nil && i < len(snapshots); i++ {
		err = snapshots[i].addTo(ctx, &stats)
	}
	return stats, q.transport.failed("count dead letters", err)
}

func (q *deadLetters) Browse(ctx context.Context) iter.Seq2[*deadletter.Letter, error] {
	return func(yield func(*deadletter.Letter, error) bool) {
		err := q.read(ctx, false, func(page []*deadletter.Letter) bool {
			return !slices.ContainsFunc(page, func(l *deadletter.Letter) bool { return !yield(l, nil) })
		})
		if err != nil {
			yield(nil, q.transport.failed("read dead letters", err))
		}
	}
}

// Claim locks nothing. It looks for other operators' removals before each page, so two
// at once may send some letters twice, under the same id, and cannot lose one.
func (q *deadLetters) Claim(ctx context.Context) iter.Seq2[[]*deadletter.Letter, error] {
	return func(yield func([]*deadletter.Letter, error) bool) {
		defer q.tidy(ctx)
		err := q.ensure(ctx, q.layout.StateTopic, kadm.OpWrite)
		if err == nil {
			err = q.read(ctx, true, func(page []*deadletter.Letter) bool { return yield(page, nil) })
		}
		if err != nil {
			yield(nil, q.transport.failed("claim dead letters", err))
		}
	}
}

func (q *deadLetters) read(ctx context.Context, claiming bool, yield func([]*deadletter.Letter) bool) error {
	snapshots, err := q.snapshots(ctx, claiming)
	if err != nil {
		return err
	}
	length := 1
	if claiming {
		length = claimLetters
	}
	for _, s := range snapshots {
		if claiming {
			q.claimed.Store(s.parser.refPrefix, s.topic.identity)
		}
		for p, err := range ahead(ctx, s.pages(length)) {
			if claiming && err == nil {
				err = s.ledger.catchUp(ctx)
			}
			if err = cmp.Or(err, ctx.Err()); err != nil {
				return err
			}
			if letters := p.without(s.ledger.removed[p.partition]); len(letters) > 0 && !yield(letters) {
				return nil
			}
		}
	}
	return nil
}

// Remove is given letters of one page, and so of one topic.
func (q *deadLetters) Remove(ctx context.Context, letters []*deadletter.Letter) error {
	var prefix string
	if len(letters) > 0 && strings.HasPrefix(letters[0].Ref, overflowRef) {
		prefix = overflowRef
	}
	identity, claimed := q.claimed.Load(prefix)
	offsets := map[int32][]span{}
	for _, l := range letters {
		place, sameTopic := strings.CutPrefix(l.Ref, prefix)
		partition, offset, _ := strings.Cut(place, ":")
		p, badPartition := strconv.ParseUint(partition, 10, 31)
		o, badOffset := strconv.ParseUint(offset, 10, 62)
		if !claimed || !sameTopic || badPartition != nil || badOffset != nil {
			return fmt.Errorf("kafka: dead letter %.40q is not in a page that is being claimed", l.Ref)
		}
		offsets[int32(p)] = append(offsets[int32(p)], span{int64(o), int64(o) + 1})
	}
	var records []*kgo.Record
	for partition, some := range offsets {
		records = append(records, removal{identity.(string), partition, spansOf(some)}.record())
	}
	q.untidy.Store(true)
	return q.transport.failed("remove dead letters", q.transport.producer.sendAll(ctx, q.layout.StateTopic, records))
}

// tidy erases the removed letters at the start of each partition, and forgets the
// removals that are no longer needed. It is only housekeeping, so it may fail.
func (q *deadLetters) tidy(ctx context.Context) {
	if !q.untidy.Swap(false) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if snapshots, err := q.snapshots(ctx, true); err == nil {
		for _, s := range snapshots {
			q.tidyTopic(ctx, s)
		}
	}
}

func (q *deadLetters) tidyTopic(ctx context.Context, s *snapshot) {
	var erase kadm.Offsets
	for _, log := range s.unread {
		if floor := min(s.ledger.removed[log.partition].skip(log.start), log.end); floor > log.start {
			erase.AddOffset(s.topic.name, log.partition, floor, -1)
		}
	}
	if len(erase) > 0 && q.layout.ownsDeadLetters && s.topic.need(kadm.OpDelete) == nil {
		_, _ = kadm.NewClient(q.client).DeleteRecords(ctx, erase)
	}
	if logs, err := s.stretches(ctx); err == nil {
		_ = q.transport.producer.sendAll(ctx, q.layout.StateTopic, s.ledger.obsolete(logs))
	}
}

// Send writes to the consumer's shortest retry topic, since every group reads the source.
func (q *deadLetters) Send(ctx context.Context, letters []*deadletter.Letter) error {
	records, owner := make([]*kgo.Record, len(letters)), q.layout.owner().header()
	for i, l := range letters {
		var err error
		if records[i], err = newRecord(&l.Message); err != nil {
			return fmt.Errorf("kafka: send dead letter %.40q: %w", l.Ref, err)
		}
		q.layout.address(records[i], l.Message.Headers, owner)
	}
	inbox := q.layout.tiers[0]
	err := q.transport.producer.sendAll(ctx, inbox, records)
	if isMissing(err) {
		if err = q.ensure(ctx, inbox, kadm.OpWrite); err == nil {
			err = q.transport.producer.sendAll(ctx, inbox, records)
		}
	}
	return q.transport.failed("send dead letters", err)
}

func (*deadLetters) Close() error { return nil }
