// Package workertest tests handlers through a real worker, with no broker and on
// fake time, so that hours of back-off pass at once.
//
// Handlers run in a [testing/synctest] bubble. Time stands still while one waits on
// a socket or file, and a channel, timer or goroutine that a handler makes belongs
// to the bubble and must end with it. To reach a real database, open it inside
// [Run] and close it there.
package workertest

import (
	"context"
	"encoding/json"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

// A Fate is how a message ended.
type Fate string

// The fates of a message.
const (
	Handled Fate = "handled"
	// Duplicate was completed without a run, since its id was done already.
	Duplicate    Fate = "duplicate"
	Discarded    Fate = "discarded"
	DeadLettered Fate = "dead-lettered"
	// Halted is a message at or behind which its consumer halted.
	Halted Fate = "halted"
)

// A Result is what became of one message.
type Result struct {
	Fate Fate
	// Reason is set if it was dead-lettered or discarded.
	Reason string
	// Attempts is the attempt number of its last run, or 0 if it never ran.
	Attempts int
	// Runs lists each call of the handler, those that spent no attempt included.
	Runs []Call
	// Record is set if it was dead-lettered.
	Record *deadletter.Record
}

// A Call is one run of a handler on a message.
type Call struct {
	Attempt int
	// At is when it started, as time since the message was delivered.
	At time.Duration
	// Err is what it returned for this message.
	Err error
}

// JSON returns a message with v as its body.
func JSON[T any](t testing.TB, id string, v T) handler.Outgoing {
	t.Helper()
	body, err := json.Marshal(v)
	if err != nil {
		t.Fatalf("workertest: %v", err)
	}
	return handler.Outgoing{ID: id, ContentType: "application/json", Body: body}
}

// Deliver gives one message to h under a consumer's default settings, and returns its end.
func Deliver(t *testing.T, h handler.Handler, message handler.Outgoing) (result Result) {
	t.Helper()
	Run(t, func(_ *testing.T, kit *Kit) {
		kit.Handle(worker.Consumer{}, h)
		result = kit.Deliver(message)[0]
	})
	return result
}

// Run calls test on fake time, with a kit that is stopped when it returns. As in any
// bubble, test must not call t.Run or t.Parallel.
func Run(t *testing.T, test func(t *testing.T, kit *Kit)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		kit := &Kit{t: t, recorder: newRecorder(memory.New(memory.Config{LockDuration: memory.NoExpiry}))}
		kit.Config.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))
		defer kit.stop()
		test(t, kit)
	})
}

// A Kit is a worker with one consumer, on a broker of its own.
type Kit struct {
	// Config may be changed until Handle or HandleBatch is called. Logs go to the test's output.
	Config worker.Config

	t        *testing.T
	recorder *recorder
	worker   *worker.Worker
	source   string
	cancel   context.CancelFunc
	stopped  chan error
}

// Handle starts the consumer, whose Source may be empty. It returns the worker,
// for its health, Publish and Resume.
func (k *Kit) Handle(c worker.Consumer, h handler.Handler) *worker.Worker {
	k.t.Helper()
	config := k.Config
	config.Middleware = append([]handler.Middleware{k.recorder.single}, config.Middleware...)
	return k.start(c, config, func(w *worker.Worker, c worker.Consumer) { w.Handle(c, h) })
}

// HandleBatch is [Kit.Handle] for a batch handler.
func (k *Kit) HandleBatch(c worker.Consumer, h handler.BatchHandler) *worker.Worker {
	k.t.Helper()
	return k.start(c, k.Config, func(w *worker.Worker, c worker.Consumer) { w.HandleBatch(c, k.recorder.batch(h)) })
}

func (k *Kit) start(c worker.Consumer, config worker.Config, register func(*worker.Worker, worker.Consumer)) *worker.Worker {
	k.t.Helper()
	if k.worker != nil {
		k.t.Fatal("workertest: a kit has one consumer; call Run again for another")
	}
	if c.Source == "" {
		c.Source = "test"
	}
	k.source, k.worker = c.Source, worker.New(k.recorder, config)
	register(k.worker, c)

	ctx, cancel := context.WithCancel(k.t.Context())
	stopped := make(chan error, 1)
	go func() { stopped <- k.worker.Run(ctx) }()
	select {
	case <-k.worker.Started():
		k.cancel, k.stopped = cancel, stopped
	case err := <-stopped:
		cancel()
		k.t.Fatalf("workertest: %v", err)
	}
	return k.worker
}

func (k *Kit) stop() {
	if k.cancel != nil {
		k.cancel()
		if err := <-k.stopped; err != nil {
			k.t.Errorf("workertest: %v", err)
		}
	}
	_ = k.recorder.Close()
}

// patience is how much fake time messages get to reach their ends.
const patience = 7 * 24 * time.Hour

// Deliver sends messages to the consumer together, lets time pass until each has ended,
// and returns their results in the same order. The test fails if that takes a week.
func (k *Kit) Deliver(messages ...handler.Outgoing) []Result {
	k.t.Helper()
	if k.worker == nil {
		k.t.Fatal("workertest: call Handle or HandleBatch before Deliver")
	}
	histories, err := k.recorder.publish(k.t.Context(), k.source, messages)
	if err != nil {
		k.t.Fatalf("workertest: %v", err)
	}
	for began := time.Now(); ; {
		synctest.Wait()
		results, pending := k.recorder.results(histories)
		status := k.worker.Status()[0]
		if pending == 0 || status.State == worker.Halted && status.InFlight == 0 {
			return results
		}
		if time.Since(began) > patience {
			k.t.Fatalf("workertest: %d messages have not ended after %v: %+v", pending, patience, status)
		}
		select {
		case <-k.recorder.settled:
		case <-time.After(max(time.Second, time.Since(began)/20)):
		}
	}
}

// Published returns the messages that wait at a destination, such as those that the
// handler sent with the worker's Publish.
func (k *Kit) Published(destination string) (messages []*handler.Message) {
	k.t.Helper()
	for m, err := range k.recorder.Peek(k.t.Context(), transport.Source{Name: destination}) {
		if err != nil {
			k.t.Fatalf("workertest: %v", err)
		}
		messages = append(messages, m)
	}
	return messages
}
