package rabbitmq_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/worker"
)

// A link is a receiver with a sink that always has room, and no worker.
type link struct {
	transport.Receiver
	t          *testing.T
	deliveries chan *transport.Delivery
	close      func()
}

func openLink(t *testing.T, tr transport.Transport, source transport.Source, plan transport.Plan) *link {
	t.Helper()
	l := &link{Receiver: must(tr.Open(t.Context(), source, plan))(t), t: t, deliveries: make(chan *transport.Delivery, 1<<14)}
	ctx, stop := context.WithCancel(context.Background())
	var receiving sync.WaitGroup
	receiving.Go(func() { _ = l.Receive(ctx, l) })
	l.close = func() {
		stop()
		receiving.Wait()
		_ = l.Close(context.Background())
	}
	t.Cleanup(l.close)
	return l
}

func (l *link) Room(ctx context.Context) (transport.Room, error) {
	return transport.Room{Messages: 1024, Bytes: 1 << 30}, ctx.Err()
}

func (l *link) Deliver(deliveries ...*transport.Delivery) {
	for _, d := range deliveries {
		l.deliveries <- d
	}
}

func (*link) Drain(context.Context, *transport.Lease) {}
func (*link) Report(error)                            {}

func (l *link) next() *transport.Delivery {
	l.t.Helper()
	select {
	case d := <-l.deliveries:
		return d
	case <-time.After(testenv.Patience):
		l.t.Fatal("no delivery came")
		return nil
	}
}

func (l *link) settle(settlements ...transport.Settlement) {
	l.t.Helper()
	l.Settle(l.t.Context(), settlements)
	for _, s := range settlements {
		check(l.t, s.Err)
	}
}

func TestAcksJustBeforeCloseReachAQuorumQueue(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{Prefetch: 1000, SingleActiveConsumer: true})
	for range 3 {
		b.publish("", b.name, numbered(1000, nil)...)
		l := openLink(t, tr, b.source(), plan())
		l.next() // it stays unfinished, so that every ack needs its own frame
		var done []transport.Settlement
		for range 999 {
			done = append(done, transport.Settlement{Delivery: l.next()})
		}
		l.settle(done...)
		l.close()
		b.awaitConsumers(b.name, 0)
		if n := b.depth(b.name); n != 1 {
			t.Fatalf("%d messages came back, want only the unfinished one", n)
		}
		b.do(func(ch *amqp.Channel) error {
			_, err := ch.QueuePurge(b.name, false)
			return err
		})
	}
}

func TestOwnQueueOutlastsManyRestartsInOrder(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{})
	b.publish("", b.name, numbered(40, nil)...)
	for range 23 {
		l := openLink(t, tr, b.source(), plan())
		var got []string
		for range 8 {
			got = append(got, l.next().Message.ID)
		}
		l.close()
		b.awaitConsumers(b.name, 0)
		if diff := cmp.Diff(ids(8), got); diff != "" {
			t.Fatal(diff)
		}
	}
	b.awaitDepth(b.name, 40)
}

func TestMarksReachTheNextProcess(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{QueueType: rabbitmq.Classic})
	// None has an id, so their content alone tells them apart.
	b.publish("", b.name, amqp.Publishing{Body: []byte("noted")}, amqp.Publishing{Body: []byte("released")}, amqp.Publishing{Body: []byte("plain")})
	marks := []*transport.Mark{{Attempts: 1, Runners: []uint32{7}}, {Attempts: 2}, nil}
	first := openLink(t, tr, b.source(), plan())
	first.settle(transport.Settlement{Delivery: first.next(), Action: transport.Note, Mark: marks[0], Durable: true})
	first.settle(transport.Settlement{Delivery: first.next(), Action: transport.Release, Mark: marks[1]})
	first.next()
	first.close()

	second := openLink(t, connect(t, rabbitmq.Config{URL: b.url}), b.source(), plan())
	for _, want := range marks {
		d := second.next()
		if diff := cmp.Diff(want, d.Mark); diff != "" || !d.Redelivered {
			t.Errorf("%s has Redelivered %v and another mark: %s", d.Message.Body, d.Redelivered, diff)
		}
		second.settle(transport.Settlement{Delivery: d, Durable: true})
	}
	b.publish("", b.name, amqp.Publishing{Body: []byte("noted")})
	second.next()
	second.close()
	if d := openLink(t, tr, b.source(), plan()).next(); d.Mark != nil {
		t.Errorf("a message inherited the mark %+v of its completed twin", d.Mark)
	}
}

