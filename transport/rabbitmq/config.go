package rabbitmq

import (
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/settle/settle/internal/enum"
	"github.com/settle/settle/transport"
)

// Config says how to reach a broker and what its entities are called.
type Config struct {
	// URL is amqp://user:password@host:port/vhost, or amqps:// for TLS. It may list
	// several hosts with commas between, which are tried in turn.
	URL string `yaml:"url"`
	// Provision says which missing entities are created.
	Provision transport.Provision `yaml:"provision"`
	// TLS needs an amqps:// URL. Nil means the files that the URL names, or else
	// the system's roots.
	TLS *tls.Config `yaml:"-"`
	// ConnectionName starts the names that the broker shows for connections. Empty
	// means "settle".
	ConnectionName string `yaml:"connection_name"`
	// Sources holds settings for some sources, under [transport.Source.String].
	Sources map[string]SourceConfig `yaml:"sources"`
}

// SourceConfig holds the settings of one source.
type SourceConfig struct {
	// Queue is the queue to consume, and starts the default names of its side
	// entities. Empty means "name", or "name.group".
	Queue string `yaml:"queue"`
	// QueueType is the type that the queue and its dead-letter queue are created with.
	QueueType QueueType `yaml:"queue_type"`
	// SingleActiveConsumer creates the queue so that one worker at a time gets its
	// messages, which keeps their order across processes.
	SingleActiveConsumer bool `yaml:"single_active_consumer"`

	// Exchange feeds the queue. Empty means the source's name for a group, and
	// none for a work queue.
	Exchange string `yaml:"exchange"`
	// ExchangeType is the type that it is created with. Empty means "topic".
	ExchangeType string `yaml:"exchange_type"`
	// BindingKeys bind the queue to it under [transport.ProvisionAll]. None means "#".
	BindingKeys []string `yaml:"binding_keys"`

	// Prefetch fixes how many messages the broker sends ahead. Zero means that it
	// follows the handlers' pace and the messages' size.
	Prefetch int `yaml:"prefetch"`
	// ConsumerTimeout is how long the broker lets a message stay unacknowledged. A
	// queue is created with it. Zero means the broker's own, taken to be 30 minutes
	// until it proves shorter.
	ConsumerTimeout time.Duration `yaml:"consumer_timeout"`

	// RetryPrefix starts the names of the retry queues, which end in the tier's
	// name. Empty means the queue's name and ".retry.".
	RetryPrefix string `yaml:"retry_prefix"`
	// MarkStream holds marks. Empty means the queue's name and ".marks".
	MarkStream string `yaml:"mark_stream"`
	// DeadLetter says where dead letters go.
	DeadLetter DeadLetterConfig `yaml:"dead_letter"`
}

// DeadLetterConfig says where a source's dead letters go.
type DeadLetterConfig struct {
	// Exchange takes them. Empty means the queue's name and ".dlx".
	Exchange string `yaml:"exchange"`
	// RoutingKey is what they are published with. Empty means the key that the queue
	// itself uses on that exchange if it can be read, or else the queue's name.
	RoutingKey string `yaml:"routing_key"`
	// Queue is where they end up. Empty means the queue's name and ".dlq", or
	// unknown if Exchange or Reject is set.
	Queue string `yaml:"queue"`
	// Reject leaves the routing to the queue's own dead-letter exchange, and publishes
	// nothing. Such a letter has no failure record, and the broker does not confirm it.
	Reject bool `yaml:"reject"`
}

// A QueueType is a kind of RabbitMQ queue.
type QueueType int

const (
	// Quorum queues are replicated.
	Quorum QueueType = iota
	// Classic queues live on one node.
	Classic
)

func queueTypeNames() []string { return []string{"quorum", "classic"} }

func (t QueueType) String() string { return enum.Name(t, queueTypeNames()) }

// UnmarshalText accepts "quorum" and "classic".
func (t *QueueType) UnmarshalText(text []byte) error { return enum.Parse(t, text, queueTypeNames()) }

// maxPrefetch is the most that the protocol can ask for.
const maxPrefetch = math.MaxUint16

func (c *Config) validate() error {
	if err := c.Provision.Validate(); err != nil {
		return err
	}
	for name, source := range c.Sources {
		if err := source.validate(); err != nil {
			return fmt.Errorf("Config.Sources[%q]: %w", name, err)
		}
	}
	return nil
}

func (c *SourceConfig) validate() error {
	switch {
	case c.Prefetch < 0 || c.Prefetch > maxPrefetch:
		return fmt.Errorf("the Prefetch is %d; use 0 to have it adapt, or at most %d", c.Prefetch, maxPrefetch)
	case c.ConsumerTimeout != 0 && c.ConsumerTimeout < time.Second:
		return fmt.Errorf("the ConsumerTimeout is %v; use 0 for the broker's own, or at least a second", c.ConsumerTimeout)
	case c.DeadLetter.Reject && c.DeadLetter.RoutingKey != "":
		return errors.New("DeadLetter.RoutingKey has no effect with Reject, since the broker picks the key; remove one of them")
	}
	return enum.Check("QueueType", c.QueueType, queueTypeNames())
}
