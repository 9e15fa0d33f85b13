package main

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"
)

const largestRecord = 2 << 20

func seeds(url string) []string { return strings.Split(strings.TrimPrefix(url, "kafka://"), ",") }

type kafkaBroker struct {
	address string
	admin   *kadm.Client
}

func newKafkaBroker() (broker, error) {
	address, err := serverURL(onKafka)
	if err != nil {
		return nil, err
	}
	admin, err := kadm.NewOptClient(kgo.SeedBrokers(seeds(address)...), kgo.MetadataMinAge(10*time.Millisecond))
	return &kafkaBroker{address, admin}, err
}

func (b *kafkaBroker) url() string { return b.address }

func (b *kafkaBroker) close() { b.admin.Close() }

func (b *kafkaBroker) create(ctx context.Context, topics []string, s shape) error {
	created, err := b.admin.CreateTopics(ctx, int32(s.Partitions), -1, map[string]*string{"max.message.bytes": new(strconv.Itoa(largestRecord))}, topics...)
	if err != nil {
		return err
	}
	return created.Error()
}

func (b *kafkaBroker) clean(ctx context.Context, t trial) error {
	topics, err := b.admin.ListTopics(ctx)
	if err != nil {
		return err
	}
	if own := slices.DeleteFunc(topics.Names(), func(name string) bool { return !strings.Contains(name, t.Group) }); len(own) > 0 {
		_, err = b.admin.DeleteTopics(ctx, own...)
	}
	return err
}

type kafkaProducer struct{ client *kgo.Client }

// newKafkaProducer leaves backlogs uncompressed. As a contender it compresses, which is faster.
func newKafkaProducer(t trial) (producer, error) {
	compression := kgo.NoCompression()
	if t.Sends {
		compression = kgo.SnappyCompression()
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(seeds(t.URL)...), kgo.MetadataMinAge(50*time.Millisecond),
		kgo.ProducerBatchCompression(compression), kgo.ProducerLinger(0), kgo.ProducerBatchMaxBytes(largestRecord))
	return kafkaProducer{client}, err
}

func (p kafkaProducer) close() { p.client.Close() }

func (p kafkaProducer) send(ctx context.Context, topic string, messages []message) error {
	records := make([]*kgo.Record, len(messages))
	for i, m := range messages {
		r := &kgo.Record{Topic: topic, Value: m.body, Headers: []kgo.RecordHeader{{Key: "message-id", Value: []byte(m.id)}}}
		if m.key != "" {
			r.Key = []byte(m.key)
		}
		for _, h := range m.headers {
			r.Headers = append(r.Headers, kgo.RecordHeader{Key: h[0], Value: []byte(h[1])})
		}
		records[i] = r
	}
	return p.client.ProduceSync(ctx, records...).FirstErr()
}

// rawKafka is a poll loop, which commits what earlier polls returned. With a store it
// runs each poll's records concurrently, in no order.
func rawKafka(ctx context.Context, t trial, m *meter) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(seeds(t.URL)...), kgo.ConsumerGroup(t.Group), kgo.ConsumeTopics(t.Sources...))
	if err != nil {
		return err
	}
	defer client.Close()
	handle := func(fetches kgo.Fetches) (err error) {
		for r := range fetches.RecordsAll() {
			if err = m.handle(r.Value); err != nil {
				break
			}
		}
		return err
	}
	if t.Store != "" {
		once, closeStore, err := handWritten(ctx, t)
		if err != nil {
			return err
		}
		defer closeStore()
		handle = func(fetches kgo.Fetches) error {
			group, ctx := errgroup.WithContext(ctx)
			records := make(chan *kgo.Record, fetches.NumRecords())
			fetches.EachRecord(func(r *kgo.Record) { records <- r })
			close(records)
			for range t.InFlight {
				group.Go(func() error {
					for r := range records {
						if err := once(ctx, string(r.Headers[0].Value)); err != nil {
							return err
						}
						m.count(1)
					}
					return nil
				})
			}
			return group.Wait()
		}
	}

	for {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		if err := handle(fetches); err != nil {
			return err
		}
	}
}
