package broker_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/google/uuid"
	"pgregory.net/rapid"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// A world is one queue on a clock that the test moves.
type world struct {
	t interface {
		Helper()
		Fatalf(format string, args ...any)
	}
	ns broker.Namespace
	q  *broker.Queue
}

func (w *world) create(s broker.Settings) *world {
	w.ns = broker.Namespace{MaxMessageSize: 1 << 18, Changed: func(*broker.Entity) {}}
	w.ns.Advance(time.Unix(1e9, 0))
	_, err := w.ns.Create(broker.KindQueue, "q", s)
	w.ok(err)
	w.q, err = w.ns.Queue("q")
	w.ok(err)
	return w
}

func (w *world) ok(err error) {
	if err != nil {
		w.t.Helper()
		w.t.Fatalf("%v", err)
	}
}

func (w *world) pass(d time.Duration) {
	w.ns.Advance(w.ns.Now().Add(d))
	w.ns.Dispatch()
}

func (w *world) want(want broker.Counts) {
	w.t.Helper()
	got := w.q.Counts()
	if got.Bytes = 0; got != want {
		w.t.Fatalf("counts are %+v, want %+v", got, want)
	}
}

func (w *world) send(id, session string, ttl, delay time.Duration) {
	var p wire.Fields
	p[wire.MessageID], p[wire.GroupID] = wire.String(id), wire.String(session)
	_, err := w.q.Send([]wire.Message{{
		Header:      wire.List(nil, nil, wire.Uint(uint32(ttl.Milliseconds()))),
		Annotations: wire.Map(wire.Symbol("x-opt-scheduled-enqueue-time"), wire.Time(w.ns.Now().Add(delay))),
		Properties:  wire.List(p[:]...),
	}})
	w.ok(err)
}

// A client takes as many messages as it has credit for.
type client struct {
	*broker.Consumer
	credit int
	tokens []uuid.UUID
	closed bool
}

func (w *world) connect(credit int) *client {
	c := &client{credit: credit}
	var err error
	c.Consumer, err = w.q.Consume(c, w.q.HasSessions())
	w.ok(err)
	c.Want(true)
	w.ns.Dispatch()
	return c
}

func (c *client) MessageReady() {
	c.tokens = append(c.tokens, c.Take(true).Token())
	c.credit--
	c.Want(c.credit > 0)
}

func (c *client) SessionReady() {
	c.AcceptNext()
	c.Want(true)
}

func (c *client) SessionLost() { c.closed = true }

func TestRenewingALockExtendsItFromThatMoment(t *testing.T) {
	for _, sessions := range []bool{false, true} {
		w := (&world{t: t}).create(broker.Settings{Sessions: sessions})
		w.send("a", "x", 0, 0)
		c := w.connect(1)
		for range 5 {
			w.pass(time.Minute - 1)
			if sessions {
				c.Session().Renew()
			} else {
				_, err := w.q.Renew(c.tokens[0])
				w.ok(err)
			}
		}
		w.pass(time.Minute)
		if m := w.q.Snapshots()[0]; m.Locked || m.DeliveryCount != 1 || c.closed != sessions {
			t.Errorf("sessions=%v: the message is %+v and closed=%v", sessions, m, c.closed)
		}
	}
}

func TestLockedDeferredAndDeadMessagesOutliveTheirTTL(t *testing.T) {
	w := (&world{t: t}).create(broker.Settings{TTL: time.Second, DeadLetterExpired: true})
	w.send("locked", "", 0, 0)
	w.send("deferred", "", 0, 0)
	c := w.connect(2)
	w.ok(w.q.Settle(c.tokens[1], broker.Defer, nil))
	w.pass(30 * time.Second)
	w.want(broker.Counts{Active: 2, Locked: 1, Deferred: 1})

	w.ok(w.q.Settle(c.tokens[0], broker.Abandon, nil))
	if _, err := w.q.TakeDeferred([]int64{2}, true, nil); err == nil {
		t.Error("an expired message was received")
	}
	w.pass(time.Hour)
	w.want(broker.Counts{DeadLetter: 2})
}

func TestAScheduledMessageStartsItsLifeWhenDueWithANewNumber(t *testing.T) {
	w := (&world{t: t}).create(broker.Settings{})
	w.send("scheduled", "", time.Minute, time.Hour)
	w.send("plain", "", 0, 0)
	w.pass(time.Hour)
	w.pass(time.Minute - 1)
	if m := w.q.Snapshots()[1]; m.ID != "scheduled" || m.SequenceNumber != 3 {
		t.Errorf("the tail is %+v", m)
	}
	w.pass(1)
	w.want(broker.Counts{Active: 1})
}

