package rabbitmq_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/worker"
)

func inPlace(source string) worker.Consumer {
	return worker.Consumer{Source: source, Retry: retry.Policy{Mode: retry.InPlace}}
}

func twiceByCopy(source string) worker.Consumer {
	return worker.Consumer{Source: source, Retry: retry.Policy{Mode: retry.Broker, MaxAttempts: 2}}
}

func (j *journal) fail(_ context.Context, m *handler.Message) error {
	j.add(m)
	return errors.New("declined")
}

func TestCopiesKeepPropertiesWithoutActingOnThem(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.provision(rabbitmq.SourceConfig{})
	audit := b.name + ".audit"
	b.queue(audit, nil)
	// The limited user is not the producer, so a copied user id would be refused.
	check(t, connect(t, b.config(rabbitmq.SourceConfig{})).Provision(t.Context(), b.source(), transport.Plan{BrokerRetry: true}))
	tr := connect(t, rabbitmq.Config{URL: b.limitedURL()})
	var seen journal
	start(t, tr, twiceByCopy(b.name), seen.fail)

	sent := amqp.Publishing{
		MessageId: "a", Body: []byte("body"), Expiration: "3600000", UserId: "guest", Headers: amqp.Table{"CC": []any{audit}},
		ReplyTo: "replies", AppId: "shop", Priority: 3, ContentEncoding: "gzip", Timestamp: time.Unix(1_700_000_000, 0),
	}
	b.publish("", b.name, sent)
	b.awaitDepth(b.name+".dlq", 1)
	q := b.deadLetters(tr)
	letter := browse(t, q, -1)[0]
	if diff := cmp.Diff(map[string]string{
		"expiration": "3600000", "user-id": "guest", "reply-to": "replies", "app-id": "shop", "priority": "3",
		"content-encoding": "gzip", "timestamp": "1700000000",
	}, letter.Properties); diff != "" {
		t.Error(diff)
	}
	manager := deadletter.Manager{Queue: q, Source: b.name}
	must(manager.Redrive(t.Context(), deadletter.RedriveOptions{Trial: -1, KeepGoing: true}))(t)

	for i, m := range seen.await(t, 4) {
		if diff := cmp.Diff(handler.Headers{{Key: "CC", Value: []any{audit}}}, m.Headers); diff != "" {
			t.Errorf("run %d: %s", i, diff)
		}
	}
	dead := b.take(b.name + ".dlq")
	if dead.Expiration != "" || dead.DeliveryMode != amqp.Persistent {
		t.Errorf("the dead letter has expiration %q and delivery mode %d", dead.Expiration, dead.DeliveryMode)
	}
	if dead.ReplyTo != sent.ReplyTo || dead.AppId != sent.AppId || dead.Priority != sent.Priority || dead.ContentEncoding != sent.ContentEncoding || !dead.Timestamp.Equal(sent.Timestamp) {
		t.Errorf("after a redrive, the dead letter is %+v", dead)
	}
	if n := b.depth(audit); n != 1 {
		t.Errorf("the CC queue has %d messages, want only the producer's", n)
	}
}

func TestDeathHistorySurvivesRetryAndGainsAnEntry(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{})
	upstream, entry := b.name+".upstream", b.name+".entry"
	b.queue(upstream, amqp.Table{"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": b.name})
	b.exchange(entry, "order.paid", upstream)
	var seen journal
	start(t, tr, twiceByCopy(b.name), seen.fail)
	b.publish(entry, "order.paid", numbered(1, nil)...)

	expired := rabbitmq.Death{Queue: upstream, Reason: "expired", Count: 1, Exchange: entry, RoutingKeys: []string{"order.paid"}}
	recent := cmp.FilterPath(func(p cmp.Path) bool { return p.Last().String() == ".Time" }, cmp.Ignore())
	runs := seen.await(t, 2)
	if diff := cmp.Diff([]rabbitmq.Death{expired}, rabbitmq.Deaths(runs[0].Headers), recent); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff(runs[0].Headers, runs[1].Headers); diff != "" || runs[1].Origin.String() != entry+"/order.paid" {
		t.Errorf("the retry has origin %v and other headers: %s", runs[1].Origin, diff)
	}
	b.awaitDepth(b.name+".dlq", 1)
	if diff := cmp.Diff(runs[0].Headers, browse(t, b.deadLetters(tr), -1)[0].Message.Headers); diff != "" {
		t.Errorf("the letter's message is not as the handler saw it: %s", diff)
	}

	dead := b.take(b.name + ".dlq")
	rejected := rabbitmq.Death{Queue: b.name, Reason: "rejected", Count: 1, Exchange: entry, RoutingKeys: []string{"order.paid"}}
	deaths := rabbitmq.Deaths(handler.Headers{{Key: "x-death", Value: dead.Headers["x-death"]}})
	if diff := cmp.Diff([]rabbitmq.Death{rejected, expired}, deaths, recent); diff != "" || time.Since(deaths[0].Time) > time.Hour {
		t.Errorf("x-death is %+v: %s", deaths, diff)
	}
	if first, last := dead.Headers["x-first-death-queue"], dead.Headers["x-last-death-queue"]; first != upstream || last != b.name {
		t.Errorf("the first death is in %v and the last in %v", first, last)
	}
}

