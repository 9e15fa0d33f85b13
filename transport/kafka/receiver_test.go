package kafka_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
)

func through(proxy *testenv.TCPProxy) func(*kafka.Config) {
	return routed(proxy.Addr)
}

func routed(address func() string) func(*kafka.Config) {
	return withOptions(kgo.Dialer(func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, address())
	}))
}

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b)
	return b
}

// A meter counts the records that a transport's clients decode.
type meter struct{ records atomic.Int64 }

func (m *meter) OnFetchBatchRead(_ kgo.BrokerMetadata, _ string, _ int32, batch kgo.FetchBatchMetrics) {
	m.records.Add(int64(batch.NumRecords))
}

func (c *cluster) fillLarge(t testing.TB, topic string, partition int32, n int) {
	value := noise(10 << 10)
	for range n / 20 {
		var batch []*kgo.Record
		for range 20 {
			batch = append(batch, &kgo.Record{Partition: partition, Value: value})
		}
		c.produce(t, topic, batch...)
	}
}

func TestStuckPartitionTakesHalfTheWindowAndStopsNoOther(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 2)
	const backlog = 3000
	c.fillLarge(t, source.Name, 0, backlog)
	var fetched meter
	l := receive(t, c.connect(t, withOptions(kgo.WithHooks(&fetched))), source, func(p *transport.Plan) { p.Window = 100 })
	stuck := l.take(50)

	for range 5 {
		c.fill(t, source.Name, 1, 20)
		d := l.take(20)
		if slices.ContainsFunc(d, func(d *transport.Delivery) bool { return d.Message.Origin.Partition != 1 }) {
			t.Fatal("the stuck partition took more than half of the window")
		}
		l.complete(d...)
		time.Sleep(200 * time.Millisecond) // gives an unbounded fetcher time to show itself
	}
	if n := fetched.records.Load(); n > backlog/2 {
		t.Errorf("%d records of 10 KiB were fetched for a partition that is stuck", n)
	}

	l.complete(stuck...)
	for next := int64(len(stuck)); next < backlog; time.Sleep(time.Millisecond) {
		for _, d := range append(l.take(1), l.takeAll()...) {
			if d.Message.Origin.Offset != next {
				t.Fatalf("got offset %d after the pause, want %d", d.Message.Origin.Offset, next)
			}
			next++
			l.complete(d)
		}
	}
}

// It is not parallel, since it measures the heap.
func TestHeldRecordsKeepFewFetchesAlive(t *testing.T) {
	c := realCluster(t) // kfake's log would be on the same heap
	source := c.source(t, 1)
	const backlog = 8000
	c.fillLarge(t, source.Name, 0, backlog)
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties the pools
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	before := heap()
	l := receive(t, c.connect(t), source)
	var held []*transport.Delivery
	for range backlog / 20 {
		d := l.take(20)
		held = append(held, d[0])
		l.complete(d[1:]...)
	}
	if grown := heap() - before; grown > 40<<20 {
		t.Errorf("holding 4 MiB of a backlog of 80 MiB keeps %d MiB alive", grown>>20)
	}
	l.complete(held...)
}

func TestTopicsOfOneGroupShareAMemberAndNotTheirPace(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		slow, fast := c.source(t, 1), c.source(t, 1)
		slow.Group, fast.Group = slow.Name, slow.Name
		k := c.connect(t)
		a, b := receive(t, k, slow), receive(t, k, fast)
		c.fill(t, slow.Name, 0, 1)
		a.complete(a.take(1)...)
		a.locked(func() { a.paused = true })
		c.fill(t, slow.Name, 0, 100)
		c.fill(t, fast.Name, 0, 2)
		d := b.take(2)
		groups, err := c.admin.DescribeGroups(t.Context(), slow.Group)
		check(t, err)
		same(t, "members", len(groups[slow.Group].Members), 1)

		// One link is replaced, and the other keeps its lease.
		a.close()
		same(t, "first offset of the new link", offsets(receive(t, k, slow).take(1)), []int64{1})
		b.complete(d...)
	})
}

