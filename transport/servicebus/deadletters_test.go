package servicebus_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
	"github.com/Azure/go-amqp"
	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
)

// bury puts letters in a dead-letter queue as another framework would, with the reasons "0", "1" and "2" in turn.
func (n *namespace) bury(path string, count int) {
	for i := range count {
		encoded, err := (&amqp.Message{
			Properties: &amqp.MessageProperties{MessageID: strconv.Itoa(i)}, Data: [][]byte{make([]byte, 256)},
			ApplicationProperties: map[string]any{"DeadLetterReason": strconv.Itoa(i % 3), "DeadLetterErrorDescription": "why"},
		}).MarshalBinary()
		check(n.t, err)
		check(n.t, n.EnqueueRaw(path, encoded))
	}
}

// redrive sends back the letters whose reason is "1".
func redrive(ctx context.Context, queue deadletter.Queue, rate float64) (deadletter.Result, error) {
	m := &deadletter.Manager{Queue: queue, Source: "orders"}
	return m.Redrive(ctx, deadletter.RedriveOptions{Trial: -1, Options: deadletter.Options{Rate: rate, Filter: deadletter.Filter{Reasons: []string{"1"}}}})
}

func redriver(ctx context.Context) error {
	client, err := servicebus.New(servicebus.Config{URL: os.Getenv(brokerVariable)})
	if err != nil {
		return err
	}
	queue, err := client.DeadLetters(ctx, orders())
	if err == nil {
		_, err = redrive(ctx, queue, 100)
	}
	return err
}

// checkRedriven wants the letters with reason "1" in the queue, and the others where they were.
func (n *namespace) checkRedriven(total int, exactlyOnce bool) {
	n.t.Helper()
	sent := map[any]int{}
	for _, m := range n.messages("orders") {
		sent[m.Properties["settle-id"]]++
	}
	left := n.messages(ordersDLQ)
	for i := range total {
		id := strconv.Itoa(i)
		if i%3 == 1 {
			if sent[id] == 0 || exactlyOnce && sent[id] > 1 {
				n.t.Fatalf("letter %s was sent %d times", id, sent[id])
			}
			continue
		}
		if len(left) == 0 || left[0].ID != id || left[0].DeliveryCount != 0 || exactlyOnce && left[0].Locked || sent[id] != 0 {
			n.t.Fatalf("letter %s did not stay as it was: %+v", id, left[:min(len(left), 1)])
		}
		left = left[1:]
	}
	if len(left) > 0 {
		n.t.Errorf("%d letters too many are left", len(left))
	}
}

func TestOneCauseIsRedrivenAndTheOthersAreUnharmed(t *testing.T) {
	t.Parallel()
	total := sized(1500, 40_000)
	n := startQueue(t, sbtest.Queue{DuplicateWindow: time.Minute, MaxDeliveryCount: 1})
	n.bury(ordersDLQ, total)
	start := time.Now()
	_, err := redrive(t.Context(), deadLetters(t, n.as(sbtest.Listen|sbtest.Send), orders()), 0)
	check(t, err)
	t.Logf("a third of %d letters took %v", total, time.Since(start))
	n.checkRedriven(total, true)
}

func TestTwoOperatorsAtOnceLoseNothing(t *testing.T) {
	t.Parallel()
	total := sized(900, 40_000)
	n := startQueue(t, sbtest.Queue{})
	n.bury(ordersDLQ, total)
	var operators sync.WaitGroup
	for range 2 {
		queue := deadLetters(t, n.as(sbtest.Manage), orders())
		operators.Go(func() {
			if _, err := redrive(t.Context(), queue, 0); err != nil {
				t.Error(err)
			}
		})
	}
	operators.Wait()
	n.checkRedriven(total, true)
}

func TestARedriveThatIsKilledCanBeRunAgain(t *testing.T) {
	t.Parallel()
	total := sized(900, 40_000)
	n := startQueue(t, sbtest.Queue{LockDuration: time.Duration(sized(3, 20)) * time.Second})
	n.bury(ordersDLQ, total)
	child := testenv.Spawn(t, "redriver", brokerVariable+"="+n.ConnectionString())
	testenv.Eventually(t, "the redrive to be under way", func() bool { return n.counts("orders").Active >= 30 })
	child.Kill()
	_, err := redrive(t.Context(), deadLetters(t, n.client, orders()), 0)
	check(t, err)
	n.checkRedriven(total, false)
}

