// Package rabbitmq is Settle's transport for RabbitMQ, over AMQP 0-9-1.
package rabbitmq

import (
	"context"
	"errors"
	"fmt"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// A Transport is a client of one RabbitMQ virtual host.
type Transport struct{}

// New checks the configuration. The transport connects when first used.
func New(config Config) (*Transport, error) {
	if err := config.validate(); err != nil {
		return nil, fmt.Errorf("rabbitmq: %w", err)
	}
	return &Transport{}, nil
}

// System returns "rabbitmq".
func (*Transport) System() string { return "rabbitmq" }

// Open is not supported yet.
func (*Transport) Open(context.Context, transport.Source, transport.Plan) (transport.Receiver, error) {
	return nil, errors.ErrUnsupported
}

// DeadLetters is not supported yet.
func (*Transport) DeadLetters(context.Context, transport.Source) (deadletter.Queue, error) {
	return nil, errors.ErrUnsupported
}

// Publish is not supported yet.
func (*Transport) Publish(context.Context, string, ...handler.Outgoing) error {
	return errors.ErrUnsupported
}

// Close ends every connection.
func (*Transport) Close() error { return nil }
