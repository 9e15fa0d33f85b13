package rabbitmq_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/worker"
)

func wantError(t *testing.T, err, cause error, texts ...string) {
	t.Helper()
	if err == nil || cause != nil && !errors.Is(err, cause) {
		t.Fatalf("got error %v, want one caused by %v", err, cause)
	}
	for _, text := range texts {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("error %q does not mention %q", err, text)
		}
	}
}

func TestMisspeltSourceFailsAndCreatesNothing(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	_, err := connect(t, rabbitmq.Config{URL: b.url}).Open(t.Context(), b.source(), plan())
	wantError(t, err, transport.ErrNotFound, b.name, "settle provision")
	if b.exists(b.name) || b.exists(b.name+".dlq") {
		t.Error("queues were created")
	}
}

func TestRefusedLoginNamesTheCauseAndNotThePassword(t *testing.T) {
	t.Parallel()
	for advice, change := range map[string]func(*url.URL){
		"user and password": func(u *url.URL) { u.User = url.UserPassword("guest", "limited-secret") },
		"virtual host":      func(u *url.URL) { u.Path = "/nowhere" },
	} {
		b := newBroker(t)
		u := must(url.Parse(b.limitedURL()))(t)
		change(u)
		_, err := connect(t, rabbitmq.Config{URL: u.String()}).Open(t.Context(), b.source(), plan())
		if wantError(t, err, transport.ErrUnauthorized, advice); strings.Contains(err.Error(), "limited-secret") {
			t.Errorf("error %q shows the password", err)
		}
	}
}

func TestConsumerWithNowhereForDeadLettersDoesNotStart(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	for name, c := range map[string]struct {
		config rabbitmq.Config
		cause  error
	}{
		"no provisioning":    {rabbitmq.Config{URL: b.url, Provision: transport.ProvisionNone}, transport.ErrNotFound},
		"no right to create": {rabbitmq.Config{URL: b.limitedURL()}, transport.ErrUnauthorized},
		"missing exchange":   {b.config(rabbitmq.SourceConfig{DeadLetter: rabbitmq.DeadLetterConfig{Exchange: b.name + ".other"}}), transport.ErrNotFound},
		"reject with no DLX": {b.config(rabbitmq.SourceConfig{DeadLetter: rabbitmq.DeadLetterConfig{Reject: true}}), transport.ErrNotFound},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := connect(t, c.config).Open(t.Context(), b.source(), plan())
			wantError(t, err, c.cause, "dead letters have nowhere to go")
		})
	}
	t.Run("exchange closed to publishers", func(t *testing.T) {
		internal := b.name + ".internal"
		b.note(internal, true)
		b.do(func(ch *amqp.Channel) error {
			return ch.ExchangeDeclare(internal, "fanout", true, false, true, false, nil)
		})
		_, err := connect(t, b.config(rabbitmq.SourceConfig{DeadLetter: rabbitmq.DeadLetterConfig{Exchange: internal}})).Open(t.Context(), b.source(), plan())
		wantError(t, err, transport.ErrUnauthorized, "dead letters have nowhere to go")
	})
}

func TestUserWhoMayNotDeclareUsesWhatExists(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	b.queue(b.name+".dlq", nil)
	tr := connect(t, rabbitmq.Config{URL: b.limitedURL()})
	withRetry := plan()
	withRetry.BrokerRetry = true
	traits := func() transport.Traits {
		r := must(tr.Open(t.Context(), b.source(), withRetry))(t)
		defer r.Close(t.Context())
		return r.Traits()
	}
	if got := traits(); got.Retry || got.Marks {
		t.Errorf("with no side queues, traits are %+v", got)
	}
	w := start(t, tr, worker.Consumer{Source: b.name}, reject)
	b.publish("", b.name, numbered(1, nil)...)
	if got := b.take(b.name + ".dlq").Headers["settle-reason"]; got != "Invalid" {
		t.Errorf("the dead letter's reason is %v", got)
	}
	check(t, w.stop())

	check(t, connect(t, rabbitmq.Config{URL: b.url}).Provision(t.Context(), b.source(), withRetry))
	if got := traits(); !got.Retry || !got.Marks {
		t.Errorf("once they are provisioned, traits are %+v", got)
	}
}

