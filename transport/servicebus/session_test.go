package servicebus_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

func TestSessionStateOutlivesAnIdleSession(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{Sessions: true})
	var seen journal[string]
	consume(t, n.with(orders(), servicebus.SourceConfig{SessionIdle: 20 * time.Millisecond}), worker.Consumer{}, func(ctx context.Context, m *handler.Message) error {
		session, ok := servicebus.SessionFrom(ctx)
		if !ok {
			return errors.New("no session")
		}
		state, err := session.State(ctx)
		seen.add(session.ID() + ":" + string(state))
		return errors.Join(err, session.SetState(ctx, append(state, m.Body...)))
	})
	for _, body := range []string{"a", "b", "c"} {
		check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{Key: "k", Body: []byte(body)}))
		testenv.Eventually(t, "the session to be given up", func() bool { c := n.counts("orders"); return c.Active+c.LockedSessions == 0 })
	}
	if diff := cmp.Diff([]string{"k:", "k:a", "k:ab"}, seen.all()); diff != "" {
		t.Errorf("states (-want +got):\n%s", diff)
	}
	if used := n.counts("orders").Bytes; used > int64(len("abc")) {
		t.Errorf("%d bytes are in use, so a mark was left behind", used)
	}
	if _, ok := servicebus.SessionFrom(t.Context()); ok {
		t.Error("there is a session outside a handler")
	}
}

func TestABusySessionGivesOthersATurn(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{Sessions: true})
	n.publish("orders", 1, 1)
	other := make(chan struct{})
	check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{Key: "other"}))
	consume(t, n.with(orders(), servicebus.SourceConfig{MaxSessions: 1, SessionTurn: 50 * time.Millisecond}), worker.Consumer{}, func(ctx context.Context, m *handler.Message) error {
		if m.Key == "other" {
			close(other)
			return nil
		}
		return n.client.Publish(ctx, "orders", handler.Outgoing{Key: m.Key}) // it never runs dry
	})
	select {
	case <-other:
	case <-time.After(testenv.Patience):
		t.Error("the other session never had a turn")
	}
}

func TestSessionsThatWaitForARetryTakeNoSlot(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{Sessions: true})
	n.publish("orders", 6, 3)
	check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{ID: "healthy", Key: "other"}))
	var runs journal[string]
	consume(t, n.with(orders(), servicebus.SourceConfig{MaxSessions: 1}), worker.Consumer{Retry: retry.Policy{Initial: time.Hour}}, func(_ context.Context, m *handler.Message) error {
		if runs.add(m.ID); m.ID != "healthy" {
			return errors.New("no")
		}
		return nil
	})
	if diff := cmp.Diff([]string{"0", "1", "2", "healthy"}, slices.Sorted(slices.Values(runs.await(t, 4)))); diff != "" {
		t.Errorf("runs (-want +got):\n%s", diff)
	}
}

func TestALostSessionIsNotSilentlyTakenAgain(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{Sessions: true})
	n.publish("orders", 2, 1)
	l := open(t, n.client, orders())
	first := l.nth(0)
	check(t, n.ExpireLocks("orders"))
	if err := l.settle(transport.Settlement{Delivery: first}); !errors.Is(err, transport.ErrLeaseLost) {
		t.Errorf("Settle gave %v, want a lost lease", err)
	}
	if again := l.nth(1); again.Message.ID != "0" || !again.Redelivered || again.Receipt.Lease() == first.Receipt.Lease() {
		t.Errorf("next came %+v; want the same message, under a new lease", again)
	}
}

func TestStoppingWhileSessionsAreBeingAcceptedLosesNoLock(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{Latency: 3 * time.Millisecond, Queues: []sbtest.Queue{{Name: "orders", Sessions: true}}})
	n.publish("orders", 60, 60)
	for range 4 {
		l := open(t, n.client, orders())
		l.await(t, 2)
		l.stop()
		for _, d := range l.all() {
			check(t, l.settle(transport.Settlement{Delivery: d}))
		}
		l.close()
	}
}

func TestASessionsAttemptsSurviveACrashWithListenAlone(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{Sessions: true, MaxDeliveryCount: 1})
	n.publish("orders", 1, 1)
	mark := &transport.Mark{Attempts: 2, Due: time.UnixMilli(1_900_000_000_000)}
	l := open(t, n.as(sbtest.Listen), orders())
	check(t, l.settle(transport.Settlement{Delivery: l.nth(0), Action: transport.Note, Mark: mark}))
	testenv.Eventually(t, "the mark to be stored", func() bool { return n.Calls(sbtest.OpSetSessionState, "orders") == 1 })
	l.crash()
	if diff := cmp.Diff(mark, open(t, n.as(sbtest.Listen), orders()).nth(0).Mark); diff != "" {
		t.Errorf("mark (-want +got):\n%s", diff)
	}
}

func TestManySessionsKeepTheirOrderAcrossWorkersAndRetries(t *testing.T) {
	t.Parallel()
	const sessions, each = 40, 8
	n := startQueue(t, sbtest.Queue{Sessions: true})
	n.publish("orders", sessions*each, sessions)
	var done journal[int]
	for range 2 {
		config := servicebus.SourceConfig{MaxSessions: 6, SessionIdle: 40 * time.Millisecond, SessionTurn: 10 * time.Millisecond}
		consume(t, n.with(orders(), config), worker.Consumer{Retry: retry.Policy{Initial: time.Millisecond}}, func(_ context.Context, m *handler.Message) error {
			i, _ := strconv.Atoi(m.ID)
			if i%37 == 0 && m.Attempt == 1 {
				return errors.New("not yet")
			}
			done.add(i)
			return nil
		})
	}
	next := make([]int, sessions)
	for _, i := range done.await(t, sessions*each) {
		if want := next[i%sessions]*sessions + i%sessions; i != want {
			t.Fatalf("message %d ran in place of %d", i, want)
		}
		next[i%sessions]++
	}
}
