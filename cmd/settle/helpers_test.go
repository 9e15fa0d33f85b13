package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

const argsVariable = "SETTLE_TEST_ARGS"

func TestMain(m *testing.M) {
	testenv.RunRole(testenv.Roles{"settle": func(context.Context) error {
		os.Args = strings.Split("settle\n"+os.Getenv(argsVariable), "\n")
		main()
		return nil
	}})
	// The tests must not find a developer's own broker.
	for _, name := range []string{"SETTLE_BROKER", "SETTLE_CONFIG", "SETTLE_STORE", "SETTLE_PROVISION", tokenVariable} {
		os.Unsetenv(name)
	}
	os.Exit(m.Run())
}

// spawn runs the command in a process of its own.
func spawn(t *testing.T, args ...string) *testenv.Child {
	return testenv.Spawn(t, "settle", argsVariable+"="+strings.Join(args, "\n"))
}

// A shell runs the command in the test's process.
type shell struct {
	t *testing.T
	// broker, if set, stands in for the one that the arguments name.
	broker transport.Transport
	// typed, if set, is what a person at a terminal answers. Otherwise piped is the input.
	typed, piped string
}

type outcome struct {
	code     int
	out, log string
}

func (s shell) try(args ...string) outcome {
	var out, log strings.Builder
	a := &app{in: strings.NewReader(s.typed + s.piped), out: &out, log: &log, canAsk: s.typed != ""}
	a.broker = s.broker
	code := a.run(s.t.Context(), args)
	return outcome{code, out.String(), log.String()}
}

// expect runs a command and checks its exit code, and that it prints each text.
func (s shell) expect(code int, args []string, texts ...string) outcome {
	s.t.Helper()
	got := s.try(args...)
	if got.code != code {
		s.t.Fatalf("settle %q exits with %d, want %d:\n%.3000s%s", args, got.code, code, got.out, got.log)
	}
	for _, text := range texts {
		if !strings.Contains(got.out+got.log, text) {
			s.t.Errorf("settle %q does not print %q:\n%.3000s%s", args, text, got.out, got.log)
		}
	}
	return got
}

func words(line string, more ...string) []string { return append(strings.Fields(line), more...) }

func decode[T any](t *testing.T, o outcome) (v T) {
	t.Helper()
	if err := json.Unmarshal([]byte(o.out), &v); err != nil {
		t.Fatalf("%v: %s", err, o.out)
	}
	return v
}

// consume runs a worker that gives each message one attempt, until stop is called or the test ends.
func consume(t *testing.T, broker transport.Transport, source transport.Source, h handler.Func) (stop func()) {
	t.Helper()
	w := worker.New(broker, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	w.Handle(worker.Consumer{
		Source: source.Name, Group: source.Group, Concurrency: 256,
		Retry: retry.Policy{MaxAttempts: 1}, Idempotency: idempotency.Off,
	}, h)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- w.Run(ctx) }()
	select {
	case <-w.Started():
	case err := <-done:
		t.Fatal(err)
	}
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	return stop
}

// orders makes messages of three types in turn, on which failing fails in three ways.
func orders(n int) (messages []handler.Outgoing) {
	for i := range n {
		messages = append(messages, handler.Outgoing{
			ID: fmt.Sprint("order-", i), Type: []string{"Card", "Negative", "Coupon"}[i%3],
			Body: fmt.Appendf(nil, `{"order":%d,"card":"4242-private"}`, i),
		})
	}
	return messages
}

func failing(_ context.Context, m *handler.Message) error {
	switch m.Type {
	case "Card":
		return fmt.Errorf("charge %s: the gateway answered 503", m.ID)
	case "Negative":
		return handler.Permanent("ValidationFailed", fmt.Errorf("%s has quantity -%d", m.ID, len(m.Body)))
	case "Coupon":
		panic("no coupon for " + m.ID)
	}
	return errors.New(string(m.Body))
}

func depthOf(t *testing.T, broker transport.Transport, source transport.Source) int {
	t.Helper()
	stats := (&app{log: t.Output()}).readStats(t.Context(), broker, consumer{source: source})
	if stats.Depth == nil {
		t.Fatal(stats.Error)
	}
	return int(*stats.Depth)
}

// bury makes dead letters of messages.
func bury(t *testing.T, broker transport.Transport, source transport.Source, messages ...handler.Outgoing) {
	t.Helper()
	defer consume(t, broker, source, failing)()
	depth := depthOf(t, broker, source)
	for len(messages) > 0 {
		n := min(len(messages), 5000)
		if err := broker.Publish(t.Context(), source.Name, messages[:n]...); err != nil {
			t.Fatal(err)
		}
		depth, messages = depth+n, messages[n:]
		testenv.Eventually(t, "the dead letters", func() bool { return depthOf(t, broker, source) >= depth })
	}
}
