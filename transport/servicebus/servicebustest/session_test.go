package servicebustest_test

import (
	"fmt"
	"testing"
	"time"

	sb "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
)

func (r *rig) session(id string) *sb.SessionReceiver {
	r.t.Helper()
	return must(r.client.AcceptSessionForQueue(r.ctx, "q", id, nil))(r)
}

func (r *rig) nextSession() *sb.SessionReceiver {
	r.t.Helper()
	return must(r.client.AcceptNextSessionForQueue(r.ctx, "q", nil))(r)
}

func TestASessionHasOneReceiverAndKeepsItsOrder(t *testing.T) {
	r := startQueue(t, sbt.Queue{Sessions: true})
	r.send("q", inSession("x", "x1"), inSession("", "empty"), inSession("x", "x2"))
	x, empty := r.nextSession(), r.nextSession()
	equal(r, "sessions", []string{x.SessionID(), empty.SessionID()}, []string{"x", ""})
	if left := time.Until(x.LockedUntil()); left <= 0 || left > time.Minute {
		t.Errorf("locked for %v", left)
	}
	equal(r, "peeked", ids(must(x.PeekMessages(r.ctx, 10, nil))(r)), []string{"x1", "x2"})
	r.ok(x.AbandonMessage(r.ctx, r.next(x), nil))
	equal(r, "received", ids(r.receive(x, 2)), []string{"x1", "x2"})

	other := r.connect(r.ConnectionString())
	r.refused(errOf(other.client.AcceptSessionForQueue(r.ctx, "q", "x", nil)), "com.microsoft:session-cannot-be-locked")
	r.wantCounts("q", sbt.Counts{Active: 3, Locked: 2, LockedSessions: 2})
}

func TestSessionsAndPlainReceiversDoNotMix(t *testing.T) {
	r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q", Sessions: true}, {Name: "plain"}}})
	r.refused(r.trySend("q", message("a")), "amqp:not-allowed")
	r.refused(errOf(r.receiver("q").ReceiveMessages(r.ctx, 1, nil)), "amqp:not-allowed")
	r.refused(errOf(r.client.AcceptSessionForQueue(r.ctx, "plain", "x", nil)), "amqp:not-allowed")

	r.send("q", inSession("x", "a"))
	x := r.session("x")
	r.ok(x.DeadLetterMessage(r.ctx, r.next(x), nil))
	equal(r, "session of the dead letter", *r.next(r.receiver(deadLetters)).SessionID, "x")
}

func TestTheNextSessionIsAwaited(t *testing.T) {
	r := startQueue(t, sbt.Queue{Sessions: true})
	sent := make(chan error, 1)
	go func() {
		r.await(func() bool { return r.Calls(sbt.OpAttach, "q") == 1 })
		sent <- r.trySend("q", inSession("x", "a"))
	}()
	equal(r, "session", r.nextSession().SessionID(), "x")
	r.ok(<-sent)
}

func TestClosingASessionCountsNoDeliveryButLosingItsLockDoes(t *testing.T) {
	r := startQueue(t, sbt.Queue{Sessions: true})
	r.send("q", inSession("x", "a"))
	x := r.nextSession()
	r.next(x)
	r.ok(x.Close(r.ctx))

	x = r.nextSession()
	m := r.next(x)
	equal(r, "count after closing", m.DeliveryCount, 1)
	r.ok(r.ExpireLocks("q"))
	equal(r, "count after expiry", r.next(r.connect(r.ConnectionString()).nextSession()).DeliveryCount, 2)
	if err := x.RenewSessionLock(r.ctx, nil); err == nil {
		t.Error("renewed a session that another receiver holds")
	}
	r.wantCounts("q", sbt.Counts{Active: 1, Locked: 1, LockedSessions: 1})
}

func TestALostConnectionFreesItsSessionUnlessConfiguredOtherwise(t *testing.T) {
	for keep, want := range map[bool]int{false: 0, true: 1} {
		t.Run(fmt.Sprint("keep=", keep), func(t *testing.T) {
			r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q", Sessions: true}}, KeepSessionLocks: keep})
			r.session("x")
			r.CutConnections()
			r.wantCounts("q", sbt.Counts{LockedSessions: want})
			r.ok(r.ExpireLocks("q"))
			r.connect(r.ConnectionString()).session("x")
		})
	}
}

func TestSessionStateLastsUntilClearedAndIsListed(t *testing.T) {
	r := startQueue(t, sbt.Queue{Sessions: true})
	r.send("q", inSession("y", "a"))
	list := func(options *sb.ListSessionsOptions) []string {
		return must(r.client.NewListSessionsForQueuePager("q", options).NextPage(r.ctx))(r).Sessions
	}
	x := r.session("x")
	equal(r, "first state", must(x.GetSessionState(r.ctx, nil))(r), nil)
	r.ok(x.SetSessionState(r.ctx, []byte("state"), nil))
	r.ok(x.Close(r.ctx))
	equal(r, "sessions", list(nil), []string{"x", "y"})
	equal(r, "updated sessions", list(&sb.ListSessionsOptions{SessionStateUpdatedAfter: new(time.Now().Add(-time.Hour))}), []string{"x"})

	x = r.session("x")
	equal(r, "state", string(must(x.GetSessionState(r.ctx, nil))(r)), "state")
	r.ok(x.SetSessionState(r.ctx, nil, nil))
	equal(r, "sessions", list(nil), []string{"y"})
}

func TestADeferredMessageBelongsToItsSession(t *testing.T) {
	r := startQueue(t, sbt.Queue{Sessions: true})
	r.send("q", inSession("x", "a"))
	x := r.session("x")
	r.ok(x.DeferMessage(r.ctx, r.next(x), nil))
	r.ok(x.RenewSessionLock(r.ctx, nil))
	r.refused(errOf(r.connect(r.ConnectionString()).session("y").ReceiveDeferredMessages(r.ctx, []int64{1}, nil)), "notfound")
	r.ok(x.CompleteMessage(r.ctx, must(x.ReceiveDeferredMessages(r.ctx, []int64{1}, nil))(r)[0], nil))
	equal(r, "completed", r.counts("q").Completed, 1)
}
