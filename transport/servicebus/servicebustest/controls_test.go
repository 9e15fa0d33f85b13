package servicebustest_test

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	sb "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"

	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
)

func TestAFaultSpoilsTheAnswerBeforeOrAfterTheEffect(t *testing.T) {
	type prepared struct {
		call    func(*rig) error
		applied func() bool
	}
	operations := map[sbt.Op]func(*rig) prepared{
		sbt.OpSend: func(r *rig) prepared {
			sender := r.sender("q")
			r.ok(sender.SendMessage(r.ctx, message("first"), nil))
			return prepared{
				func(r *rig) error { return sender.SendMessage(r.ctx, message("a"), nil) },
				func() bool { return r.counts("q").Active > 1 },
			}
		},
		sbt.OpSchedule: func(r *rig) prepared {
			sender := r.sender("q")
			r.ok(sender.SendMessage(r.ctx, message("first"), nil))
			return prepared{
				func(r *rig) error {
					return errOf(sender.ScheduleMessages(r.ctx, []*sb.Message{message("a")}, time.Now().Add(time.Hour), nil))
				},
				func() bool { return r.counts("q").Scheduled > 0 },
			}
		},
		sbt.OpComplete: func(r *rig) prepared {
			r.send("q", message("a"))
			receiver := r.receiver("q")
			m := r.next(receiver)
			return prepared{
				func(r *rig) error { return receiver.CompleteMessage(r.ctx, m, nil) },
				func() bool { return r.counts("q").Completed == 1 },
			}
		},
		sbt.OpAdmin: func(r *rig) prepared {
			return prepared{
				func(r *rig) error { return errOf(r.admin().DeleteQueue(r.ctx, "q", nil)) },
				func() bool { return errOf(r.Counts("q")) != nil },
			}
		},
	}
	for op, prepare := range operations {
		for name, action := range map[string]sbt.Action{"fail": sbt.Fail, "drop": sbt.Drop, "cut": sbt.Cut, "detach": sbt.Detach} {
			for _, after := range []bool{false, true} {
				t.Run(fmt.Sprintf("%s/%s/after=%v", op, name, after), func(t *testing.T) {
					r := startQueue(t, sbt.Queue{})
					p := prepare(r)
					fault := r.Inject(sbt.Fault{Op: op, Entity: "Q", Action: action, After: after, Times: -1})
					if err := p.call(r.until(func() bool { return fault.Hits() > 0 })); err == nil {
						t.Error("the call succeeded")
					}
					equal(r, "struck", fault.Hits() > 0, true)
					equal(r, "applied", p.applied(), after)
				})
			}
		}
	}
}

func TestAFaultStrikesOnlyTheChosenOperations(t *testing.T) {
	r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q"}, {Name: "other"}}})
	fault := r.Inject(sbt.Fault{Op: sbt.OpSend, Entity: "q", Skip: 1, Times: 2, Condition: "amqp:resource-limit-exceeded"})
	r.send("other", message("elsewhere"))
	r.send("q", message("skipped"))
	for range 2 {
		r.refused(r.trySend("q", message("struck")), "amqp:resource-limit-exceeded")
	}
	r.send("q", message("after"))
	r.Inject(sbt.Fault{Times: -1}).Remove()
	equal(r, "kept", ids(r.peek("q")), []string{"skipped", "after"})
	equal(r, "hits and calls", []int{fault.Hits(), r.Calls(sbt.OpSend, "q"), r.Calls(sbt.OpSend, "")}, []int{2, 4, 5})
}

func TestADroppedDeliveryStaysLocked(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	r.send("q", message("lost"), message("b"))
	r.Inject(sbt.Fault{Op: sbt.OpDeliver, Action: sbt.Drop})
	receiver := r.receiver("q")
	equal(r, "first", r.next(receiver).MessageID, "b")
	r.ok(r.ExpireLocks("q"))
	equal(r, "held", must(r.Messages("q"))(r), []sbt.Message{
		{SequenceNumber: 1, ID: "lost", Body: []byte("lost"), DeliveryCount: 1, Properties: map[string]any{}},
		{SequenceNumber: 2, ID: "b", Body: []byte("b"), DeliveryCount: 1, Properties: map[string]any{}},
	})
}

func TestACutWhileAcceptingASessionLeavesItForTheNext(t *testing.T) {
	r := startQueue(t, sbt.Queue{Sessions: true})
	r.send("q", inSession("x", "a"))
	r.Inject(sbt.Fault{Op: sbt.OpAcceptSession, Action: sbt.Cut, After: true})
	r.refused(errOf(r.client.AcceptNextSessionForQueue(r.ctx, "q", nil)), "connlost")
	equal(r, "session", r.connect(r.ConnectionString()).nextSession().SessionID(), "x")
}

func TestAnOutageKeepsTheMessages(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	r.send("q", message("a"))
	r.Down()
	r.refused(r.trySend("q", message("b")), "connlost")
	r.refused(r.connect(r.ConnectionString()).trySend("q", message("b")), "connlost")
	r.Up()
	equal(r, "kept", ids(r.connect(r.ConnectionString()).peek("q")), []string{"a"})
}

