package servicebus_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
)

func events() []sbtest.Topic {
	return []sbtest.Topic{{Name: "events", Subscriptions: []sbtest.Subscription{{Name: "billing"}}}}
}

func TestEveryWayOfConnecting(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{})
	secured := strings.ReplaceAll(n.ConnectionString(), "UseDevelopmentEmulator=true", "")
	for name, config := range map[string]servicebus.Config{
		"emulator":       {URL: n.ConnectionString()},
		"pasted":         {URL: "\ufeff \"" + strings.ReplaceAll(strings.Replace(n.ConnectionString(), "Endpoint", "endpoint", 1), ";", "; ") + ";\"\r\n"},
		"key-tls":        {URL: secured, TLS: n.TLSConfig()},
		"credential":     {URL: "sb://" + n.Addr() + "/", TLS: n.TLSConfig(), Credential: n.Credential(sbtest.Manage)},
		"websockets":     {URL: n.ConnectionString(), WebSockets: true},
		"websockets-tls": {URL: "sb://" + n.Addr(), TLS: n.TLSConfig(), Credential: n.Credential(sbtest.Manage), WebSockets: true},
	} {
		config.Provision = transport.ProvisionAll
		client := connect(t, config)
		l := open(t, client, transport.Source{Name: name})
		check(t, client.Publish(t.Context(), name, handler.Outgoing{Body: make([]byte, 100<<10)}))
		check(t, l.settle(transport.Settlement{Delivery: l.nth(0)}))
		if backlog, err := l.Probe(t.Context()); backlog != 0 || err != nil || n.counts(name).Completed != 1 {
			t.Errorf("%s: Probe gave %d, %v, with %+v", name, backlog, err, n.counts(name))
		}
	}
}

type hangingCredential struct{}

func (hangingCredential) GetToken(ctx context.Context, _ policy.TokenRequestOptions) (azcore.AccessToken, error) {
	<-ctx.Done()
	return azcore.AccessToken{}, ctx.Err()
}

func TestOpenHeedsItsContextWhileACredentialHangs(t *testing.T) {
	t.Parallel()
	n := startQueue(t, sbtest.Queue{})
	client := connect(t, servicebus.Config{URL: "sb://" + n.Addr(), TLS: n.TLSConfig(), Credential: hangingCredential{}})
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := client.Open(ctx, orders(), plan()); err == nil {
		t.Error("Open succeeded")
	}
}

func TestBadSettingsAreRefusedWithoutShowingTheKey(t *testing.T) {
	t.Parallel()
	const good = "Endpoint=sb://127.0.0.1:1/;SharedAccessKeyName=n;SharedAccessKey=s3cret"
	source := func(c servicebus.SourceConfig) servicebus.Config {
		return servicebus.Config{URL: good, Sources: map[string]servicebus.SourceConfig{"orders": c}}
	}
	for _, c := range []struct {
		config servicebus.Config
		want   string
	}{
		{servicebus.Config{}, "URL must be"},
		{servicebus.Config{URL: "amqp://user:s3cret@127.0.0.1"}, "URL must be"},
		{servicebus.Config{URL: "sb://user:s3cret@127.0.0.1"}, "more than a namespace"},
		{servicebus.Config{URL: "sb://127.0.0.1/;SharedAccessKey=s3cret"}, "starts with Endpoint="},
		{servicebus.Config{URL: "Endpoint=sb://127.0.0.1/;SharedAccessKey=s3cret"}, "needs SharedAccessKeyName"},
		{servicebus.Config{URL: good + ";UseDevelopmentEmulator=s3cret"}, "true or false"},
		{servicebus.Config{URL: good, Credential: hangingCredential{}}, "both Credential and"},
		{servicebus.Config{URL: good, Provision: 9}, "Provision is 9"},
		{source(servicebus.SourceConfig{MaxSessions: -1}), "MaxSessions is -1"},
		{source(servicebus.SourceConfig{Create: servicebus.EntityConfig{LockDuration: 30}}), "LockDuration is 30ns"},
		{source(servicebus.SourceConfig{Create: servicebus.EntityConfig{SQLFilter: "1=1", CorrelationFilter: &servicebus.CorrelationFilter{}}}), "keep one"},
		{source(servicebus.SourceConfig{RetryQueue: "retries"}), "for subscriptions"},
		{source(servicebus.SourceConfig{Subscription: "s", RetryQueue: "Orders"}), "every subscription would get"},
		{source(servicebus.SourceConfig{MarkQueue: "orders"}), "a queue of its own"},
		{source(servicebus.SourceConfig{Entity: "orders?x=../y"}), "not valid"},
	} {
		client, err := servicebus.New(c.config)
		if err == nil {
			_, err = client.Entities(orders(), plan())
		}
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("got %v, want an error with %q and no key", err, c.want)
		}
	}
}