func TestOneExpiredMessageExpiresItsSession(t *testing.T) {
	w := (&world{t: t}).create(broker.Settings{Sessions: true, DeadLetterExpired: true})
	w.send("a", "x", time.Second, 0)
	w.send("b", "x", 0, 0)
	w.send("c", "y", 0, 0)
	w.pass(time.Second)
	w.want(broker.Counts{Active: 1, DeadLetter: 2})
}

func TestAnIDIsForgottenAfterTheWindow(t *testing.T) {
	w := (&world{t: t}).create(broker.Settings{DetectDuplicates: true})
	for _, wait := range []time.Duration{0, 10*time.Minute - 1, 1} {
		w.pass(wait)
		w.send("a", "", 0, 0)
	}
	w.want(broker.Counts{Active: 2, Duplicates: 1})
}

func TestAnEntityIsDeletedOnceIdle(t *testing.T) {
	w := (&world{t: t}).create(broker.Settings{AutoDeleteOnIdle: time.Hour})
	exists := func(want bool) {
		t.Helper()
		if _, err := w.ns.Entity("q"); (err == nil) != want {
			t.Fatalf("exists = %v", !want)
		}
	}
	c := w.connect(1)
	w.pass(2 * time.Hour)
	exists(true)
	c.Close(true)
	w.pass(time.Hour - 1)
	w.send("a", "", 0, 0)
	w.pass(time.Hour - 1)
	exists(true)
	w.pass(1)
	exists(false)
}

func TestNoMessageIsLostDoubledOrStranded(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := (&world{t: t}).create(broker.Settings{Sessions: rapid.Bool().Draw(t, "sessions"), MaxDeliveryCount: 3, DeadLetterExpired: true})
		seconds := rapid.SampledFrom([]time.Duration{0, 0, 20 * time.Second, 90 * time.Second})
		clients, sent := []*client{w.connect(1)}, 0
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				sent++
				w.send(fmt.Sprint(sent), rapid.SampledFrom([]string{"x", "y"}).Draw(t, "session"), seconds.Draw(t, "ttl"), seconds.Draw(t, "delay"))
			},
			"connect": func(t *rapid.T) { clients = append(clients, w.connect(rapid.IntRange(1, 3).Draw(t, "credit"))) },
			"close": func(t *rapid.T) {
				rapid.SampledFrom(clients).Draw(t, "client").Close(rapid.Bool().Draw(t, "unlock"))
			},
			"settle": func(t *rapid.T) {
				if c := rapid.SampledFrom(clients).Draw(t, "client"); len(c.tokens) > 0 {
					token := rapid.SampledFrom(c.tokens).Draw(t, "token")
					_ = w.q.Settle(token, broker.Outcome(rapid.IntRange(0, 4).Draw(t, "outcome")), nil) // the lock may be gone
					if w.q.Settle(token, broker.Complete, nil) == nil {
						t.Fatal("one lock was settled twice")
					}
				}
			},
			"wait":   func(t *rapid.T) { w.pass(seconds.Draw(t, "wait")) },
			"expire": func(*rapid.T) { w.q.ExpireLocks() },
			"": func(t *rapid.T) {
				w.ns.Dispatch()
				if n := w.q.Counts(); n.Active+n.Scheduled+n.DeadLetter+n.Completed != sent {
					t.Fatalf("%d were sent, but the counts are %+v", sent, n)
				}
			},
		})

		for _, c := range clients {
			c.Close(false)
		}
		w.pass(2 * time.Minute)
		w.connect(sent + 1)
		w.connect(sent + 1)
		if i := slices.IndexFunc(w.q.Snapshots(), func(m broker.Snapshot) bool { return !m.Locked && !m.Deferred }); i >= 0 {
			t.Fatalf("%+v was not offered", w.q.Snapshots()[i])
		}
		if w.ns.Delete(w.q.Entity); w.q.Counts().Bytes != 0 {
			t.Fatalf("%d bytes are left in an empty queue", w.q.Counts().Bytes)
		}
	})
}

// BenchmarkBacklog fills a queue with b.N messages, all with timers, then works it off.
// The time for each should hardly grow with b.N.
func BenchmarkBacklog(b *testing.B) {
	for _, sessions := range []bool{false, true} {
		b.Run(fmt.Sprint("sessions=", sessions), func(b *testing.B) {
			const perClient = 4
			w := (&world{t: b}).create(broker.Settings{Sessions: sessions, DetectDuplicates: true})
			for i := range b.N {
				w.send(fmt.Sprint(i), fmt.Sprint(i/perClient), time.Hour, 0)
			}
			for w.q.Counts().Active > 0 {
				c := w.connect(perClient)
				for _, token := range c.tokens {
					w.ok(w.q.Settle(token, broker.Complete, nil))
				}
				c.Close(true)
			}
		})
	}
}
