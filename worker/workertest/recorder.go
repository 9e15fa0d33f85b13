package workertest

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
)

// A recorder is a broker that notes the runs and settlements of its one source's
// messages. It knows them by offset.
type recorder struct {
	*memory.Transport
	// settled gets a value when a message may have ended.
	settled chan struct{}

	mu       sync.Mutex
	source   string
	messages []*history
}

type history struct {
	sent time.Time
	// done is set if it was completed, and record if it was dead-lettered.
	done   bool
	record *deadletter.Record
	runs   []Call
}

func newRecorder(broker *memory.Transport) *recorder {
	return &recorder{Transport: broker, settled: make(chan struct{}, 1)}
}

func (r *recorder) Publish(ctx context.Context, destination string, messages ...handler.Outgoing) error {
	_, err := r.publish(ctx, destination, messages)
	return err
}

// publish returns the messages' histories, if they went to the source.
func (r *recorder) publish(ctx context.Context, destination string, messages []handler.Outgoing) ([]*history, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.Transport.Publish(ctx, destination, messages...); err != nil || destination != r.source {
		return nil, err
	}
	histories := make([]*history, len(messages))
	for i := range histories {
		histories[i] = &history{sent: time.Now()}
	}
	r.messages = append(r.messages, histories...)
	return histories, nil
}

func (r *recorder) Open(ctx context.Context, source transport.Source, plan transport.Plan) (transport.Receiver, error) {
	r.mu.Lock()
	r.source = source.Name
	r.mu.Unlock()
	inner, err := r.Transport.Open(ctx, source, plan)
	return receiver{inner, r}, err
}

type receiver struct {
	transport.Receiver
	recorder *recorder
}

func (r receiver) Settle(ctx context.Context, settlements []transport.Settlement) {
	r.recorder.mu.Lock()
	defer r.recorder.mu.Unlock()
	r.Receiver.Settle(ctx, settlements)
	for _, s := range settlements {
		switch h := r.recorder.messages[s.Delivery.Message.Origin.Offset]; {
		case s.Err != nil:
		case s.Action == transport.Retry: // the copy takes an offset
			r.recorder.messages = append(r.recorder.messages, h)
		case s.Action == transport.Complete:
			h.done = true
		case s.Action == transport.DeadLetter:
			h.record = s.Copy.Record
		}
	}
	select {
	case r.recorder.settled <- struct{}{}:
	default:
	}
}

var errPanicked = errors.New("the handler panicked")

func (r *recorder) single(next handler.Handler) handler.Handler {
	return handler.Func(func(ctx context.Context, m *handler.Message) error {
		return r.observe([]*handler.Message{m}, func() error { return next.Handle(ctx, m) })
	})
}

func (r *recorder) batch(next handler.BatchHandler) handler.BatchHandler {
	return handler.BatchFunc(func(ctx context.Context, batch []*handler.Message) error {
		return r.observe(slices.Clone(batch), func() error { return next.HandleBatch(ctx, batch) })
	})
}

func (r *recorder) observe(batch []*handler.Message, run func() error) error {
	began, err := time.Now(), errPanicked
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		failures, named := errors.AsType[handler.Failures](err)
		for i, m := range batch {
			h := r.messages[m.Origin.Offset]
			call := Call{Attempt: m.Attempt, At: began.Sub(h.sent), Err: err}
			if named {
				call.Err = failures[i]
			}
			h.runs = append(h.runs, call)
		}
	}()
	err = run()
	return err
}

// results also counts the messages that have not ended, which it gives as [Halted].
func (r *recorder) results(histories []*history) (results []Result, pending int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, h := range histories {
		result := h.result()
		if results = append(results, result); result.Fate == Halted {
			pending++
		}
	}
	return results, pending
}

func (h *history) result() Result {
	result := Result{Runs: slices.Clone(h.runs), Record: h.record}
	last := Call{Err: handler.ErrSkipped}
	if len(h.runs) > 0 {
		last = h.runs[len(h.runs)-1]
	}
	result.Attempts = last.Attempt

	switch outcome := handler.OutcomeOf(last.Err); {
	case h.record != nil:
		result.Fate, result.Reason = DeadLettered, h.record.Reason
	case !h.done:
		result.Fate = Halted
	case last.Err == nil:
		result.Fate = Handled
	case outcome.Kind == handler.KindDiscard:
		result.Fate, result.Reason = Discarded, outcome.Reason
	case errors.Is(last.Err, handler.ErrSkipped):
		result.Fate = Duplicate
	default: // by the policy's Classify
		result.Fate = Discarded
	}
	return result
}
