package middleware

import (
	"context"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/panics"
)

// Recover turns a panic into a [*handler.PanicError], which is retried like any failure.
func Recover() handler.Middleware {
	return func(next handler.Handler) handler.Handler {
		return handler.Func(func(ctx context.Context, m *handler.Message) (err error) {
			defer recoverInto(&err)
			return readable(next.Handle(ctx, m))
		})
	}
}

func recoverInto(err *error) {
	if v := recover(); v != nil {
		*err = panics.Error(v)
	}
}

// readable calls err's methods, so that a nil pointer returned as an error panics
// where that is recovered.
func readable(err error) error {
	if err != nil {
		_, _ = err.Error(), handler.OutcomeOf(err)
	}
	return err
}
