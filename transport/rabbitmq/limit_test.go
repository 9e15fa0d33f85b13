package rabbitmq_test

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
)

func undecodableMessage() amqp.Publishing {
	return amqp.Publishing{Headers: amqp.Table{"items": make([]any, 9000)}}
}

func TestHealthNamesAMessageThatCannotBeDecoded(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	w := start(t, connect(t, rabbitmq.Config{URL: b.url}), inPlace(b.name), reject)
	b.publish("", b.name, undecodableMessage())
	testenv.Eventually(t, "health to name the cause", func() bool {
		err := w.Ready()
		return err != nil && strings.Contains(err.Error(), "headers that the client cannot decode")
	})
}

func TestUndecodableMessageSparesItsNeighboursDeliveryLimit(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 3})
	const n = 5
	b.publish("", b.name, append([]amqp.Publishing{undecodableMessage()}, numbered(n, nil)...)...)
	var seen journal
	start(t, connect(t, rabbitmq.Config{URL: b.url}), inPlace(b.name), seen.handle)
	seen.await(t, n)
}

func TestMessageThatADeliveryLimitDeletesIsKeptAsADeadLetter(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	const limit, n = 2, 3
	b.queue(b.name, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": limit})
	b.publish("", b.name, numbered(n, []byte("paid"))...)
	tr := connect(t, rabbitmq.Config{URL: b.url})
	for stop := range limit + 1 {
		l := openLink(t, tr, b.source(), plan())
		first := l.next()
		for range n - 1 {
			l.next()
		}
		if stop == limit {
			l.settle(transport.Settlement{Delivery: first})
		}
		l.close()
		b.awaitConsumers(b.name, 0)
	}
	b.awaitDepth(b.name, 0)
	letters := browse(t, b.deadLetters(tr), -1)
	if diff := cmp.Diff(ids(n)[1:], idsOf(letters)); diff != "" {
		t.Fatal(diff)
	}
	if l := letters[0]; l.Record.Reason != "DeliveryLimitExceeded" || string(l.Message.Body) != "paid" || l.Foreign {
		t.Errorf("got %+v", l)
	}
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
