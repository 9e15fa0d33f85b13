package servicebus_test

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"go.uber.org/goleak"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

func TestMain(m *testing.M) {
	testenv.RunRole(testenv.Roles{"crasher": crasher, "redriver": redriver})
	goleak.VerifyTestMain(m)
}

func orders() transport.Source  { return transport.Source{Name: "orders"} }
func billing() transport.Source { return transport.Source{Name: "events", Group: "billing"} }

const (
	ordersDLQ   = "orders/$DeadLetterQueue"
	billingPath = "events/Subscriptions/billing"
)

func fullSize() bool { return os.Getenv("SETTLE_TEST_FULL") != "" }

func sized(small, full int) int {
	if fullSize() {
		return full
	}
	return small
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A namespace is a server for one test, with a client that has every right.
type namespace struct {
	*sbtest.Server
	t      testing.TB
	client *servicebus.Transport
}

func start(t testing.TB, config sbtest.Config) *namespace {
	t.Helper()
	server, err := sbtest.Start(config)
	check(t, err)
	t.Cleanup(server.Close)
	return &namespace{server, t, connect(t, servicebus.Config{URL: server.ConnectionString()})}
}

// startQueue starts a namespace in which q is called "orders".
func startQueue(t testing.TB, q sbtest.Queue) *namespace {
	t.Helper()
	q.Name = "orders"
	return start(t, sbtest.Config{Queues: []sbtest.Queue{q}})
}

func connect(t testing.TB, config servicebus.Config) *servicebus.Transport {
	t.Helper()
	client, err := servicebus.New(config)
	check(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func (n *namespace) as(rights sbtest.Rights) *servicebus.Transport {
	return connect(n.t, servicebus.Config{URL: n.ConnectionStringFor(rights)})
}

func (n *namespace) with(source transport.Source, config servicebus.SourceConfig) *servicebus.Transport {
	return connect(n.t, servicebus.Config{URL: n.ConnectionString(), Sources: map[string]servicebus.SourceConfig{source.String(): config}})
}

// sdk returns a client as another program would have.
func (n *namespace) sdk() *azservicebus.Client {
	client, err := azservicebus.NewClientFromConnectionString(n.ConnectionString(), nil)
	check(n.t, err)
	n.t.Cleanup(func() { _ = client.Close(context.Background()) })
	return client
}

func (n *namespace) sendRaw(to string, m *azservicebus.AMQPAnnotatedMessage) {
	n.t.Helper()
	sender, err := n.sdk().NewSender(to, nil)
	check(n.t, err)
	check(n.t, sender.SendAMQPAnnotatedMessage(n.t.Context(), m, nil))
}

// publish sends messages with the ids "0", "1" and so on. With keys above 0, they take that many keys in turn.
func (n *namespace) publish(to string, count, keys int) {
	n.t.Helper()
	messages := make([]handler.Outgoing, count)
	for i := range messages {
		messages[i] = handler.Outgoing{ID: strconv.Itoa(i), Body: []byte("body")}
		if keys > 0 {
			messages[i].Key = "key-" + strconv.Itoa(i%keys)
		}
	}
	check(n.t, n.client.Publish(n.t.Context(), to, messages...))
}

func (n *namespace) counts(path string) sbtest.Counts {
	n.t.Helper()
	counts, err := n.Counts(path)
	check(n.t, err)
	return counts
}

func (n *namespace) messages(path string) []sbtest.Message {
	n.t.Helper()
	messages, err := n.Messages(path)
	check(n.t, err)
	return messages
}

func (n *namespace) awaitEmpty(path string) {
	n.t.Helper()
	testenv.Eventually(n.t, path+" to be empty", func() bool { c := n.counts(path); return c.Active+c.Scheduled == 0 })
}

func deadLetters(t testing.TB, client transport.Transport, source transport.Source) deadletter.Queue {
	t.Helper()
	queue, err := client.DeadLetters(t.Context(), source)
	check(t, err)
	t.Cleanup(func() { _ = queue.Close() })
	return queue
}

func browse(t testing.TB, queue deadletter.Queue) (letters []*deadletter.Letter) {
	t.Helper()
	for letter, err := range queue.Browse(t.Context()) {
		check(t, err)
		letters = append(letters, letter)
	}
	return letters
}

// consume runs a worker until stop is called or the test ends. An empty source means "orders".
func consume(t testing.TB, client transport.Transport, c worker.Consumer, h handler.Func) (stop func()) {
	t.Helper()
	if c.Source == "" {
		c.Source = "orders"
	}
	w := worker.New(client, worker.Config{Logger: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))})
	w.Handle(c, h)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- w.Run(ctx) }()
	select {
	case <-w.Started():
	case err := <-done:
		cancel()
		t.Fatalf("the worker did not start: %v", err)
	}
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("Run: %v", err)
		}
	})
	t.Cleanup(stop)
	return stop
}

// A journal records values from any goroutine.
type journal[T any] struct {
	mu     sync.Mutex
	values []T
}

// add returns how many there then are.
func (j *journal[T]) add(v T) int {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.values = append(j.values, v)
	return len(j.values)
}

func (j *journal[T]) all() []T {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.values)
}

func (j *journal[T]) await(t testing.TB, n int) []T {
	t.Helper()
	testenv.Eventually(t, strconv.Itoa(n)+" events", func() bool { return len(j.all()) >= n })
	return j.all()
}

// A link is a receiver with the test in the worker's place. It always has room.
type link struct {
	transport.Receiver
	journal[*transport.Delivery]
	t     testing.TB
	stop  func()
	ended chan error
}

func plan() transport.Plan {
	return transport.Plan{Concurrency: 4, Window: 64, WindowBytes: 1 << 20, Ordered: true, BrokerRetry: true, RetrySpan: time.Hour, Logger: slog.New(slog.DiscardHandler)}
}

func open(t testing.TB, client transport.Transport, source transport.Source) *link {
	t.Helper()
	receiver, err := client.Open(t.Context(), source, plan())
	check(t, err)
	l := &link{Receiver: receiver, t: t, ended: make(chan error, 1)}
	ctx, cancel := context.WithCancel(context.Background())
	var receiving sync.WaitGroup
	receiving.Go(func() { l.ended <- receiver.Receive(ctx, l) })
	l.stop = func() { cancel(); receiving.Wait() }
	t.Cleanup(l.close)
	return l
}

func (l *link) close() {
	l.stop()
	_ = l.Close(context.Background())
}

// crash leaves without a word to the broker.
func (l *link) crash() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = l.Close(ctx)
}

func (l *link) Room(ctx context.Context) (transport.Room, error) {
	return transport.Room{Messages: 64, Bytes: 1 << 20}, ctx.Err()
}

func (l *link) Deliver(deliveries ...*transport.Delivery) {
	for _, d := range deliveries {
		l.add(d)
	}
}

func (*link) Drain(context.Context, *transport.Lease) {}
func (*link) Report(error)                            {}

// nth waits for a delivery, counting from 0.
func (l *link) nth(n int) *transport.Delivery {
	l.t.Helper()
	return l.await(l.t, n+1)[n]
}

func (l *link) settle(s transport.Settlement) error {
	all := []transport.Settlement{s}
	l.Settle(l.t.Context(), all)
	return all[0].Err
}
