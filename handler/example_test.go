package handler_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/settle/settle/handler"
)

func ExampleJSON() {
	type Order struct{ Quantity int }
	h := handler.JSON(func(_ context.Context, o Order) error {
		if o.Quantity < 0 {
			return handler.Permanent("ValidationFailed", errors.New("negative quantity"))
		}
		return nil
	})

	for _, body := range []string{`{"quantity": -1}`, `{"quantity": "two"}`} {
		err := h.Handle(context.Background(), &handler.Message{Body: []byte(body)})
		fmt.Printf("%s: %v\n", handler.OutcomeOf(err).Reason, err)
	}
	// Output:
	// ValidationFailed: negative quantity
	// MalformedBody: the body does not decode as handler_test.Order: field Quantity must be int
}
