package rabbitmq

import (
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"
)

// A session asks about and declares entities. The broker answers "no" by closing
// the channel, so a session opens another as needed.
type session struct {
	conn    *connection
	current *amqp.Channel
}

// inSession runs job as [await] does.
func inSession[T any](ctx context.Context, c *connection, job func(*session) (T, error)) (T, error) {
	return await(ctx, c, func() (T, error) {
		s := &session{conn: c}
		defer s.close()
		return job(s)
	})
}

// inControl runs job on the connection that neither publishes nor consumes messages.
func inControl[T any](ctx context.Context, t *Transport, job func(*session) (T, error)) (T, error) {
	c, err := t.shared(ctx, &t.control)
	if err != nil {
		var none T
		return none, err
	}
	return inSession(ctx, c, job)
}

func (s *session) do(call func(*amqp.Channel) error) (err error) {
	if s.current == nil || s.current.IsClosed() {
		if s.current, err = s.conn.client.Channel(); err != nil {
			return err
		}
	}
	return call(s.current)
}

func (s *session) close() {
	if s.current != nil {
		_ = s.current.Close() // it holds nothing
	}
}

// count tells how many messages wait in a queue, and how many consumers it has.
func count(ch *amqp.Channel, queue string) (amqp.Queue, error) {
	return ch.QueueDeclarePassive(queue, true, false, false, false, nil)
}

func (s *session) count(queue string) (q amqp.Queue, err error) {
	err = s.do(func(ch *amqp.Channel) (err error) {
		q, err = count(ch, queue)
		return err
	})
	return q, err
}

// exists also reports false for an entity that the user may not ask about.
func (s *session) exists(e entity) (found bool, err error) {
	if e.exchangeType == "" {
		_, err = s.count(e.name)
	} else {
		err = s.do(func(ch *amqp.Channel) error {
			return ch.ExchangeDeclarePassive(e.name, e.exchangeType, true, false, false, false, nil)
		})
	}
	if refusedWith(err, amqp.NotFound) || refusedWith(err, amqp.AccessRefused) {
		return false, nil
	}
	return err == nil, err
}

func (s *session) create(e entity) error {
	err := s.do(func(ch *amqp.Channel) error {
		if e.exchangeType != "" {
			return ch.ExchangeDeclare(e.name, e.exchangeType, true, false, false, false, nil)
		}
		_, err := ch.QueueDeclare(e.name, true, false, false, false, e.args)
		return err
	})
	if err != nil {
		return fmt.Errorf("creating %v: %w", e, explain(err))
	}
	return nil
}

func (s *session) deleteExchange(e entity) error {
	if err := s.do(func(ch *amqp.Channel) error { return ch.ExchangeDelete(e.name, false, false) }); err != nil {
		return fmt.Errorf("deleting %v: %w", e, explain(err))
	}
	return nil
}

func (s *session) bind(queue, exchange string, keys ...string) error {
	for _, key := range keys {
		if err := s.do(func(ch *amqp.Channel) error { return ch.QueueBind(queue, key, exchange, false, nil) }); err != nil {
			return fmt.Errorf("binding queue %q to exchange %q: %w", queue, exchange, explain(err))
		}
	}
	return nil
}
