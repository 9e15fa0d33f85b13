package kafka

import (
	"cmp"
	"context"
	"fmt"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/transport"
)

// A dead-letter topic that Settle did not create may take smaller records than the source.
// Letters that do not fit go whole to an overflow topic, which exists only once it is needed.

// overflowRef starts the references of its letters.
const overflowRef = "large:"

// overflowTopic shares the dead-letter topic's state topic.
func (l *layout) overflowTopic() string { return l.DeadLetterTopic + ".large" }

// ensureOverflow checks the topic, having created it if provision allows.
func (l *layout) ensureOverflow(ctx context.Context, client *kgo.Client, provision transport.Provision) (name string, err error) {
	o := *l
	o.DeadLetterTopic = l.overflowTopic()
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

// hasOverflow is false for a client that may not see the topic, since Kafka does not
// tell it whether there is one.
func (l *layout) hasOverflow(ctx context.Context, client *kgo.Client) (bool, error) {
	name := l.overflowTopic()
	if checkTopicName(name) != nil {
		return false, nil //nolint:nilerr // there can be no such topic
	}
	_, err := describeOne(ctx, client, name, kadm.OpDescribe)
	if isMissing(err) || isDenied(err) {
		return false, nil
	}
	return err == nil, err
}
