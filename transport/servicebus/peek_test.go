package servicebus_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
)

func TestPeekShowsWhatWaitedAndTakesNothing(t *testing.T) {
	t.Parallel()
	for _, sessions := range []bool{false, true} {
		n := start(t, sbtest.Config{PeekLimit: 2, Queues: []sbtest.Queue{{Name: "orders", Sessions: sessions}}})
		n.publish("orders", 5, 2)
		var ids []string
		for m, err := range n.as(sbtest.Listen).Peek(t.Context(), orders()) {
			check(t, err)
			if ids = append(ids, m.ID); len(ids) > 5 {
				break
			}
			check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{ID: "late", Key: m.Key}))
		}
		if diff := cmp.Diff([]string{"0", "1", "2", "3", "4"}, slices.Sorted(slices.Values(ids))); diff != "" || n.Calls(sbtest.OpDeliver, "") != 0 {
			t.Errorf("sessions=%v: %d deliveries; ids (-want +got):\n%s", sessions, n.Calls(sbtest.OpDeliver, ""), diff)
		}
	}
}

func TestPeekSaysWhenWorkersHoldSessions(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{Sessions: true})
	n.publish("orders", 1, 1)
	open(t, n.client, orders()).nth(0)
	var last error
	for _, last = range n.client.Peek(t.Context(), orders()) {
	}
	if last == nil || !strings.Contains(last.Error(), "partial") {
		t.Errorf("the listing ended with %v", last)
	}
}

func TestInspect(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	n.publish("orders", 3, 0)
	failure := errors.New("not yet")
	inspect := func(sequence int64, wantIDs []string, wantSequence int64, wantErr error, fn func(*handler.Message) error) {
		t.Helper()
		var ids []string
		got, err := n.client.Inspect(t.Context(), orders(), sequence, retry.Policy{MaxAttempts: 3, Initial: time.Millisecond},
			handler.Func(func(_ context.Context, m *handler.Message) error {
				ids = append(ids, m.ID)
				return fn(m)
			}))
		if got != wantSequence || !errors.Is(err, wantErr) || !slices.Equal(ids, wantIDs) {
			t.Errorf("Inspect(%d) ran on %v and gave %d, %v; want %v and %d, %v", sequence, ids, got, err, wantIDs, wantSequence, wantErr)
		}
	}
	inspect(0, []string{"0", "0", "0"}, 1, failure, func(*handler.Message) error { return failure })
	inspect(2, []string{"1"}, 2, failure, func(*handler.Message) error { return handler.Permanent("No", failure) })
	inspect(2, []string{"1"}, 2, nil, func(*handler.Message) error { return nil })
	inspect(0, []string{"0"}, 1, servicebus.ErrGone, func(*handler.Message) error {
		l := open(t, n.client, orders())
		check(t, l.settle(transport.Settlement{Delivery: l.nth(0)}))
		return failure
	})
	inspect(9, nil, 9, servicebus.ErrGone, nil)
}