func TestASlowClaimKeepsItsPageAndOffersEachLetterOnce(t *testing.T) {
	t.Parallel()
	const lock, total = 2 * time.Second, 100
	n := startQueue(t, sbtest.Queue{LockDuration: lock})
	n.bury(ordersDLQ, total)
	queue := deadLetters(t, n.client, orders())
	offered, pages := 0, 0
	for page, err := range queue.Claim(t.Context()) {
		check(t, err)
		if offered, pages = offered+len(page), pages+1; pages == 2 {
			n.bury(ordersDLQ, 3)
			time.Sleep(lock + lock/4) // the locks on the first page run out
			check(t, queue.Remove(t.Context(), page[:1]))
			if err := queue.Remove(t.Context(), page[:1]); err == nil {
				t.Error("a letter was removed twice")
			}
		}
	}
	if c := n.counts("orders"); offered != total || c.DeadLetter != total+3-1 {
		t.Errorf("%d of %d letters were offered, and %d are left", offered, total, c.DeadLetter)
	}
	// The SDK would panic on a letter that was only peeked at.
	if err := queue.Remove(t.Context(), browse(t, queue)[:1]); err == nil {
		t.Error("a browsed letter was removed")
	}
}

func TestThePageAheadIsKeptLockedAndThenGivenBack(t *testing.T) {
	t.Parallel()
	const lock, total = 3 * time.Second, 200
	n := startQueue(t, sbtest.Queue{LockDuration: lock})
	n.bury(ordersDLQ, total)
	queue := deadLetters(t, n.client, orders())
	pages, removed := 0, 0
	for page, err := range queue.Claim(t.Context()) {
		check(t, err)
		if pages++; pages == 1 {
			testenv.Eventually(t, "letters to be read ahead", func() bool { return n.Calls(sbtest.OpDeliver, ordersDLQ) > len(page) })
			time.Sleep(lock + lock/4)
		}
		check(t, queue.Remove(t.Context(), page))
		if removed += len(page); pages == 2 {
			break
		}
	}
	left := n.messages(ordersDLQ)
	if delivered := n.Calls(sbtest.OpDeliver, ordersDLQ); len(left) != total-removed || delivered > total {
		t.Fatalf("%d letters were delivered and %d removed, and %d of %d are left", delivered, removed, len(left), total)
	}
	for i, m := range left {
		if m.Locked || m.ID != strconv.Itoa(removed+i) {
			t.Fatalf("letter %d was left as %+v", removed+i, m)
		}
	}
}

func TestNoLetterOvertakesOneThatLostItsLockInThePageAhead(t *testing.T) {
	t.Parallel()
	const total = 100
	n := startQueue(t, sbtest.Queue{LockDuration: 4 * time.Second})
	n.bury(ordersDLQ, total)
	queue := deadLetters(t, n.client, orders())
	next := 0
	for page, err := range queue.Claim(t.Context()) {
		check(t, err)
		check(t, queue.Remove(t.Context(), page))
		if next == 0 {
			// More renewals fail than the first page has letters, and not all.
			fault := n.Inject(sbtest.Fault{Op: sbtest.OpRenewLock, Times: 60, Condition: "com.microsoft:message-lock-lost"})
			testenv.Eventually(t, "locks to be lost", func() bool { return fault.Hits() == 60 && n.Calls(sbtest.OpRenewLock, "") >= total })
			time.Sleep(100 * time.Millisecond)
		}
		for _, l := range page {
			if l.Message.ID != strconv.Itoa(next) {
				t.Fatalf("letter %s came before letter %d", l.Message.ID, next)
			}
			next++
		}
	}
	if next != total {
		t.Errorf("%d of %d letters were offered", next, total)
	}
}

func TestAClaimOfLargeLettersReadsLittleAhead(t *testing.T) {
	t.Parallel()
	const size, total = 1 << 20, 64
	n := start(t, sbtest.Config{MaxMessageSize: 2 * size, Queues: []sbtest.Queue{{Name: "orders"}}})
	encoded, err := amqp.NewMessage(make([]byte, size)).MarshalBinary()
	check(t, err)
	for range total {
		check(t, n.EnqueueRaw(ordersDLQ, encoded))
	}
	for page, err := range deadLetters(t, n.client, orders()).Claim(t.Context()) {
		check(t, err)
		testenv.Eventually(t, "letters to be read ahead", func() bool { return n.Calls(sbtest.OpDeliver, ordersDLQ) > len(page) })
		break
	}
	// The first 32 are asked for blindly, and then about 16 MiB.
	if delivered := n.Calls(sbtest.OpDeliver, ordersDLQ); delivered > 32+20 {
		t.Errorf("%d letters of 1 MiB were received for one page", delivered)
	}
}

