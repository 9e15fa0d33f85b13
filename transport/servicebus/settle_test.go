package servicebus_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

func TestAHandlerThatRunsForFiveLockPeriodsCompletesOnce(t *testing.T) {
	t.Parallel()
	const lock = 3 * time.Second
	type setting struct {
		skew     time.Duration
		sessions bool
	}
	runs := map[setting]*journal[error]{}
	servers := map[setting]*namespace{}
	for _, s := range []setting{{}, {sessions: true}, {skew: time.Hour}, {skew: -time.Hour}, {skew: 20 * time.Second}, {skew: -20 * time.Second, sessions: true}} {
		n := start(t, sbtest.Config{ClockSkew: s.skew, Queues: []sbtest.Queue{{Name: "orders", LockDuration: lock, Sessions: s.sessions}}})
		n.publish("orders", 1, 1)
		ended := &journal[error]{}
		servers[s], runs[s] = n, ended
		consume(t, n.as(sbtest.Listen), worker.Consumer{}, func(ctx context.Context, _ *handler.Message) error {
			select {
			case <-ctx.Done():
			case <-time.After(5 * lock):
			}
			ended.add(context.Cause(ctx))
			return ctx.Err()
		})
	}
	for s, n := range servers {
		if err := runs[s].await(t, 1)[0]; err != nil {
			t.Fatalf("%+v: the handler was cancelled: %v", s, err)
		}
		n.awaitEmpty("orders")
		if deliveries := n.Calls(sbtest.OpDeliver, "orders"); deliveries != 1 || n.counts("orders").Completed != 1 {
			t.Errorf("%+v: %d deliveries and %+v; want one, completed", s, deliveries, n.counts("orders"))
		}
	}
}

func TestACutAtEachStepOfARetryLosesNothing(t *testing.T) {
	t.Parallel()
	for _, fault := range []sbtest.Fault{
		{Op: sbtest.OpDeliver}, {Op: sbtest.OpSend}, {Op: sbtest.OpSend, After: true}, {Op: sbtest.OpSend, Times: 3}, {Op: sbtest.OpSend, After: true, Times: 3},
		{Op: sbtest.OpComplete}, {Op: sbtest.OpComplete, After: true}, {Op: sbtest.OpDeliver, Skip: 1}, {Op: sbtest.OpComplete, Skip: 1},
	} {
		t.Run(fmt.Sprintf("%s,after=%v,skip=%d,times=%d", fault.Op, fault.After, fault.Skip, fault.Times), func(t *testing.T) {
			t.Parallel()
			n := startQueue(t, sbtest.Queue{LockDuration: time.Second, DuplicateWindow: time.Minute})
			n.publish("orders", 1, 0)
			fault.Action, fault.Entity = sbtest.Cut, "orders"
			cut := n.Inject(fault)
			var handled journal[string]
			stop := consume(t, n.client, worker.Consumer{Retry: retry.Policy{Mode: retry.Broker, Initial: 50 * time.Millisecond}}, func(_ context.Context, m *handler.Message) error {
				if m.Attempt == 1 {
					return errors.New("not yet")
				}
				handled.add(m.ID)
				return nil
			})
			handled.await(t, 1)
			n.awaitEmpty("orders")
			stop()
			if diff := cmp.Diff([]string{"0"}, handled.all()); diff != "" || cut.Hits() == 0 || n.counts("orders").DeadLetter != 0 {
				t.Errorf("%d cuts, %+v; handled (-want +got):\n%s", cut.Hits(), n.counts("orders"), diff)
			}
		})
	}
}

func TestARefusedCompletionIsNotTakenForSuccess(t *testing.T) {
	t.Parallel()
	for _, sessions := range []bool{false, true} {
		n := startQueue(t, sbtest.Queue{Sessions: sessions})
		n.publish("orders", 1, 1)
		l := open(t, n.client, orders())
		busy := n.Inject(sbtest.Fault{Op: sbtest.OpComplete})
		err := l.settle(transport.Settlement{Delivery: l.nth(0)})
		// A plain message is completed by its token. A session has no second try.
		if completed := n.counts("orders").Completed == 1; busy.Hits() != 1 || completed == sessions || errors.Is(err, transport.ErrLeaseLost) != sessions {
			t.Errorf("sessions=%v: Settle gave %v, with %+v", sessions, err, n.counts("orders"))
		}
	}
}

