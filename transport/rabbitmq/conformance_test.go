package rabbitmq_test

import (
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/transport/transporttest"
)

// A layout is a way to set a source up.
type layout struct {
	config rabbitmq.SourceConfig
	// existing has another client declare the queue, with no arguments.
	existing bool
	// group makes every source a group on an exchange.
	group bool
}

func TestConformance(t *testing.T) {
	t.Parallel()
	testenv.URL(t, testenv.RabbitMQ)
	for name, l := range map[string]layout{
		"quorum":  {},
		"classic": {config: rabbitmq.SourceConfig{QueueType: rabbitmq.Classic}, existing: true},
		"group":   {config: rabbitmq.SourceConfig{SingleActiveConsumer: true}, group: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			transporttest.Run(t, l.harness())
		})
	}
}

func (l layout) harness() transporttest.Harness {
	h := transporttest.Harness{
		Setup: l.setUp, Groups: true, BrokerRetry: true, Marks: true, MissingSourceFails: true, Backlog: true,
		OrderAcrossWorkers: l.config.SingleActiveConsumer, Parallel: 6,
		Headers: handler.Headers{
			{Key: "array", Value: []any{int32(1), "two", map[string]any{"three": true}}},
			{Key: "bool", Value: true},
			{Key: "bytes", Value: []byte{0, 1, 0xff}},
			{Key: "decimal", Value: amqp.Decimal{Scale: 2, Value: 1999}},
			{Key: "float32", Value: float32(1.5)},
			{Key: "float64", Value: 2.25},
			{Key: "int16", Value: int16(-16)},
			{Key: "int32", Value: int32(-32)},
			{Key: "int64", Value: int64(1) << 60},
			{Key: "int8", Value: int8(-8)},
			{Key: "nil", Value: nil},
			{Key: "table", Value: map[string]any{"inner": map[string]any{"n": int64(1)}}},
			{Key: "text", Value: "naïve"},
			{Key: "time", Value: time.Unix(1_700_000_000, 0)},
			{Key: "uint16", Value: uint16(16)},
			{Key: "uint32", Value: uint32(1) << 31},
			{Key: "uint8", Value: uint8(8)},
			{Key: "x-death", Value: []any{map[string]any{"queue": "upstream", "reason": "expired", "count": int64(2), "time": time.Unix(1_700_000_000, 0)}}},
		},
	}
	if l.existing {
		h.MaxBody = 16 << 20
	}
	return h
}

func (l layout) setUp(t *testing.T, groups []string) transporttest.Fixture {
	b := newBroker(t)
	source := b.source()
	if l.group && len(groups) == 0 {
		source.Group, groups = "billing", []string{"billing"}
	}
	sources := []transport.Source{source}
	if len(groups) > 0 {
		sources = nil
		b.note(b.name, true)
	}
	for _, group := range groups {
		sources = append(sources, transport.Source{Name: b.name, Group: group})
	}
	config := rabbitmq.Config{URL: b.url, Sources: make(map[string]rabbitmq.SourceConfig)}
	for _, s := range sources {
		b.own(s.String())
		config.Sources[s.String()] = l.config
	}
	provision := func() {
		tr := must(rabbitmq.New(config))(t)
		defer tr.Close()
		for _, s := range sources {
			if l.existing {
				b.queue(s.String(), nil)
			}
			if l.existing && s.Group != "" {
				b.do(func(ch *amqp.Channel) error {
					return ch.ExchangeDeclare(b.name, "fanout", true, false, false, false, nil)
				})
				b.do(func(ch *amqp.Channel) error { return ch.QueueBind(s.String(), "", b.name, false, nil) })
			}
			check(t, tr.Provision(t.Context(), s, transport.Plan{BrokerRetry: true}))
		}
	}
	provision()

	// The second host takes over when the first falls silent.
	queue, proxy, spare := source.String(), testenv.Proxy(t, b.url), testenv.Proxy(t, b.url)
	spare.Refuse()
	proxied := config
	proxied.Provision = transport.ProvisionNone // or a worker would mend what a test deletes
	proxied.URL = strings.Replace(proxy.URL(), proxy.Addr(), proxy.Addr()+","+spare.Addr(), 1)
	if strings.Contains(t.Name(), "Silent") {
		proxied.URL += "?heartbeat=3"
	}

	refuse := func(queue string) (allow func()) {
		b.delete(queue)
		return provision
	}
	f := transporttest.Fixture{
		Source:    source,
		Connect:   func() transport.Transport { return must(rabbitmq.New(proxied))(t) },
		Cut:       proxy.Cut,
		LoseLocks: proxy.Cut,
		Down: func() func() {
			proxy.Refuse()
			proxy.Cut()
			return proxy.Accept
		},
		RefuseRetries:     func() func() { return refuse(queue + ".retry.1s") },
		RefuseDeadLetters: func() func() { return refuse(queue + ".dlq") },
		Recreate: func() {
			b.delete(queue)
			provision()
		},
		PublishBare: func(body []byte) { b.publish("", queue, amqp.Publishing{Body: body}) },
	}
	if l.existing { // it takes two missed heartbeats, so one layout is enough
		f.Silence = func() {
			spare.Accept()
			proxy.Refuse()
			proxy.Freeze()
		}
	}
	return f
}
