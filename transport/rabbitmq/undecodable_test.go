package rabbitmq_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport/rabbitmq"
)

const undecodable = "amqp-undecodable"

func withHeader(value any) amqp.Publishing {
	return amqp.Publishing{MessageId: "odd", Body: []byte("paid"), Headers: amqp.Table{"items": value, "tenant": "acme"}}
}

func tooLong() amqp.Publishing { return withHeader(make([]any, 9000)) }

func nest(depth int) (value any) {
	for range depth {
		value = []any{value}
	}
	return value
}

// tooLongEntry is that header as it is on the wire.
func tooLongEntry() []byte { return []byte("\x05itemsA\x00\x00\x23\x28" + strings.Repeat("V", 9000)) }

func TestUndecodableHeadersAreDeadLetteredAndBlockNothing(t *testing.T) {
	t.Parallel()
	wide := withHeader(nil)
	for i := range 9000 {
		wide.Headers[fmt.Sprint(i)] = nil
	}
	for name, server := range map[string]string{"plain": testenv.URL(t, testenv.RabbitMQ), "TLS": testenv.URL(t, testenv.RabbitMQTLS)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBroker(t)
			b.queue(b.name, amqp.Table{"x-queue-type": "quorum"})
			const n = 5
			b.publish("", b.name, append([]amqp.Publishing{tooLong(), withHeader(nest(33)), wide}, numbered(n, nil)...)...)
			config := rabbitmq.Config{URL: server}
			if name == "TLS" {
				config.TLS = testenv.ClientTLS(t)
			}
			tr := connect(t, config)
			var seen journal
			c := inPlace(b.name)
			c.Concurrency = 1
			w := start(t, tr, c, seen.handle)
			seen.await(t, n)
			b.awaitDepth(b.name+".dlq", 3)
			check(t, w.Ready())

			q := b.deadLetters(tr)
			letters := browse(t, q, -1)
			for _, l := range letters {
				if l.Record.Reason != deadletter.ReasonUnreadable || !strings.Contains(l.Record.Error, undecodable) || string(l.Message.Body) != "paid" {
					t.Errorf("got %+v with body %q", l.Record, l.Message.Body)
				}
			}
			if !slices.ContainsFunc(letters, func(l *deadletter.Letter) bool {
				return l.Message.Headers.Text(undecodable) == string(tooLongEntry()) && l.Message.Headers.Text("tenant") == "acme"
			}) {
				t.Error("no letter has the long header as bytes, and the other as it was")
			}

			// No handler is given a message that lacks some of its headers.
			manager := deadletter.Manager{Queue: q, Source: b.name}
			must(manager.Redrive(t.Context(), deadletter.RedriveOptions{Trial: -1}))(t)
			b.awaitDepth(b.name+".dlq", 3)
			if diff := cmp.Diff(ids(n), seen.ids()); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestHeadersThatOutgrowTheFrameAreKeptInTheLettersBody(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	// Dead-lettering adds x-death to headers that only just fitted.
	first := b.name + ".first"
	b.queue(first, amqp.Table{"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": b.name})
	noise := make([]byte, 130_900)
	_, _ = rand.Read(noise)
	b.publish("", first, withHeader(noise))

	tr := connect(t, rabbitmq.Config{URL: b.url})
	start(t, tr, inPlace(b.name), reject)
	b.awaitDepth(b.name+".dlq", 1)
	l := browse(t, b.deadLetters(tr), -1)[0]
	entry := append([]byte("\x05itemsx\x00\x01\xff\x54"), noise...)
	if n, _ := l.Message.Headers.Int(undecodable); int(n) != len(entry) || !bytes.Equal(l.Message.Body, append(entry, "paid"...)) {
		t.Errorf("the body has %d bytes, of which %d are said to be headers", len(l.Message.Body), n)
	}
	if l.Record.Reason != deadletter.ReasonUnreadable {
		t.Errorf("the reason is %q", l.Record.Reason)
	}
}

func TestUndecodableLetterDoesNotHideTheOthers(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	q := b.deadLetters(b.provision(rabbitmq.SourceConfig{}))
	b.publish("", b.name+".dlq", tooLong(), numbered(1, nil)[0])
	letters := browse(t, q, -1)
	if diff := cmp.Diff([]string{"odd", ids(1)[0]}, idsOf(letters)); diff != "" {
		t.Fatal(diff)
	}
	if again := browse(t, q, -1); again[0].Ref != letters[0].Ref {
		t.Errorf("the letter was %s, and then %s", letters[0].Ref, again[0].Ref)
	}
}

func TestHeadersAtTheClientsLimitsReachTheHandler(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	b.publish("", b.name, withHeader(nest(32)), withHeader(make([]any, 8192)), withHeader(make([]byte, 130_000)))
	var seen journal
	c := inPlace(b.name)
	c.Idempotency = idempotency.Off
	start(t, connect(t, rabbitmq.Config{URL: b.url}), c, seen.handle)
	seen.await(t, 3)
}