func TestEachOfManyCompletionsHasItsOwnOutcome(t *testing.T) {
	t.Parallel()
	const total = 10
	n := startQueue(t, sbtest.Queue{})
	n.publish("orders", total, 0)
	l := open(t, n.client, orders())
	var all []transport.Settlement
	for _, d := range l.await(t, total) {
		all = append(all, transport.Settlement{Delivery: d})
	}
	n.Inject(sbtest.Fault{Op: sbtest.OpComplete, Skip: 2, Condition: "com.microsoft:message-lock-lost"})
	n.Inject(sbtest.Fault{Op: sbtest.OpComplete, Skip: 4})
	n.Inject(sbtest.Fault{Op: sbtest.OpComplete, Skip: 6, Action: sbtest.Drop})
	n.Inject(sbtest.Fault{Op: sbtest.OpComplete, Skip: 8, Action: sbtest.Drop, After: true})
	l.Settle(t.Context(), all)
	// The broker never says that it has removed the ninth.
	for i, s := range all {
		if inDoubt := i == 2 || i == 8; (s.Err != nil) != inDoubt || errors.Is(s.Err, transport.ErrLeaseLost) != inDoubt {
			t.Errorf("completion %d gave %v", i, s.Err)
		}
	}
	if left := n.messages("orders"); len(left) != 1 || left[0].ID != "2" {
		t.Errorf("%+v are left, want message 2 alone", left)
	}
}

func TestSettlingOnADeadConnectionFailsWithoutReconnecting(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	n.publish("orders", 1, 0)
	l := open(t, n.as(sbtest.Listen), orders())
	d := l.nth(0)
	n.Inject(sbtest.Fault{Op: sbtest.OpComplete, Action: sbtest.Cut})
	began := time.Now()
	tokens := n.Calls(sbtest.OpAuthorize, "")
	if err := l.settle(transport.Settlement{Delivery: d}); !errors.Is(err, transport.ErrLeaseLost) {
		t.Errorf("Settle gave %v, want a lost lease", err)
	}
	if took := time.Since(began); took > 25*time.Second {
		t.Errorf("Settle went on trying for %v on a dead connection", took)
	}
	if err := <-l.ended; err == nil || !strings.Contains(err.Error(), "orders") {
		t.Errorf("Receive gave %v, want an error that names the queue", err)
	}
	if got := n.Calls(sbtest.OpAuthorize, ""); got != tokens {
		t.Errorf("the SDK presented %d more tokens, so it reconnected", got-tokens)
	}
}

func TestASecondSettlementFails(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	n.publish("orders", 2, 0)
	l := open(t, n.client, orders())
	completed, expired := l.nth(0), l.nth(1)
	check(t, l.settle(transport.Settlement{Delivery: completed}))
	l.stop()
	check(t, n.ExpireLocks("orders"))
	for _, d := range []*transport.Delivery{completed, expired, expired} {
		if err := l.settle(transport.Settlement{Delivery: d}); !errors.Is(err, transport.ErrLeaseLost) {
			t.Errorf("settling %s gave %v, want a lost lease", d.Message.ID, err)
		}
	}
}

func TestAKeyIsNotCompletedPastAFailure(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	n.publish("orders", 2, 1)
	l := open(t, n.client, orders())
	n.Inject(sbtest.Fault{Op: sbtest.OpComplete, Condition: "com.microsoft:message-lock-lost"})
	both := []transport.Settlement{{Delivery: l.nth(0)}, {Delivery: l.nth(1)}}
	l.Settle(t.Context(), both)
	if both[0].Err == nil || both[1].Err == nil || n.counts("orders").Completed != 0 {
		t.Errorf("Settle gave %v and %v, with %+v; want neither completed", both[0].Err, both[1].Err, n.counts("orders"))
	}
}

func TestADetachedLinkEndsTheReceiverAndItsLeases(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	n.publish("orders", 1, 0)
	l := open(t, n.client, orders())
	lease := l.nth(0).Receipt.Lease()
	n.Inject(sbtest.Fault{Op: sbtest.OpDeliver, Action: sbtest.Detach})
	n.publish("orders", 1, 0)
	if err := <-l.ended; err == nil || !strings.Contains(err.Error(), "detach-forced") {
		t.Errorf("Receive gave %v, want the broker's reason", err)
	}
	<-lease.Context().Done()
	// Its connection was its own.
	n.publish("orders", 1, 0)
}

