package rabbitmq_test

import (
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport/rabbitmq"
)

// interrupt takes n messages and gives them back, as a worker does that dies before it can act.
func (b *broker) interrupt(n, times int) {
	b.t.Helper()
	for range times {
		b.do(func(ch *amqp.Channel) error {
			held := must(ch.Consume(b.name, "", false, false, false, false, nil))(b.t)
			for range n {
				<-held
			}
			return nil
		})
		b.awaitConsumers(b.name, 0)
	}
}

func TestCrashNearTheDeliveryLimitLosesNothing(t *testing.T) {
	t.Parallel()
	const deliveries, n = 21, 3 // as the broker allows by default
	for name, before := range map[string]int{"on the last delivery": deliveries - 1, "and another at once": deliveries - 2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBroker(t)
			args := amqp.Table{"x-queue-type": "quorum"}
			if b.version() < "4" { // which has no default limit
				args["x-delivery-limit"] = deliveries - 1
			}
			b.queue(b.name, args)
			b.publish("", b.name, numbered(n, []byte("paid"))...)
			b.interrupt(n, before)

			proxy := testenv.Proxy(t, b.url)
			l := openLink(t, connect(t, rabbitmq.Config{URL: proxy.URL()}), b.source(), plan())
			for range n {
				l.next()
			}
			proxy.Refuse()
			proxy.Cut()
			b.awaitConsumers(b.name, 0)
			b.interrupt(n, deliveries-before-1)

			b.awaitDepth(b.name, 0)
			letters := browse(t, b.deadLetters(connect(t, rabbitmq.Config{URL: b.url})), -1)
			if diff := cmp.Diff(ids(n), idsOf(letters)); diff != "" {
				t.Fatal(diff)
			}
			if l := letters[0]; l.Record.Reason != "DeliveryLimitExceeded" || string(l.Message.Body) != "paid" || l.Foreign {
				t.Errorf("got %+v", l)
			}
		})
	}
}

func TestOnlyMessagesNearTheLimitAreCopiedEvenIfTheWorkerHasNotTakenThem(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	const limit = 2
	b.queue(b.name, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": limit})
	messages := numbered(2, nil)
	b.publish("", b.name, messages[0])
	b.interrupt(1, limit-1)
	b.publish("", b.name, messages[1])
	b.interrupt(2, 1)

	tr := connect(t, rabbitmq.Config{URL: b.url})
	r := must(tr.Open(t.Context(), b.source(), plan()))(t)
	b.awaitDepth(b.name+".dlq", 1)
	check(t, r.Close(t.Context()))
	if diff := cmp.Diff(ids(1), idsOf(browse(t, b.deadLetters(tr), -1))); diff != "" {
		t.Error(diff)
	}
}

func TestRefusedSpareCopyIsNotTriedAgainForEveryOtherMessage(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	const others = 40
	b.queue(b.name, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 1})
	b.queue(b.name+".dlq", amqp.Table{"x-max-length": 0, "x-overflow": "reject-publish"})
	b.publish("", b.name, numbered(1, nil)...)
	b.interrupt(1, 1)

	var refusals lineCounter
	p := plan()
	p.Logger = slog.New(slog.NewTextHandler(&refusals, &slog.HandlerOptions{Level: slog.LevelError}))
	began := time.Now()
	l := openLink(t, connect(t, rabbitmq.Config{URL: b.url}), b.source(), p)
	l.next()
	for range others {
		b.publish("", b.name, amqp.Publishing{})
		l.next()
	}
	// One try before it is handed over, and one a second.
	if got, most := refusals.Load(), 3+int64(time.Since(began).Seconds()); got == 0 || got > most {
		t.Errorf("the copy was refused %d times, want 1 to %d", got, most)
	}
}

type lineCounter struct{ atomic.Int64 }

func (c *lineCounter) Write(line []byte) (int, error) {
	c.Add(1)
	return len(line), nil
}

func TestConsumerDoesNotStartOnAQueueThatDeletesAtTheFirstReturn(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 0})
	_, err := connect(t, rabbitmq.Config{URL: b.url}).Open(t.Context(), b.source(), plan())
	wantError(t, err, nil, "delivery limit of 0")
}

func TestLettersThatCannotBeRewrittenAreNotReadToTheirLimit(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	const limit, n = 4, 80
	dlq := b.name + ".dlq"
	b.queue(dlq, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": limit, "x-max-length": 10, "x-overflow": "reject-publish"})
	// Held messages do not count against the length, so this overfills it by more than a first page.
	b.do(func(ch *amqp.Channel) error {
		held := must(ch.Consume(dlq, "", false, false, false, false, nil))(t)
		for range n / 5 {
			b.publish("", dlq, numbered(5, nil)...)
			for range 5 {
				<-held
			}
		}
		return nil
	})
	b.awaitDepth(dlq, n)
	q := b.deadLetters(connect(t, rabbitmq.Config{URL: b.url}))
	var last error
	for range limit + 2 {
		for _, err := range q.Browse(t.Context()) {
			last = err
		}
	}
	wantError(t, last, nil, "could not be rewritten")
	if got := b.depth(dlq); got != n {
		t.Errorf("%d of %d letters are left", got, n)
	}
}
