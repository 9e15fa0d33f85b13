package kafka_test

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
)

// session is short enough to wait for, and long enough to keep on a busy machine.
const session = 4 * time.Second

// size picks the full size of a test when SETTLE_TEST_FULL is set.
func size(usual, full int) int {
	if os.Getenv("SETTLE_TEST_FULL") != "" {
		return full
	}
	return usual
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A cluster is real Kafka or kfake, with a client that is not the transport's.
type cluster struct {
	url    string
	client *kgo.Client
	admin  *kadm.Client
	fake   *kfake.Cluster
}

func (c *cluster) host() string { return strings.TrimPrefix(c.url, "kafka://") }

func dial(t testing.TB, url string) *cluster {
	t.Helper()
	c := &cluster{url: url}
	var err error
	c.client, err = kgo.NewClient(kgo.SeedBrokers(c.host()), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.MetadataMinAge(50*time.Millisecond), kgo.UnknownTopicRetries(100), kgo.DisableClientMetrics())
	check(t, err)
	t.Cleanup(c.client.Close)
	c.admin = kadm.NewClient(c.client)
	return c
}

func realCluster(t testing.TB) *cluster { return dial(t, testenv.URL(t, testenv.Kafka)) }

func fakeCluster(t testing.TB, options ...kfake.Opt) *cluster {
	t.Helper()
	fake, err := kfake.NewCluster(append([]kfake.Opt{kfake.NumBrokers(1), kfake.GroupMinSessionTimeout(time.Second)}, options...)...)
	check(t, err)
	t.Cleanup(fake.Close)
	c := dial(t, "kafka://"+fake.ListenAddrs()[0])
	c.fake = fake
	return c
}

// onBoth runs a test on kfake and on real Kafka.
func onBoth(t *testing.T, test func(*testing.T, *cluster)) {
	t.Run("kfake", func(t *testing.T) { t.Parallel(); test(t, fakeCluster(t)) })
	t.Run("real", func(t *testing.T) { t.Parallel(); test(t, realCluster(t)) })
}

// source creates a topic. It is deleted with its side topics when the test ends.
func (c *cluster) source(t testing.TB, partitions int, settings ...string) transport.Source {
	t.Helper()
	name := c.name(t)
	c.create(t, name, partitions, settings...)
	return transport.Source{Name: name}
}

// name reserves a prefix for topics and groups, which are deleted when the test ends.
func (c *cluster) name(t testing.TB) string {
	name := testenv.Name(t)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(kadm.WithAuthorizedOps(context.Background()), testenv.Patience)
		defer cancel()
		topics, err := c.admin.ListTopics(ctx)
		check(t, err)
		var own []string
		for topic := range topics {
			if strings.HasPrefix(topic, name) {
				own = append(own, topic)
			}
		}
		_, _ = c.admin.DeleteGroups(ctx, name) // fails while a killed member's session lasts
		_, err = c.admin.DeleteTopics(ctx, own...)
		check(t, err)
	})
	return name
}

// create takes settings as "name=value".
func (c *cluster) create(t testing.TB, name string, partitions int, settings ...string) {
	t.Helper()
	configs := map[string]*string{}
	for _, s := range settings {
		key, value, _ := strings.Cut(s, "=")
		configs[key] = &value
	}
	_, err := c.admin.CreateTopic(t.Context(), int32(partitions), 1, configs, name)
	check(t, err)
	testenv.Eventually(t, "topic "+name, func() bool {
		ends, err := c.admin.ListEndOffsets(kadm.WithAuthorizedOps(t.Context()), name)
		return err == nil && ends.Error() == nil && len(ends[name]) == partitions
	})
}

func (c *cluster) delete(t testing.TB, name string) {
	t.Helper()
	_, err := c.admin.DeleteTopic(t.Context(), name)
	check(t, err)
	c.client.PurgeTopicsFromClient(name)
	testenv.Eventually(t, "the end of topic "+name, func() bool { return !c.has(t, name) })
}

func (c *cluster) has(t testing.TB, name string) bool {
	topics, err := c.admin.ListTopics(kadm.WithAuthorizedOps(t.Context()), name)
	check(t, err)
	return topics.Has(name)
}

