package servicebustest_test

import (
	"testing"
	"time"

	sb "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"

	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
)

func startTopic(t *testing.T, subscriptions ...sbt.Subscription) *rig {
	return start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q"}}, Topics: []sbt.Topic{{Name: "t", Subscriptions: subscriptions}}})
}

func TestEachSubscriptionGetsOneCopyOfWhatItsRulesSelect(t *testing.T) {
	r := startTopic(t, sbt.Subscription{Name: "all"}, sbt.Subscription{Name: "some", Rules: []sbt.Rule{
		{Name: "one", SQL: "sys.MessageId = 'a'"}, {Name: "two", SQL: "sys.MessageId LIKE 'a%'"},
	}})
	r.send("t", message("a"), message("b"))
	some := must(r.client.NewReceiverForSubscription("t", "some", nil))(r)
	r.ok(some.DeadLetterMessage(r.ctx, r.next(some), &sb.DeadLetterOptions{Reason: new("mine")}))

	r.wantCounts("t/Subscriptions/some", sbt.Counts{DeadLetter: 1})
	all := r.peek("t/Subscriptions/all")
	equal(r, "all", ids(all), []string{"a", "b"})
	equal(r, "a sibling's reason", all[0].DeadLetterReason, nil)
	r.refused(r.trySend("t/Subscriptions/all", message("c")), "amqp:not-allowed")
	r.refused(errOf(r.receiver("t").ReceiveMessages(r.ctx, 1, nil)), "amqp:not-allowed")
}

func TestAScheduledMessageWaitsInTheTopic(t *testing.T) {
	r := startTopic(t, sbt.Subscription{Name: "s"})
	must(r.sender("t").ScheduleMessages(r.ctx, []*sb.Message{message("later")}, time.Now().Add(time.Hour), nil))(r)
	must(r.sender("t").ScheduleMessages(r.ctx, []*sb.Message{message("soon")}, time.Now().Add(moment), nil))(r)
	r.awaitCounts("t/Subscriptions/s", sbt.Counts{Active: 1})
	r.wantCounts("t", sbt.Counts{Scheduled: 1})
}

func TestASubscriptionDeadLettersWhatItCannotTake(t *testing.T) {
	r := startTopic(t, sbt.Subscription{Name: "sessions", Sessions: true}, sbt.Subscription{Name: "broken", Rules: []sbt.Rule{{SQL: "1 / 0 = 1"}}})
	r.send("t", message("a"))
	equal(r, "reason", *r.peek("t/Subscriptions/sessions/$DeadLetterQueue")[0].DeadLetterReason, "Session id is null.")
	r.wantCounts("t/Subscriptions/broken", sbt.Counts{DeadLetter: 1})
}

func TestForwardingMovesMessagesOrFilesThemAsTransferDeadLetters(t *testing.T) {
	r := startTopic(t, sbt.Subscription{Name: "s", ForwardTo: "q"})
	r.send("t", message("a"))
	equal(r, "forwarded", ids(r.peek("q")), []string{"a"})
	r.refused(errOf(r.receiver("t/Subscriptions/s").ReceiveMessages(r.ctx, 1, nil)), "amqp:not-allowed")

	must(r.admin().UpdateQueue(r.ctx, "q", admin.QueueProperties{ForwardTo: new("t")}, nil))(r)
	equal(r, "end of a loop", *r.peek("t/Subscriptions/s/$Transfer/$DeadLetterQueue")[0].DeadLetterReason, "MaxTransferHopCountExceeded")

	must(r.admin().DeleteQueue(r.ctx, "q", nil))(r)
	r.send("t", message("b"))
	r.wantCounts("t/Subscriptions/s", sbt.Counts{TransferDeadLetter: 2})
}

func TestAForwardedDeadLetterNamesItsSource(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	r.ok(r.createQueue("source", admin.QueueProperties{ForwardDeadLetteredMessagesTo: new("sb://" + r.Addr() + "/q")}))
	r.send("source", message("a"))
	receiver := r.receiver("source")
	r.ok(receiver.DeadLetterMessage(r.ctx, r.next(receiver), nil))
	equal(r, "source", *r.peek("q")[0].DeadLetterSource, "source")
}
