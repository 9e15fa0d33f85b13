package rabbitmq

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/transport"
)

// Queue arguments.
const (
	argType            = "x-queue-type"
	argDeadExchange    = "x-dead-letter-exchange"
	argDeadKey         = "x-dead-letter-routing-key"
	argDeliveryLimit   = "x-delivery-limit"
	argSingleActive    = "x-single-active-consumer"
	argConsumerTimeout = "x-consumer-timeout"
	argTTL             = "x-message-ttl"
	argOverflow        = "x-overflow"
)

const (
	defaultConsumerTimeout = 30 * time.Minute
	// defaultDeliveryLimit applies to quorum queues from RabbitMQ 4.
	defaultDeliveryLimit = 20
	// ownDeliveryLimit never bites. With no limit at all, a returned message would lose its place.
	ownDeliveryLimit = 1_000_000_000
	// maxShortString bounds names, keys and most properties.
	maxShortString = 255
)

// A topology is a source's settings with every default name filled in.
type topology struct {
	SourceConfig
	source transport.Source
	// ownExchange is set if the dead-letter exchange serves this source alone.
	ownExchange bool
}

func (t *Transport) topology(source transport.Source) (*topology, error) {
	if source.Name == "" {
		return nil, errors.New("the source has no name; name a queue, or an exchange and a group")
	}
	o := &topology{SourceConfig: t.config.Sources[source.String()], source: source}
	o.Queue = cmp.Or(o.Queue, source.String())
	if source.Group != "" {
		o.Exchange = cmp.Or(o.Exchange, source.Name)
	}
	if o.Exchange == "" && len(o.BindingKeys) > 0 {
		return nil, fmt.Errorf("source %q has BindingKeys but no exchange; give it a group or set Exchange", source)
	}
	o.RetryPrefix = cmp.Or(o.RetryPrefix, o.Queue+".retry.")
	o.MarkStream = cmp.Or(o.MarkStream, o.Queue+".marks")
	if dead := &o.DeadLetter; dead.Exchange == "" && !dead.Reject {
		dead.Exchange, dead.Queue, o.ownExchange = o.Queue+".dlx", cmp.Or(dead.Queue, o.Queue+".dlq"), true
	}
	return o, o.checkNames()
}

func (o *topology) checkNames() error {
	queues := []string{o.Queue, o.MarkStream, o.DeadLetter.Queue}
	for _, tier := range transport.Tiers() {
		queues = append(queues, o.retryQueue(tier))
	}
	used := make(map[string]bool)
	for _, name := range queues {
		if used[name] {
			return fmt.Errorf("source %q uses queue %q for two purposes; give each its own name", o.source, name)
		}
		used[name] = true
	}
	others := append([]string{o.Exchange, o.ExchangeType, o.DeadLetter.Exchange, o.DeadLetter.RoutingKey}, o.BindingKeys...)
	for _, name := range append(queues, others...) {
		if err := checkName(name); err != nil {
			return err
		}
	}
	return nil
}

func checkName(name string) error {
	// The broker drops line breaks from a name when it declares, but not when it routes.
	if len(name) > maxShortString || !utf8.ValidString(name) || strings.ContainsAny(name, "\r\n") {
		return fmt.Errorf("%.60q cannot be a RabbitMQ name; use one line of at most %d bytes of UTF-8", name, maxShortString)
	}
	return nil
}

func (o *topology) retryQueue(tier transport.Tier) string { return o.RetryPrefix + tier.Name }

func (o *topology) isRetryQueue(name string) bool {
	tier, ok := strings.CutPrefix(name, o.RetryPrefix)
	for _, t := range transport.Tiers() {
		if ok && t.Name == tier {
			return true
		}
	}
	return false
}

func (o *topology) deadKey() string { return cmp.Or(o.DeadLetter.RoutingKey, o.Queue) }

// rejectsByMessageKey reports whether the broker may route a rejected message by its
// own key, because none can be seen among the queue's arguments, and on which exchange.
func (o *topology) rejectsByMessageKey(args arguments) (exchange string, keyed bool) {
	if exchange = o.DeadLetter.Exchange; args.has(argDeadExchange) {
		exchange = args.text(argDeadExchange)
	}
	return exchange, o.DeadLetter.Reject && !args.has(argDeadKey)
}

func (o *topology) bindingKeys() []string {
	if len(o.BindingKeys) == 0 {
		return []string{"#"}
	}
	return o.BindingKeys
}

// An entity is a queue or exchange as Settle would create it.
type entity struct {
	name         string
	exchangeType string // empty for a queue
	args         amqp.Table
}

func (e entity) kind() string {
	switch {
	case e.exchangeType != "":
		return "exchange"
	case e.args[argType] == amqp.QueueTypeStream:
		return "stream"
	}
	return "queue"
}

func (e entity) String() string { return fmt.Sprintf("%s %q", e.kind(), e.name) }

func (o *topology) sourceExchange() entity {
	return entity{name: o.Exchange, exchangeType: cmp.Or(o.ExchangeType, amqp.ExchangeTopic)}
}

// unboundFlag exists from before a queue is created until it is bound. AMQP cannot list
// bindings, so nothing else tells that queue from one whose owner chose its own keys.
func unboundFlag(queue string) entity {
	const suffix = ".unbound"
	name := strings.ToValidUTF8(queue[:min(len(queue), maxShortString-len(suffix))], "")
	return entity{name: name + suffix, exchangeType: amqp.ExchangeFanout}
}

func (o *topology) sourceQueue() entity {
	args := amqp.Table{argType: o.QueueType.String()}
	if o.QueueType == Quorum {
		args = losslessQueue()
		args[argDeliveryLimit] = int64(ownDeliveryLimit)
	}
	args[argDeadExchange], args[argDeadKey] = o.DeadLetter.Exchange, o.deadKey()
	if o.SingleActiveConsumer {
		args[argSingleActive] = true
	}
	if o.ConsumerTimeout > 0 {
		args[argConsumerTimeout] = o.ConsumerTimeout.Milliseconds()
	}
	return entity{name: o.Queue, args: args}
}

// losslessQueue keeps what it dead-letters until the target confirms it. Without
// the overflow setting the broker would ignore the strategy.
func losslessQueue() amqp.Table {
	return amqp.Table{argType: amqp.QueueTypeQuorum, "x-dead-letter-strategy": "at-least-once", argOverflow: amqp.QueueOverflowRejectPublish}
}

func (o *topology) retryQueues() []entity {
	var queues []entity
	for _, tier := range transport.Tiers() {
		args := losslessQueue()
		args[argTTL], args[argDeadExchange], args[argDeadKey] = tier.Delay.Milliseconds(), "", o.Queue
		queues = append(queues, entity{name: o.retryQueue(tier), args: args})
	}
	return queues
}

func (o *topology) deadExchange() entity {
	return entity{name: o.DeadLetter.Exchange, exchangeType: amqp.ExchangeDirect}
}

func (o *topology) deadQueue(major int) entity {
	args := amqp.Table{argType: o.QueueType.String()}
	if o.QueueType == Quorum && major >= 4 { // older brokers have no default limit, and refuse -1
		args[argDeliveryLimit] = int64(-1)
	}
	return entity{name: o.DeadLetter.Queue, args: args}
}

func (o *topology) markStream() entity {
	return entity{name: o.MarkStream, args: amqp.Table{
		argType:                           amqp.QueueTypeStream,
		amqp.StreamMaxLenBytesArg:         int64(32 << 20),
		amqp.StreamMaxSegmentSizeBytesArg: int64(4 << 20),
	}}
}
