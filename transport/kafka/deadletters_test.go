package kafka_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
)

func openQueue(t testing.TB, k *kafka.Transport, source transport.Source) deadletter.Queue {
	t.Helper()
	q, err := k.DeadLetters(t.Context(), source)
	check(t, err)
	t.Cleanup(func() { check(t, q.Close()) })
	return q
}

func browse(t testing.TB, q deadletter.Queue) (letters []*deadletter.Letter) {
	t.Helper()
	for l, err := range q.Browse(t.Context()) {
		check(t, err)
		letters = append(letters, l)
	}
	return letters
}

func refs(letters []*deadletter.Letter) (all []string) {
	for _, l := range letters {
		all = append(all, l.Ref)
	}
	return all
}

func depth(t testing.TB, q deadletter.Queue) int64 {
	t.Helper()
	stats, err := q.Stats(t.Context())
	check(t, err)
	return stats.Depth
}

func remove(t testing.TB, q deadletter.Queue, chosen func(*deadletter.Letter) bool) {
	t.Helper()
	for page, err := range q.Claim(t.Context()) {
		check(t, err)
		check(t, q.Remove(t.Context(), slices.DeleteFunc(page, func(l *deadletter.Letter) bool { return !chosen(l) })))
	}
}

func byRef(refs ...string) func(*deadletter.Letter) bool {
	return func(l *deadletter.Letter) bool { return slices.Contains(refs, l.Ref) }
}

func TestRemovalsSurviveCompactionAndTheRemovedStartIsErased(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		check(t, c.connect(t).Provision(t.Context(), source, plan()))
		q, dlq := openQueue(t, c.connect(t), source), source.Name+".dlq"
		c.fill(t, dlq, 0, 6)
		remove(t, q, byRef("0:1", "0:4"))
		remove(t, q, byRef("0:2"))
		remove(t, q, byRef("0:0"))
		if c.fake != nil {
			c.fake.Compact()
		}
		other := openQueue(t, c.connect(t), source)
		same(t, "letters", refs(browse(t, other)), []string{"0:3", "0:5"})
		same(t, "depth", depth(t, other), 2)
		same(t, "first record on the broker", c.read(t, dlq, 1)[0].Offset, 3)
		if c.fake == nil {
			records := c.read(t, dlq+".state", 5)
			same(t, "tombstones", [][]byte{records[3].Value, records[4].Value}, [][]byte{nil, nil})
		}
	})
}

func TestRemovalsApplyOnlyToTheTopicThatTheyWereMadeFor(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	check(t, c.connect(t).Provision(t.Context(), source, plan()))
	q, dlq := openQueue(t, c.connect(t), source), source.Name+".dlq"
	c.fill(t, dlq, 0, 3)
	remove(t, q, byRef("0:1"))
	damaged := c.read(t, dlq+".state", 1)[0]
	damaged.Value[len(damaged.Value)-1] = '2'
	c.produce(t, dlq+".state", &kgo.Record{Key: damaged.Key, Value: damaged.Value}, kgo.KeyStringRecord("x", "not ours"))
	same(t, "letters after damage", refs(browse(t, q)), []string{"0:0", "0:2"})

	c.delete(t, dlq)
	c.create(t, dlq, 1)
	dial(t, c.url).fill(t, dlq, 0, 3)
	same(t, "letters of the new topic", refs(browse(t, q)), []string{"0:0", "0:1", "0:2"})
}

func TestClaimLeavesOutWhatAnotherOperatorRemovedMeanwhile(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	check(t, c.connect(t).Provision(t.Context(), source, plan()))
	a, b := openQueue(t, c.connect(t), source), openQueue(t, c.connect(t), source)
	c.fill(t, source.Name+".dlq", 0, 3000)
	pages := 0
	for _, err := range a.Claim(t.Context()) {
		check(t, err)
		pages++
		remove(t, b, func(*deadletter.Letter) bool { return true })
	}
	same(t, "pages", pages, 1)
	same(t, "depth", depth(t, a), 0)
}

func TestLettersAreReadButNotClaimedWithoutAStateTopic(t *testing.T) {
	t.Parallel()
	c := fakeCluster(t)
	source := c.source(t, 1)
	c.create(t, source.Name+".dlq", 1)
	c.fill(t, source.Name+".dlq", 0, 1)
	q := openQueue(t, c.connect(t, func(c *kafka.Config) { c.Provision = transport.ProvisionNone }), source)
	same(t, "letters", len(browse(t, q)), 1)
	var err error
	for _, err = range q.Claim(t.Context()) {
		break
	}
	if !errors.Is(err, transport.ErrNotFound) || !strings.Contains(err.Error(), ".dlq.state") {
		t.Errorf("got %v, want an error that names the state topic", err)
	}
}

