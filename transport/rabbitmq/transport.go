// Package rabbitmq is Settle's transport for RabbitMQ, over AMQP 0-9-1.
//
// A source is a queue, or with a group, a queue bound to an exchange. Retries
// wait in queues with a time to live, dead letters pass through a dead-letter
// exchange, and marks are kept in a stream. Every copy is confirmed before its
// original is acknowledged.
package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

// A Transport is a client of one RabbitMQ virtual host.
//
// Each receiver has a connection that never publishes, because a broker in alarm
// stops reading from one that does, acknowledgements included.
type Transport struct {
	config    Config
	endpoints []endpoint
	preferred atomic.Int64 // the endpoint that last answered

	publishing, control sharedConnection
	routes              sync.Map // destination name to route

	mu          sync.Mutex
	closed      bool
	connections map[*connection]struct{}
	histories   map[transport.Source]*history
}

var (
	_ transport.Transport     = (*Transport)(nil)
	_ transport.Administrator = (*Transport)(nil)
	_ transport.Peeker        = (*Transport)(nil)
)

// closeTimeout bounds the goodbye to a broker when no context does.
const closeTimeout = 2 * time.Second

// New checks the configuration. The transport connects when first used.
func New(config Config) (*Transport, error) {
	endpoints, err := parseURL(config.URL)
	if err = cmp.Or(err, config.validate()); err != nil {
		return nil, wrap(err)
	}
	if config.TLS != nil && !endpoints[0].secure {
		return nil, wrap(errors.New("Config.TLS is set but the URL starts with amqp://, which is not encrypted; use amqps://"))
	}
	config.Sources = maps.Clone(config.Sources)
	return &Transport{
		config:      config,
		endpoints:   endpoints,
		publishing:  sharedConnection{role: "publishing", turn: make(timing.Turn, 1)},
		control:     sharedConnection{role: "control", turn: make(timing.Turn, 1)},
		connections: make(map[*connection]struct{}),
		histories:   make(map[transport.Source]*history),
	}, nil
}

// System returns "rabbitmq".
func (*Transport) System() string { return "rabbitmq" }

// Close ends every connection. The broker takes back what was not settled.
func (t *Transport) Close() error {
	t.mu.Lock()
	t.closed = true
	open := slices.Collect(maps.Keys(t.connections))
	t.mu.Unlock()

	var closing sync.WaitGroup
	for _, c := range open {
		closing.Go(func() { t.hangUp(context.Background(), c) })
	}
	closing.Wait()
	return nil
}

// connect tries each host once, starting with the last that answered.
func (t *Transport) connect(ctx context.Context, role string) (*connection, error) {
	t.mu.Lock()
	closed := t.closed
	t.mu.Unlock()
	if closed {
		return nil, errClosed
	}
	var failures []error
	first := int(t.preferred.Load())
	for n := range t.endpoints {
		i := (first + n) % len(t.endpoints)
		c, err := dial(ctx, t.endpoints[i], t.config.TLS, cmp.Or(t.config.ConnectionName, "settle")+" "+role)
		if err == nil {
			t.preferred.Store(int64(i))
			return c, t.adopt(ctx, c)
		}
		failures = append(failures, fmt.Errorf("connecting to %s: %w", t.endpoints[i].address, err))
		if ctx.Err() != nil {
			// The next call must not spend all its time on the same silent host.
			t.preferred.Store(int64(i + 1))
			break
		}
	}
	return nil, errors.Join(failures...)
}

func (t *Transport) adopt(ctx context.Context, c *connection) error {
	t.mu.Lock()
	closed := t.closed
	t.connections[c] = struct{}{}
	t.mu.Unlock()
	if closed {
		t.hangUp(ctx, c)
		return errClosed
	}
	return nil
}

func (t *Transport) hangUp(ctx context.Context, c *connection) {
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	c.close(ctx)
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.connections, c)
}

// A sharedConnection is dialled when first needed, and again after it breaks.
type sharedConnection struct {
	role    string
	turn    timing.Turn
	current atomic.Pointer[connection]
}

func (t *Transport) shared(ctx context.Context, s *sharedConnection) (*connection, error) {
	if c := s.current.Load(); c != nil && !c.client.IsClosed() {
		return c, nil
	}
	if err := s.turn.Take(ctx); err != nil {
		return nil, err
	}
	defer s.turn.Leave()
	if c := s.current.Load(); c != nil {
		if !c.client.IsClosed() {
			return c, nil
		}
		t.hangUp(ctx, c)
	}
	c, err := t.connect(ctx, s.role)
	if err != nil {
		return nil, err
	}
	s.current.Store(c)
	return c, nil
}

// alarm is set while the broker is known to block publishing.
func (t *Transport) alarm() error {
	if c := t.publishing.current.Load(); c != nil {
		return c.blocked()
	}
	return nil
}
