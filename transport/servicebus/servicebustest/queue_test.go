package servicebustest_test

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	sb "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
)

const deadLetters = "q/$DeadLetterQueue"

func TestAMessageArrivesAsItWasSent(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	sent := &sb.Message{
		Body:      bytes.Repeat([]byte("several frames "), 15_000),
		MessageID: new("id"), CorrelationID: new("correlation"), Subject: new("subject"), ContentType: new("text/plain"),
		To: new("to"), ReplyTo: new("reply"), ReplyToSessionID: new("reply session"), SessionID: new("session"),
		PartitionKey: new("session"), TimeToLive: new(time.Hour),
		ApplicationProperties: map[string]any{
			"text": "é", "small": int8(-3), "long": int64(1) << 40, "real": 1.5, "flag": true, "none": nil, "time": time.UnixMilli(1e12),
		},
	}
	before := time.Now().Truncate(time.Millisecond)
	r.send("Q", sent)
	receiver := r.receiver("q")
	m := r.next(receiver)

	equal(r, "message", m.Message(), sent)
	equal(r, "delivery count", m.DeliveryCount, 1)
	equal(r, "sequence number", *m.SequenceNumber, 1)
	equal(r, "life", m.ExpiresAt.Sub(*m.EnqueuedTime), time.Hour)
	if m.EnqueuedTime.Before(before) || m.LockedUntil.Sub(*m.EnqueuedTime) < time.Minute {
		t.Errorf("sent at %v, enqueued at %v, locked until %v", before, m.EnqueuedTime, m.LockedUntil)
	}
	r.wantCounts("q", sbt.Counts{Active: 1, Locked: 1})
	r.ok(receiver.CompleteMessage(r.ctx, m, nil))
	equal(r, "counts", must(r.Counts("q"))(r), sbt.Counts{Completed: 1})
}

// sendBatches sends n messages with the ids "0", "1" and so on.
func (r *rig) sendBatches(path string, n int, build func(id string) *sb.Message) {
	sender := r.sender(path)
	for i := 0; i < n; {
		batch := must(sender.NewMessageBatch(r.ctx, nil))(r)
		for i < n && batch.AddMessage(build(fmt.Sprint(i)), nil) == nil {
			i++
		}
		r.ok(sender.SendMessageBatch(r.ctx, batch, nil))
	}
}

func TestBatchesArriveInOrderAndReceiveAndDeleteRemovesThem(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	const n = 6000 // more than the client's window of frames
	r.sendBatches("q", n, message)
	receiver := must(r.client.NewReceiverForQueue("q", &sb.ReceiverOptions{ReceiveMode: sb.ReceiveModeReceiveAndDelete}))(r)
	for i, m := range append(r.receive(receiver, n/2), r.receive(receiver, n/2)...) {
		if m.MessageID != fmt.Sprint(i) {
			t.Fatalf("message %d has the id %s", i, m.MessageID)
		}
	}
	r.wantCounts("q", sbt.Counts{Completed: n})
}

func TestAMessageWithoutAnIDIsGivenOne(t *testing.T) {
	r := startQueue(t, sbt.Queue{DuplicateWindow: time.Hour})
	r.send("q", &sb.Message{}, &sb.Message{})
	if got := ids(r.peek("q")); len(got) != 2 || got[0] == "" || got[0] == got[1] {
		t.Errorf("ids = %q", got)
	}
}

func TestAbandoningCountsUntilTheMessageIsDeadLettered(t *testing.T) {
	r := startQueue(t, sbt.Queue{MaxDeliveryCount: 3})
	r.send("q", message("a"), message("b"))
	receiver := r.receiver("q")
	for try := range int64(3) {
		m := r.next(receiver)
		equal(r, "id", m.MessageID, "a")
		equal(r, "delivery count", m.DeliveryCount, uint32(try+1))
		r.ok(receiver.AbandonMessage(r.ctx, m, &sb.AbandonMessageOptions{PropertiesToModify: map[string]any{"try": try}}))
	}
	r.wantCounts("q", sbt.Counts{Active: 1, DeadLetter: 1})
	dead := r.peek(deadLetters)[0]
	equal(r, "reason", *dead.DeadLetterReason, "MaxDeliveryCountExceeded")
	equal[any](r, "property", dead.ApplicationProperties["try"], int64(2))
}

