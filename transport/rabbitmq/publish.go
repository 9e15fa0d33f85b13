package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// RoutingKeyHeader names a text header that sets the routing key of a message
// published to an exchange, in place of its Type. The header is not sent.
const RoutingKeyHeader = "rabbitmq-routing-key"

// Publish sends persistent messages to the exchange called destination if there
// is one, and otherwise to the queue. A destination in [Config.Sources] stands for
// its Queue, or if it has none, its Exchange. A message that reaches no queue is
// an error that wraps [transport.ErrNotFound].
func (t *Transport) Publish(ctx context.Context, destination string, messages ...handler.Outgoing) error {
	messages, err := transport.Prepare(destination, messages, true)
	named := t.config.Sources[destination]
	if err = cmp.Or(err, checkName(destination), checkName(named.Exchange)); err != nil || len(messages) == 0 {
		return wrap(err)
	}
	to, err := t.resolve(ctx, destination)
	if err != nil {
		return wrap(err)
	}
	now := time.Now()
	batch := make([]publication, len(messages))
	for i, m := range messages {
		if to.exchange != "" {
			to.key = cmp.Or(m.Headers.Text(RoutingKeyHeader), m.Type)
		}
		headers, err := toTable(m.Headers)
		if err != nil {
			return wrap(fmt.Errorf("message %d: %w", i, err))
		}
		delete(headers, RoutingKeyHeader)
		// The TTL travels as a header, since a queue with no dead-letter exchange deletes
		// what expires. The body is cloned because a blocked write can outlast this call.
		batch[i] = publication{route: to, reserve: deathReserve, Publishing: amqp.Publishing{
			MessageId: m.ID, Type: m.Type, CorrelationId: m.CorrelationID, ContentType: m.ContentType,
			Headers: headers, Body: slices.Clone(m.Body), Timestamp: now, DeliveryMode: amqp.Persistent,
		}}
	}
	if err = t.sendAll(ctx, batch); errors.Is(err, transport.ErrNotFound) {
		t.routes.Delete(destination)
		err = fmt.Errorf("%w; check the destination's name, or create its consumer's entities with `settle provision`", err)
	}
	return wrap(err)
}

// resolve gives a route to a queue, or one to an exchange that lacks its key.
func (t *Transport) resolve(ctx context.Context, destination string) (route, error) {
	if known, ok := t.routes.Load(destination); ok {
		return known.(route), nil
	}
	to, err := inControl(ctx, t, func(s *session) (route, error) {
		queue, named := route{key: destination}, t.config.Sources[destination]
		switch {
		case named.Queue != "":
			return route{key: named.Queue}, nil
		case named.Exchange != "":
			if found, err := s.exists(entity{name: destination}); found || err != nil {
				return queue, err
			}
			return route{exchange: named.Exchange}, nil
		}
		if found, err := s.exists(entity{name: destination, exchangeType: amqp.ExchangeTopic}); !found {
			return queue, err
		}
		return route{exchange: destination}, nil
	})
	if err == nil {
		t.routes.Store(destination, to)
	}
	return to, err
}