func TestForeignDeadLetterExchange(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		config func(exchange string) rabbitmq.DeadLetterConfig
		reason string
	}{
		"with its key": {func(x string) rabbitmq.DeadLetterConfig {
			return rabbitmq.DeadLetterConfig{Exchange: x, RoutingKey: "failed"}
		}, "Invalid"},
		"key of the queue": {func(x string) rabbitmq.DeadLetterConfig { return rabbitmq.DeadLetterConfig{Exchange: x} }, "Invalid"},
		"by rejecting":     {func(string) rabbitmq.DeadLetterConfig { return rabbitmq.DeadLetterConfig{Reject: true} }, "Rejected"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBroker(t)
			exchange, parked := b.name+".errors", b.name+".parked"
			b.queue(parked, nil)
			b.exchange(exchange, "failed", parked)
			b.queue(b.name, amqp.Table{"x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": "failed"})
			dead := c.config(exchange)
			w := start(t, connect(t, b.config(rabbitmq.SourceConfig{DeadLetter: dead})), inPlace(b.name), func(ctx context.Context, m *handler.Message) error {
				if m.ID[len(m.ID)-1] == '5' {
					return reject(ctx, m)
				}
				return nil
			})
			b.publish("", b.name, numbered(100, nil)...)
			b.awaitDepth(parked, 10)
			b.awaitDepth(b.name, 0)
			if b.exists(b.name + ".dlq") {
				t.Error("a dead-letter queue of Settle's own was created")
			}
			check(t, w.stop())

			dead.Queue = parked
			for _, l := range browse(t, b.deadLetters(connect(t, b.config(rabbitmq.SourceConfig{DeadLetter: dead}))), -1) {
				if l.Record.Reason != c.reason || l.Foreign {
					t.Errorf("a letter has reason %q, and Foreign %v", l.Record.Reason, l.Foreign)
				}
			}
		})
	}
}

func TestRetriedMessageIsNotRejectedIntoNowhere(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	events, exchange, parked := b.name+".events", b.name+".errors", b.name+".parked"
	b.queue(parked, nil)
	b.exchange(exchange, "order.paid", parked)
	b.queue(b.name, amqp.Table{"x-dead-letter-exchange": exchange})
	b.exchange(events, "order.paid", b.name)
	var seen journal
	start(t, connect(t, b.config(rabbitmq.SourceConfig{DeadLetter: rabbitmq.DeadLetterConfig{Reject: true}})), twiceByCopy(b.name), seen.fail)
	b.publish(events, "order.paid", numbered(1, nil)...)
	if d := b.take(parked); d.MessageId != ids(1)[0] || len(seen.all()) != 2 {
		t.Errorf("got letter %q after %d runs", d.MessageId, len(seen.all()))
	}
}

func TestUnroutableDeadLetterLeavesTheOriginalInPlace(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	exchange, parked := b.name+".errors", b.name+".parked"
	b.queue(b.name, nil)
	b.exchange(exchange, "")
	w := start(t, connect(t, b.config(rabbitmq.SourceConfig{DeadLetter: rabbitmq.DeadLetterConfig{Exchange: exchange}})), inPlace(b.name), reject)
	b.publish("", b.name, numbered(50, nil)...)
	testenv.Eventually(t, "health to name the cause", func() bool {
		err := w.Ready()
		return err != nil && strings.Contains(err.Error(), "no queue is bound")
	})
	b.queue(parked, nil)
	b.exchange(exchange, b.name, parked)
	testenv.Eventually(t, "every dead letter", func() bool { return b.depth(parked) >= 50 })
}