func TestUnreachableBrokerIsReportedUntilItIsBack(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source, proxy := c.source(t, 1), testenv.Proxy(t, c.url)
	c.fill(t, source.Name, 0, 1)
	l := receive(t, c.connect(t, through(proxy), func(c *kafka.Config) { c.SessionTimeout = time.Minute }), source)
	l.complete(l.take(1)...)
	testenv.Eventually(t, "the commit", func() bool { return c.committed(t, source, 0).At == 1 })
	proxy.Refuse()
	proxy.Cut()
	testenv.Eventually(t, "a report or the end of the link", func() bool { return l.report() != nil || l.hasEnded() })
	if l.hasEnded() {
		t.Fatalf("the link ended with %v, although its lease had time left", l.err)
	}
	proxy.Accept()
	c.fill(t, source.Name, 0, 1)
	same(t, "offsets", offsets(l.take(1)), []int64{1})
	testenv.Eventually(t, "the report to be cleared", func() bool { return l.report() == nil })
}

func TestLeaseEndsBeforeAnotherMemberGetsThePartition(t *testing.T) {
	t.Parallel()
	for _, protocol := range []kafka.Protocol{kafka.ProtocolClassic, kafka.ProtocolConsumer} {
		t.Run(protocol.String(), func(t *testing.T) {
			t.Parallel()
			c := realCluster(t)
			source, proxy := c.source(t, 1), testenv.Proxy(t, c.url)
			c.fill(t, source.Name, 0, 1)
			// Under the consumer protocol this must give way to the broker's 3 s.
			edit := func(c *kafka.Config) {
				if c.Protocol = protocol; protocol == kafka.ProtocolConsumer {
					c.SessionTimeout = time.Minute
				}
			}
			first := receive(t, c.connect(t, edit, through(proxy)), source)
			d := first.take(1)
			proxy.Freeze()
			defer proxy.Thaw()
			receive(t, c.connect(t, edit), source).take(1)
			if err := first.try(each(transport.Complete, d...)...)[0]; !errors.Is(err, transport.ErrLeaseLost) {
				t.Errorf("completing a record that another member holds gave %v, want a lost lease", err)
			}
			if err := first.failure(); !errors.Is(err, transport.ErrLeaseLost) {
				t.Errorf("Receive returned %v, want a lost lease", err)
			}
		})
	}
}

func TestLeaseOutlastsARebalanceThatWaitsForADeadMember(t *testing.T) {
	t.Parallel()
	c := realCluster(t)
	source := c.source(t, 2)
	c.fill(t, source.Name, 0, 1)
	c.fill(t, source.Name, 1, 1)
	dead := receive(t, c.connect(t, func(c *kafka.Config) { c.SessionTimeout = 2 * session }), source)
	dead.take(2)
	survivor := receive(t, c.connect(t), source)
	d := survivor.take(1)
	dead.crash()

	newcomer := receive(t, c.connect(t), source)
	// This takes several commits, while the group waits for the dead member.
	c.fill(t, source.Name, d[0].Message.Origin.Partition, 2000)
	survivor.complete(survivor.take(2000)...)
	newcomer.take(1)
	survivor.complete(d...)
}

func TestMemberThatCouldNotLeaveIsDismissedOnRejoining(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t, kfake.GroupMaxSessionTimeout(time.Hour))
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 1)
	k := c.connect(t, func(c *kafka.Config) { c.SessionTimeout = 10 * time.Minute })
	first := receive(t, k, source)
	first.take(1)
	first.crash()
	receive(t, k, source).take(1)
}

func TestEvictionLosesTheLeaseAndEndsTheLink(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 1)
	l := receive(t, c.connect(t), source)
	d := l.take(1)
	c.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Heartbeat}, Err: kerr.UnknownMemberID})
	if err := l.failure(); !errors.Is(err, transport.ErrLeaseLost) || d[0].Receipt.Lease().Err() == nil {
		t.Errorf("Receive returned %v and the lease has %v, want both lost", err, d[0].Receipt.Lease().Err())
	}
}

func TestBatchTooLargeToDecompressStopsOnlyItsPartition(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 2)
	c.produce(t, source.Name, &kgo.Record{Value: bytes.Repeat([]byte{0}, 500_000)})
	l := receive(t, c.connect(t, withOptions(kgo.MaxDecompressBatchBytes(100_000))), source)
	testenv.Eventually(t, "a report", func() bool { return l.report() != nil })
	if err := l.report(); !strings.Contains(err.Error(), "partition 0") || !strings.Contains(err.Error(), "MaxDecompressBatchBytes") {
		t.Errorf("the report names neither the place nor the fix: %v", err)
	}
	c.fill(t, source.Name, 1, 1)
	l.complete(l.take(1)...)
	l.close()
	same(t, "committed offset", c.committed(t, source, 0).At, 0)
}

