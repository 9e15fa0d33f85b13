package middleware

import (
	"cmp"
	"context"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// LockRenewal keeps the delivery's lease renewed while the handler runs, even if
// the worker has given up waiting for it. A message whose lease has ended does not
// reach the handler, and a failure that comes after that is put down to the loss.
//
// The context that it is given must end with the lease, as a worker's does.
func LockRenewal() handler.Middleware {
	return func(next handler.Handler) handler.Handler {
		return handler.Func(func(ctx context.Context, m *handler.Message) error {
			d := transport.DeliveryFrom(ctx)
			if d == nil {
				return next.Handle(ctx, m)
			}
			lease := d.Receipt.Lease()
			if lost := lease.Err(); lost != nil {
				return lost
			}
			lease.Hold()
			defer lease.Release()
			err := next.Handle(ctx, m)
			if err == nil {
				return nil // if it is too late, the settlement fails
			}
			return cmp.Or(lease.Err(), err)
		})
	}
}
