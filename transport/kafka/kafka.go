// Package kafka is the transport for Apache Kafka, on franz-go.
//
// It runs hundreds of records of one partition at once. Each commit holds the
// lowest unfinished offset, and its metadata lists what is finished above that, so
// nothing is committed early and one slow record causes no mass replay.
//
// Retry and dead-letter topics belong to one source and group. docs/kafka.md
// describes them, with the rights that they need and the stored formats.
package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// A Transport is a client of one Kafka cluster.
type Transport struct {
	config   Config
	hosts    string
	defaults []kgo.Opt
	producer *producer
	groups   *groups
	// longTransaction is the constant of that name, but for tests.
	longTransaction time.Duration

	mu     sync.Mutex
	shared *kgo.Client
	closed bool
}

var (
	_ transport.Transport     = (*Transport)(nil)
	_ transport.Administrator = (*Transport)(nil)
	_ transport.Peeker        = (*Transport)(nil)
)

// New checks the configuration. The transport connects when it is first used.
func New(config Config) (*Transport, error) {
	config = config.withDefaults()
	config.Sources, config.Options = maps.Clone(config.Sources), slices.Clone(config.Options)
	addr, err := parseURL(config.URL)
	if err = errors.Join(err, config.validate()); err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	defaults, err := clientOptions(config, addr)
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	if err := kgo.ValidateOpts(slices.Concat(defaults, config.Options)...); err != nil {
		return nil, fmt.Errorf("kafka: Config.Options: %w", err)
	}
	t := &Transport{config: config, hosts: strings.Join(addr.hosts, ","), defaults: defaults, longTransaction: longTransaction}
	t.producer, t.groups = &producer{transport: t}, &groups{transport: t}
	return t, nil
}

// System returns "kafka".
func (*Transport) System() string { return "kafka" }

// Publish writes records to a topic, partitioned by key as Kafka's Java client
// would, and waits for all in-sync replicas. Header values become text. If
// Config.Sources gives the destination another Topic, the records go there.
func (t *Transport) Publish(ctx context.Context, destination string, messages ...handler.Outgoing) error {
	prepared, err := transport.Prepare(destination, messages, false)
	if err != nil {
		return err
	}
	destination = cmp.Or(t.config.Sources[destination].Topic, destination)
	records := make([]*kgo.Record, len(prepared))
	for i, o := range prepared {
		records[i], err = newRecord(&handler.Message{
			ID: o.ID, Type: o.Type, Key: o.Key, CorrelationID: o.CorrelationID, ContentType: o.ContentType,
			Body: o.Body, Headers: o.Headers,
		})
		if err != nil {
			return fmt.Errorf("kafka: publish message %d: %w", i, err)
		}
	}
	err = t.producer.sendAll(ctx, destination, records)
	if errors.Is(err, transport.ErrNotFound) && t.config.Provision == transport.ProvisionAll {
		if err = t.createSource(ctx, destination); err == nil {
			err = t.producer.sendAll(ctx, destination, records)
		}
	}
	return t.failed("publish", err)
}

// Close ends the transport's own connections. Close its receivers first.
func (t *Transport) Close() error {
	t.mu.Lock()
	shared := t.shared
	t.shared, t.closed = nil, true
	t.mu.Unlock()
	t.producer.close()
	if shared != nil {
		shared.Close()
	}
	return nil
}

// admin returns the client for everything but consuming and producing.
func (t *Transport) admin() (_ *kgo.Client, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return nil, errClosed
	}
	if t.shared == nil {
		t.shared, err = t.newClient(nil)
	}
	return t.shared, err
}

func (t *Transport) isClosed() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.closed
}

// newClient lets the user's options override the defaults but not what is fixed.
func (t *Transport) newClient(defaults []kgo.Opt, fixed ...kgo.Opt) (*kgo.Client, error) {
	noConsumer := []kgo.Opt{kgo.ConsumerGroup(""), kgo.ConsumeTopics()}
	client, err := kgo.NewClient(slices.Concat(t.defaults, defaults, t.config.Options, noConsumer, fixed)...)
	if err != nil {
		return nil, fmt.Errorf("Config.Options: %w", err)
	}
	return client, nil
}

// failed says what was being done, and where.
func (t *Transport) failed(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("kafka %s: %s: %w", t.hosts, action, classify(err))
}
