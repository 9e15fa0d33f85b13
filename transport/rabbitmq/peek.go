package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// Peek yields the messages that wait in the source's queue. RabbitMQ can only
// deliver and take back, so it fails with [errors.ErrUnsupported] where that would
// do harm: while the queue has consumers, or if it may have a delivery limit.
func (t *Transport) Peek(ctx context.Context, source transport.Source) iter.Seq2[*handler.Message, error] {
	return func(yield func(*handler.Message, error) bool) {
		q, err := t.viewSource(ctx, source)
		if err != nil {
			yield(nil, wrap(err))
			return
		}
		defer q.Close()
		for l, err := range q.Browse(ctx) {
			if err != nil {
				yield(nil, err)
				return
			}
			if !yield(&l.Message, nil) {
				return
			}
		}
	}
}

func (t *Transport) viewSource(ctx context.Context, source transport.Source) (*deadLetters, error) {
	o, err := t.topology(source)
	if err != nil {
		return nil, err
	}
	return inControl(ctx, t, func(s *session) (*deadLetters, error) {
		state, err := s.count(o.Queue)
		if err != nil {
			return nil, err
		}
		if state.Consumers > 0 {
			return nil, fmt.Errorf("%w: a peek at queue %q would let its consumers get messages out of order; stop them first", errors.ErrUnsupported, o.Queue)
		}
		args := s.arguments(o.sourceQueue())
		if _, bites := args.deliveryLimit(s.conn.major()); bites {
			return nil, fmt.Errorf("%w: a peek would count against the delivery limit that queue %q may have", errors.ErrUnsupported, o.Queue)
		}
		return t.view(o, o.Queue, args), nil
	})
}