func TestASilentLinkFailsItsProbeAndCanBeClosed(t *testing.T) {
	t.Parallel()
	for _, sessions := range []bool{false, true} {
		n := startQueue(t, sbtest.Queue{Sessions: sessions})
		n.publish("orders", 1, 1)
		proxy := testenv.Proxy(t, n.Addr())
		l := open(t, connect(t, servicebus.Config{URL: strings.Replace(n.ConnectionString(), n.Addr(), proxy.Addr(), 1)}), orders())
		lease := l.nth(0).Receipt.Lease()
		proxy.Freeze()
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		if _, err := l.Probe(ctx); err == nil {
			t.Errorf("sessions=%v: the probe passed", sessions)
		}
		cancel()
		ctx, cancel = context.WithTimeout(t.Context(), 100*time.Millisecond)
		check(t, l.Close(ctx))
		cancel()
		if lease.Err() == nil {
			t.Errorf("sessions=%v: the lease outlived Close", sessions)
		}
	}
}

func TestStoppingInGoodOrderSpendsNoDelivery(t *testing.T) {
	t.Parallel()
	for _, sessions := range []bool{false, true} {
		n := start(t, sbtest.Config{Queues: []sbtest.Queue{{Name: "orders", LockDuration: 5 * time.Minute, Sessions: sessions, MaxDeliveryCount: 1}}})
		n.publish("orders", 3, 3)
		for range 3 {
			l := open(t, n.client, orders())
			l.await(t, 3)
			l.stop()
			check(t, l.settle(transport.Settlement{Delivery: l.nth(0), Action: transport.Release}))
			l.close()
			if c := n.counts("orders"); c.Active != 3 || c.Locked != 0 {
				t.Fatalf("sessions=%v: %+v; want 3 messages, unlocked", sessions, c)
			}
			// An accept that was under way may have got a session, which ends with the connection.
			testenv.Eventually(t, "the sessions to be free", func() bool { return n.counts("orders").LockedSessions == 0 })
		}
	}
}

func TestLocksLostWithoutACrashMakeNoSuspects(t *testing.T) {
	t.Parallel()
	const total = 20
	n := startQueue(t, sbtest.Queue{})
	n.publish("orders", total, 0)
	for round := range 6 {
		l := open(t, n.client, orders())
		l.await(t, total)
		l.stop()
		l.crash()
		testenv.Eventually(t, "the locks to end", func() bool { check(t, n.ExpireLocks("orders")); return n.counts("orders").Locked == 0 })
		if releases := n.Calls(sbtest.OpRelease, "orders"); releases > 0 {
			t.Fatalf("after %d lost links, %d messages were turned away", round, releases)
		}
	}
}

func TestAKeyKeepsItsOrderThroughABrokenConnection(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{LockDuration: 3 * time.Second})
	n.publish("orders", 1, 1)
	l := open(t, n.client, orders())
	l.nth(0)
	n.CutConnections()
	<-l.ended
	l.close()
	check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{ID: "later", Key: "key-0"}))
	if first := open(t, n.client, orders()).nth(0).Message.ID; first != "0" {
		t.Errorf("%q overtook the message that was still locked", first)
	}
}

func TestAKeyKeepsItsOrderWhenTheConnectionBreaksDuringASettlement(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{LockDuration: 8 * time.Second}) // longer than a settlement takes to fail
	n.publish("orders", 1, 1)
	l := open(t, n.client, orders())
	n.Inject(sbtest.Fault{Op: sbtest.OpComplete, Action: sbtest.Cut})
	if err := l.settle(transport.Settlement{Delivery: l.nth(0)}); !errors.Is(err, transport.ErrLeaseLost) {
		t.Fatalf("Settle gave %v, want a lost lease", err)
	}
	l.close()
	check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{ID: "later", Key: "key-0"}))
	if first := open(t, n.client, orders()).nth(0).Message.ID; first != "0" {
		t.Errorf("%q overtook the message that was not completed", first)
	}
}

func TestAReleasedMarkComesBackWithListenAlone(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	n.publish("orders", 1, 0)
	mark := &transport.Mark{Attempts: 3, Due: time.UnixMilli(1_900_000_000_000)}
	l := open(t, n.as(sbtest.Listen), orders())
	d := l.nth(0)
	l.stop()
	check(t, l.settle(transport.Settlement{Delivery: d, Action: transport.Release, Mark: mark}))
	l.close()

	d = open(t, n.as(sbtest.Listen), orders()).nth(0)
	if diff := cmp.Diff(mark, d.Mark); diff != "" || d.Redelivered {
		t.Errorf("Redelivered is %v; mark (-want +got):\n%s", d.Redelivered, diff)
	}
}

