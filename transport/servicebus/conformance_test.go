package servicebus_test

import (
	"context"
	"iter"
	"os"
	"path"
	"regexp"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/transport/transporttest"
)

// live returns the connection string, with Manage rights, of a namespace or
// emulator to use in place of the test server.
func live() string { return os.Getenv("SETTLE_TEST_SERVICEBUS") }

// A shape is a kind of source that the suite runs on.
type shape struct {
	create       servicebus.EntityConfig
	subscription bool
	listenOnly   bool
	// focus matches the tests that bear on the shape. SETTLE_TEST_FULL=1 runs the others too.
	focus string
}

func TestConformance(t *testing.T) {
	t.Parallel()
	sessions := servicebus.EntityConfig{Sessions: true}
	for name, s := range map[string]shape{
		"Queue":              {},
		"Subscription":       {subscription: true, focus: "Retry|Redrive|Recreated|Missing|Described|Peek|Explains"},
		"Sessions":           {create: sessions, focus: "Order|Key|Lock|Shutdown|Attempts|Moves|Halt|Retry|Outage|Described|Peek|Explains"},
		"DuplicateDetection": {create: servicebus.EntityConfig{DuplicateWindow: 10 * time.Minute}, focus: "Retry|Duplicate|Discarded|Export"},
		"ListenOnly":         {listenOnly: true, focus: "Retry|Lock|Shutdown|Moves|Described|Missing|Peek|Explains"},
		"ListenOnlySessions": {create: sessions, subscription: true, listenOnly: true, focus: "Attempts|Order|Described"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s.create.LockDuration = 3 * time.Second
			if live() != "" {
				s.create.LockDuration = 5 * time.Second
				if s.listenOnly {
					t.Skip("this needs a second key")
				}
			}
			transporttest.Run(t, transporttest.Harness{
				Parallel:           5,
				Skip:               s.skips(),
				Setup:              s.setUp,
				Groups:             s.subscription,
				BrokerRetry:        !s.listenOnly,
				Marks:              !s.listenOnly || s.create.Sessions,
				KeysRequired:       s.create.Sessions,
				OrderAcrossWorkers: s.create.Sessions,
				MissingSourceFails: true,
				Backlog:            !s.listenOnly && live() == "",
				LockDuration:       s.create.LockDuration,
				MaxBody:            256<<10 - 512,
				Headers: handler.Headers{
					{Key: "bool", Value: true}, {Key: "double", Value: 1.5}, {Key: "float", Value: float32(2.5)},
					{Key: "int16", Value: int16(-3)}, {Key: "int32", Value: int32(4)}, {Key: "int64", Value: int64(1) << 40},
					{Key: "text", Value: "héllo"}, {Key: "time", Value: time.UnixMilli(1_700_000_000_123)},
					{Key: "uint8", Value: uint8(200)}, {Key: "uuid", Value: amqp.UUID{1, 2, 3}},
				},
			})
		})
	}
}

func (s shape) skips() map[string]string {
	skips := map[string]string{}
	if s.create.DuplicateWindow > 0 {
		skips["ConflictIsDeadLettered"] = "the broker drops the second message"
	}
	return skips
}

func (s shape) setUp(t *testing.T, groups []string) transporttest.Fixture {
	if !regexp.MustCompile(s.focus).MatchString(path.Base(t.Name())) && !fullSize() && live() == "" {
		t.Skip("this runs with SETTLE_TEST_FULL=1")
	}
	f := transporttest.Fixture{Source: transport.Source{Name: testenv.Name(t)}}
	if len(groups) == 0 {
		if groups = []string{""}; s.subscription {
			groups, f.Source.Group = []string{"main"}, "main"
		}
	}
	config := servicebus.Config{URL: live(), Sources: map[string]servicebus.SourceConfig{}}
	var n *namespace
	if config.URL == "" {
		n = start(t, sbtest.Config{})
		config.URL = n.ConnectionString()
	}
	var sources []transport.Source
	for _, group := range groups {
		source := transport.Source{Name: f.Source.Name, Group: group}
		sources, config.Sources[source.String()] = append(sources, source), servicebus.SourceConfig{Create: s.create, SessionIdle: 100 * time.Millisecond}
	}

	owner := connect(t, config)
	create := func() {
		for _, source := range sources {
			check(t, owner.Provision(context.Background(), source, plan()))
		}
	}
	remove := func() {
		for _, source := range sources {
			entities, err := owner.Entities(source, plan())
			check(t, err)
			for _, e := range entities {
				if e.Kind != "subscription" {
					_, _ = owner.Admin().DeleteQueue(context.Background(), e.Name, nil) // the same request deletes a topic
				}
			}
		}
	}
	create()
	t.Cleanup(remove)
	f.Recreate = func() { remove(); create() }
	f.Connect = func() transport.Transport {
		client, err := servicebus.New(config)
		check(t, err)
		if s.listenOnly {
			return listener{client, connect(t, servicebus.Config{URL: n.ConnectionStringFor(sbtest.Listen), Sources: config.Sources})}
		}
		return client
	}
	if n != nil {
		s.addFaults(&f, n)
	}
	return f
}

func (s shape) addFaults(f *transporttest.Fixture, n *namespace) {
	entity := f.Source.Name
	if f.Source.Group != "" {
		entity += "/Subscriptions/" + f.Source.Group
	}
	f.Cut = n.CutConnections
	f.Down = func() func() { n.Down(); return n.Up }
	f.LoseLocks = func() { check(n.t, n.ExpireLocks(entity)) }
	if !s.create.Sessions { // a session whose settlement is refused is given up instead
		f.RefuseDeadLetters = func() func() { return n.Inject(sbtest.Fault{Op: sbtest.OpDeadLetter, Times: -1}).Remove }
	}
	if s.subscription && !s.listenOnly { // a queue would refuse the suite's own messages too
		f.RefuseRetries = func() func() {
			return n.Inject(sbtest.Fault{Op: sbtest.OpSend, Entity: f.Source.String() + ".retry", Times: -1, Condition: string(amqp.ErrCondResourceLimitExceeded)}).Remove
		}
	}
	f.PublishBare = func(body []byte) {
		m := &azservicebus.AMQPAnnotatedMessage{Body: azservicebus.AMQPAnnotatedMessageBody{Data: [][]byte{body}}}
		if s.create.Sessions {
			m.Properties = &azservicebus.AMQPAnnotatedMessageProperties{GroupID: new("bare")}
		}
		n.sendRaw(f.Source.Name, m)
	}
}

// A listener consumes with the Listen right alone. What a producer or an operator would do has more.
type listener struct {
	transport.Transport
	consumer *servicebus.Transport
}

func (l listener) Open(ctx context.Context, source transport.Source, plan transport.Plan) (transport.Receiver, error) {
	return l.consumer.Open(ctx, source, plan)
}

func (l listener) Peek(ctx context.Context, source transport.Source) iter.Seq2[*handler.Message, error] {
	return l.consumer.Peek(ctx, source)
}

func (l listener) Close() error {
	_ = l.consumer.Close()
	return l.Transport.Close()
}
