package kafka_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
)

func same[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestNextOwnerGetsOnlyWhatIsUnfinished(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		c.fill(t, source.Name, 0, 10)
		first := receive(t, c.connect(t), source)
		d := first.take(10)
		mark := &transport.Mark{Attempts: 3, Due: time.UnixMilli(2_000_000_000_000)}
		first.complete(d[0], d[1], d[3], d[4], d[5], d[8], d[9])
		first.settle(transport.Settlement{Delivery: d[6], Action: transport.Note, Mark: mark})
		first.settle(each(transport.Release, d[2], d[6], d[7])...)
		first.close()
		same(t, "committed offset", c.committed(t, source, 0).At, 2)

		c.fill(t, source.Name, 0, 1)
		d = receive(t, c.connect(t), source).take(4)
		same(t, "offsets", offsets(d), []int64{2, 6, 7, 10})
		same(t, "marks", []*transport.Mark{d[0].Mark, d[1].Mark}, []*transport.Mark{nil, mark})
		if slices.ContainsFunc(d, func(d *transport.Delivery) bool { return d.Redelivered }) {
			t.Error("a record that was given back in good order is Redelivered")
		}
	})
}

func TestCrashMakesOnlyTheRecordsWithinReachSuspect(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		c.fill(t, source.Name, 0, 3)
		static := func(c *kafka.Config) { c.InstanceID = "only" } // so that no session has to run out
		first := receive(t, c.connect(t, static, func(c *kafka.Config) { c.CommitInterval = time.Hour }), source)
		d := first.take(3)
		mark := &transport.Mark{Runners: []uint32{7}}
		first.settle(transport.Settlement{Delivery: d[1], Action: transport.Note, Mark: mark, Durable: true})
		first.crash()

		// An owner that gives suspects back in good order does not clear them.
		second := receive(t, c.connect(t, static), source)
		second.settle(each(transport.Release, second.take(3)...)...)
		second.close()

		c.fill(t, source.Name, 0, 1)
		var suspect []bool
		d = receive(t, c.connect(t, static), source).take(4)
		for _, d := range d {
			suspect = append(suspect, d.Redelivered)
		}
		same(t, "Redelivered", suspect, []bool{true, true, true, false})
		same(t, "mark", d[1].Mark, mark)
	})
}

func TestNothingIsDeliveredUntilItsReachIsCommitted(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 1)
	fault := c.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetCommit}, Count: -1})
	l := receive(t, c.connect(t), source)
	testenv.Eventually(t, "refused commits to be reported", func() bool { return fault.Hits() > 10 && l.report() != nil })
	same(t, "deliveries", len(l.takeAll()), 0)
	fault.Remove()
	l.take(1)
	testenv.Eventually(t, "the report to be cleared", func() bool { return l.report() == nil })
}

func TestMetadataThatCannotBeTrustedMeansReplay(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	for name, change := range map[string]func(*kadm.Offset){
		"another client's": func(o *kadm.Offset) { o.Metadata = "consumer-1-3f0c" },
		"a later version":  func(o *kadm.Offset) { o.Metadata = strings.Replace(o.Metadata, "settle1", "settle2", 1) },
		"cut short":        func(o *kadm.Offset) { o.Metadata = o.Metadata[:len(o.Metadata)-2] },
		"offset reset":     func(o *kadm.Offset) { o.At = 0 },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source := c.source(t, 1)
			c.fill(t, source.Name, 0, 4)
			first := receive(t, c.connect(t), source)
			d := first.take(4)
			first.complete(d[0], d[2], d[3])
			first.close()

			commit := c.committed(t, source, 0)
			change(&commit)
			check(t, c.admin.CommitAllOffsets(t.Context(), source.Name, kadm.Offsets{source.Name: {0: commit}}))
			c.fill(t, source.Name, 0, 4)
			want := []int64{0, 1, 2, 3, 4}[commit.At:]
			same(t, "offsets", offsets(receive(t, c.connect(t), source).take(len(want))), want)
		})
	}
}

func TestScatteredProgressFitsTheBrokersLimit(t *testing.T) {
	t.Parallel()
	c := realCluster(t) // kfake has no limit
	source := c.source(t, 1)
	const n = 8000
	c.fill(t, source.Name, 0, n)
	first := receive(t, c.connect(t), source)
	var want []int64
	for i, d := range first.take(n) {
		if i*i%7 < 2 {
			want = append(want, int64(i))
		} else {
			first.complete(d)
		}
	}
	first.close()
	same(t, "offsets", offsets(receive(t, c.connect(t), source).take(len(want))), want)
}

func TestCommitShrinksForABrokerWithALowerLimit(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 20)
	c.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetCommit}, Err: kerr.OffsetMetadataTooLarge, Count: -1, When: func(r kmsg.Request) bool {
		return *r.(*kmsg.OffsetCommitRequest).Topics[0].Partitions[0].Metadata != ""
	}})
	l := receive(t, c.connect(t, func(c *kafka.Config) { c.CommitInterval = time.Hour }), source)
	l.complete(l.take(20)[:5]...)
	l.close()
	same(t, "committed offset", c.committed(t, source, 0).At, 5)
}

func TestAbortedRecordsAreSkippedAndLagReachesZero(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		producer, err := kgo.NewClient(kgo.SeedBrokers(c.host()), kgo.TransactionalID(source.Name), kgo.DefaultProduceTopic(source.Name))
		check(t, err)
		defer producer.Close()
		for _, end := range []kgo.TransactionEndTry{kgo.TryCommit, kgo.TryAbort, kgo.TryCommit, kgo.TryAbort} {
			check(t, producer.BeginTransaction())
			check(t, producer.ProduceSync(t.Context(), kgo.StringRecord("a"), kgo.StringRecord("b")).FirstErr())
			check(t, producer.EndTransaction(t.Context(), end))
		}
		l := receive(t, c.connect(t), source)
		d := l.take(4)
		same(t, "offsets", offsets(d), []int64{0, 1, 6, 7})
		l.complete(d...)
		testenv.Eventually(t, "a commit at the end of the log", func() bool { return c.committed(t, source, 0).At == 12 })
		same(t, "further deliveries", len(l.takeAll()), 0)
	})
}

