package config

import (
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/transport/servicebus"
)

const brokerForms = "amqp://user:password@host/vhost, kafka://host:9092, sb://NAME.servicebus.windows.net, " +
	"a Service Bus connection string, or memory:// for a broker in this process"

var (
	// endpoint finds the URL in a connection string.
	endpoint = regexp.MustCompile(`(?i)(?:^|;)\s*Endpoint\s*=\s*(sb://[^;]*)`)
	// hosts matches what follows a URL's scheme and credentials, if it has no more to hide.
	hosts = regexp.MustCompile(`^((?:(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d{1,5})?,?)+(?:/[\w.%-]*)?)(?:\?|$)`)
)

func scheme(url string) string {
	s, _, _ := strings.Cut(url, ":")
	return strings.ToLower(s)
}

// brokerKind returns the key of the broker's section, or "" for a URL that is no broker's.
func brokerKind(url string) string {
	switch scheme(url) {
	case "memory":
		return "memory"
	case "amqp", "amqps":
		return "rabbitmq"
	case "kafka", "kafkas":
		return "kafka"
	}
	if scheme(url) == "sb" || endpoint.MatchString(url) {
		return "servicebus"
	}
	return ""
}

// Broker returns the broker's URL without credentials or options, for display.
func (c *Config) Broker() string {
	url := c.settings.Broker
	if brokerKind(url) == "" {
		return ""
	}
	if found := endpoint.FindStringSubmatch(url); found != nil {
		url = found[1]
	}
	_, rest, _ := strings.Cut(url, "://")
	at := strings.LastIndex(rest, "@") + 1
	if found := hosts.FindStringSubmatch(rest[at:]); found != nil && !strings.Contains(rest[:at], "?") {
		return scheme(url) + "://" + found[1]
	}
	return scheme(url) + "://"
}

// Transport returns a new client of the broker, which connects when first used. The caller closes it.
func (c *Config) Transport() (transport.Transport, error) {
	t, err := c.newTransport()
	return t, wrap(err)
}

func (c *Config) newTransport() (transport.Transport, error) {
	s := c.settings
	kind := brokerKind(s.Broker)
	if err := errors.Join(c.need("broker"), c.file.Need(kind)); err != nil {
		return nil, err
	}
	files := map[string]*tlsFiles{"rabbitmq": s.RabbitMQ.TLS, "kafka": s.Kafka.TLS, "servicebus": s.ServiceBus.TLS}
	secure, err := c.loadTLS(files[kind], kind)
	if err != nil {
		return nil, err
	}

	var t transport.Transport
	switch kind {
	case "memory":
		t = memory.New(memory.Config{})
	case "rabbitmq":
		config := s.RabbitMQ.Config
		config.URL, config.Provision, config.TLS = s.Broker, *s.Provision, secure
		t, err = rabbitmq.New(config)
	case "kafka":
		config := s.Kafka.Config
		config.URL, config.Provision, config.TLS, config.SASL.TokenSource = s.Broker, *s.Provision, secure, c.options.KafkaToken
		t, err = kafka.New(config)
	case "servicebus":
		config := s.ServiceBus.Config
		config.URL, config.Provision, config.TLS = s.Broker, *s.Provision, secure
		if scheme(s.Broker) == "sb" {
			config.Credential = c.options.AzureCredential
		}
		t, err = servicebus.New(config)
	default:
		if s.Broker == "" {
			return nil, errors.New("no broker is set; set SETTLE_BROKER, or broker in the file that SETTLE_CONFIG names, to " + brokerForms)
		}
		err = errors.New("not a broker's URL; use " + brokerForms)
	}
	if err != nil {
		return nil, c.blame(err, kind, "broker")
	}
	return t, nil
}

// configuredSources lists the sources in the broker's section.
func (c *Config) configuredSources() []string {
	switch s := c.settings; brokerKind(s.Broker) {
	case "rabbitmq":
		return slices.Sorted(maps.Keys(s.RabbitMQ.Sources))
	case "kafka":
		return slices.Sorted(maps.Keys(s.Kafka.Sources))
	case "servicebus":
		return slices.Sorted(maps.Keys(s.ServiceBus.Sources))
	}
	return nil
}
