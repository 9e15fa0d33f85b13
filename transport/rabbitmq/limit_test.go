package rabbitmq_test

import (
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/internal/testenv"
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
