package middleware

import (
	"context"
	"errors"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
)

var errMissingID = handler.Permanent(deadletter.ReasonMissingID,
	errors.New("the message has no id, so its effects cannot be made to happen once; have the producer set one, or set Consumer.ID"))

// Idempotency runs the handler through inbox, under [idempotency.KeyFrom].
//
// A message with no id cannot be told from another. It runs unrecorded, unless the
// inbox is transactional: then it is dead-lettered.
func Idempotency(inbox idempotency.Inbox) handler.Middleware {
	return func(next handler.Handler) handler.Handler {
		return handler.Func(func(ctx context.Context, m *handler.Message) error {
			key := idempotency.KeyFrom(ctx)
			switch {
			case key.ID != "":
				return inbox.Do(ctx, key, m, next)
			case inbox.Transactional():
				return errMissingID
			default:
				return next.Handle(ctx, m)
			}
		})
	}
}
