package servicebus_test

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"
	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

type (
	raw           = azservicebus.AMQPAnnotatedMessage
	rawBody       = azservicebus.AMQPAnnotatedMessageBody
	rawProperties = azservicebus.AMQPAnnotatedMessageProperties
)

// Values whose constructors encode swaps for those of char and decimal128.
const standInForChar = int32(0x41414141)

func standInForDecimal() amqp.UUID { return amqp.UUID(bytes.Repeat([]byte("D"), 16)) }

func encode(t *testing.T, m *amqp.Message) []byte {
	encoded, err := m.MarshalBinary()
	check(t, err)
	return []byte(strings.NewReplacer("\x71AAAA", "\x73AAAA", "\x98DDDD", "\x94DDDD").Replace(string(encoded)))
}

func TestAMessageThatTheSDKCannotReadIsDeadLetteredAlone(t *testing.T) {
	t.Parallel()
	large := [][]byte{make([]byte, 150<<10)}
	bad := map[string]*amqp.Message{
		`"grade" has a value of type char`:     {ApplicationProperties: map[string]any{"grade": standInForChar, "kept": "yes"}},
		`"amount" has a value of type decimal`: {ApplicationProperties: map[string]any{"amount": standInForDecimal()}, Data: large},
		`"DeadLetterReason"`:                   {ApplicationProperties: map[string]any{"DeadLetterReason": int64(7)}},
		`"DeadLetterErrorDescription"`:         {ApplicationProperties: map[string]any{"DeadLetterErrorDescription": nil}},
		`"x-opt-partition-key"`:                {Annotations: amqp.Annotations{"x-opt-partition-key": int64(7)}},
		"the body holds an AMQP type":          {Value: []any{standInForChar}},
		"neither text nor bytes":               {Value: map[string]any{"a": int64(1)}},
	}
	for _, sessions := range []bool{false, true} {
		n := startQueue(t, sbtest.Queue{Sessions: sessions, MaxDeliveryCount: 1})
		for cause, m := range bad {
			m := *m
			m.Properties = &amqp.MessageProperties{MessageID: cause, GroupID: new("key-0")}
			check(t, n.EnqueueRaw("orders", encode(t, &m)))
			n.publish("orders", 1, 1)
		}
		stop := consume(t, n.client, worker.Consumer{}, func(_ context.Context, m *handler.Message) error {
			if m.ID != "0" {
				t.Errorf("a handler got %q", m.ID)
			}
			return nil
		})
		n.awaitEmpty("orders")
		stop()

		letters := browse(t, deadLetters(t, n.client, orders()))
		if c := n.counts("orders"); c.Completed != len(bad) || len(letters) != len(bad) {
			t.Fatalf("%+v and %d letters; want %d each of completed and dead", c, len(letters), len(bad))
		}
		for _, l := range letters {
			if l.Record.Reason != deadletter.ReasonUnreadable || !strings.Contains(l.Record.Error, l.Message.ID) {
				t.Errorf("%s died of %s: %s", l.Message.ID, l.Record.Reason, l.Record.Error)
			}
			if h := l.Message.Headers; strings.Contains(l.Message.ID, "grade") && (h.Text("grade") != "amqp:7341414141" || h.Text("kept") != "yes") {
				t.Errorf("its headers are %v", h)
			}
		}
	}
}

