package config

import (
	"time"

	"github.com/settle/settle/config/internal/yamlfile"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/redis"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/transport/servicebus"
	"github.com/settle/settle/worker"
)

// settings is the file. The comments in this file become the descriptions in schema.json.
type settings struct {
	// Broker is memory://, amqp://, amqps://, kafka://, kafkas://, sb://, or a Service
	// Bus connection string. SETTLE_BROKER overrides it.
	Broker string `yaml:"broker"`
	// Store remembers which messages are done: memory://, postgres://, mysql://, sqlite:,
	// redis:// or rediss://. SETTLE_STORE overrides it.
	Store string `yaml:"store"`
	// Provision says which missing entities are created. SETTLE_PROVISION overrides it.
	Provision *transport.Provision `yaml:"provision"`
	// Listen is the host:port that serves /livez, /readyz and /metrics, or "off".
	// SETTLE_LISTEN overrides it.
	Listen string `yaml:"listen"`
	// Grace is how long running handlers get to finish on shutdown.
	Grace time.Duration `yaml:"grace"`
	// Consumers overrides what the code declares, by consumer name.
	Consumers map[string]override `yaml:"consumers"`
	// Destinations lists the names that the code only publishes to, so that a broker's
	// sources may rename them although no consumer has them.
	Destinations []string `yaml:"destinations"`

	// RabbitMQ applies if the broker is amqp:// or amqps://.
	RabbitMQ rabbitMQSection `yaml:"rabbitmq"`
	// Kafka applies if the broker is kafka:// or kafkas://.
	Kafka kafkaSection `yaml:"kafka"`
	// ServiceBus applies if the broker is sb:// or a connection string.
	ServiceBus serviceBusSection `yaml:"servicebus"`
	// SQL applies if the store is PostgreSQL, MySQL or SQLite.
	SQL sqldb.Config `yaml:"sql"`
	// Redis applies if the store is Redis.
	Redis redis.Config `yaml:"redis"`
}

// Each broker's section is its transport's Config. The untagged fields hide what the
// file sets once for all brokers.
type (
	rabbitMQSection struct {
		rabbitmq.Config
		URL, Provision struct{}
		// TLS needs an amqps:// URL.
		TLS *tlsFiles `yaml:"tls"`
	}
	kafkaSection struct {
		kafka.Config
		URL, Provision struct{}
		// TLS turns TLS on, whatever the scheme.
		TLS *tlsFiles `yaml:"tls"`
	}
	serviceBusSection struct {
		servicebus.Config
		URL, Provision struct{}
		// TLS is for private roots.
		TLS *tlsFiles `yaml:"tls"`
	}
)

// tlsFiles names PEM files, relative to the configuration file.
type tlsFiles struct {
	// CA holds the roots to trust instead of the system's.
	CA string `yaml:"ca"`
	// Cert holds the client's certificate. It is read again for each connection.
	Cert string `yaml:"cert"`
	// Key holds its private key. Empty means that Cert has both.
	Key string `yaml:"key"`
	// ServerName is the name that the broker's certificate must have. Empty means the URL's host.
	ServerName string `yaml:"server_name"`
}

// An override has the fields of a [worker.Consumer] that a file can set. Nil keeps the code's value.
type override struct {
	// Source replaces the code's source, and tells the settle command what it is.
	Source *string `yaml:"source"`
	// Group replaces the code's group, and tells the settle command what it is.
	Group         *string            `yaml:"group"`
	Concurrency   *int               `yaml:"concurrency"`
	Rate          *float64           `yaml:"rate"`
	Timeout       *time.Duration     `yaml:"timeout"`
	Window        *int               `yaml:"window"`
	WindowBytes   *yamlfile.Size     `yaml:"window_bytes"`
	Batch         *batchOverride     `yaml:"batch"`
	Retry         retryOverride      `yaml:"retry"`
	OnExhausted   *worker.Exhaustion `yaml:"on_exhausted"`
	Ordering      *worker.Ordering   `yaml:"ordering"`
	Idempotency   *idempotency.Mode  `yaml:"idempotency"`
	SkipConflicts *bool              `yaml:"skip_conflicts"`
}

type batchOverride struct {
	Size  *int           `yaml:"size"`
	Bytes *yamlfile.Size `yaml:"bytes"`
	Wait  *time.Duration `yaml:"wait"`
}

type retryOverride struct {
	MaxAttempts *int           `yaml:"max_attempts"`
	Initial     *time.Duration `yaml:"initial"`
	Multiplier  *float64       `yaml:"multiplier"`
	Max         *time.Duration `yaml:"max"`
	MaxOutage   *time.Duration `yaml:"max_outage"`
	Mode        *retry.Mode    `yaml:"mode"`
}