func TestLettersSentAtOnceKeepEachKeysOrder(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	letters := make([]*deadletter.Letter, 1500)
	for i := range letters {
		letters[i] = &deadletter.Letter{Message: handler.Message{ID: strconv.Itoa(i), Key: []string{"", "a", "b", strconv.Itoa(i / 400)}[i%4]}}
	}
	n.Inject(sbtest.Fault{Op: sbtest.OpSend}) // one part is late
	check(t, deadLetters(t, n.client, orders()).Send(t.Context(), letters))
	sent, last := n.messages("orders"), map[string]int{}
	for _, m := range sent {
		i, _ := strconv.Atoi(m.Properties["settle-id"].(string))
		if m.SessionID != "" && i < last[m.SessionID] {
			t.Fatalf("with key %q, letter %d came after %d", m.SessionID, i, last[m.SessionID])
		}
		last[m.SessionID] = i
	}
	if len(sent) != len(letters) {
		t.Errorf("%d of %d letters were sent", len(sent), len(letters))
	}
}

// A redrive removes nothing after a failed Send, so all that was stored will be sent again.
func TestALetterThatIsTooLargeIsNamedBeforeOthersAreSent(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	letters := make([]*deadletter.Letter, 600)
	for i := range letters {
		letters[i] = &deadletter.Letter{Message: handler.Message{ID: "letter-" + strconv.Itoa(i)}}
	}
	letters[100].Message.Key = "k"
	large := &letters[400].Message
	large.Key, large.Body = "k", make([]byte, 256<<10)
	queue := deadLetters(t, n.client, orders())
	err := queue.Send(t.Context(), letters)
	if sent := n.messages("orders"); err == nil || !strings.Contains(err.Error(), "letter-400") || len(sent) > 1 {
		t.Fatalf("Send gave %v, with %d letters stored", err, len(sent))
	}

	large.Body = large.Body[:250<<10]
	check(t, queue.Send(t.Context(), letters))
	sent := n.messages("orders")[1:]
	if len(sent) != len(letters) || sent[0].Properties["settle-id"] != "letter-100" || sent[1].Properties["settle-id"] != "letter-400" {
		t.Errorf("%d letters were sent, first %v and %v", len(sent), sent[0].Properties, sent[1].Properties)
	}
}

// A partitioned entity refuses each batch that has several keys, while others are on their way.
func TestLettersForAPartitionedQueueAreEachSentOnce(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{})
	_, err := n.client.Admin().CreateQueue(t.Context(), "orders", &admin.CreateQueueOptions{Properties: &admin.QueueProperties{EnablePartitioning: new(true), RequiresSession: new(true)}})
	check(t, err)
	letters := make([]*deadletter.Letter, 600)
	for i := range letters {
		letters[i] = &deadletter.Letter{Message: handler.Message{ID: strconv.Itoa(i), Key: strconv.Itoa(i)}}
	}
	check(t, deadLetters(t, n.client, orders()).Send(t.Context(), letters))
	if sent := n.counts("orders").Active; sent != len(letters) {
		t.Errorf("%d letters became %d messages", len(letters), sent)
	}
}

func TestAClaimDoesNotStartAgainWhenTheLinkIsSlow(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	n.bury(ordersDLQ, 40)
	pages := 0
	for _, err := range deadLetters(t, n.client, orders()).Claim(t.Context()) {
		check(t, err)
		if pages++; pages == 1 {
			n.SetLatency(1500 * time.Millisecond)
			continue
		}
		n.SetLatency(0)
		if unlocked := n.Calls(sbtest.OpRelease, "") + n.Calls(sbtest.OpAbandon, ""); unlocked > 0 {
			t.Fatalf("%d letters were unlocked before page %d", unlocked, pages)
		}
	}
}