func TestLatencyDelaysAnswersButNotTheRequestsBehindThem(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	sender := r.sender("q")
	r.ok(sender.SendMessage(r.ctx, message("first"), nil))
	r.SetLatency(moment)
	began := time.Now()
	r.ok(sender.SendMessage(r.ctx, message("slow"), nil))
	if took := time.Since(began); took < moment {
		t.Errorf("a round trip took %v", took)
	}

	// One at a time, these would outlast the test's patience.
	var sends sync.WaitGroup
	for range 2 * patience / moment {
		sends.Go(func() {
			if err := sender.SendMessage(r.ctx, message("pipelined"), nil); err != nil {
				t.Error(err)
			}
		})
	}
	sends.Wait()
}

func TestClockSkewMovesEveryReportedTime(t *testing.T) {
	const skew = -3 * time.Hour
	r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q", Sessions: true}}, ClockSkew: skew})
	r.send("q", inSession("x", "a"))
	x := r.session("x")
	m := r.next(x)
	refusal := must(r.HTTPClient().Get("http://" + r.Addr() + "/q"))(r) //nolint:bodyclose // on the next line
	defer refusal.Body.Close()
	equal(r, "status without a token", refusal.StatusCode, http.StatusUnauthorized)
	for name, at := range map[string]time.Time{
		"enqueued": *m.EnqueuedTime, "message lock": *m.LockedUntil, "session lock": x.LockedUntil(),
		"created": must(r.admin().GetQueueRuntimeProperties(r.ctx, "q", nil))(r).CreatedAt,
		"date":    must(http.ParseTime(refusal.Header.Get("Date")))(r),
	} {
		if off := time.Until(at); (off - skew).Abs() > 10*time.Minute {
			t.Errorf("%s is %v from now", name, off)
		}
	}
	due := inSession("x", "due by the client's clock")
	due.ScheduledEnqueueTime = new(time.Now().Add(-time.Hour))
	r.send("q", due)
	equal(r, "scheduled", r.counts("q").Scheduled, 1)
}

func TestThrottlingRefusesUntilTheNextSecond(t *testing.T) {
	r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q"}}, CreditsPerSecond: 3})
	sender := r.sender("q")
	send := func() error { return sender.SendMessage(r.ctx, message("a"), nil) }
	var err error
	for err == nil {
		err = send()
	}
	r.refused(err, "com.microsoft:server-busy")
	accepted := r.counts("q").Active
	equal(r, "the credits were used", accepted >= 3, true)
	r.await(func() bool { return send() == nil })
	equal(r, "accepted later", r.counts("q").Active, accepted+1)
}

func TestARawMessageReachesTheClientUnchanged(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	encoded := must((&amqp.Message{ApplicationProperties: map[string]any{"p": int32(0x41414141)}}).MarshalBinary())(r)
	const intCode, charCode = "\x71AAAA", "\x73AAAA"
	r.ok(r.EnqueueRaw("q", bytes.Replace(encoded, []byte(intCode), []byte(charCode), 1)))
	if _, err := r.receiver("q").PeekMessages(r.ctx, 1, nil); err == nil || !strings.Contains(err.Error(), "char") {
		t.Errorf("peeking at a char: %v", err)
	}

	mistyped := &amqp.Message{Annotations: amqp.Annotations{"x-opt-sequence-number": "one"}}
	r.ok(r.EnqueueRaw(deadLetters, must(mistyped.MarshalBinary())(r)))
	equal[any](r, "annotation", r.rawNext(deadLetters).Annotations["x-opt-sequence-number"], "one")
}

func TestBadConfigurationIsRefusedWithItsCause(t *testing.T) {
	for mention, cfg := range map[string]sbt.Config{
		"loopback":         {Addr: "localhost"},
		"negative":         {Latency: -1},
		"not a valid name": {Queues: []sbt.Queue{{}}},
		"already exists":   {Queues: []sbt.Queue{{Name: "q"}}, Topics: []sbt.Topic{{Name: "Q"}}},
		"lock duration":    {Queues: []sbt.Queue{{Name: "q", LockDuration: time.Hour}}},
		"ends too soon":    {Topics: []sbt.Topic{{Name: "t", Subscriptions: []sbt.Subscription{{Name: "s", Rules: []sbt.Rule{{SQL: "a ="}}}}}}},
	} {
		if _, err := sbt.Start(cfg); err == nil || !strings.Contains(err.Error(), mention) {
			t.Errorf("got %v, want a mention of %q", err, mention)
		}
	}
}

func TestCloseEndsConnectionsAtEveryStage(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	r.send("q", message("a"))
	var peers []*peer
	for _, sent := range []string{"", "AM", "\x16\x03", "GET /q HTTP/1.1\r\n", "PUT /q HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n"} {
		peers = append(peers, r.dial([]byte(sent)))
	}
	r.send("q", message("b"))
	r.Close()
	for _, p := range peers {
		p.wantEnd()
	}
	r.wantCounts("q", sbt.Counts{Active: 2})
}
