package kafka_test

import (
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
)

func TestGroupsThatDifferOnlyInConfigurationKeepTheirCopiesApart(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 2)
	var k *kafka.Transport
	for i, group := range []string{"billing", "audit"} {
		k = c.connect(t, withSource(source, kafka.SourceConfig{Group: group, RetryPrefix: "retry", DeadLetterTopic: "dead"}))
		l := receive(t, k, source, withRetryTopics)
		d := l.take(2)[i]
		l.settle(retryAt(source, d, time.Now()))
		back := l.take(1)[0]
		same(t, "the copy that "+group+" got", back.Message.Origin, handler.Origin{Entity: "retry.1s", Offset: int64(i)})
		l.settle(deadLetter(source, back, nil))
	}
	var foreign []bool
	for _, letter := range browse(t, openQueue(t, k, source)) {
		foreign = append(foreign, letter.Foreign)
	}
	same(t, "letters that are not audit's", foreign, []bool{true, false})
}

func TestRetryOutlivesANewNameForItsSource(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source, renamed := c.source(t, 1), transport.Source{Name: "renamed"}
	c.fill(t, source.Name, 0, 1)
	before := receive(t, c.connect(t), source, withRetryTopics)
	before.settle(retryAt(source, before.take(1)[0], time.Now()))
	before.close()
	after := receive(t, c.connect(t, withSource(renamed, kafka.SourceConfig{Topic: source.Name})), renamed, withRetryTopics)
	check(t, after.take(1)[0].Unreadable)
}

func TestSourcesOfOneGroupThatShareRetryTopicsLoseNothing(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	orders, refunds := c.source(t, 1), c.source(t, 1)
	shared := kafka.SourceConfig{Group: "billing", RetryPrefix: "billing.retry"}
	k := c.connect(t, func(c *kafka.Config) {
		c.Sources = map[string]kafka.SourceConfig{orders.Name: shared, refunds.Name: shared}
	})
	c.fill(t, orders.Name, 0, 1)
	first := receive(t, k, orders, withRetryTopics)
	first.settle(retryAt(orders, first.take(1)[0], time.Now()))
	wantError(t, receive(t, k, refunds, withRetryTopics).failure(), nil, "RetryPrefix", orders.Name, refunds.Name)
	first.close()

	second := receive(t, k, refunds, withRetryTopics) // as in another process
	d := second.take(1)[0]
	wantError(t, d.Unreadable, nil, "RetryPrefix")
	second.settle(deadLetter(refunds, d, d.Unreadable))
	same(t, "Foreign", browse(t, openQueue(t, k, refunds))[0].Foreign, true)
}