func TestOtherClientsIDsAndBodiesReachTheHandlerAndSurviveARetry(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{DuplicateWindow: time.Minute})
	n.sendRaw("orders", &raw{Properties: &rawProperties{MessageID: amqp.UUID{15: 1}}, Body: rawBody{Value: "text"}})
	n.sendRaw("orders", &raw{Properties: &rawProperties{MessageID: uint64(7)}, Body: rawBody{Data: [][]byte{[]byte("two "), []byte("parts")}}})
	n.sendRaw("orders", &raw{Properties: &rawProperties{MessageID: []byte{0xab}}, Body: rawBody{Value: []byte("bytes")}})
	var second journal[handler.Message]
	consume(t, n.client, worker.Consumer{Retry: retry.Policy{Mode: retry.Broker, Initial: time.Millisecond}}, func(_ context.Context, m *handler.Message) error {
		if m.Attempt == 1 {
			return errors.New("not yet")
		}
		second.add(*m)
		return nil
	})
	got := map[string]string{}
	for _, m := range second.await(t, 3) {
		got[m.ID] = string(m.Body)
	}
	if diff := cmp.Diff(map[string]string{"00000000-0000-0000-0000-000000000001": "text", "7": "two parts", "ab": "bytes"}, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestCopiesKeepWhatTheSenderSet(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	const parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	want := rawProperties{
		Subject: new("Paid"), To: new("to"), ReplyTo: new("replies"), ReplyToGroupID: new("me"),
		ContentType: new("text/plain"), ContentEncoding: new("gzip"), CorrelationID: "cause",
	}
	n.sendRaw("orders", &raw{
		Properties: &want, Body: rawBody{Value: "text"}, Header: &azservicebus.AMQPAnnotatedMessageHeader{TTL: time.Hour},
		ApplicationProperties: map[string]any{"Diagnostic-Id": parent}, MessageAnnotations: map[any]any{"x-opt-partition-key": "p"},
	})
	peeker, err := n.sdk().NewReceiverForQueue("orders", nil)
	check(t, err)
	examine := func(what string) {
		t.Helper()
		page, err := peeker.PeekMessages(t.Context(), 1, &azservicebus.PeekMessagesOptions{FromSequenceNumber: new(int64)})
		check(t, err)
		m := page[0].RawAMQPMessage
		got := *m.Properties
		got.MessageID, got.CreationTime, got.AbsoluteExpiryTime = nil, nil, nil
		if diff := cmp.Diff(want, got); diff != "" || m.Body.Value != "text" || m.MessageAnnotations["x-opt-partition-key"] != "p" || m.ApplicationProperties["Diagnostic-Id"] != parent {
			t.Errorf("the %s is %+v; properties (-want +got):\n%s", what, m, diff)
		}
		if m.Header.TTL > 0 && m.Header.TTL <= time.Hour {
			t.Errorf("the %s has a TTL of %v, so the broker might drop it", what, m.Header.TTL)
		}
	}

	l := open(t, n.client, orders())
	if m := l.nth(0).Message; m.Type != "Paid" || m.Headers.Text("traceparent") != parent {
		t.Errorf("the message is %+v; want its subject as Type, and Diagnostic-Id as traceparent", m)
	}
	check(t, l.settle(transport.Settlement{Delivery: l.nth(0), Action: transport.Retry, Copy: &transport.Copy{}}))
	examine("retry copy")
	check(t, l.settle(transport.Settlement{Delivery: l.nth(1), Action: transport.DeadLetter, Copy: &transport.Copy{Record: &deadletter.Record{Reason: "No"}}}))
	l.close()
	queue := deadLetters(t, n.client, orders())
	check(t, queue.Send(t.Context(), browse(t, queue)))
	examine("redriven copy")
}

func TestADescribedPropertyKeepsItsEncodingInARetryCopy(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	// This is how .NET sends a DateTimeOffset: a long, described by a symbol.
	const described = "\x00\xa3\x1dcom.microsoft:datetime-offset\x55\x07"
	standIn := strings.Repeat("?", len(described)-2)
	encoded := encode(t, &amqp.Message{ApplicationProperties: map[string]any{"at": standIn}, Data: [][]byte{nil}})
	check(t, n.EnqueueRaw("orders", bytes.Replace(encoded, append([]byte{0xa1, byte(len(standIn))}, standIn...), []byte(described), 1)))

	l := open(t, n.client, orders())
	copied, err := servicebus.EncodeRetryCopy(n.client, l.nth(0))
	if check(t, err); !bytes.Contains(copied, []byte(described)) {
		t.Errorf("the copy has the properties %q", copied)
	}
}

func TestARecordThatTheBrokerRefusesIsLeftOut(t *testing.T) {
	t.Parallel()
	for _, sessions := range []bool{false, true} {
		n := startQueue(t, sbtest.Queue{Sessions: sessions})
		check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{Key: "k", Body: make([]byte, 250<<10)}))
		n.Inject(sbtest.Fault{Op: sbtest.OpDeadLetter, Condition: string(amqp.ErrCondMessageSizeExceeded)})
		consume(t, n.client, worker.Consumer{}, func(context.Context, *handler.Message) error { return handler.Permanent("Huge", errors.New("why")) })
		n.awaitEmpty("orders")
		if got := n.messages(ordersDLQ)[0].Properties; got["DeadLetterReason"] != "Huge" || got["settle-error"] != nil {
			t.Errorf("sessions=%v: the letter has %v; want the reason alone", sessions, got)
		}
	}
}

func TestALongTTLDoesNotWrap(t *testing.T) {
	t.Parallel()
	const ttl = 60 * 24 * time.Hour
	n := start(t, sbtest.Config{Queues: []sbtest.Queue{{Name: "orders"}, {Name: "capped", TTL: ttl}}})
	check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{TTL: ttl}))
	n.publish("capped", 1, 0)
	n.publish("orders", 1, 0)
	var left []time.Duration
	for _, name := range []string{"capped", "orders"} {
		for m, err := range n.client.Peek(t.Context(), transport.Source{Name: name}) {
			check(t, err)
			left = append(left, max(time.Until(m.ExpiresAt).Round(time.Hour), 0))
		}
	}
	if diff := cmp.Diff([]time.Duration{ttl, ttl, 0}, left); diff != "" {
		t.Errorf("times to live (-want +got):\n%s", diff)
	}
}