func TestBindingKeysSelectWhatAGroupGets(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.own(b.name + ".billing")
	b.note(b.name, true)
	tr := connect(t, rabbitmq.Config{URL: b.url, Provision: transport.ProvisionAll, Sources: map[string]rabbitmq.SourceConfig{
		b.name + ".billing": {BindingKeys: []string{"order.paid", "refund.*"}},
	}})
	var seen journal
	start(t, tr, worker.Consumer{Source: b.name, Group: "billing", Concurrency: 1, Retry: retry.Policy{Mode: retry.InPlace}}, seen.handle)

	wantError(t, tr.Publish(t.Context(), b.name, handler.Outgoing{Type: "order.created"}), transport.ErrNotFound, "no queue is bound")
	check(t, tr.Publish(t.Context(), b.name,
		handler.Outgoing{Type: "order.paid"},
		handler.Outgoing{Type: "Refund", Headers: handler.Headers{{Key: rabbitmq.RoutingKeyHeader, Value: "refund.eu"}}}))
	var got []string
	for _, m := range seen.await(t, 2) {
		if got = append(got, m.Origin.String()); len(m.Headers) > 0 {
			t.Errorf("a message has headers %v", m.Headers)
		}
	}
	if diff := cmp.Diff([]string{b.name + "/order.paid", b.name + "/refund.eu"}, got); diff != "" {
		t.Error(diff)
	}
}

// cutAtBinding gives a URL on which the connection breaks as a queue is about to be bound.
func (b *broker) cutAtBinding(queue string) string {
	bind := append([]byte{0, 50, 0, 20, 0, 0, byte(len(queue))}, queue...)
	return b.relay(func(sent []byte) []byte {
		if bytes.Contains(sent, bind) {
			return nil
		}
		return sent
	})
}

func TestProvisioningThatWasCutShortIsCompleted(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	source := transport.Source{Name: b.name, Group: "billing"}
	queue := source.String()
	b.own(queue)
	b.note(b.name, true)
	wantError(t, connect(t, rabbitmq.Config{URL: b.cutAtBinding(queue)}).Provision(t.Context(), source, plan()), nil, "binding")

	tr := connect(t, rabbitmq.Config{URL: b.url})
	if findings := must(tr.Check(t.Context(), source, plan()))(t); !slices.ContainsFunc(findings, func(f transport.Finding) bool { return f.Severe }) {
		t.Errorf("nothing severe is among %+v", findings)
	}
	_, err := tr.Open(t.Context(), source, plan())
	wantError(t, err, nil, "not yet bound", "settle provision")

	check(t, tr.Provision(t.Context(), source, plan()))
	l := openLink(t, tr, source, plan())
	check(t, tr.Publish(t.Context(), b.name, handler.Outgoing{Type: "order.paid"}))
	l.next()

	// Once it is complete, the bindings are their owner's.
	b.do(func(ch *amqp.Channel) error { return ch.QueueUnbind(queue, "#", b.name, nil) })
	check(t, tr.Provision(t.Context(), source, plan()))
	wantError(t, tr.Publish(t.Context(), b.name, handler.Outgoing{}), transport.ErrNotFound, "no queue is bound")
}

func TestProvisioningThatIsCutShortBesideAnotherIsCompletedByThatOne(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	source := transport.Source{Name: b.name, Group: "billing"}
	queue := source.String()
	b.own(queue)
	b.note(b.name, true)
	rival := connect(t, rabbitmq.Config{URL: b.cutAtBinding(queue)})
	lookForExchange := append([]byte{0, 40, 0, 10, 0, 0, byte(len(b.name))}, b.name...)
	var once sync.Once
	overtaken := b.relay(func(sent []byte) []byte {
		if bytes.Contains(sent, lookForExchange) {
			once.Do(func() { _ = rival.Provision(t.Context(), source, plan()) })
		}
		return sent
	})
	tr := connect(t, rabbitmq.Config{URL: overtaken})
	check(t, tr.Provision(t.Context(), source, plan()))
	check(t, tr.Publish(t.Context(), b.name, handler.Outgoing{Type: "order.paid"}))
}

