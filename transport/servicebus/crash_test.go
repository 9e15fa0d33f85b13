package servicebus_test

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport/servicebus"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

const brokerVariable = "SETTLE_TEST_CHILD_BROKER"

func poisonous(id int) bool { return id%10 == 3 && id < 10*sized(1, 5) }

// crasher is a worker that some messages kill, taking their slow neighbours with them.
func crasher(ctx context.Context) error {
	client, err := servicebus.New(servicebus.Config{URL: os.Getenv(brokerVariable)})
	if err != nil {
		return err
	}
	defer client.Close()
	w := worker.New(client, worker.Config{Logger: slog.Default()})
	w.Handle(worker.Consumer{Source: "orders"}, handler.Func(func(_ context.Context, m *handler.Message) error {
		if id, _ := strconv.Atoi(m.ID); poisonous(id) {
			os.Exit(3)
		}
		time.Sleep(20 * time.Millisecond)
		return nil
	}))
	return w.Run(ctx)
}

// The queues have the broker's default limit of 10 deliveries, as most that Settle did not create do.
func TestOnlyTheMessagesThatKillTheProcessAreDeadLettered(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		rights                 sbtest.Rights
		sessions, keepSessions bool
		reason                 string
	}{
		"MarkQueue":            {rights: sbtest.Manage, reason: deadletter.ReasonCrashed},
		"ListenOnly":           {rights: sbtest.Listen, reason: "MaxDeliveryCountExceeded"},
		"SessionsFreedAtOnce":  {rights: sbtest.Listen, sessions: true, reason: deadletter.ReasonCrashed},
		"SessionsLockedAwhile": {rights: sbtest.Listen, sessions: true, keepSessions: true, reason: deadletter.ReasonCrashed},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := start(t, sbtest.Config{KeepSessionLocks: c.keepSessions, Queues: []sbtest.Queue{{Name: "orders", LockDuration: time.Second, Sessions: c.sessions}}})
			total, keys := sized(24, 1000), 0
			if c.sessions {
				keys = 7
			}
			n.publish("orders", total, keys)
			children := make([]*testenv.Child, sized(1, 3))
			// Each crash is waited for afresh, since starting a process is slow on a busy machine.
			for started := 0; n.counts("orders").Active > 0; started++ {
				if started > sized(30, 300) {
					t.Fatalf("%d workers did not empty the queue", started)
				}
				var dead int
				testenv.Eventually(t, "a crash, or the queue to be empty", func() bool {
					dead = slices.IndexFunc(children, func(child *testenv.Child) bool { return child == nil || child.Exited() })
					return dead >= 0 || n.counts("orders").Active == 0
				})
				if dead >= 0 {
					children[dead] = testenv.Spawn(t, "crasher", brokerVariable+"="+n.ConnectionStringFor(c.rights))
				}
			}

			want, got := map[string]any{}, map[string]any{}
			for id := range total {
				if poisonous(id) {
					want[strconv.Itoa(id)] = c.reason
				}
			}
			for _, m := range n.messages(ordersDLQ) {
				got[m.ID] = m.Properties["DeadLetterReason"]
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("dead letters (-want +got):\n%s", diff)
			}
		})
	}
}