func TestDiagnosticsAreCutToWhatTheMessageHasRoomFor(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{Sessions: true})
	wide := func(size int) handler.Headers {
		return handler.Headers{{Key: "a", Value: strings.Repeat("a", 32_000)}, {Key: "b", Value: strings.Repeat("b", size-32_000)}}
	}
	check(t, n.client.Publish(t.Context(), "orders",
		handler.Outgoing{ID: "small", Key: "k"}, handler.Outgoing{ID: "wide", Key: "k", Headers: wide(63_000)},
		handler.Outgoing{ID: "full", Key: "k", Body: make([]byte, 256<<10-200)}))
	consume(t, n.client, worker.Consumer{}, func(context.Context, *handler.Message) error {
		return handler.Permanent("Huge", errors.New(strings.Repeat("é", 500_000)))
	})
	testenv.Eventually(t, "three dead letters", func() bool { return n.counts("orders").DeadLetter == 3 })
	for _, m := range n.messages(ordersDLQ) {
		description, _ := m.Properties["DeadLetterErrorDescription"].(string)
		if m.Properties["DeadLetterReason"] != "Huge" || len(description) > 4096 || m.ID != "full" && !strings.HasPrefix(description, "Huge: éé") && !strings.HasPrefix(description, "éé") {
			t.Errorf("%s has reason %v and description %.20q", m.ID, m.Properties["DeadLetterReason"], description)
		}
	}
	if tries := n.Calls(sbtest.OpDeadLetter, "orders"); tries != 3 {
		t.Errorf("it took %d tries", tries)
	}
}

func TestPublishSaysWhatIsWrong(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{Queues: []sbtest.Queue{{Name: "orders"}, {Name: "sessions", Sessions: true}}})
	header := func(values ...any) (o handler.Outgoing) {
		for _, v := range values {
			o.Headers = append(o.Headers, handler.Header{Key: "h", Value: v})
		}
		return o
	}
	for _, c := range []struct {
		to   string
		m    handler.Outgoing
		want string
	}{
		{"orders", handler.Outgoing{ID: strings.Repeat("x", 129)}, "ID must be text of at most 128"},
		{"orders", handler.Outgoing{Key: "\xff"}, "Key must be text"},
		{"orders", header("a", "b"), `"h" is repeated`},
		{"orders", header([]byte{0xff}), "cannot carry"},
		{"orders", header(map[string]any{}), "cannot carry"},
		{"orders", header(struct{}{}), "cannot carry"},
		{"orders", handler.Outgoing{Body: make([]byte, 300<<10)}, "256 KB"},
		{"sessions", handler.Outgoing{}, "give each message a Key"},
		{"ordres", handler.Outgoing{}, "ordres: not found"},
		{"orders/$DeadLetterQueue", handler.Outgoing{}, "not valid"},
	} {
		if err := n.client.Publish(t.Context(), c.to, c.m); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want an error with %q", err, c.want)
		}
	}
	if err := n.as(sbtest.Listen).Publish(t.Context(), "orders", handler.Outgoing{}); !errors.Is(err, transport.ErrUnauthorized) {
		t.Errorf("without Send, got %v", err)
	}
	if c := n.counts("orders"); c.Active != 0 {
		t.Errorf("%+v; want nothing sent", c)
	}

	check(t, n.client.Publish(t.Context(), "orders", handler.Outgoing{Headers: handler.Headers{{Key: "traceparent", Value: []byte("00-1-2-01")}}}))
	if got := n.messages("orders")[0].Properties; got["Diagnostic-Id"] != "00-1-2-01" || got["traceparent"] != "00-1-2-01" {
		t.Errorf("the properties are %v; want both trace headers, as text", got)
	}
}

func TestConcurrentFirstPublishesShareOneLink(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{Latency: time.Millisecond, Queues: []sbtest.Queue{{Name: "orders"}}})
	var results journal[error]
	for range 20 {
		go func() { results.add(n.client.Publish(t.Context(), "orders", handler.Outgoing{})) }()
	}
	check(t, errors.Join(results.await(t, 20)...))
	if links := n.Calls(sbtest.OpAttach, "orders"); links != 1 {
		t.Errorf("%d links were made", links)
	}
	n.CutConnections()
	n.publish("orders", 1, 0)
}