func TestATrickleKeepsItsOrderAndNothingIsGivenBack(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{Latency: time.Millisecond, Queues: []sbtest.Queue{{Name: "orders"}}})
	var got journal[string]
	consume(t, n.client, worker.Consumer{}, func(_ context.Context, m *handler.Message) error { got.add(m.ID); return nil })
	var want []string
	for burst := range 60 {
		var messages []handler.Outgoing
		for range 1 + burst%7 {
			want = append(want, strconv.Itoa(len(want)))
			messages = append(messages, handler.Outgoing{ID: want[len(want)-1], Key: "one"})
		}
		check(t, n.client.Publish(t.Context(), "orders", messages...))
	}
	if !slices.Equal(want, got.await(t, len(want))) || n.Calls(sbtest.OpRelease, "orders") != 0 {
		t.Errorf("%d releases; order: %v", n.Calls(sbtest.OpRelease, "orders"), got.all())
	}
}

func TestLargeMessagesAfterSmallOnesKeepToTheWindow(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	l := open(t, n.client, orders())
	n.publish("orders", 1, 0)
	l.nth(0)
	const size = 200 << 10
	check(t, n.client.Publish(t.Context(), "orders", slices.Repeat([]handler.Outgoing{{Body: make([]byte, size)}}, 10)...))
	testenv.Eventually(t, "a message to be given back", func() bool { return n.Calls(sbtest.OpRelease, "orders") > 0 })
	l.stop()
	if held := len(l.all()) - 1; (held-1)*size > plan().WindowBytes {
		t.Errorf("%d large messages were delivered into a window of %d bytes", held, plan().WindowBytes)
	}
}

func TestARetryIsNeitherEarlyNorLateOnASkewedBroker(t *testing.T) {
	t.Parallel()
	for _, skew := range []time.Duration{time.Hour, -time.Hour} {
		n := start(t, sbtest.Config{ClockSkew: skew, Queues: []sbtest.Queue{{Name: "orders", TTL: 30 * time.Minute}}})
		n.publish("orders", 1, 0)
		l := open(t, n.client, orders())
		if left := time.Until(l.nth(0).Message.ExpiresAt); left < 25*time.Minute || left > 31*time.Minute {
			t.Errorf("skew %v: the message expires in %v, want 30 minutes", skew, left)
		}
		due := time.Now().Add(500 * time.Millisecond)
		check(t, l.settle(transport.Settlement{Delivery: l.nth(0), Action: transport.Retry, Copy: &transport.Copy{Due: due}}))
		if l.nth(1); time.Now().Before(due) {
			t.Errorf("skew %v: the copy came early", skew)
		}
	}
}

func TestARetryPastTheTTLIsDeadLetteredAndNotDropped(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{TTL: time.Second}))
	consume(t, n.client, worker.Consumer{Retry: retry.Policy{Mode: retry.Broker, MaxAttempts: 1000, Multiplier: 1}}, func(context.Context, *handler.Message) error {
		return errors.New("no")
	})
	testenv.Eventually(t, "a dead letter", func() bool { return n.counts("orders").DeadLetter == 1 })
	if reason := n.messages(ordersDLQ)[0].Properties["DeadLetterReason"]; reason != deadletter.ReasonExpired {
		t.Errorf("the reason is %v", reason)
	}
}

func TestThrottlingDelaysButFailsNothing(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{CreditsPerSecond: 100, Queues: []sbtest.Queue{{Name: "orders"}}})
	for range 4 {
		n.publish("orders", 60, 0)
	}
	if n.Calls(sbtest.OpSend, "orders") == 4 {
		t.Skip("the machine was too slow to be throttled")
	}
	consume(t, n.client, worker.Consumer{}, func(context.Context, *handler.Message) error { return nil })
	n.awaitEmpty("orders")
	if c := n.counts("orders"); c.Completed != 240 {
		t.Errorf("%+v; want 240 completed", c)
	}
}

func TestReceiveAndDeleteRunsAllThatItTakes(t *testing.T) {
	t.Parallel()
	for _, sessions := range []bool{false, true} {
		const total = 300
		n := start(t, sbtest.Config{Latency: 2 * time.Millisecond, Queues: []sbtest.Queue{{Name: "orders", Sessions: sessions}}})
		n.publish("orders", total, 5)
		var handled journal[string]
		stop := consume(t, n.with(orders(), servicebus.SourceConfig{ReceiveAndDelete: true}), worker.Consumer{}, func(_ context.Context, m *handler.Message) error {
			handled.add(m.ID)
			return nil
		})
		handled.await(t, 50)
		stop()
		if left := n.counts("orders").Active; len(handled.all())+left != total || n.Calls(sbtest.OpComplete, "") != 0 {
			t.Errorf("sessions=%v: %d handled and %d left of %d, with %d completions", sessions, len(handled.all()), left, total, n.Calls(sbtest.OpComplete, ""))
		}
	}
}
