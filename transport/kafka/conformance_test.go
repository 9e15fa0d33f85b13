package kafka_test

import (
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
	"github.com/settle/settle/transport/transporttest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	t.Run("kfake", func(t *testing.T) {
		t.Parallel()
		conform(t, fakeCluster(t), kafka.ProtocolClassic)
	})
	for _, protocol := range []kafka.Protocol{kafka.ProtocolClassic, kafka.ProtocolConsumer} {
		t.Run(protocol.String(), func(t *testing.T) {
			t.Parallel()
			conform(t, realCluster(t), protocol)
		})
	}
}

func conform(t *testing.T, shared *cluster, protocol kafka.Protocol) {
	const partitions = 2
	transporttest.Run(t, transporttest.Harness{
		Groups: true, BrokerRetry: true, Marks: true, OrderAcrossWorkers: true, MissingSourceFails: true, Backlog: true,
		Headers: handler.Headers{{Key: "a", Value: []byte{0, 0xff}}, {Key: "none"}, {Key: "a", Value: []byte("again")}, {Key: "empty", Value: []byte{}}},
		MaxBody: 1_048_588 - 200,
		Setup: func(t *testing.T, groups []string) transporttest.Fixture {
			c := dial(t, shared.url)
			source, proxy, spare := c.source(t, partitions), testenv.Proxy(t, c.url), testenv.Proxy(t, c.url)
			var route atomic.Pointer[testenv.TCPProxy]
			route.Store(proxy)
			config := c.config()
			config.Protocol, config.Sources = protocol, map[string]kafka.SourceConfig{source.Name: {RetryPartitions: 1}}
			for _, group := range groups {
				config.Sources[source.Name+"."+group] = kafka.SourceConfig{Group: source.Name + "." + group, RetryPartitions: 1}
			}
			routed(func() string { return route.Load().Addr() })(&config)
			f := transporttest.Fixture{
				Source: source,
				Connect: func() transport.Transport {
					k, err := kafka.New(config)
					check(t, err)
					return k
				},
				Cut: proxy.Cut,
				Down: func() func() {
					proxy.Refuse()
					proxy.Cut()
					return proxy.Accept
				},
				LoseLocks: func() { c.evict(t, source.Name) },
				Recreate: func() {
					c.delete(t, source.Name)
					c.create(t, source.Name, partitions)
				},
				PublishBare: func(body []byte) { c.produce(t, source.Name, &kgo.Record{Value: body}) },
			}
			if shared.fake != nil { // it takes long, so once is enough
				f.Silence = func() { route.Swap(spare).Freeze() }
			}
			refuse := func(topics ...string) func() {
				if shared.fake != nil {
					var faults []kfake.Fault
					for _, topic := range topics {
						faults = append(faults, kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: source.Name + topic, Err: kerr.TopicAuthorizationFailed, Count: -1})
					}
					return shared.fake.Fault(faults...).Remove
				}
				for _, topic := range topics {
					c.limit(t, source.Name+topic, "1")
				}
				return func() {
					for _, topic := range topics {
						c.limit(t, source.Name+topic, "1000000")
					}
				}
			}
			f.RefuseDeadLetters = func() func() {
				c.create(t, source.Name+".dlq.large", 1)
				return refuse(".dlq", ".dlq.large")
			}
			f.RefuseRetries = func() func() { return refuse(".retry.1s", ".retry.10s") }
			return f
		},
	})
}