func TestDeadLettersKeepTheirReasonAndStayPut(t *testing.T) {
	for _, by := range []string{"link", "token"} {
		t.Run(by, func(t *testing.T) {
			r := startQueue(t, sbt.Queue{MaxDeliveryCount: 1})
			r.send("q", message("a"))
			receiver := r.receiver("q")
			m := r.next(receiver)
			if by == "token" {
				m = &sb.ReceivedMessage{LockToken: m.LockToken}
			}
			r.ok(receiver.DeadLetterMessage(r.ctx, m, &sb.DeadLetterOptions{
				Reason: new("why"), ErrorDescription: new("how"), PropertiesToModify: map[string]any{"extra": "x"},
			}))

			dead := must(r.client.NewReceiverForQueue("q", &sb.ReceiverOptions{SubQueue: sb.SubQueueDeadLetter}))(r)
			for range 3 {
				m = r.next(dead)
				equal(r, "properties", m.ApplicationProperties, map[string]any{"DeadLetterReason": "why", "DeadLetterErrorDescription": "how", "extra": "x"})
				equal(r, "delivery count", m.DeliveryCount, 1)
				r.ok(dead.AbandonMessage(r.ctx, m, nil))
			}
			r.refused(dead.DeadLetterMessage(r.ctx, r.next(dead), nil), "amqp:not-allowed")
			r.refused(r.trySend(deadLetters, message("b")), "amqp:not-allowed")
			r.wantCounts("q", sbt.Counts{DeadLetter: 1})
		})
	}
}

func TestAnExpiredLockRedeliversAndCannotBeUsed(t *testing.T) {
	r := startQueue(t, sbt.Queue{LockDuration: moment})
	r.send("q", message("a"))
	receiver := r.receiver("q")
	first, second := r.next(receiver), r.next(receiver)
	equal(r, "delivery count", second.DeliveryCount, 2)
	if time.Now().Before(*first.LockedUntil) {
		t.Error("redelivered while locked")
	}
	r.refused(receiver.RenewMessageLock(r.ctx, first, nil), "locklost")
	r.refused(receiver.CompleteMessage(r.ctx, first, nil), "locklost")
}

func TestALockOutlivesItsConnectionUnlessConfiguredOtherwise(t *testing.T) {
	for _, drop := range []bool{false, true} {
		t.Run(fmt.Sprint("drop=", drop), func(t *testing.T) {
			r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q"}}, DropLocksWithLink: drop})
			r.send("q", message("a"))
			m := &sb.ReceivedMessage{LockToken: r.next(r.receiver("q")).LockToken}
			r.CutConnections()
			receiver := r.connect(r.ConnectionString()).receiver("q")
			if drop {
				r.refused(receiver.CompleteMessage(r.ctx, m, nil), "locklost")
				equal(r, "delivery count", r.next(receiver).DeliveryCount, 1)
				return
			}
			r.ok(receiver.RenewMessageLock(r.ctx, m, nil))
			r.ok(receiver.CompleteMessage(r.ctx, m, nil))
			r.wantCounts("q", sbt.Counts{Completed: 1})
		})
	}
}

func TestAReleasedMessageIsNotCounted(t *testing.T) {
	r := startQueue(t, sbt.Queue{MaxDeliveryCount: 1})
	r.send("q", message("a"))
	receiver := r.receiver("q")
	must(receiver.ReceiveMessages(r.ctx, 2, nil))(r)
	r.send("q", message("b")) // arrives on leftover credit
	r.await(func() bool { return r.Calls(sbt.OpRelease, "q") == 1 })
	m := r.next(receiver)
	equal(r, "delivery", fmt.Sprint(m.MessageID, m.DeliveryCount, r.Calls(sbt.OpRelease, "q")), "b1 1")
}

func TestTheShorterTTLExpiresAMessage(t *testing.T) {
	r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q", DeadLetterExpired: true}, {Name: "capped", TTL: moment}}})
	short, long := message("short"), message("long")
	short.TimeToLive, long.TimeToLive = new(moment), new(time.Hour)
	r.send("q", short, long)
	r.send("capped", long)
	r.awaitCounts("capped", sbt.Counts{})
	r.awaitCounts("q", sbt.Counts{Active: 1, DeadLetter: 1})
	equal(r, "reason", *r.next(r.receiver(deadLetters)).DeadLetterReason, "TTLExpiredException")
}

func TestAScheduledMessageJoinsTheTailWhenDueUnlessCancelled(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	sender := r.sender("q")
	numbers := must(sender.ScheduleMessages(r.ctx, []*sb.Message{message("cancelled"), message("later")}, time.Now().Add(time.Hour), nil))(r)
	equal(r, "numbers", numbers, []int64{1, 2})
	r.ok(sender.CancelScheduledMessages(r.ctx, numbers[:1], nil))
	r.refused(sender.CancelScheduledMessages(r.ctx, numbers, nil), "notfound")
	equal(r, "state", r.peek("q")[0].State, sb.MessageStateScheduled)

	soon := message("soon")
	soon.ScheduledEnqueueTime = new(time.Now().Add(moment).Truncate(time.Millisecond))
	r.send("q", soon)
	m := r.next(r.receiver("q"))
	if m.MessageID != "soon" || m.State != sb.MessageStateActive || time.Now().Before(*soon.ScheduledEnqueueTime) {
		t.Errorf("got %s in state %d, due in %v", m.MessageID, m.State, time.Until(*soon.ScheduledEnqueueTime))
	}
	r.wantCounts("q", sbt.Counts{Active: 1, Locked: 1, Scheduled: 1})
}