func TestUnfinishedRecordThatIsCompactedAwayHoldsNothingUp(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1, "cleanup.policy=compact")
	for _, key := range []string{"a", "b", "c", "b", "d"} {
		c.produce(t, source.Name, kgo.KeyStringRecord(key, "v"))
	}
	first := receive(t, c.connect(t), source)
	d := first.take(5)
	first.complete(d[0], d[2])
	first.close()
	c.produce(t, source.Name, kgo.KeyStringRecord("e", "v"))
	c.fake.Compact()

	second := receive(t, c.connect(t), source)
	d = second.take(3)
	same(t, "offsets", offsets(d), []int64{3, 4, 5})
	second.complete(d...)
	second.close()
	same(t, "committed offset", c.committed(t, source, 0).At, 6)
	same(t, "log", second.log.String(), "")
}

func TestRecordsThatRetentionTookAreReported(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		c.fill(t, source.Name, 0, 2)
		first := receive(t, c.connect(t), source)
		first.complete(first.take(2)...)
		first.close()
		c.fill(t, source.Name, 0, 6)
		_, err := c.admin.DeleteRecords(t.Context(), kadm.Offsets{source.Name: {0: {Topic: source.Name, At: 7}}})
		check(t, err)

		second := receive(t, c.connect(t), source)
		same(t, "offsets", offsets(second.take(1)), []int64{7})
		if log := second.log.String(); !strings.Contains(log, "skipped=5 resumed_at=7") {
			t.Errorf("the log does not count the skipped records: %s", log)
		}
	})
}

func TestRetentionThatOvertakesARunningConsumerIsReported(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 2)
	l := receive(t, c.connect(t), source)
	l.complete(l.take(2)...)
	fault := c.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Err: kerr.NotLeaderForPartition, Count: -1})
	testenv.Eventually(t, "a refused fetch", func() bool { return fault.Hits() > 0 })
	c.fill(t, source.Name, 0, 6)
	check(t, c.fake.DeleteRecords(source.Name, 0, 7))
	fault.Remove()
	same(t, "offsets", offsets(l.take(1)), []int64{7})
	if log := l.log.String(); !strings.Contains(log, "skipped=5 resumed_at=7") {
		t.Errorf("the log does not count the skipped records: %s", log)
	}
}

func TestLogThatWasCutShortIsReadAgain(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 3)
	l := receive(t, c.connect(t), source)
	before := l.take(3)
	l.complete(before[1])
	c.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Topic: source.Name, Err: kerr.OffsetOutOfRange})
	same(t, "offsets", offsets(l.take(3)), []int64{0, 1, 2})
	if err := l.try(each(transport.Complete, before[0])...)[0]; !errors.Is(err, transport.ErrLeaseLost) {
		t.Errorf("completing a record of the old log gave %v, want a lost lease", err)
	}
}

func TestStartLatestSkipsOnlyWhatCameBeforeTheGroup(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		c.fill(t, source.Name, 0, 3)
		k := c.connect(t, withSource(source, kafka.SourceConfig{Start: kafka.StartLatest}))
		first := receive(t, k, source)
		testenv.Eventually(t, "the start to be committed", func() bool { return c.committed(t, source, 0).At == 3 })
		first.close()
		c.fill(t, source.Name, 0, 1)
		same(t, "offsets", offsets(receive(t, k, source).take(1)), []int64{3})
	})
}

func TestRevocationDrainsAndCommitsBeforeThePartitionMoves(t *testing.T) {
	t.Parallel()
	for _, protocol := range []kafka.Protocol{kafka.ProtocolClassic, kafka.ProtocolConsumer} {
		t.Run(fmt.Sprint(protocol), func(t *testing.T) {
			t.Parallel()
			c := realCluster(t)
			source := c.source(t, 2)
			c.fill(t, source.Name, 0, 3)
			c.fill(t, source.Name, 1, 3)
			edit := func(c *kafka.Config) { c.Protocol, c.CommitInterval = protocol, time.Hour }
			first := receive(t, c.connect(t, edit), source)
			held := first.take(6)
			var moved []*transport.Delivery
			first.locked(func() {
				first.onDrain = func(_ context.Context, lease *transport.Lease) {
					d := slices.DeleteFunc(slices.Clone(held), func(d *transport.Delivery) bool { return d.Receipt.Lease() != lease })
					first.locked(func() { moved = d })
					errs := first.try(append(each(transport.Complete, d[1]), each(transport.Release, d[0])...)...)
					same(t, "errors while draining", errs, []error{nil, nil})
				}
			})

			d := receive(t, c.connect(t, edit), source).take(2)
			if same(t, "offsets", offsets(d), []int64{0, 2}); t.Failed() {
				return
			}
			var late *transport.Delivery
			first.locked(func() { late, first.onDrain = moved[2], nil })
			if err := first.try(each(transport.Complete, late)...)[0]; !errors.Is(err, transport.ErrLeaseLost) {
				t.Errorf("a late result gave %v, want a lost lease", err)
			}
			same(t, "Redelivered of the record that was never released", d[1].Redelivered, true)
			kept := slices.IndexFunc(held, func(d *transport.Delivery) bool { return d.Receipt.Lease() != late.Receipt.Lease() })
			first.complete(held[kept])
		})
	}
}