func (c *cluster) produce(t testing.TB, topic string, records ...*kgo.Record) {
	t.Helper()
	for _, r := range records {
		r.Topic = topic
	}
	check(t, c.client.ProduceSync(t.Context(), records...).FirstErr())
}

// fill writes n small records to one partition.
func (c *cluster) fill(t testing.TB, topic string, partition int32, n int) {
	t.Helper()
	records := make([]*kgo.Record, n)
	for i := range records {
		records[i] = &kgo.Record{Partition: partition, Value: []byte("{}")}
	}
	c.produce(t, topic, records...)
}

// read returns the first n records of a topic.
func (c *cluster) read(t testing.TB, topic string, n int) []*kgo.Record {
	t.Helper()
	client, err := kgo.NewClient(kgo.SeedBrokers(c.host()), kgo.ConsumeTopics(topic), kgo.DisableClientMetrics(), kgo.FetchMaxWait(100*time.Millisecond))
	check(t, err)
	defer client.Close()
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	var records []*kgo.Record
	for len(records) < n {
		fetches := client.PollFetches(ctx)
		check(t, fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records[:n]
}

// committed returns the commit of a source's default group. Its offset is -1 if there is none.
func (c *cluster) committed(t testing.TB, source transport.Source, partition int32) kadm.Offset {
	t.Helper()
	offsets, err := c.admin.FetchOffsets(t.Context(), source.Name)
	if o, ok := offsets.Lookup(source.Name, partition); ok && err == nil {
		return o.Offset
	}
	return kadm.Offset{At: -1}
}

func (c *cluster) config() kafka.Config {
	return kafka.Config{URL: c.url, SessionTimeout: session, CommitInterval: 50 * time.Millisecond}
}

func (c *cluster) connect(t testing.TB, edits ...func(*kafka.Config)) *kafka.Transport {
	t.Helper()
	config := c.config()
	for _, edit := range edits {
		edit(&config)
	}
	k, err := kafka.New(config)
	check(t, err)
	t.Cleanup(func() { check(t, k.Close()) })
	return k
}

func withSource(source transport.Source, settings kafka.SourceConfig) func(*kafka.Config) {
	return func(c *kafka.Config) { c.Sources = map[string]kafka.SourceConfig{source.String(): settings} }
}

func withOptions(options ...kgo.Opt) func(*kafka.Config) {
	return func(c *kafka.Config) { c.Options = append(c.Options, options...) }
}

// evict removes every member from a group, as an operator can.
func (c *cluster) evict(t testing.TB, group string) {
	t.Helper()
	classic, err := c.admin.DescribeGroups(t.Context(), group)
	check(t, err)
	request := kmsg.LeaveGroupRequest{Group: group}
	for _, m := range classic[group].Members {
		request.Members = append(request.Members, kmsg.LeaveGroupRequestMember{MemberID: m.MemberID})
	}
	if len(request.Members) == 0 {
		described, err := c.admin.DescribeConsumerGroups(t.Context(), group)
		check(t, err)
		for _, m := range described[group].Members {
			request.Members = append(request.Members, kmsg.LeaveGroupRequestMember{MemberID: m.MemberID})
		}
	}
	response, err := request.RequestWith(t.Context(), c.client)
	check(t, err)
	check(t, kerr.ErrorForCode(response.ErrorCode))
}

// limit sets a topic's max.message.bytes, and waits until the broker applies it.
func (c *cluster) limit(t testing.TB, topic, bytes string) {
	t.Helper()
	_, err := c.admin.AlterTopicConfigs(t.Context(), []kadm.AlterConfig{{Name: "max.message.bytes", Value: &bytes}}, topic)
	check(t, err)
	testenv.Eventually(t, "the new limit", func() bool {
		described, err := c.admin.DescribeTopicConfigs(t.Context(), topic)
		return err == nil && slices.ContainsFunc(described[0].Configs, func(c kadm.Config) bool { return c.Key == "max.message.bytes" && c.MaybeValue() == bytes })
	})
}
