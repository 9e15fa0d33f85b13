package worker_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

const source = "orders"

var errFailed = errors.New("it failed")

// A rig is an in-memory broker on fake time, and a record of what ran on it.
type rig struct {
	*testing.T
	broker *memory.Transport
	config worker.Config
	began  time.Time

	mu   sync.Mutex
	runs []run
	logs strings.Builder
}

type run struct {
	id      string
	attempt int
	at      time.Duration
	err     error
}

func inRig(t *testing.T, test func(r *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, broker: memory.New(memory.Config{}), began: time.Now()}
		r.config.Logger = slog.New(slog.NewTextHandler(r, nil))
		t.Cleanup(func() { r.broker.Close() })
		test(r)
	})
}

func (r *rig) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.logs.Write(p)
}

func (r *rig) logged() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.logs.String()
}

// A process is a running worker. Stop returns what Run did.
type process struct {
	*worker.Worker
	stop func() error
}

func (r *rig) start(c worker.Consumer, h handler.Func) process {
	w := worker.New(r.broker, r.config)
	c.Source = source
	w.Handle(c, r.recorded(h))
	return r.run(w)
}

func (r *rig) startBatch(c worker.Consumer, h handler.BatchFunc) process {
	w := worker.New(r.broker, r.config)
	c.Source = source
	w.HandleBatch(c, h)
	return r.run(w)
}

func (r *rig) run(w *worker.Worker) process {
	r.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- w.Run(ctx) }()
	select {
	case <-w.Started():
	case err := <-result:
		r.Fatal(err)
	}
	stop := sync.OnceValue(func() error { cancel(); return <-result })
	r.Cleanup(func() { _ = stop() })
	return process{w, stop}
}

func (r *rig) recorded(h handler.Func) handler.Func {
	return func(ctx context.Context, m *handler.Message) error {
		at := time.Since(r.began)
		err := h(ctx, m)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.runs = append(r.runs, run{m.ID, m.Attempt, at, err})
		return err
	}
}

// runsOf returns the finished runs of one message, or of all if id is empty.
func (r *rig) runsOf(id string) []run {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.runs), func(x run) bool { return id != "" && x.id != id })
}

func (r *rig) attemptsOf(id string) (attempts []int) {
	for _, x := range r.runsOf(id) {
		attempts = append(attempts, x.attempt)
	}
	return attempts
}

func (r *rig) succeeded() (ids []string) {
	for _, x := range r.runsOf("") {
		if x.err == nil {
			ids = append(ids, x.id)
		}
	}
	return ids
}

// send publishes messages given as "id" or "id/key".
func (r *rig) send(names ...string) {
	messages := make([]handler.Outgoing, len(names))
	for i, name := range names {
		messages[i].ID, messages[i].Key, _ = strings.Cut(name, "/")
		messages[i].Body = []byte("body")
	}
	r.publish(messages...)
}

func (r *rig) publish(messages ...handler.Outgoing) {
	r.Helper()
	if err := r.broker.Publish(r.Context(), source, messages...); err != nil {
		r.Fatal(err)
	}
}

func numbered(format string, n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprintf(format, i)
	}
	return names
}

func (r *rig) letters() (letters []*deadletter.Letter) {
	r.Helper()
	queue, err := r.broker.DeadLetters(r.Context(), transport.Source{Name: source})
	if err != nil {
		r.Fatal(err)
	}
	defer queue.Close()
	for l, err := range queue.Browse(r.Context()) {
		if err != nil {
			r.Fatal(err)
		}
		letters = append(letters, l)
	}
	return letters
}

// dead lists the dead letters as "id:reason", sorted.
func (r *rig) dead() (names []string) {
	for _, l := range r.letters() {
		names = append(names, l.Message.ID+":"+l.Record.Reason)
	}
	slices.Sort(names)
	return names
}

func (r *rig) wantState(p process, state worker.State, cause string) {
	r.Helper()
	if got := p.Status()[0]; got.State != state || !strings.Contains(got.Cause, cause) {
		r.Errorf("status is %+v, want %s with a cause that has %q", got, state, cause)
	}
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func want[T comparable](r *rig, what string, got []T, wanted ...T) {
	r.Helper()
	if !slices.Equal(got, wanted) {
		r.Errorf("%s: got %v, want %v", what, got, wanted)
	}
}

func succeed(context.Context, *handler.Message) error { return nil }

func fail(context.Context, *handler.Message) error { return errFailed }

// failing fails the message with the given id up to the given attempt.
func failing(id string, attempts int, err error) handler.Func {
	return func(_ context.Context, m *handler.Message) error {
		if m.ID == id && m.Attempt <= attempts {
			return err
		}
		return nil
	}
}

func untilCancelled(ctx context.Context, _ *handler.Message) error {
	<-ctx.Done()
	return context.Cause(ctx)
}