func TestLeadersAndCoordinatorMayMove(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t, kfake.NumBrokers(3))
	// Until a new leader is written to, kfake denies knowing the last epoch, which means data loss.
	c.fake.ControlKey(kmsg.OffsetForLeaderEpoch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		c.fake.KeepControl()
		response := r.ResponseKind().(*kmsg.OffsetForLeaderEpochResponse)
		for _, topic := range r.(*kmsg.OffsetForLeaderEpochRequest).Topics {
			answer := kmsg.OffsetForLeaderEpochResponseTopic{Topic: topic.Topic}
			for _, p := range topic.Partitions {
				answer.Partitions = append(answer.Partitions, kmsg.OffsetForLeaderEpochResponseTopicPartition{Partition: p.Partition, LeaderEpoch: p.LeaderEpoch, EndOffset: 1 << 40})
			}
			response.Topics = append(response.Topics, answer)
		}
		return response, nil, true
	})
	source := c.source(t, 6)
	k := c.connect(t, func(c *kafka.Config) { c.SessionTimeout = 30 * time.Second })
	l := receive(t, k, source)
	for range 3 {
		for p := range int32(6) {
			c.fill(t, source.Name, p, 300)
		}
		d := l.take(6 * 300)
		l.settle(deadLetter(source, d[0], nil))
		l.complete(d[1:]...)
		c.fake.ShufflePartitionLeaders()
		c.fake.RehashCoordinators()
	}
	l.close()
	for p := range int32(6) {
		same(t, "committed offset", c.committed(t, source, p).At, 900)
	}
	same(t, "dead letters", len(browse(t, openQueue(t, k, source))), 3)
}

func TestPartitionThatIsOfflineIsReportedAndStopsNoOther(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 2)
	c.fill(t, source.Name, 0, 1)
	c.fill(t, source.Name, 1, 2000)
	k := c.connect(t)
	check(t, k.Provision(t.Context(), source, plan()))
	fault := c.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.ListOffsets, kmsg.Fetch}, Topic: source.Name, Partitions: []int32{0}, Err: kerr.KafkaStorageError, Count: -1})
	l := receive(t, k, source)
	l.complete(l.take(2000)...)
	testenv.Eventually(t, "a report", func() bool { return l.report() != nil })
	wantError(t, l.report(), nil, "partition 0")
	_, err := l.Probe(t.Context())
	check(t, err)
	fault.Remove()
	same(t, "origin", l.take(1)[0].Message.Origin, handler.Origin{Entity: source.Name})
	testenv.Eventually(t, "the report to be cleared", func() bool { return l.report() == nil })
}

func TestPartitionsThatAreAddedAreConsumed(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 1)
	l := receive(t, c.connect(t, withSource(source, kafka.SourceConfig{Start: kafka.StartLatest})), source)
	testenv.Eventually(t, "the start to be committed", func() bool { return c.committed(t, source, 0).At == 1 })
	_, err := c.admin.UpdatePartitions(t.Context(), 2, source.Name)
	check(t, err)
	dial(t, c.url).fill(t, source.Name, 1, 1)
	_, err = l.Probe(t.Context())
	check(t, err)
	same(t, "origin", l.take(1)[0].Message.Origin, handler.Origin{Entity: source.Name, Partition: 1})
}

func TestBrokerWithoutTopicIDsWorks(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t, kfake.MaxVersions(kversion.V2_7_0()))
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 3)
	k := c.connect(t, func(c *kafka.Config) { c.Protocol = kafka.ProtocolConsumer }) // falls back
	first := receive(t, k, source)
	d := first.take(3)
	first.settle(deadLetter(source, d[1], nil))
	first.close()
	same(t, "offsets", offsets(receive(t, k, source).take(2)), []int64{0, 2})
	same(t, "id of the dead letter", browse(t, openQueue(t, k, source))[0].Message.ID, d[1].Message.ID)
}
