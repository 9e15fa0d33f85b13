package servicebus

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"

	"github.com/settle/settle/transport"
)

// Config says how to reach a namespace and what its entities are called.
type Config struct {
	// URL is sb://NAME.servicebus.windows.net, or a connection string.
	URL string `yaml:"url"`
	// Credential signs in to an sb:// URL. Nil means Azure's default credential.
	Credential azcore.TokenCredential `yaml:"-"`
	// Provision says which missing entities are created, where Manage rights allow.
	Provision transport.Provision `yaml:"provision"`
	// WebSockets carries AMQP over port 443, and through the proxy in HTTPS_PROXY.
	WebSockets bool `yaml:"websockets"`
	// TLS is for private roots. Nil means the system's.
	TLS *tls.Config `yaml:"-"`
	// AdminPort is where admin calls go. Zero means the URL's port, or 443; and
	// 5300 for Microsoft's emulator on its usual port.
	AdminPort int `yaml:"admin_port"`
	// AllowUntestedSDK lets the transport start in a program that is built with a later
	// minor release of azservicebus or go-amqp than Settle was tested with.
	AllowUntestedSDK bool `yaml:"allow_untested_sdk"`
	// Sources holds settings for some sources, under [transport.Source.String].
	Sources map[string]SourceConfig `yaml:"sources"`
}

// SourceConfig holds the settings of one source.
type SourceConfig struct {
	// Entity is the queue, or for a group, the topic. Empty means the source's name.
	Entity string `yaml:"entity"`
	// Subscription is the group's. Empty means the group's name.
	Subscription string `yaml:"subscription"`
	// RetryQueue takes a subscription's retries and redrives, and must exist if it is
	// named here. Empty means "topic.subscription.retry", if that exists.
	RetryQueue string `yaml:"retry_queue"`
	// MarkQueue holds marks, and must exist if it is named here. Empty means
	// "queue.marks" or "topic.subscription.marks", if that exists.
	MarkQueue string `yaml:"mark_queue"`

	// ReceiveAndDelete has the broker forget each message as it sends it. A crash then
	// loses what the worker holds, and a message that fails for good is only logged.
	ReceiveAndDelete bool `yaml:"receive_and_delete"`

	// MaxSessions caps the sessions held at once, apart from those that wait for a
	// retry. Zero means twice the consumer's concurrency.
	MaxSessions int `yaml:"max_sessions"`
	// SessionIdle is how long an empty session is kept. Zero means 1 second.
	SessionIdle time.Duration `yaml:"session_idle"`
	// SessionTurn is how long a busy session is kept while MaxSessions are held.
	// Zero means 10 seconds.
	SessionTurn time.Duration `yaml:"session_turn"`

	// Create is what the source is created with, under [transport.ProvisionAll].
	Create EntityConfig `yaml:"create"`
}

// EntityConfig holds the settings of a new queue, or of a new subscription and its
// topic. An entity that exists is never altered.
type EntityConfig struct {
	// LockDuration is at most 5 minutes. Zero means 1 minute.
	LockDuration time.Duration `yaml:"lock_duration"`
	// MaxDeliveryCount is when the broker itself dead-letters a message. Zero means never.
	MaxDeliveryCount int `yaml:"max_delivery_count"`
	// TTL is how long a message may wait. Zero means as long as the tier allows.
	TTL time.Duration `yaml:"ttl"`
	// DropExpired has the broker delete expired messages instead of dead-lettering them.
	DropExpired bool `yaml:"drop_expired"`
	// DuplicateWindow turns on duplicate detection for this long.
	DuplicateWindow time.Duration `yaml:"duplicate_window"`
	// Sessions makes each key a session, so that it keeps its order across workers.
	// Every message then needs a key.
	Sessions bool `yaml:"sessions"`
	// Partitioned spreads the queue or topic over several of the broker's stores.
	Partitioned bool `yaml:"partitioned"`
	// MaxSizeMB is the size of the queue or topic. Zero means the broker's default.
	MaxSizeMB int `yaml:"max_size_mb"`
	// SQLFilter or CorrelationFilter picks a subscription's messages. Neither means all.
	SQLFilter         string             `yaml:"sql_filter"`
	CorrelationFilter *CorrelationFilter `yaml:"correlation_filter"`
}

// A CorrelationFilter matches the messages that equal it in every field that is set.
type CorrelationFilter struct {
	Type          string            `yaml:"type"`
	Key           string            `yaml:"key"`
	CorrelationID string            `yaml:"correlation_id"`
	ContentType   string            `yaml:"content_type"`
	Headers       map[string]string `yaml:"headers"`
}

func (c Config) validate() error {
	errs := []error{c.Provision.Validate()}
	if c.AdminPort < 0 || c.AdminPort > math.MaxUint16 {
		errs = append(errs, fmt.Errorf("AdminPort is %d; use 0 for the default, or a port", c.AdminPort))
	}
	for name, source := range c.Sources {
		if err := source.validate(); err != nil {
			errs = append(errs, fmt.Errorf("source %q: %w", name, err))
		}
	}
	readers := map[string]string{} // by retry queue
	for _, name := range slices.Sorted(maps.Keys(c.Sources)) {
		queue := strings.ToLower(c.Sources[name].RetryQueue)
		if other, shared := readers[queue]; shared && queue != "" {
			errs = append(errs, fmt.Errorf("sources %q and %q have the same RetryQueue, so each would get the other's retries; give each its own", other, name))
		}
		readers[queue] = name
	}
	return errors.Join(errs...)
}

func (c SourceConfig) validate() error {
	var errs []error
	within := func(field string, d, least, most time.Duration) {
		if d != 0 && (d < least || d > most) {
			errs = append(errs, fmt.Errorf("%s is %v; use 0 for the default, or from %v to %v", field, d, least, most))
		}
	}
	count := func(field string, n int) {
		if n < 0 || n > math.MaxInt32 {
			errs = append(errs, fmt.Errorf("%s is %d; use 0 for the default, or a positive 32-bit number", field, n))
		}
	}
	const day = 24 * time.Hour
	within("SessionIdle", c.SessionIdle, time.Millisecond, day)
	within("SessionTurn", c.SessionTurn, time.Millisecond, day)
	within("Create.LockDuration", c.Create.LockDuration, time.Second, longestLock)
	within("Create.TTL", c.Create.TTL, time.Second, century)
	within("Create.DuplicateWindow", c.Create.DuplicateWindow, 20*time.Second, 7*day)
	count("MaxSessions", c.MaxSessions)
	count("Create.MaxDeliveryCount", c.Create.MaxDeliveryCount)
	count("Create.MaxSizeMB", c.Create.MaxSizeMB)
	if c.Create.SQLFilter != "" && c.Create.CorrelationFilter != nil {
		errs = append(errs, errors.New("both Create.SQLFilter and Create.CorrelationFilter are set; keep one"))
	}
	return errors.Join(errs...)
}

func (c SourceConfig) withDefaults() SourceConfig {
	c.SessionIdle = cmp.Or(c.SessionIdle, time.Second)
	c.SessionTurn = cmp.Or(c.SessionTurn, 10*time.Second)
	c.Create.LockDuration = cmp.Or(c.Create.LockDuration, time.Minute)
	c.Create.MaxDeliveryCount = cmp.Or(c.Create.MaxDeliveryCount, math.MaxInt32)
	return c
}