func TestDeletedSideEntitiesAreCreatedAgain(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	var seen journal
	start(t, b.provision(rabbitmq.SourceConfig{}), twiceByCopy(b.name), seen.fail)
	b.delete(b.name + ".retry.1s")
	b.publish("", b.name, numbered(1, nil)...)
	b.awaitDepth(b.name+".dlq", 1)
	if !b.exists(b.name + ".retry.1s") {
		t.Error("the retry queue is still missing")
	}
	b.delete(b.name + ".dlq")
	b.do(func(ch *amqp.Channel) error { return ch.ExchangeDelete(b.name+".dlx", false, false) })
	b.publish("", b.name, amqp.Publishing{MessageId: "second"})
	b.awaitDepth(b.name+".dlq", 1)
}

func TestHeadersThatFillTheFrameAreDeadLetteredAndStayReadable(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{})
	start(t, tr, twiceByCopy(b.name), func(context.Context, *handler.Message) error { return errors.New(strings.Repeat("e", 1<<20)) })
	lengths := []int{125_000, 129_500, 130_850}
	for _, n := range lengths {
		b.publish("", b.name, amqp.Publishing{Headers: amqp.Table{"big": strings.Repeat("h", n)}})
	}
	b.awaitDepth(b.name+".dlq", len(lengths))
	q := b.deadLetters(tr)
	browse(t, q, -1) // from now on the broker adds a delivery count
	var got []int
	for _, l := range browse(t, q, -1) {
		if got = append(got, len(l.Message.Headers.Text("big"))); l.Record.Reason != deadletter.ReasonExhausted {
			t.Errorf("a letter has reason %q", l.Record.Reason)
		}
	}
	if diff := cmp.Diff(lengths, got, cmpopts.SortSlices(func(a, b int) bool { return a < b })); diff != "" {
		t.Error(diff)
	}
}

func TestPublishRefusesWhatWouldBreakTheConnection(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	proxy := testenv.Proxy(t, b.url)
	tr := connect(t, rabbitmq.Config{URL: proxy.URL()})
	check(t, tr.Publish(t.Context(), b.name, handler.Outgoing{}))
	connections := proxy.Accepted()

	header := func(key string, value any) handler.Outgoing {
		return handler.Outgoing{Headers: handler.Headers{{Key: key, Value: value}}}
	}
	for advice, m := range map[string]handler.Outgoing{
		"255 bytes":      {ID: strings.Repeat("i", 256)},
		"name is longer": header(strings.Repeat("k", 256), 1),
		"finite":         header("ratio", math.NaN()),
		"to the body":    header("big", make([]byte, 131_000)),
		"uint64":         header("huge", uint64(math.MaxUint64)),
		"8192 elements":  header("list", make([]bool, 9000)),
	} {
		wantError(t, tr.Publish(t.Context(), b.name, handler.Outgoing{}, m), nil, "message 1", advice)
	}
	wantError(t, tr.Publish(t.Context(), b.name+".none", handler.Outgoing{}), transport.ErrNotFound, b.name+".none")

	check(t, tr.Publish(t.Context(), b.name, header("n", 1<<40)))
	if b.take(b.name); b.take(b.name).Headers["n"] != int64(1<<40) || b.depth(b.name) > 0 {
		t.Error("a large int was cut short, or part of a refused batch was sent")
	}
	if proxy.Accepted() != connections {
		t.Error("the connection was lost")
	}
}

func TestPublishFailsWhenTheQueueIsFull(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
	err := connect(t, rabbitmq.Config{URL: b.url}).Publish(t.Context(), b.name, make([]handler.Outgoing, 3)...)
	wantError(t, err, nil, "refused", b.name)
}

func TestEveryUnroutableMessageIsNoticed(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	exchange := b.name + ".events"
	b.exchange(exchange, "bound", b.name)
	tr := connect(t, rabbitmq.Config{URL: b.url})
	for range 100 {
		wantError(t, tr.Publish(t.Context(), exchange, handler.Outgoing{Type: "unbound"}), transport.ErrNotFound)
	}
	check(t, tr.Publish(t.Context(), exchange, handler.Outgoing{Type: "bound"}))
}