func TestReadingArgumentsDoesNotCreateAQueueThatWasJustDeleted(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	var once sync.Once
	deleting := b.relay(func(sent []byte) []byte {
		if bytes.Contains(sent, []byte("x-dead-letter-exchange")) {
			once.Do(func() { b.delete(b.name) })
		}
		return sent
	})
	_, err := connect(t, rabbitmq.Config{URL: deleting}).Open(t.Context(), b.source(), plan())
	if wantError(t, err, transport.ErrNotFound); b.exists(b.name) {
		t.Error("the queue was created, and nothing would bind it")
	}
}

func TestDeadLetterQueueThatWasLeftUnboundIsBound(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	dlx, dlq := b.name+".dlx", b.name+".dlq"
	config := b.config(rabbitmq.SourceConfig{DeadLetter: rabbitmq.DeadLetterConfig{Exchange: dlx, Queue: dlq}})
	cut := config
	cut.URL = b.cutAtBinding(dlq)
	_, err := connect(t, cut).Open(t.Context(), b.source(), plan())
	wantError(t, err, nil, "binding")

	openLink(t, connect(t, config), b.source(), plan())
	b.publish(dlx, b.name, numbered(1, nil)...)
	if got := b.depth(dlq); got != 1 {
		t.Errorf("%d letters reached the queue", got)
	}
}

func TestEveryNameCanBeOverridden(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	n := b.name
	source, withRetry := transport.Source{Name: "orders", Group: "billing"}, plan()
	withRetry.BrokerRetry = true
	tr := connect(t, rabbitmq.Config{URL: b.url, Provision: transport.ProvisionAll, Sources: map[string]rabbitmq.SourceConfig{source.String(): {
		Queue: n + "-in", Exchange: n + "-events", ExchangeType: "fanout", RetryPrefix: n + "-wait-", MarkStream: n + "-notes",
		DeadLetter: rabbitmq.DeadLetterConfig{Exchange: n + "-errors", RoutingKey: "failed", Queue: n + "-parked"},
	}}})
	var names []string
	for _, e := range must(tr.Entities(source, withRetry))(t) {
		b.note(e.Name, e.Kind == "exchange")
		names = append(names, strings.TrimPrefix(e.Name, n))
	}
	if diff := cmp.Diff([]string{"-events", "-in", "-wait-1s", "-wait-10s", "-wait-1m", "-wait-10m", "-errors", "-parked", "-notes"}, names); diff != "" {
		t.Error(diff)
	}
	policy := retry.Policy{Mode: retry.Broker, MaxAttempts: 2}
	start(t, tr, worker.Consumer{Source: "orders", Group: "billing", Retry: policy}, func(context.Context, *handler.Message) error { return errors.New("no") })
	check(t, tr.Publish(t.Context(), n+"-events", handler.Outgoing{}))
	if d := b.take(n + "-parked"); d.Headers["settle-attempts"] != "2" || d.Exchange != n+"-errors" || d.RoutingKey != "failed" {
		t.Errorf("the dead letter came through %s/%s with headers %v", d.Exchange, d.RoutingKey, d.Headers)
	}
	if findings := must(tr.Check(t.Context(), source, withRetry))(t); len(findings) > 0 {
		t.Errorf("Settle's own entities have findings: %v", findings)
	}
}

