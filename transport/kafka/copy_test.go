package kafka_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
)

func retryAt(source transport.Source, d *transport.Delivery, due time.Time) transport.Settlement {
	state := stamp.State{Source: source.Name, Group: source.Group, Attempts: 1, Due: due}
	return transport.Settlement{Delivery: d, Action: transport.Retry, Copy: &transport.Copy{Due: due, Stamp: stamp.Write(&d.Message, state)}}
}

func headers(pairs ...string) (all []kgo.RecordHeader) {
	for pair := range slices.Chunk(pairs, 2) {
		all = append(all, kgo.RecordHeader{Key: pair[0], Value: []byte(pair[1])})
	}
	return all
}

func TestIDAndTypeComeFromHeadersOrThePosition(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.produce(t, source.Name,
		&kgo.Record{Headers: headers("ce_id", "event", "message-id", "old", "message-id", "own", "type", "Placed", "ce_type", "x")},
		&kgo.Record{Headers: headers("message-id", "", "ce_id", "event", "ce_type", "com.example.placed")},
		&kgo.Record{})
	var got []string
	for _, d := range receive(t, c.connect(t), source).take(3) {
		got = append(got, d.Message.ID+" "+d.Message.Type)
	}
	same(t, "ids and types", got[:2], []string{"own Placed", "event com.example.placed"})
	if !strings.HasSuffix(got[2], ":0:2 ") || strings.Contains(got[2], source.Name) {
		t.Errorf("a bare record has the id %q, want the topic's id, the partition and the offset", got[2])
	}
}

func TestTombstonesBinaryKeysAndRepeatedHeadersSurviveCopies(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		type content struct {
			Key, Value []byte
			Headers    []kgo.RecordHeader
		}
		originals := []content{
			{Key: []byte{0, 0xff, '\n'}, Headers: []kgo.RecordHeader{{Key: "a", Value: []byte{1}}, {Key: "b"}, {Key: "a", Value: []byte{}}}},
			{Key: []byte{}, Value: []byte{}},
			{Value: []byte("no key")},
		}
		source := c.source(t, 1)
		for _, o := range originals {
			c.produce(t, source.Name, &kgo.Record{Key: o.Key, Value: o.Value, Headers: o.Headers, Timestamp: time.Now().Add(-time.Hour)})
		}
		l := receive(t, c.connect(t), source, withRetryTopics)
		due := time.Now().Add(time.Second)
		for i, d := range l.take(3) {
			same(t, "body", d.Message.Body, originals[i].Value)
			same(t, "key", d.Message.Key, string(originals[i].Key))
			l.settle(retryAt(source, d, due))
		}
		for _, d := range l.take(3) {
			if time.Now().Before(due) {
				t.Error("a retry copy came back early")
			}
			stamp.Restore(&d.Message)
			l.settle(deadLetter(source, d, nil))
		}
		for i, r := range c.read(t, source.Name+".dlq", 3) {
			own := slices.DeleteFunc(r.Headers, func(h kgo.RecordHeader) bool { return strings.HasPrefix(h.Key, "settle-") })
			same(t, "dead letter", content{r.Key, r.Value, append([]kgo.RecordHeader(nil), own...)}, originals[i])
			if time.Since(r.Timestamp) > 30*time.Minute {
				t.Error("the copy has its original's timestamp, so retention would take it early")
			}
		}
	})
}

func TestWaitingRetryHoldsUpNeitherTheSourceNorShorterTiers(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 2)
	l := receive(t, c.connect(t), source, withRetryTopics)
	d := l.take(2)
	l.settle(retryAt(source, d[0], time.Now().Add(30*time.Minute)), retryAt(source, d[1], time.Now().Add(time.Second)))
	c.read(t, source.Name+".retry.10m", 1)
	same(t, "topic of the first copy back", l.take(1)[0].Message.Origin.Entity, source.Name+".retry.1s")
	c.fill(t, source.Name, 0, 1)
	same(t, "next delivery", l.take(1)[0].Message.Origin, handler.Origin{Entity: source.Name, Offset: 2})
}

