package rabbitmq_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/worker"
)

// These share one broker of their own, which is slow to start.
func TestOnAPrivateBroker(t *testing.T) {
	t.Parallel()
	server := testenv.Private(t, testenv.RabbitMQ)
	t.Run("MemoryAlarmStallsNoAckAndLosesNothing", func(t *testing.T) { testMemoryAlarm(t, server) })
	t.Run("KillsCutsAndARestartLoseNothing", func(t *testing.T) { testKillsCutsAndRestart(t, server) })
}

func testMemoryAlarm(t *testing.T, server *testenv.Instance) {
	b := brokerAt(t, server.URL())
	tr := b.provision(rabbitmq.SourceConfig{})
	const n = 400
	var done journal
	raised := make(chan struct{})
	handle := func(ctx context.Context, m *handler.Message) error {
		if err := block(ctx, raised); err != nil {
			return err
		}
		if m.Attempt == 1 && strings.HasSuffix(m.ID, "0") {
			return errors.New("declined")
		}
		if strings.HasSuffix(m.ID, "05") {
			return reject(ctx, m)
		}
		return done.handle(ctx, m)
	}
	consumer := twiceByCopy(b.name)
	consumer.Concurrency = 2
	w := start(t, tr, consumer, handle)
	b.publish("", b.name, numbered(n, nil)...)
	must(server.Ctl(t.Context(), "set_vm_memory_high_watermark", "absolute", "1MB"))(t)
	close(raised)

	done.await(t, n-n/10-n/100)
	testenv.Eventually(t, "health to name the alarm", func() bool {
		err := w.Ready()
		return err != nil && strings.Contains(err.Error(), "low on memory")
	})
	stopping := time.Now()
	_ = w.stop() // it may tell of copies that were left unconfirmed
	if took := time.Since(stopping); took > 20*time.Second {
		t.Errorf("shutdown took %v", took)
	}
	b.awaitConsumers(b.name, 0)
	if back := b.depth(b.name); back > n/10+n/100 {
		t.Errorf("%d messages came back, so acks were lost", back)
	}

	// A new worker must get through redelivered messages, though it cannot store marks.
	var again atomic.Int32
	start(t, connect(t, rabbitmq.Config{URL: b.url}), consumer, func(ctx context.Context, m *handler.Message) error {
		again.Add(1)
		return handle(ctx, m)
	})
	testenv.Eventually(t, "a redelivered message to run", func() bool { return again.Load() > 0 })
	must(server.Ctl(t.Context(), "set_vm_memory_high_watermark", "0.6"))(t)
	testenv.Eventually(t, "every message to end", func() bool {
		return len(distinct(done.ids())) == n-n/100 && b.depth(b.name+".dlq") >= n/100
	})
}

func distinct(list []string) []string { return slices.Compact(slices.Sorted(slices.Values(list))) }

// ordersWorker handles messages as their bodies say, and appends the ids of those
// that succeed to a file. Its readiness goes to standard output.
func ordersWorker(ctx context.Context) error {
	ledger, err := os.OpenFile(os.Getenv("LEDGER"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer ledger.Close()
	tr, err := rabbitmq.New(rabbitmq.Config{URL: os.Getenv("BROKER")})
	if err != nil {
		return err
	}
	defer tr.Close()
	w := worker.New(tr, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	w.Handle(worker.Consumer{Source: os.Getenv("SOURCE"), Concurrency: 8, Retry: retry.Policy{Mode: retry.Broker, MaxAttempts: 3}},
		handler.Func(func(ctx context.Context, m *handler.Message) error {
			time.Sleep(5 * time.Millisecond)
			switch kind := string(m.Body); {
			case kind == "invalid":
				return reject(ctx, m)
			case kind == "failing", kind == "flaky" && m.Attempt == 1:
				return errors.New("declined")
			}
			_, err := ledger.WriteString(m.ID + "\n")
			return err
		}))
	go func() {
		for last := ""; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			if now := fmt.Sprintf("ready=%v live=%v", w.Ready() == nil, w.Live() == nil); now != last {
				last = now
				fmt.Println(now)
			}
		}
	}()
	return w.Run(ctx)
}

func testKillsCutsAndRestart(t *testing.T, server *testenv.Instance) {
	b := brokerAt(t, server.URL())
	b.provision(rabbitmq.SourceConfig{})
	n := size(2000, 20_000)
	kinds := []string{"good", "good", "good", "good", "good", "flaky", "flaky", "invalid", "failing", "duplicated"}
	var messages []amqp.Publishing
	var wantHandled, wantDead []string
	for i, id := range ids(n) {
		m := amqp.Publishing{MessageId: id, Body: []byte(kinds[i%len(kinds)])}
		switch messages = append(messages, m); string(m.Body) {
		case "invalid", "failing":
			wantDead = append(wantDead, id)
		case "duplicated":
			messages = append(messages, m)
			fallthrough
		default:
			wantHandled = append(wantHandled, id)
		}
	}
	b.publish("", b.name, messages...)

	proxy, ledger := testenv.Proxy(t, b.url), filepath.Join(t.TempDir(), "ledger")
	handled := func() []string {
		lines, _ := os.ReadFile(ledger)
		return strings.Fields(string(lines[:bytes.LastIndexByte(lines, '\n')+1]))
	}
	spawn := func() *testenv.Child {
		return testenv.Spawn(t, "orders", "BROKER="+proxy.URL(), "SOURCE="+b.name, "LEDGER="+ledger)
	}
	child := spawn()
	lastSaid := func(want string) {
		testenv.Eventually(t, "the worker to say "+want, func() bool { return strings.HasSuffix(child.Output(), want+"\n") })
	}
	kill := func() { child.Kill(); child = spawn() }
	restart := func() {
		lastSaid("ready=true live=true")
		check(t, server.Stop(t.Context()))
		lastSaid("ready=false live=true")
		check(t, server.Start(t.Context()))
		lastSaid("ready=true live=true")
	}
	faults := []func(){kill, proxy.Cut, kill, proxy.Cut, restart, kill, proxy.Cut}
	for i, fault := range faults {
		testenv.Eventually(t, "progress", func() bool { return len(handled()) > (i+1)*len(wantHandled)/(len(faults)+5) })
		fault()
	}

	q := b.deadLetters(connect(t, rabbitmq.Config{URL: b.url}))
	var dead []string
	testenv.Eventually(t, "every good message", func() bool { return len(distinct(handled())) >= len(wantHandled) })
	testenv.Eventually(t, "every dead letter", func() bool {
		if must(q.Stats(t.Context()))(t).Depth >= int64(len(wantDead)) {
			dead = idsOf(browse(t, q, -1))
		}
		return len(distinct(dead)) >= len(wantDead)
	})
	check(t, child.Stop())
	if !slices.Equal(wantHandled, distinct(handled())) || !slices.Equal(wantDead, distinct(dead)) {
		t.Error("the wrong messages were handled or dead-lettered")
	}
	t.Logf("%d messages: %d handled, with %d repeats; %d dead, with %d repeats",
		n, len(wantHandled), len(handled())-len(wantHandled), len(wantDead), len(dead)-len(wantDead))
}