func TestOpenFindsOutWhatItsRightsAllow(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{Queues: []sbtest.Queue{{Name: "orders"}}, Topics: events()})
	expect := func(url string, provision transport.Provision, source transport.Source, retry, marks bool) {
		t.Helper()
		if got := open(t, connect(t, servicebus.Config{URL: url, Provision: provision}), source).Traits(); got.Retry != retry || got.Marks != marks {
			t.Errorf("%s: %+v; want Retry %v and Marks %v", source, got, retry, marks)
		}
	}
	expect(n.ConnectionString(), transport.ProvisionNone, billing(), false, false)
	expect(n.ConnectionStringFor(sbtest.Listen|sbtest.Send), transport.ProvisionAll, orders(), true, false)
	expect(n.ConnectionString(), transport.ProvisionSide, billing(), true, true)
	expect(n.ConnectionStringFor(sbtest.Listen), transport.ProvisionSide, billing(), false, false)
	expect(n.ConnectionStringForEntities(map[string]sbtest.Rights{billingPath: sbtest.Listen}), transport.ProvisionSide, billing(), false, false)
	expect(n.ConnectionStringForEntities(map[string]sbtest.Rights{
		billingPath: sbtest.Listen, "events.billing.retry": sbtest.Listen | sbtest.Send, "events.billing.marks": sbtest.Listen | sbtest.Send,
	}), transport.ProvisionSide, billing(), true, true)
}

func TestOpenNamesWhatIsMissing(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{Queues: []sbtest.Queue{{Name: "orders"}}, Topics: events()})
	named := connect(t, servicebus.Config{URL: n.ConnectionString(), Provision: transport.ProvisionNone, Sources: map[string]servicebus.SourceConfig{"events.billing": {RetryQueue: "mine"}}})
	for _, c := range []struct {
		client *servicebus.Transport
		source transport.Source
		is     error
		want   string
	}{
		{n.client, transport.Source{Name: "ordres"}, transport.ErrNotFound, "ordres"},
		{n.client, transport.Source{Name: "events", Group: "biling"}, transport.ErrNotFound, "events/Subscriptions/biling"},
		{n.as(sbtest.Send), orders(), transport.ErrUnauthorized, "grant it Listen"},
		{named, billing(), transport.ErrNotFound, "mine"},
		{n.client, transport.Source{Name: "events"}, nil, "give the consumer a group"},
	} {
		if _, err := c.client.Open(t.Context(), c.source, plan()); err == nil || c.is != nil && !errors.Is(err, c.is) || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %v with %q", c.source, err, c.is, c.want)
		}
	}
	if _, err := n.Counts("ordres.marks"); err == nil {
		t.Error("a side queue was created for a misspelt source")
	}
}

func TestProvisionCreatesWithTheSettingsAndAltersNothing(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{})
	create := servicebus.EntityConfig{
		LockDuration: 90 * time.Second, MaxDeliveryCount: 50, TTL: 25 * time.Hour, DuplicateWindow: time.Minute, Sessions: true, Partitioned: true, MaxSizeMB: 2048,
	}
	check(t, n.with(orders(), servicebus.SourceConfig{Create: create}).Provision(t.Context(), orders(), plan()))
	check(t, n.client.Provision(t.Context(), orders(), plan()))
	q, err := n.client.Admin().GetQueue(t.Context(), "orders", nil)
	check(t, err)
	got := fmt.Sprintln(*q.LockDuration, *q.MaxDeliveryCount, *q.DefaultMessageTimeToLive, *q.DeadLetteringOnMessageExpiration,
		*q.RequiresDuplicateDetection, *q.DuplicateDetectionHistoryTimeWindow, *q.RequiresSession, *q.EnablePartitioning, *q.MaxSizeInMegabytes/16)
	if want := "PT1M30S 50 P1DT1H true true PT1M true true 2048\n"; got != want {
		t.Errorf("the queue has %s, want %s", got, want)
	}
	n.publish("orders", 6, 3)
	if c := n.counts("orders"); c.Active != 6 {
		t.Errorf("the partitioned queue has %+v", c)
	}

	for group, create := range map[string]servicebus.EntityConfig{
		"sql":         {SQLFilter: "amount > 100"},
		"correlation": {CorrelationFilter: &servicebus.CorrelationFilter{Type: "Paid", Headers: map[string]string{"region": "eu"}}},
	} {
		source := transport.Source{Name: "events", Group: group}
		check(t, n.with(source, servicebus.SourceConfig{Create: create}).Provision(t.Context(), source, plan()))
		entities, err := n.client.Entities(source, plan())
		check(t, err)
		for _, e := range entities {
			n.counts(e.Name)
		}
	}
	check(t, n.client.Publish(t.Context(), "events",
		handler.Outgoing{ID: "sql", Type: "Paid", Headers: handler.Headers{{Key: "amount", Value: int64(200)}}},
		handler.Outgoing{ID: "correlation", Type: "Paid", Headers: handler.Headers{{Key: "region", Value: "eu"}}}))
	for _, group := range []string{"sql", "correlation"} {
		if got := n.messages("events/Subscriptions/" + group); len(got) != 1 || got[0].ID != group {
			t.Errorf("the %s filter let through %+v", group, got)
		}
	}
	if err := n.as(sbtest.Listen).Provision(t.Context(), billing(), plan()); !errors.Is(err, transport.ErrUnauthorized) || strings.Contains(err.Error(), "\n") {
		t.Errorf("without Manage, got %v", err)
	}
}

