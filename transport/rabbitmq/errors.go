package rabbitmq

import (
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/transport"
)

var errClosed = errors.New("the transport is closed")

// explain makes a broker's refusal match the causes that package transport defines.
func explain(err error) error {
	refusal, ok := errors.AsType[*amqp.Error](err)
	switch {
	case !ok:
		return err
	case refusal.Code == amqp.NotFound:
		return fmt.Errorf("%w: %s", transport.ErrNotFound, refusal.Reason)
	case errors.Is(err, amqp.ErrCredentials), errors.Is(err, amqp.ErrSASL):
		return fmt.Errorf("%w: the broker hung up at login; check the user and password in the URL", transport.ErrUnauthorized)
	case errors.Is(err, amqp.ErrVhost), refusal.Code == amqp.NotAllowed:
		return fmt.Errorf("%w: %s; check the virtual host in the URL and the user's access to it", transport.ErrUnauthorized, refusal.Reason)
	case refusal.Code == amqp.AccessRefused:
		return fmt.Errorf("%w: %s; grant that with rabbitmqctl set_permissions", transport.ErrUnauthorized, refusal.Reason)
	}
	return err
}

// refusedWith reports whether err is the broker's reply with that code.
func refusedWith(err error, code int) bool {
	refusal, ok := errors.AsType[*amqp.Error](err)
	return ok && refusal.Code == code
}

// wrap names the package in an error that leaves it.
func wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("rabbitmq: %w", explain(err))
}