func TestBacklogOfWaitingRetriesDoesNotStopTheSource(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	const partitions = 40 // together more than is ever read ahead
	c.create(t, source.Name+".retry.10m", partitions)
	due := headers(stamp.Version, "1", stamp.Due, time.Now().Add(time.Hour).Format(time.RFC3339))
	for p := range int32(partitions) {
		c.produce(t, source.Name+".retry.10m", &kgo.Record{Partition: p, Value: make([]byte, 900_000), Headers: due})
	}
	var fetched meter
	l := receive(t, c.connect(t, withOptions(kgo.WithHooks(&fetched))), source, withRetryTopics)
	testenv.Eventually(t, "the retries to be fetched", func() bool { return fetched.records.Load() >= partitions })
	for range 2 {
		c.fill(t, source.Name, 0, 1)
		same(t, "topic", l.take(1)[0].Message.Origin.Entity, source.Name)
	}
}

func TestDueRetryWithNoShareOfTheWindowWaitsWithoutSpinning(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	tier := source.Name + ".retry.10s"
	c.create(t, tier, 1)
	l := receive(t, c.connect(t), source, func(p *transport.Plan) { p.Concurrency, p.Window = 1, 8 })
	c.fill(t, source.Name, 0, 1)
	l.take(1)
	due := time.Now().Add(2 * time.Second)
	c.produce(t, tier, &kgo.Record{}, &kgo.Record{}, &kgo.Record{Headers: headers(stamp.Version, "1", stamp.Due, due.Format(time.RFC3339Nano))})
	held := l.take(2)
	c.fill(t, source.Name, 0, 3)
	l.take(3)
	time.Sleep(time.Until(due) + 500*time.Millisecond)
	l.locked(func() {
		if l.asked > 200 {
			t.Errorf("the receiver asked for room %d times", l.asked)
		}
	})
	l.complete(held...)
	l.take(1)
}

func TestSharedRetryTopicGivesEachGroupItsOwnCopies(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	billing := c.source(t, 1)
	audit := billing
	billing.Group, audit.Group = "billing", "audit"
	shared := kafka.SourceConfig{RetryPrefix: billing.Name + ".retry"}
	c.fill(t, billing.Name, 0, 1)
	a := receive(t, c.connect(t, withSource(billing, shared)), billing, withRetryTopics)
	b := receive(t, c.connect(t, withSource(audit, shared)), audit, withRetryTopics)
	a.settle(retryAt(billing, a.take(1)[0], time.Now()))
	b.settle(retryAt(audit, b.take(1)[0], time.Now()))
	same(t, "group of billing's copy", a.take(1)[0].Message.Headers.Text(stamp.Group), "billing")
	same(t, "group of audit's copy", b.take(1)[0].Message.Headers.Text(stamp.Group), "audit")
}

func TestRecordWithNoTopicLargeEnoughStaysAndSparesItsNeighbours(t *testing.T) {
	t.Parallel()
	test := func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		c.create(t, source.Name+".dlq", 1, "max.message.bytes=10000")
		bodies := [][]byte{{1}, noise(20_000), {2}, noise(9_500), bytes.Repeat([]byte{3}, 500_000)}
		for _, body := range bodies {
			c.produce(t, source.Name, &kgo.Record{Value: body})
		}
		k := c.connect(t, provision(transport.ProvisionNone))
		l := receive(t, k, source)
		var settlements []transport.Settlement
		for _, d := range l.take(len(bodies)) {
			settlements = append(settlements, deadLetter(source, d, fmt.Errorf("%x", noise(5000))))
		}
		for i, err := range l.try(settlements...) {
			if i != 1 {
				check(t, err)
			} else if err == nil || errors.Is(err, transport.ErrLeaseLost) || !strings.Contains(err.Error(), source.Name+".dlq") || !strings.Contains(err.Error(), "max.message.bytes") {
				t.Errorf("the record that cannot fit gave %v, want an error that names the topic and the setting", err)
			}
		}
		l.close()
		same(t, "committed offset", c.committed(t, source, 0).At, 1)
		var sizes []int
		for _, letter := range browse(t, openQueue(t, k, source)) {
			sizes = append(sizes, len(letter.Message.Body))
			same(t, "reason", letter.Record.Reason, "Failed")
		}
		slices.Sort(sizes)
		same(t, "sizes of the dead letters", sizes, []int{1, 1, 9_500, 500_000})
	}
	onBoth(t, test)
	t.Run("limit unknown", func(t *testing.T) {
		c := fakeCluster(t)
		c.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.DescribeConfigs}, Err: kerr.TopicAuthorizationFailed, Count: -1})
		test(t, c)
	})
}

