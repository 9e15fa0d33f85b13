package kafka_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/transport"
)

func TestRecordTooLargeForTheDeadLetterTopicIsALetterLikeAnyOther(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source, large := c.source(t, 1), noise(20_000)
		c.create(t, source.Name+".dlq", 1, "max.message.bytes=10000")
		c.produce(t, source.Name, &kgo.Record{Key: []byte("k"), Value: large}, &kgo.Record{Key: []byte("k"), Value: []byte{1}})
		k := c.connect(t)
		l := receive(t, k, source)
		for _, d := range l.take(2) {
			l.settle(deadLetter(source, d, errors.New("no such order")))
		}

		q := openQueue(t, k, source)
		letters := browse(t, q)
		same(t, "letters", refs(letters), []string{"0:0", "large:0:0"})
		same(t, "depth", depth(t, q), 2)
		if got := letters[len(letters)-1]; !bytes.Equal(got.Message.Body, large) || got.Record.Error != "no such order" || got.Foreign {
			t.Errorf("the large letter has %d bytes and the record %+v", len(got.Message.Body), got.Record)
		}

		manager := deadletter.Manager{Queue: q, Source: source.Name}
		options := deadletter.RedriveOptions{OutOfOrder: true}
		options.Filter.Refs = []string{"large:0:0"}
		_, err := manager.Redrive(t.Context(), options)
		check(t, err)
		same(t, "letters after the redrive", refs(browse(t, q)), []string{"0:0"})
		same(t, "depth", depth(t, q), 1)
		if !bytes.Equal(l.take(1)[0].Message.Body, large) {
			t.Error("the redriven message has another body")
		}
	})
}

func TestProvisionMakesRoomForLargeLettersOnlyWhereItIsNeeded(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	k, roomy, tight := c.connect(t), c.source(t, 1), c.source(t, 1)
	c.create(t, tight.Name+".dlq", 1, "max.message.bytes=10000")
	for source, want := range map[transport.Source]bool{roomy: false, tight: true} {
		check(t, k.Provision(t.Context(), source, plan()))
		same(t, "whether there is an overflow topic", c.has(t, source.Name+".dlq.large"), want)
	}
}

func TestDeadLettersOfAMisspeltGroupAreAnErrorAndCreateNothing(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := transport.Source{Name: c.source(t, 1).Name, Group: "biling"}
		_, err := c.connect(t).DeadLetters(t.Context(), source)
		wantError(t, err, transport.ErrNotFound, source.String()+".dlq")
		for _, suffix := range []string{".dlq", ".dlq.state", ".retry.1s"} {
			same(t, "whether there is a topic "+suffix, c.has(t, source.String()+suffix), false)
		}
	})
}

func TestClaimLeavesLargeLettersThatCameAfterItStarted(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		dlq, large := source.Name+".dlq", source.Name+".dlq.large"
		for _, name := range []string{dlq, large} {
			c.create(t, name, 1)
			c.fill(t, name, 0, 1)
		}
		q := openQueue(t, c.connect(t), source)
		var claimed []string
		for page, err := range q.Claim(t.Context()) {
			check(t, err)
			if claimed == nil {
				c.fill(t, large, 0, 1)
			}
			claimed = append(claimed, refs(page)...)
			check(t, q.Remove(t.Context(), page))
		}
		same(t, "claimed letters", claimed, []string{"0:0", "large:0:0"})
		same(t, "letters that are left", refs(browse(t, q)), []string{"large:0:1"})
	})
}
