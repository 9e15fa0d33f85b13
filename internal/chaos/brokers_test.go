package chaos

import (
	"context"
	"errors"
	"net"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/transport/servicebus"
	"github.com/settle/settle/transport/servicebus/servicebustest"
)

// lease is about how long each broker waits for a worker that has gone quiet.
const lease = 4 * time.Second

// An address is a broker's URL, its host and port, and the host and port to reach it by.
type address struct{ URL, Host, Via string }

func (b brief) connect(a address) (transport.Transport, error) {
	first, proxied := b.source(ordered).String(), strings.Replace(a.URL, a.Host, a.Via, 1)
	switch {
	case strings.HasPrefix(a.URL, "amqp:"):
		return rabbitmq.New(rabbitmq.Config{
			URL:     proxied + "?heartbeat=2",
			Sources: map[string]rabbitmq.SourceConfig{first: {SingleActiveConsumer: true}},
		})
	case strings.HasPrefix(a.URL, "kafka:"):
		dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, a.Via)
		}
		return kafka.New(kafka.Config{
			URL: a.URL, SessionTimeout: lease, Options: []kgo.Opt{kgo.Dialer(dial)},
			Sources: map[string]kafka.SourceConfig{first: {Partitions: 6}, b.source(unordered).String(): {Partitions: 3}},
		})
	default:
		return servicebus.New(servicebus.Config{URL: proxied, Sources: map[string]servicebus.SourceConfig{
			first:                        {SessionIdle: 200 * time.Millisecond, Create: servicebus.EntityConfig{LockDuration: lease, Sessions: !b.Alone}},
			b.source(unordered).String(): {Create: servicebus.EntityConfig{LockDuration: lease}},
		}})
	}
}

// A server is a broker or database that a run may take down.
type server struct {
	address
	// stop ends it, in good order or not, and start brings it back.
	stop  func(ctx context.Context, kill bool) error
	start func(ctx context.Context) error
}

func direct(t *testing.T, rawURL string) address {
	u, err := url.Parse(rawURL)
	if err != nil {
		t.Fatal(err)
	}
	return address{URL: rawURL, Host: u.Host, Via: u.Host}
}

func private(t *testing.T, s testenv.Server) server {
	in := testenv.Private(t, s)
	return server{address: direct(t, in.URL()), start: in.Start, stop: func(ctx context.Context, kill bool) error {
		if kill {
			return in.Kill(ctx)
		}
		return in.Stop(ctx)
	}}
}

// serviceBus runs in the test's process. A restart breaks its connections and keeps its messages.
func serviceBus(t *testing.T) server {
	s, err := servicebustest.Start(servicebustest.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return server{
		address: address{URL: s.ConnectionString(), Host: s.Addr(), Via: s.Addr()},
		stop:    func(context.Context, bool) error { s.Down(); return nil },
		start:   func(context.Context) error { s.Up(); return nil },
	}
}

func brokers() map[string]func(*testing.T) server {
	return map[string]func(*testing.T) server{
		"RabbitMQ":   func(t *testing.T) server { return private(t, testenv.RabbitMQ) },
		"Kafka":      func(t *testing.T) server { return private(t, testenv.Kafka) },
		"ServiceBus": serviceBus,
	}
}

func provision(ctx context.Context, client transport.Transport, source transport.Source, plan transport.Plan) error {
	admin, ok := client.(transport.Administrator)
	if !ok {
		return errors.New("the transport cannot create sources")
	}
	return admin.Provision(ctx, source, plan)
}
