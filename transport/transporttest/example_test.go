package transporttest_test

import (
	"testing"
	"time"

	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/transport/transporttest"
)

// A client of the in-memory broker, which has to outlast it.
type client struct{ *memory.Transport }

func (client) Close() error { return nil }

func ExampleRun() {
	const lock = 4 * time.Second
	harness := transporttest.Harness{
		BrokerRetry: true, Marks: true, OrderAcrossWorkers: true, LockDuration: lock,
		Setup: func(t *testing.T, _ []string) transporttest.Fixture {
			broker := memory.New(memory.Config{LockDuration: lock})
			t.Cleanup(func() { _ = broker.Close() })
			return transporttest.Fixture{
				Source:  transport.Source{Name: "orders"},
				Connect: func() transport.Transport { return client{broker} },
				Cut:     broker.Cut,
			}
		},
	}

	// This would be the transport's TestConformance.
	_ = func(t *testing.T) { transporttest.Run(t, harness) }
}