func TestOtherFrameworksLettersShowTheirOriginAndReason(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		source.Group = "billing"
		dlt := source.Name + "-dlt"
		c.create(t, dlt, 2)
		i32 := func(n uint32) string { return string(binary.BigEndian.AppendUint32(nil, n)) }
		i64 := func(n uint64) string { return string(binary.BigEndian.AppendUint64(nil, n)) }
		spring := func(prefix, group string, more ...string) *kgo.Record {
			return &kgo.Record{Headers: headers(slices.Concat([]string{
				"own", "kept", prefix + "original-topic", source.Name, prefix + "original-partition", i32(3), prefix + "original-offset", i64(42),
				prefix + "original-timestamp", i64(1_700_000_000_000), "kafka_dlt-original-consumer-group", group,
				prefix + "exception-fqcn", "org.springframework.kafka.listener.ListenerExecutionFailedException",
				prefix + "exception-cause-fqcn", "java.lang.IllegalStateException",
				prefix + "exception-message", "no\x1bfunds", prefix + "exception-stacktrace", "at Billing.charge",
			}, more)...)}
		}
		// A transaction leaves a marker at the end, which no listing may wait for or count.
		producer, err := kgo.NewClient(kgo.SeedBrokers(c.host()), kgo.TransactionalID(dlt), kgo.DefaultProduceTopic(dlt), kgo.RecordPartitioner(kgo.ManualPartitioner()))
		check(t, err)
		defer producer.Close()
		check(t, producer.BeginTransaction())
		check(t, producer.ProduceSync(t.Context(),
			spring("kafka_dlt-", "billing"),
			spring("kafka_", "billing", "kafka_original-topic", source.Name+"-retry-0", "retry_topic-attempts", i32(4)),
			spring("kafka_dlt-", "audit"),
			&kgo.Record{Partition: 1, Headers: headers("__connect.errors.topic", "payments", "__connect.errors.partition", "1", "__connect.errors.offset", "9",
				"__connect.errors.connector.name", "sink", "__connect.errors.exception.class.name", "org.apache.kafka.connect.errors.DataException",
				"__connect.errors.exception.message", "bad schema")},
			&kgo.Record{Partition: 1},
		).FirstErr())
		check(t, producer.EndTransaction(t.Context(), kgo.TryCommit))

		q := openQueue(t, c.connect(t, withSource(source, kafka.SourceConfig{DeadLetterTopic: dlt})), source)
		testenv.Eventually(t, "the transaction", func() bool { return len(browse(t, q)) == 5 })
		letters := browse(t, q)
		var got []string
		for _, l := range letters {
			got = append(got, fmt.Sprintf("%s|%s|%s|%d|%t", strings.TrimPrefix(l.Message.Origin.String(), source.Name), l.Record.Reason, l.Record.Error, l.Record.Attempts, l.Foreign))
		}
		same(t, "letters", got, []string{
			"@3:42|IllegalStateException|no\ufffdfunds|0|false",
			"@3:42|IllegalStateException|no\ufffdfunds|3|false",
			"@3:42|IllegalStateException|no\ufffdfunds|0|true",
			"payments@1:9|DataException|bad schema|0|true",
			"-dlt@1:1|Unknown||0|false",
		})
		same(t, "headers", letters[1].Message.Headers, handler.Headers{{Key: "own", Value: []byte("kept")}})
		same(t, "enqueue time", letters[0].Message.EnqueuedAt, time.UnixMilli(1_700_000_000_000))
		same(t, "depth", depth(t, q), 5)

		remove(t, q, byRef("0:0"))
		same(t, "first record on the broker, of a topic that others may read", c.read(t, dlt, 5)[0].Offset, 0)
		same(t, "depth", depth(t, q), 4)
	})
}

// bury writes n dead letters with three causes.
func bury(t testing.TB, k *kafka.Transport, c *cluster, source transport.Source, n int) deadletter.Queue {
	q, body := openQueue(t, k, source), noise(256)
	for start := 0; start < n; start += 1000 {
		var records []*kgo.Record
		for i := start; i < min(start+1000, n); i++ {
			record := deadletter.NewRecord("Cause"+strconv.Itoa(i%3), fmt.Errorf("order %d failed", i))
			record.Source, record.DeadAt = source.Name, time.Now()
			r := &kgo.Record{Value: body}
			for _, h := range record.Headers(&handler.Message{ID: strconv.Itoa(i)}, 1<<20) {
				r.Headers = append(r.Headers, kgo.RecordHeader{Key: h.Key, Value: []byte(h.Value.(string))})
			}
			records = append(records, r)
		}
		c.produce(t, source.Name+".dlq", records...)
	}
	return q
}

// BenchmarkFirstPage lists from a new client, after one of three causes was removed.
func BenchmarkFirstPage(b *testing.B) {
	c := realCluster(b)
	source := c.source(b, 1)
	remove(b, bury(b, c.connect(b), c, source, 400_000), func(l *deadletter.Letter) bool { return l.Record.Reason == "Cause1" })
	for b.Loop() {
		n := 0
		for _, err := range openQueue(b, c.connect(b), source).Browse(b.Context()) {
			if check(b, err); n == 50 {
				break
			}
			n++
		}
	}
}