func TestCheckFindsWhatWouldLoseMessages(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	tr := connect(t, b.config(rabbitmq.SourceConfig{SingleActiveConsumer: true}))
	want := func(severe bool, entity, problem string) {
		t.Helper()
		findings := must(tr.Check(t.Context(), b.source(), plan()))(t)
		if !slices.ContainsFunc(findings, func(f transport.Finding) bool {
			return f.Severe == severe && f.Entity == entity && strings.Contains(f.Problem, problem) && f.Fix != ""
		}) {
			t.Errorf("no finding about %q on %s, with Severe %v, in %+v", problem, entity, severe, findings)
		}
	}
	want(true, b.name, "does not exist")

	b.queue(b.name, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 5, "x-message-ttl": 60000})
	b.queue(b.name+".dlq", amqp.Table{"x-max-length": 1000})
	want(true, b.name, "reconnected 6 times")
	want(true, b.name, "x-message-ttl=60000")
	want(true, b.name+".dlq", "x-max-length=1000")
	want(false, b.name, "single active consumer")
	want(false, b.name+".marks", "quarantined")
	if b.exists(b.name + ".marks") {
		t.Error("Check created a stream")
	}
}

func TestLaterHostIsUsedWhenEarlierOnesFail(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.provision(rabbitmq.SourceConfig{})
	first, second := testenv.Proxy(t, b.url), testenv.Proxy(t, b.url)
	tr := connect(t, rabbitmq.Config{URL: strings.Replace(first.URL(), first.Addr(), first.Addr()+","+second.Addr(), 1)})
	var seen journal
	start(t, tr, worker.Consumer{Source: b.name, Retry: retry.Policy{Mode: retry.InPlace}}, seen.handle)
	if second.Accepted() > 0 {
		t.Error("the second host was used while the first worked")
	}
	first.Refuse()
	first.Cut()
	b.publish("", b.name, numbered(1, nil)...)
	seen.await(t, 1)

	second.Refuse()
	_, err := tr.Open(t.Context(), b.source(), plan())
	wantError(t, err, nil, first.Addr(), second.Addr())
}

func TestSilentHostIsGivenUpOn(t *testing.T) {
	t.Parallel()
	silent := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer silent.Close()
	tr := connect(t, rabbitmq.Config{URL: "amqp://" + silent.Addr().String() + "/?connection_timeout=100"})
	wantError(t, tr.Publish(t.Context(), "orders", handler.Outgoing{}), context.DeadlineExceeded, silent.Addr().String())
}

func TestTLS(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	secure, certs := testenv.URL(t, testenv.RabbitMQTLS), testenv.Certs(t)
	files := url.Values{"cacertfile": {certs + "/ca.pem"}, "certfile": {certs + "/client.pem"}, "keyfile": {certs + "/client.key"}}

	var seen journal
	start(t, connect(t, rabbitmq.Config{URL: secure, TLS: testenv.ClientTLS(t)}), worker.Consumer{Source: b.name, Retry: retry.Policy{Mode: retry.InPlace}}, seen.handle)
	check(t, connect(t, rabbitmq.Config{URL: secure + "?" + files.Encode()}).Publish(t.Context(), b.name, make([]handler.Outgoing, 500)...))
	seen.await(t, 500)

	err := connect(t, rabbitmq.Config{URL: secure}).Publish(t.Context(), b.name, handler.Outgoing{})
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); !ok {
		t.Errorf("with an unknown authority, got %v", err)
	}
	files.Set("server_name_indication", "other.invalid")
	err = connect(t, rabbitmq.Config{URL: secure + "?" + files.Encode()}).Publish(t.Context(), b.name, handler.Outgoing{})
	if _, ok := errors.AsType[x509.HostnameError](err); !ok {
		t.Errorf("with a certificate for another name, got %v", err)
	}
}

func TestPublishFollowsOverriddenNames(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, nil)
	b.exchange(b.name+".events", "paid", b.name)
	tr := connect(t, rabbitmq.Config{URL: b.url, Sources: map[string]rabbitmq.SourceConfig{
		b.name + "-work": {Queue: b.name}, b.name + "-topic": {Exchange: b.name + ".events"}, b.name: {Exchange: b.name + ".events"},
	}})
	for destination, exchange := range map[string]string{b.name + "-work": "", b.name + "-topic": b.name + ".events", b.name: ""} {
		check(t, tr.Publish(t.Context(), destination, handler.Outgoing{Type: "paid"}))
		if got := b.take(b.name).Exchange; got != exchange {
			t.Errorf("a message for %s came through exchange %q, want %q", destination, got, exchange)
		}
	}
}
