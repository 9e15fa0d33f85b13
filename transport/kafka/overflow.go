package kafka

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/transport"
)

// A dead-letter topic that Settle did not create may take smaller records than the source.
// Letters that do not fit go whole to an overflow topic, which exists only once it is needed.

// overflowRef starts the references of its letters.
const overflowRef = "large:"

// overflow is the layout with that topic for its dead letters. The state topic serves both.
func (l *layout) overflow() *layout {
	o := *l
	o.DeadLetterTopic += ".large"
	return &o
}

// ensureOverflow checks the topic, having created it if provision allows.
func (l *layout) ensureOverflow(ctx context.Context, client *kgo.Client, provision transport.Provision) (name string, err error) {
	o := l.overflow()
	if provision == transport.ProvisionAll { // but not the source
		provision = transport.ProvisionSide
	}
	s, err := o.survey(ctx, client, transport.Plan{}, provision, false)
	if err != nil {
		return "", err
	}
	return o.DeadLetterTopic, cmp.Or(s.need(o.DeadLetterTopic, kadm.OpWrite), s.topics[o.DeadLetterTopic].keepsEveryRecord())
}

// sendOverflow stores dead letters that have failed for being too large.
func (r *receiver) sendOverflow(ctx context.Context, settlements []*transport.Settlement) {
	name, err := r.layout.ensureOverflow(ctx, r.client, r.transport.config.Provision)
	if err != nil {
		for _, s := range settlements {
			s.Err = fmt.Errorf("%w; or let `settle provision` create a topic for such letters: %w", s.Err, err)
		}
		return
	}
	r.log.WarnContext(ctx, "dead letters that are too large for their topic go to another", "topic", name, "messages", len(settlements))
	r.sendCopies(ctx, name, settlements)
}

// allLetters is the letters of the dead-letter topic, and then those of the overflow topic.
type allLetters struct {
	*deadLetters
	large *deadLetters
}

func withOverflow(q *deadLetters) deadletter.Queue {
	return allLetters{q, &deadLetters{transport: q.transport, layout: q.layout.overflow(), client: q.client}}
}

// overflowed is false for a client that may not see the topic, since Kafka does not
// tell it whether there is one.
func (q allLetters) overflowed(ctx context.Context) (bool, error) {
	name := q.large.layout.DeadLetterTopic
	if checkTopicName(name) != nil {
		return false, nil //nolint:nilerr // there can be no such topic
	}
	_, err := describeOne(ctx, q.client, name, kadm.OpDescribe)
	if isMissing(err) || isDenied(err) {
		return false, nil
	}
	return err == nil, q.transport.failed("look for large dead letters", err)
}

func (q allLetters) Stats(ctx context.Context) (deadletter.Stats, error) {
	stats, err := q.deadLetters.Stats(ctx)
	if err != nil {
		return stats, err
	}
	if found, err := q.overflowed(ctx); !found {
		return stats, err
	}
	large, err := q.large.Stats(ctx)
	stats.Depth, stats.Oldest = stats.Depth+large.Depth, earliest(stats.Oldest, large.Oldest)
	return stats, err
}

func (q allLetters) Browse(ctx context.Context) iter.Seq2[*deadletter.Letter, error] {
	return readBoth(ctx, q, (*deadLetters).Browse, markLarge)
}

func (q allLetters) Claim(ctx context.Context) iter.Seq2[[]*deadletter.Letter, error] {
	return readBoth(ctx, q, (*deadLetters).Claim, func(page []*deadletter.Letter) {
		for _, l := range page {
			markLarge(l)
		}
	})
}

func markLarge(l *deadletter.Letter) { l.Ref = overflowRef + l.Ref }

func readBoth[T any](ctx context.Context, q allLetters, read func(*deadLetters, context.Context) iter.Seq2[T, error], mark func(T)) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for item, err := range read(q.deadLetters, ctx) {
			if !yield(item, err) || err != nil {
				return
			}
		}
		if found, err := q.overflowed(ctx); !found {
			if err != nil {
				var none T
				yield(none, err)
			}
			return
		}
		for item, err := range read(q.large, ctx) {
			if err == nil {
				mark(item)
			}
			if !yield(item, err) {
				return
			}
		}
	}
}

// Remove is given letters of one page, and so of one topic.
func (q allLetters) Remove(ctx context.Context, letters []*deadletter.Letter) error {
	if len(letters) == 0 || !strings.HasPrefix(letters[0].Ref, overflowRef) {
		return q.deadLetters.Remove(ctx, letters)
	}
	plain := make([]*deadletter.Letter, len(letters))
	for i, l := range letters {
		ref, large := strings.CutPrefix(l.Ref, overflowRef)
		if !large {
			return fmt.Errorf("kafka: dead letter %.40q is not in the page that is being claimed", l.Ref)
		}
		plain[i] = &deadletter.Letter{Ref: ref}
	}
	return q.large.Remove(ctx, plain)
}