func TestSlowWorkerLeavesTheBacklogToAnother(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{})
	b.publish("", b.name, numbered(100, nil)...)
	consumer := inPlace(b.name)
	consumer.Concurrency = 4
	var slow, other journal
	release := make(chan struct{})
	defer close(release)
	start(t, tr, consumer, func(ctx context.Context, m *handler.Message) error {
		slow.add(m)
		return block(ctx, release)
	})
	slow.await(t, 4)
	time.Sleep(500 * time.Millisecond) // a chance to hoard
	start(t, connect(t, rabbitmq.Config{URL: b.url}), consumer, other.handle)
	other.await(t, 100-6*consumer.Concurrency)
}

func TestPrefetchGrowsPastWaitingMessagesAndKeepsOrder(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		source  rabbitmq.SourceConfig
		limited bool
	}{
		"quorum":               {},
		"classic":              {source: rabbitmq.SourceConfig{QueueType: rabbitmq.Classic}},
		"hidden arguments":     {limited: true},
		"hidden single active": {source: rabbitmq.SourceConfig{SingleActiveConsumer: true}, limited: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBroker(t)
			tr := b.provision(c.source)
			if c.limited {
				tr = connect(t, rabbitmq.Config{URL: b.limitedURL()})
			}
			const n = 300
			b.publish("", b.name, append(numbered(n, []byte("hot")), amqp.Publishing{Body: []byte("cold")})...)
			consumer := worker.Consumer{Source: b.name, Concurrency: 2, Key: func(m *handler.Message) string { return string(m.Body) },
				Retry: retry.Policy{Mode: retry.InPlace, MaxAttempts: 1 << 20, Initial: 20 * time.Millisecond, Max: 20 * time.Millisecond}}
			var hot journal
			var coldRan atomic.Bool
			handle := func(ctx context.Context, m *handler.Message) error {
				if m.Key == "cold" {
					coldRan.Store(true)
					return nil
				}
				if !coldRan.Load() {
					return errors.New("not yet")
				}
				return hot.handle(ctx, m)
			}
			start(t, tr, consumer, handle)
			if c.source.SingleActiveConsumer { // a standby that must not be given the queue too soon
				start(t, connect(t, b.config(c.source)), consumer, handle)
			}
			hot.await(t, n)
			if diff := cmp.Diff(ids(n), hot.ids()); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func liveHeap() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// It measures the process's heap, so it is not parallel.
func TestLargeMessagesAreBoundedByBytes(t *testing.T) {
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{QueueType: rabbitmq.Classic})
	const n, body, window = 96, 512 << 10, 2 << 20
	b.publish("", b.name, numbered(n, make([]byte, body))...)
	consumer := inPlace(b.name)
	consumer.Concurrency, consumer.WindowBytes, consumer.Idempotency = n, window, idempotency.Off
	before, release := liveHeap(), make(chan struct{})
	var started, handled atomic.Int32
	w := start(t, tr, consumer, func(ctx context.Context, _ *handler.Message) error {
		started.Add(1)
		defer handled.Add(1)
		return block(ctx, release)
	})
	testenv.Eventually(t, "the window to fill", func() bool { return started.Load() >= window/body-1 })
	time.Sleep(time.Second) // a chance to read too much
	if grown := liveHeap() - before; grown > 5*window {
		t.Errorf("the heap grew by %d KiB with a window of %d KiB", grown>>10, window>>10)
	}
	close(release)
	testenv.Eventually(t, "every message", func() bool { return handled.Load() >= n })
	check(t, w.stop())
	if got := handled.Load(); got != n {
		t.Errorf("%d handlers ran for %d messages", got, n)
	}
}

func (b *broker) version() string {
	ch := b.channel()
	defer ch.Close()
	version, _ := b.conn.Properties["version"].(string)
	return version
}

func (b *broker) needConsumerTimeoutArgument() {
	if version := b.version(); version < "3.12" {
		b.t.Skipf("RabbitMQ %s has no timeout for one queue", version)
	}
}

func TestHandlerThatOutlivesConsumerTimeoutIsCancelledAndWorkResumes(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.needConsumerTimeoutArgument()
	b.queue(b.name, amqp.Table{"x-consumer-timeout": 2000})
	causes := make(chan error, 1)
	var seen journal
	start(t, connect(t, rabbitmq.Config{URL: b.url}), inPlace(b.name), func(ctx context.Context, m *handler.Message) error {
		if seen.add(m); len(seen.all()) > 1 {
			return nil
		}
		causes <- block(ctx, nil)
		return ctx.Err()
	})
	b.publish("", b.name, numbered(1, nil)...)
	if second := seen.await(t, 2)[1]; second.Attempt != 1 {
		t.Errorf("the message came back at attempt %d", second.Attempt)
	}
	wantError(t, <-causes, transport.ErrLeaseLost, "consumer_timeout of 2s")
}

func TestWaitBeyondConsumerTimeoutKeepsAttemptsAndCancelsNoHandler(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.needConsumerTimeoutArgument()
	tr := b.provision(rabbitmq.SourceConfig{ConsumerTimeout: 4 * time.Second})
	const wait = 6 * time.Second
	var waiter journal
	var failedAt time.Time
	var cancelled atomic.Int32
	start(t, tr, inPlace(b.name), func(ctx context.Context, m *handler.Message) error {
		if m.ID != "waiter" {
			if time.Sleep(100 * time.Millisecond); ctx.Err() != nil {
				cancelled.Add(1)
			}
			return nil
		}
		if m.Attempt == 1 {
			failedAt = time.Now()
			waiter.add(m)
			return handler.RetryAfter(wait, errors.New("later"))
		}
		if early := wait - time.Since(failedAt); early > 0 {
			t.Errorf("the retry came %v early", early)
		}
		return waiter.handle(ctx, m)
	})
	b.publish("", b.name, amqp.Publishing{MessageId: "waiter"})
	testenv.Eventually(t, "the retry", func() bool {
		b.publish("", b.name, amqp.Publishing{})
		return len(waiter.all()) > 1
	})
	if got := waiter.all()[1].Attempt; got != 2 || cancelled.Load() > 0 {
		t.Errorf("the second run was attempt %d, and %d handlers were cancelled", got, cancelled.Load())
	}
}

func TestPausedWorkerDoesNotUseUpADeliveryLimit(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 2})
	var seen journal
	w := start(t, connect(t, b.config(rabbitmq.SourceConfig{ConsumerTimeout: time.Second})), inPlace(b.name), seen.handle)
	check(t, w.Pause(b.name))
	b.publish("", b.name, numbered(1, nil)...)
	time.Sleep(3 * time.Second) // time for five renewals
	check(t, w.Resume(b.name))
	seen.await(t, 1)
}

