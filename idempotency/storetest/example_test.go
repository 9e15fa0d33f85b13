package storetest_test

import (
	"context"
	"testing"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/storetest"
)

func TestMemory(t *testing.T) {
	storetest.Run(t, storetest.Harness{
		Modes: []idempotency.Mode{idempotency.Claim},
		Local: true,
		Setup: func(*testing.T) storetest.Fixture {
			store := new(idempotency.Memory)
			return storetest.Fixture{
				Open: func(context.Context, storetest.Options) (idempotency.Store, error) { return store, nil },
			}
		},
	})
}

// A store's own tests call Run, as TestMemory does.
func Example() {
	_ = TestMemory
}
