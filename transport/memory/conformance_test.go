package memory_test

import (
	"errors"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/transport/transporttest"
)

// A client leaves the broker running when it is closed.
type client struct{ *memory.Transport }

func (client) Close() error { return nil }

func harness(lockDuration time.Duration) transporttest.Harness {
	return transporttest.Harness{
		Groups: true, BrokerRetry: true, Marks: true, OrderAcrossWorkers: true, Backlog: true,
		LockDuration: max(lockDuration, 0),
		Headers: handler.Headers{
			{Key: "text", Value: "é"}, {Key: "bytes", Value: []byte{0, 255}}, {Key: "count", Value: int32(-7)},
			{Key: "time", Value: time.Unix(1_700_000_000, 5).UTC()}, {Key: "hop", Value: "a"}, {Key: "hop", Value: "b"},
			{Key: "table", Value: map[string]any{"list": []any{int64(1), true, nil}}},
		},
		Setup: func(t *testing.T, groups []string) transporttest.Fixture {
			b := memory.New(memory.Config{LockDuration: lockDuration})
			t.Cleanup(func() { _ = b.Close() })
			for _, group := range groups {
				b.Declare(transport.Source{Name: orders.Name, Group: group})
			}
			inject := func(faults memory.Faults) func() func() {
				return func() func() {
					b.Inject(faults)
					return func() { b.Inject(memory.Faults{}) }
				}
			}
			full := errors.New("the queue is full")
			return transporttest.Fixture{
				Source:  orders,
				Connect: func() transport.Transport { return client{b} },
				Cut:     b.Cut, LoseLocks: b.Cut, Silence: b.Silence,
				Down:              inject(memory.Faults{Down: true}),
				RefuseRetries:     inject(memory.Faults{Retry: full}),
				RefuseDeadLetters: inject(memory.Faults{DeadLetter: full}),
			}
		},
	}
}

func TestConformance(t *testing.T) {
	for name, lockDuration := range map[string]time.Duration{"ExpiringLocks": 4 * time.Second, "LinkLease": memory.NoExpiry} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			transporttest.Run(t, harness(lockDuration))
		})
	}
}