func TestTheFirstLetterOfADeepQueueTakesFewRoundTrips(t *testing.T) {
	t.Parallel()
	total := sized(2600, 400_000)
	n := startQueue(t, sbtest.Queue{})
	n.bury(ordersDLQ, total)
	n.SetLatency(10 * time.Millisecond)
	start := time.Now()
	queue := deadLetters(t, n.as(sbtest.Listen), orders())
	var peeks int
	for _, err := range queue.Browse(t.Context()) {
		check(t, err)
		peeks = n.Calls(sbtest.OpPeek, "")
		break
	}
	t.Logf("the first of %d letters took %v and %d peeks, connecting included", total, time.Since(start), peeks)
	if peeks > 12 {
		t.Errorf("it took %d peeks", peeks)
	}

	if stats, err := queue.Stats(t.Context()); err != nil || !stats.Partial || stats.Depth < 1000 {
		t.Errorf("with Listen, Stats gave %+v, %v; want a lower bound", stats, err)
	}
	if stats, err := deadLetters(t, n.client, orders()).Stats(t.Context()); err != nil || stats.Partial || stats.Depth != int64(total) {
		t.Errorf("with Manage, Stats gave %+v, %v", stats, err)
	}
}

func TestASubscriptionsTwoQueuesAppearAsOne(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{PeekLimit: 2, Topics: []sbtest.Topic{{Name: "events", Subscriptions: []sbtest.Subscription{{Name: "billing", MaxDeliveryCount: 1}, {Name: "audit"}}}}})
	n.publish("events", 3, 0)
	l := open(t, n.client, billing())
	l.await(t, 3)
	kill := func(d *transport.Delivery, reason string) {
		check(t, l.settle(transport.Settlement{Delivery: d, Action: transport.DeadLetter, Copy: &transport.Copy{Record: &deadletter.Record{Reason: reason, DeadAt: time.Now()}}}))
	}
	check(t, l.settle(transport.Settlement{Delivery: l.nth(1), Action: transport.Retry, Copy: &transport.Copy{Stamp: handler.Headers{{Key: "settle-id", Value: "1"}}}}))
	l.nth(3).Message.ID = "1"
	kill(l.nth(3), "AfterRetry")
	kill(l.nth(2), "AtOnce")
	l.close() // this costs message 0 nothing
	l = open(t, n.client, billing())
	l.nth(0)
	check(t, n.ExpireLocks(billingPath))
	l.close()

	queue := deadLetters(t, n.client, billing())
	letters := browse(t, queue)
	var got []string
	for _, l := range letters {
		got = append(got, fmt.Sprint(l.Message.ID, " ", l.Record.Reason, " ", l.Record.Group, " ", strings.Contains(l.Ref, ".retry")))
	}
	if diff := cmp.Diff([]string{"0 MaxDeliveryCountExceeded billing false", "1 AfterRetry billing true", "2 AtOnce billing false"}, got); diff != "" {
		t.Errorf("letters (-want +got):\n%s", diff)
	}
	if stats, err := queue.Stats(t.Context()); err != nil || stats.Depth != 3 || !stats.Oldest.Equal(letters[0].Record.DeadAt) {
		t.Errorf("Stats gave %+v, %v", stats, err)
	}

	result, err := (&deadletter.Manager{Queue: queue, Source: "events", Group: "billing"}).Redrive(t.Context(), deadletter.RedriveOptions{Trial: -1})
	check(t, err)
	if retries, sibling := n.counts("events.billing.retry"), n.counts("events/Subscriptions/audit"); result.Done != 3 || retries.Active != 3 || sibling.Active != 3 {
		t.Errorf("%+v; the retry queue has %+v and the sibling %+v", result, retries, sibling)
	}
}

func TestWithNoRetryQueueARedriveIsRefusedAndNotSentToTheTopic(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{Topics: []sbtest.Topic{{Name: "events", Subscriptions: []sbtest.Subscription{{Name: "billing"}}}}})
	n.bury(billingPath+"/$DeadLetterQueue", 1)
	queue := deadLetters(t, n.client, billing())
	err := queue.Send(t.Context(), browse(t, queue))
	if !errors.Is(err, transport.ErrNotFound) || !strings.Contains(err.Error(), "Replay") || n.counts(billingPath).Active != 0 {
		t.Errorf("Send gave %v, with %+v", err, n.counts(billingPath))
	}
}