func TestSlowHandlerOutlastsASocketFullOfLargeMessages(t *testing.T) {
	t.Parallel()
	if size(0, 1) == 0 {
		t.Skip("it waits out the broker's 30 seconds; set SETTLE_TEST_FULL=1")
	}
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{QueueType: rabbitmq.Classic, SingleActiveConsumer: true})
	const n = 64
	b.publish("", b.name, numbered(n, make([]byte, 1<<20))...)
	consumer := inPlace(b.name)
	consumer.Concurrency, consumer.WindowBytes = 1, 2<<20
	var seen journal
	start(t, tr, consumer, func(ctx context.Context, m *handler.Message) error {
		if seen.add(m); len(seen.all()) == 1 {
			time.Sleep(40 * time.Second)
		}
		return ctx.Err()
	})
	seen.await(t, n)
	if diff := cmp.Diff(ids(n), seen.ids()); diff != "" {
		t.Error(diff)
	}
}

func TestDeletedMarkStreamIsCreatedAgain(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{QueueType: rabbitmq.Classic})
	b.publish("", b.name, numbered(1, nil)...)
	first, mark := openLink(t, tr, b.source(), plan()), &transport.Mark{Attempts: 3}
	b.delete(b.name + ".marks")
	first.settle(transport.Settlement{Delivery: first.next(), Action: transport.Note, Mark: mark, Durable: true})
	first.close()
	if diff := cmp.Diff(mark, openLink(t, tr, b.source(), plan()).next().Mark); diff != "" {
		t.Error(diff)
	}
}