func TestADeferredMessageComesOnlyByItsNumber(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	r.send("q", message("a"), message("b"))
	receiver := r.receiver("q")
	r.ok(receiver.DeferMessage(r.ctx, r.next(receiver), nil))
	equal(r, "next", r.next(receiver).MessageID, "b")
	r.refused(errOf(receiver.ReceiveDeferredMessages(r.ctx, []int64{2}, nil)), "notfound")

	receiver = r.receiver("q")
	m := must(receiver.ReceiveDeferredMessages(r.ctx, []int64{1}, nil))(r)[0]
	equal(r, "state", m.State, sb.MessageStateDeferred)
	r.ok(receiver.AbandonMessage(r.ctx, m, nil))
	r.wantCounts("q", sbt.Counts{Active: 2, Locked: 1, Deferred: 1})

	m = must(receiver.ReceiveDeferredMessages(r.ctx, []int64{1}, nil))(r)[0]
	equal(r, "delivery count", m.DeliveryCount, 3)
	r.ok(receiver.CompleteMessage(r.ctx, m, nil))
	r.wantCounts("q", sbt.Counts{Active: 1, Locked: 1, Completed: 1})
}

func TestDuplicatesAreDroppedSilentlyEvenWhenScheduled(t *testing.T) {
	r := startQueue(t, sbt.Queue{DuplicateWindow: time.Hour})
	r.send("q", message("a"), message("a"), message("b"))
	must(r.sender("q").ScheduleMessages(r.ctx, []*sb.Message{message("b")}, time.Now().Add(time.Hour), nil))(r)
	r.wantCounts("q", sbt.Counts{Active: 2, Duplicates: 2})
}

func TestPeekPagesOnwardsWithoutLocking(t *testing.T) {
	r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q"}}, PeekLimit: 2})
	r.send("q", message("a"), message("b"), message("c"), message("d"))
	receiver := r.receiver("q")
	r.ok(receiver.CompleteMessage(r.ctx, r.receive(receiver, 2)[1], nil))
	for _, want := range [][]string{{"a", "c"}, {"d"}, nil} {
		equal(r, "page", ids(must(receiver.PeekMessages(r.ctx, 10, nil))(r)), want)
	}
	equal(r, "from a gap", ids(must(receiver.PeekMessages(r.ctx, 1, &sb.PeekMessagesOptions{FromSequenceNumber: new(int64(2))}))(r)), []string{"c"})
	r.wantCounts("q", sbt.Counts{Active: 3, Locked: 1, Completed: 1})
}

func TestMessagesOverALimitAreRefused(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	text := func(kib int) string { return strings.Repeat("x", kib<<10) }
	for name, m := range map[string]*sb.Message{
		"body":     {Body: []byte(text(256))},
		"property": {ApplicationProperties: map[string]any{"a": text(32)}},
		"header":   {ApplicationProperties: map[string]any{"a": text(30), "b": text(30), "c": text(30)}},
	} {
		if err := r.trySend("q", m); !errors.Is(err, sb.ErrMessageTooLarge) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	r.refused(r.trySend("q", message(strings.Repeat("x", 129))), "amqp:not-allowed")
	r.refused(r.trySend("q", &sb.Message{ApplicationProperties: map[string]any{"a": []byte{1}}}), "amqp:not-allowed")
	if _, err := r.sender("q").ScheduleMessages(r.ctx, []*sb.Message{{Body: []byte(text(257))}}, time.Now(), nil); err == nil {
		t.Error("an oversized message was scheduled")
	}
	r.wantCounts("q", sbt.Counts{})

	r.send("q", message("a"))
	receiver := r.receiver("q")
	r.refused(receiver.DeadLetterMessage(r.ctx, r.next(receiver), &sb.DeadLetterOptions{Reason: new(text(33))}), "amqp:link:message-size-exceeded")
	r.wantCounts("q", sbt.Counts{Active: 1, Locked: 1})
}

func TestAFullQueueRefusesUntilThereIsRoom(t *testing.T) {
	r := startQueue(t, sbt.Queue{MaxSize: 1500})
	big := &sb.Message{Body: make([]byte, 1000)}
	r.send("q", big)
	r.refused(r.trySend("q", big), "amqp:resource-limit-exceeded")
	receiver := r.receiver("q")
	r.ok(receiver.CompleteMessage(r.ctx, r.next(receiver), nil))
	r.send("q", big)
}

func TestAMissingEntityIsNotFound(t *testing.T) {
	r := start(t, sbt.Config{})
	r.refused(r.trySend("missing", message("a")), "notfound")
	r.refused(errOf(r.receiver("missing").ReceiveMessages(r.ctx, 1, nil)), "notfound")
}
