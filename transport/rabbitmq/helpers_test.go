package rabbitmq_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"go.uber.org/goleak"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/worker"
)

func TestMain(m *testing.M) {
	testenv.RunRole(testenv.Roles{"orders": ordersWorker, "redrive": redriveOperator})
	goleak.VerifyTestMain(m)
}

// size gives the full size of a costly run only when it is asked for.
func size(quick, full int) int {
	if os.Getenv("SETTLE_TEST_FULL") != "" {
		return full
	}
	return quick
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A broker is a plain client, with a name that no other test uses. When the test
// ends it deletes the queues and exchanges that it was told of.
type broker struct {
	t    testing.TB
	url  string
	name string

	mu       sync.Mutex
	conn     *amqp.Connection
	entities map[string]bool // true for an exchange
}

func newBroker(t testing.TB) *broker { return brokerAt(t, testenv.URL(t, testenv.RabbitMQ)) }

func brokerAt(t testing.TB, url string) *broker {
	b := &broker{t: t, url: url, name: testenv.Name(t), entities: make(map[string]bool)}
	b.own(b.name)
	t.Cleanup(func() {
		b.do(func(ch *amqp.Channel) (err error) {
			for name, isExchange := range b.entities {
				if isExchange {
					err = ch.ExchangeDelete(name, false, false)
				} else {
					_, err = ch.QueueDelete(name, false, false, false)
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
		_ = b.conn.Close()
	})
	return b
}

func (b *broker) source() transport.Source { return transport.Source{Name: b.name} }

// own has a queue and its side entities deleted in the end.
func (b *broker) own(queue string) {
	for _, suffix := range []string{"", ".dlq", ".marks", ".retry.1s", ".retry.10s", ".retry.1m", ".retry.10m"} {
		b.note(queue+suffix, false)
	}
	b.note(queue+".dlx", true)
}

func (b *broker) note(name string, isExchange bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.entities[name] = isExchange
}

func (b *broker) channel() *amqp.Channel {
	b.t.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.conn == nil || b.conn.IsClosed() {
		b.conn = must(amqp.Dial(b.url))(b.t)
	}
	return must(b.conn.Channel())(b.t)
}

func (b *broker) do(call func(*amqp.Channel) error) {
	b.t.Helper()
	ch := b.channel()
	defer ch.Close()
	check(b.t, call(ch))
}

func (b *broker) queue(name string, args amqp.Table) {
	b.t.Helper()
	b.note(name, false)
	b.do(func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare(name, true, false, false, false, args)
		return err
	})
}

// exchange declares a direct one, and binds each queue to it with key.
func (b *broker) exchange(name, key string, queues ...string) {
	b.t.Helper()
	b.note(name, true)
	b.do(func(ch *amqp.Channel) error {
		return ch.ExchangeDeclare(name, "direct", true, false, false, false, nil)
	})
	for _, queue := range queues {
		b.do(func(ch *amqp.Channel) error { return ch.QueueBind(queue, key, name, false, nil) })
	}
}

func (b *broker) delete(queue string) {
	b.t.Helper()
	b.do(func(ch *amqp.Channel) error {
		_, err := ch.QueueDelete(queue, false, false, false)
		return err
	})
}

func (b *broker) state(queue string) (amqp.Queue, error) {
	ch := b.channel()
	defer ch.Close()
	return ch.QueueDeclarePassive(queue, true, false, false, false, nil)
}

func (b *broker) exists(queue string) bool {
	_, err := b.state(queue)
	return err == nil
}

func (b *broker) depth(queue string) int { return must(b.state(queue))(b.t).Messages }

func (b *broker) awaitDepth(queue string, n int) {
	b.t.Helper()
	testenv.Eventually(b.t, fmt.Sprintf("%d messages in %s", n, queue), func() bool {
		q, err := b.state(queue)
		return err == nil && q.Messages == n
	})
}

func (b *broker) awaitConsumers(queue string, n int) {
	b.t.Helper()
	testenv.Eventually(b.t, fmt.Sprintf("%d consumers of %s", n, queue), func() bool { return must(b.state(queue))(b.t).Consumers == n })
}

func (b *broker) publish(exchange, key string, messages ...amqp.Publishing) {
	b.t.Helper()
	b.do(func(ch *amqp.Channel) error {
		check(b.t, ch.Confirm(false))
		for part := range slices.Chunk(messages, 1024) {
			var confirms []*amqp.DeferredConfirmation
			for _, m := range part {
				m.DeliveryMode = amqp.Persistent
				confirms = append(confirms, must(ch.PublishWithDeferredConfirm(exchange, key, false, false, m))(b.t))
			}
			for _, confirm := range confirms {
				if !confirm.Wait() {
					return fmt.Errorf("a message for %q was refused", key)
				}
			}
		}
		return nil
	})
}

// take waits for a message, and removes it.
func (b *broker) take(queue string) (d amqp.Delivery) {
	b.t.Helper()
	b.do(func(ch *amqp.Channel) (err error) {
		testenv.Eventually(b.t, "a message in "+queue, func() (ok bool) {
			d, ok, err = ch.Get(queue, true)
			return ok || err != nil
		})
		return err
	})
	return d
}

// numbered gives messages with the ids in [ids].
func numbered(n int, body []byte) []amqp.Publishing {
	messages := make([]amqp.Publishing, n)
	for i, id := range ids(n) {
		messages[i] = amqp.Publishing{MessageId: id, Body: body}
	}
	return messages
}

func ids(n int) []string {
	list := make([]string, n)
	for i := range list {
		list[i] = fmt.Sprintf("m%06d", i)
	}
	return list
}

func (b *broker) config(source rabbitmq.SourceConfig) rabbitmq.Config {
	return rabbitmq.Config{URL: b.url, Sources: map[string]rabbitmq.SourceConfig{b.name: source}}
}

func (b *broker) limitedURL() string {
	u := must(url.Parse(b.url))(b.t)
	u.User = url.UserPassword(testenv.LimitedUser, testenv.LimitedPassword)
	return u.String()
}

func connect(t testing.TB, config rabbitmq.Config) *rabbitmq.Transport {
	t.Helper()
	tr := must(rabbitmq.New(config))(t)
	t.Cleanup(func() { check(t, tr.Close()) })
	return tr
}

// provision creates the source with Settle's own entities, but for retry queues.
func (b *broker) provision(source rabbitmq.SourceConfig) *rabbitmq.Transport {
	b.t.Helper()
	tr := connect(b.t, b.config(source))
	check(b.t, tr.Provision(b.t.Context(), b.source(), plan()))
	return tr
}

func plan() transport.Plan {
	return transport.Plan{Concurrency: 4, Window: 4096, WindowBytes: 64 << 20, Timeout: time.Minute, Logger: slog.New(slog.DiscardHandler)}
}

func (b *broker) deadLetters(tr *rabbitmq.Transport) deadletter.Queue {
	b.t.Helper()
	q := must(tr.DeadLetters(b.t.Context(), b.source()))(b.t)
	b.t.Cleanup(func() { check(b.t, q.Close()) })
	return q
}

// browse reads at most limit letters, or with -1 all.
func browse(t testing.TB, q deadletter.Queue, limit int) (letters []*deadletter.Letter) {
	t.Helper()
	for l, err := range q.Browse(t.Context()) {
		check(t, err)
		if letters = append(letters, l); len(letters) == limit {
			break
		}
	}
	return letters
}

func idsOf(letters []*deadletter.Letter) (list []string) {
	for _, l := range letters {
		list = append(list, l.Message.ID)
	}
	return list
}

// A running worker is stopped when the test ends, if not before.
type running struct {
	*worker.Worker
	stop func() error
}

func start(t testing.TB, tr transport.Transport, c worker.Consumer, h handler.Func) running {
	t.Helper()
	w := worker.New(tr, worker.Config{Logger: slog.New(slog.DiscardHandler), Grace: 5 * time.Second})
	w.Handle(c, h)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- w.Run(ctx) }()
	stop := sync.OnceValue(func() error { cancel(); return <-done })
	select {
	case <-w.Started():
	case err := <-done:
		cancel()
		t.Fatalf("the worker did not start: %v", err)
	}
	t.Cleanup(func() { _ = stop() })
	return running{w, stop}
}

// A journal lists the messages that handlers were given.
type journal struct {
	mu       sync.Mutex
	messages []handler.Message
}

func (j *journal) add(m *handler.Message) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.messages = append(j.messages, *m)
}

func (j *journal) handle(_ context.Context, m *handler.Message) error {
	j.add(m)
	return nil
}

func (j *journal) all() []handler.Message {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.messages)
}

func (j *journal) ids() (list []string) {
	for _, m := range j.all() {
		list = append(list, m.ID)
	}
	return list
}

func (j *journal) await(t testing.TB, n int) []handler.Message {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("%d handler calls", n), func() bool { return len(j.all()) >= n })
	return j.all()
}

func reject(context.Context, *handler.Message) error {
	return handler.Permanent("Invalid", fmt.Errorf("no such order"))
}

// block returns once release is closed or ctx ends.
func block(ctx context.Context, release <-chan struct{}) error {
	select {
	case <-release:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