func TestCheckReportsWhatWouldLoseOrStallMessages(t *testing.T) {
	t.Parallel()
	n := start(t, sbtest.Config{Queues: []sbtest.Queue{
		{Name: "sound"}, {Name: "sessions", Sessions: true}, {Name: "tight", MaxDeliveryCount: 3, TTL: time.Minute},
	}})
	for _, c := range []struct {
		client *servicebus.Transport
		source string
		want   []string
	}{
		{n.client, "sound", nil},
		{n.client, "tight", []string{"false tight: MaxDeliveryCount is 3", "true tight: a message that waits for 1m0s is deleted"}},
		{n.client, "missing", []string{"true missing: it does not exist"}},
		{n.as(sbtest.Send), "sound", []string{"true sound: the Listen right is missing"}},
		{n.as(sbtest.Listen), "sound", []string{"false sound: its delivery limit and TTL cannot be read", "false sound: the Send right is missing", "false sound.marks: it does not exist"}},
		{n.as(sbtest.Listen | sbtest.Send), "sessions", []string{"false sessions: its delivery limit and TTL cannot be read"}},
	} {
		findings, err := c.client.Check(t.Context(), transport.Source{Name: c.source}, plan())
		check(t, err)
		var got []string
		for _, f := range findings {
			problem, _, _ := strings.Cut(f.Problem, ", so")
			got = append(got, fmt.Sprint(f.Severe, " ", f.Entity, ": ", problem))
		}
		if diff := cmp.Diff(c.want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", c.source, diff)
		}
	}
	if _, err := n.Counts("sound.marks"); err == nil {
		t.Error("Check created a queue")
	}
}

func TestALayoutThatCouldSendRetriesToASiblingIsRefused(t *testing.T) {
	t.Parallel()
	const url = "Endpoint=sb://127.0.0.1:1;SharedAccessKeyName=n;SharedAccessKey=k" // never dialled
	_, err := servicebus.New(servicebus.Config{URL: url, Sources: map[string]servicebus.SourceConfig{
		"events.audit": {RetryQueue: "retries"}, "events.billing": {RetryQueue: "Retries"},
	}})
	if err == nil || !strings.Contains(err.Error(), "the same RetryQueue") {
		t.Errorf("a shared retry queue gave %v", err)
	}
	_, err = connect(t, servicebus.Config{URL: url}).Entities(transport.Source{Name: billingPath}, plan())
	if err == nil || !strings.Contains(err.Error(), "as the group") {
		t.Errorf("a subscription's path as a queue gave %v", err)
	}
}

func TestATokenRefreshOnADeadConnectionEnds(t *testing.T) {
	t.Parallel()
	n, now := startQueue(t, sbtest.Queue{}), time.Now()
	ended := make(chan struct{})
	// A refresh that spins keeps the bubble's clock from moving, so only real time can tell.
	go func() {
		select {
		case <-ended:
		case <-time.After(testenv.Patience):
			panic("the SDK is still refreshing the token of a dead connection")
		}
	}()
	defer close(ended)
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(now)) // or the server would find every token expired
		client := connect(t, servicebus.Config{URL: n.ConnectionString()})
		check(t, client.Publish(t.Context(), orders().Name, handler.Outgoing{ID: "before"}))
		n.CutConnections()
		time.Sleep(3 * time.Hour)
		check(t, client.Publish(t.Context(), orders().Name, handler.Outgoing{ID: "after"}))
	})
}