func TestCreatedTopicsHaveRoomForWhateverTheSourceComesToTake(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1, "max.message.bytes=10000")
		k := c.connect(t)
		l := receive(t, k, source)
		c.limit(t, source.Name, "300000")
		c.produce(t, source.Name, &kgo.Record{Value: noise(299_900)})
		l.settle(deadLetter(source, l.take(1)[0], errors.New("declined")))
		queue := openQueue(t, k, source)
		letters := browse(t, queue)
		same(t, "error", letters[0].Record.Error, "declined")
		check(t, queue.Send(t.Context(), letters))
		same(t, "size of the redriven record", len(l.take(1)[0].Message.Body), 299_900)
	})
}

func TestClusterThatCapsRecordSizeStillGetsItsSideTopics(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1, "max.message.bytes=10000")
	c.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.CreateTopics}, Err: kerr.PolicyViolation})
	c.produce(t, source.Name, &kgo.Record{Value: noise(9_900)})
	k := c.connect(t)
	l := receive(t, k, source)
	l.settle(deadLetter(source, l.take(1)[0], errors.New("declined")))
	same(t, "error", browse(t, openQueue(t, k, source))[0].Record.Error, "declined")
}

func TestDeletedDeadLetterTopicKeepsTheOriginalUntilItIsBack(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		c.fill(t, source.Name, 0, 2)
		l := receive(t, c.connect(t), source)
		d := l.take(2)
		l.settle(deadLetter(source, d[0], nil))
		c.delete(t, source.Name+".dlq")
		if err := l.try(deadLetter(source, d[1], nil))[0]; !errors.Is(err, transport.ErrNotFound) || !strings.Contains(err.Error(), source.Name+".dlq") {
			t.Fatalf("got %v, want an error that names the missing topic", err)
		}
		c.create(t, source.Name+".dlq", 1)
		l.settle(deadLetter(source, d[1], nil))
		c.read(t, source.Name+".dlq", 1)
	})
}

func TestWriteThatHangsHoldsUpNeitherCompletionsNorItsCaller(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 2)
	l := receive(t, c.connect(t), source)
	d := l.take(2)
	fault := c.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.NotEnoughReplicasAfterAppend, Count: -1})
	ctx, cancel := context.WithCancel(t.Context())
	stuck, returned := []transport.Settlement{deadLetter(source, d[1], nil)}, make(chan struct{})
	go func() {
		defer close(returned)
		l.Settle(ctx, stuck)
	}()
	testenv.Eventually(t, "the write", func() bool { return fault.Hits() > 0 })
	l.complete(d[0])
	testenv.Eventually(t, "the commit", func() bool { return c.committed(t, source, 0).At == 1 })
	cancel()
	if <-returned; !errors.Is(stuck[0].Err, context.Canceled) {
		t.Errorf("got %v, want the context's error", stuck[0].Err)
	}
	l.close()
	same(t, "committed offset", c.committed(t, source, 0).At, 1)
}

func TestPublishWritesTextHeadersAndKeepsOrderAroundALargeRecord(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1, "max.message.bytes=3000000")
		k := c.connect(t, withSource(transport.Source{Name: "alias"}, kafka.SourceConfig{Topic: source.Name}))
		check(t, k.Publish(t.Context(), "alias",
			handler.Outgoing{ID: "1", Key: "k", Type: "T", CorrelationID: "c", ContentType: "text/plain", Headers: handler.Headers{
				{Key: "n", Value: int32(-7)}, {Key: "at", Value: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)}, {Key: "t", Value: map[string]any{"a": true}},
			}},
			handler.Outgoing{ID: "2", Key: "k", Body: noise(2_000_000)},
			handler.Outgoing{ID: "3", Key: "k"}))
		records := c.read(t, source.Name, 3)
		same(t, "headers", records[0].Headers, headers("n", "-7", "at", "2026-01-02T03:04:05Z", "t", `{"a":true}`,
			"message-id", "1", "type", "T", "correlation-id", "c", "content-type", "text/plain"))
		same(t, "size of the second", len(records[1].Value), 2_000_000)

		for want, err := range map[string]error{
			"message 1: a record of 4": k.Publish(t.Context(), source.Name, handler.Outgoing{}, handler.Outgoing{Body: noise(4_000_000)}),
			`header "f" has a func()`:  k.Publish(t.Context(), source.Name, handler.Outgoing{Headers: handler.Headers{{Key: "f", Value: func() {}}}}),
			`.typo": not found`:        k.Publish(t.Context(), source.Name+".typo", handler.Outgoing{}),
			`"a b" is no topic name`:   k.Publish(t.Context(), "a b", handler.Outgoing{}),
		} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want an error with %q", err, want)
			}
		}
	})
}
