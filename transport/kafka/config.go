package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/internal/enum"
	"github.com/settle/settle/transport"
)

// Config describes a Kafka cluster and how to use it. Only URL is required.
type Config struct {
	// URL is kafka://host:port[,host:port], or kafkas:// for TLS. It may carry
	// credentials: kafkas://user:password@host:port?sasl=scram-sha-512.
	URL string `yaml:"url"`
	// Provision says which missing topics are created.
	Provision transport.Provision `yaml:"provision"`

	// TLS turns TLS on, whatever the scheme. With kafkas://, nil means the system's roots.
	TLS *tls.Config `yaml:"-"`
	// SASL wins over the credentials in the URL, field by field.
	SASL SASL `yaml:"sasl"`

	// ClientID names the client in the broker's logs and quotas. Empty means "settle".
	ClientID string `yaml:"client_id"`
	// Protocol is the consumer group protocol.
	Protocol Protocol `yaml:"protocol"`
	// InstanceID makes group membership static, so that a restarted process gets
	// its partitions back at once. No two processes may share one.
	InstanceID string `yaml:"instance_id"`
	// SessionTimeout is how long the partitions of a dead process stay idle. Zero
	// means 45 s. Under [ProtocolConsumer] the broker sets it, and this value only
	// stands in when the group's settings may not be read.
	SessionTimeout time.Duration `yaml:"session_timeout"`
	// CommitInterval is how often progress is stored, and so how much work a crash
	// repeats. Zero means 500 ms.
	CommitInterval time.Duration `yaml:"commit_interval"`

	// Sources holds settings for single sources, by [transport.Source.String].
	Sources map[string]SourceConfig `yaml:"sources"`

	// Options go to every franz-go client, after the transport's defaults. Those
	// that its promises rest on, such as acknowledgements and commits, stay as they are.
	Options []kgo.Opt `yaml:"-"`
}

// SourceConfig overrides names and settings for one source. The defaults are
// given for Source{Name: "orders", Group: "billing"}. Those of the side topics
// follow Topic and Group when these are set.
type SourceConfig struct {
	// Topic is what is consumed: "orders".
	Topic string `yaml:"topic"`
	// Group is the consumer group: "billing", or for a source without one, the topic's name.
	Group string `yaml:"group"`
	// RetryPrefix starts the names of the retry topics, before ".1s" and the like:
	// "orders.billing.retry".
	RetryPrefix string `yaml:"retry_prefix"`
	// DeadLetterTopic is "orders.billing.dlq". Several consumers may share one.
	DeadLetterTopic string `yaml:"dead_letter_topic"`
	// StateTopic records which dead letters were removed: DeadLetterTopic and ".state".
	StateTopic string `yaml:"state_topic"`

	// Start is where the group begins on a partition for which it has no commit.
	Start Start `yaml:"start"`
	// Partitions is for a source that [transport.ProvisionAll] creates. Zero means
	// the broker's default.
	Partitions int `yaml:"partitions"`
	// RetryPartitions is for each retry topic that is created. Zero means as many
	// as the source has, up to 4.
	RetryPartitions int `yaml:"retry_partitions"`
}

// SASL holds credentials. The zero value means no authentication.
type SASL struct {
	Mechanism Mechanism `yaml:"mechanism"`
	Username  string    `yaml:"username"`
	Password  string    `yaml:"password"`
	// Token is a fixed OAUTHBEARER token.
	Token string `yaml:"token"`
	// TokenSource gives an OAUTHBEARER token for each connection, and wins over Token.
	TokenSource func(context.Context) (string, error) `yaml:"-"`
}

// A Mechanism is a way to authenticate.
type Mechanism int

// MechanismAuto means OAUTHBEARER if there is a token. Otherwise it means the first
// that the broker offers of SCRAM-SHA-512, SCRAM-SHA-256 and, only over TLS, PLAIN.
const (
	MechanismAuto Mechanism = iota
	MechanismPlain
	MechanismSCRAMSHA256
	MechanismSCRAMSHA512
	MechanismOAuthBearer
)

func mechanismNames() []string {
	return []string{"auto", "plain", "scram-sha-256", "scram-sha-512", "oauthbearer"}
}

func (m Mechanism) String() string { return enum.Name(m, mechanismNames()) }

// UnmarshalText accepts "auto", "plain", "scram-sha-256", "scram-sha-512" and "oauthbearer".
func (m *Mechanism) UnmarshalText(text []byte) error { return enum.Parse(m, text, mechanismNames()) }

// A Protocol is how the members of a group share its partitions.
type Protocol int

const (
	// ProtocolClassic is the cooperative-sticky protocol.
	ProtocolClassic Protocol = iota
	// ProtocolConsumer is KIP-848, in which the broker assigns. Use it from Kafka 4.3.
	ProtocolConsumer
)

func protocolNames() []string { return []string{"classic", "consumer"} }

func (p Protocol) String() string { return enum.Name(p, protocolNames()) }

// UnmarshalText accepts "classic" and "consumer".
func (p *Protocol) UnmarshalText(text []byte) error { return enum.Parse(p, text, protocolNames()) }

// Start is where a new group begins.
type Start int

const (
	// StartEarliest begins with the oldest record.
	StartEarliest Start = iota
	// StartLatest skips what a partition holds when the group first gets it.
	StartLatest
)

func startNames() []string { return []string{"earliest", "latest"} }

func (s Start) String() string { return enum.Name(s, startNames()) }

// UnmarshalText accepts "earliest" and "latest".
func (s *Start) UnmarshalText(text []byte) error { return enum.Parse(s, text, startNames()) }

func (c Config) withDefaults() Config {
	c.ClientID = cmp.Or(c.ClientID, "settle")
	c.SessionTimeout = cmp.Or(c.SessionTimeout, 45*time.Second)
	c.CommitInterval = cmp.Or(c.CommitInterval, 500*time.Millisecond)
	return c
}

const maxPartitions = 100_000

func (c Config) validate() error {
	errs := []error{
		c.Provision.Validate(),
		enum.Check("Config.Protocol", c.Protocol, protocolNames()),
		enum.Check("Config.SASL.Mechanism", c.SASL.Mechanism, mechanismNames()),
	}
	if c.SessionTimeout < time.Second || c.SessionTimeout > time.Hour {
		errs = append(errs, fmt.Errorf("Config.SessionTimeout is %v; use 0 for the default, or from 1s to 1h", c.SessionTimeout))
	}
	if c.CommitInterval < time.Millisecond {
		errs = append(errs, fmt.Errorf("Config.CommitInterval is %v; use 0 for the default, or at least 1ms", c.CommitInterval))
	}
	for name, s := range c.Sources {
		errs = append(errs, enum.Check(fmt.Sprintf("Config.Sources[%q].Start", name), s.Start, startNames()))
		if min(s.Partitions, s.RetryPartitions) < 0 || max(s.Partitions, s.RetryPartitions) > maxPartitions {
			errs = append(errs, fmt.Errorf("Config.Sources[%q] has Partitions %d and RetryPartitions %d; use 0 for the default, or up to %d",
				name, s.Partitions, s.RetryPartitions, maxPartitions))
		}
	}
	return errors.Join(errs...)
}
