// Package memory is a broker that lives in the process, for tests and first steps.
//
// It behaves as a real one does: locks expire unless renewed, a key belongs to one
// receiver at a time, retries come back as copies, and dead letters keep their
// headers. It starts no goroutines, and works inside a [testing/synctest] bubble if
// it is made there. Nothing in it outlives the process.
package memory

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

// NoExpiry is a [Config.LockDuration] that makes locks last as long as their link
// and share its one lease, as on RabbitMQ.
const NoExpiry time.Duration = -1

// Config sets up a broker. The zero value is ready to use.
type Config struct {
	// LockDuration is how long a message or key stays locked without renewal.
	// Zero means a minute.
	LockDuration time.Duration
}

// A Transport is both the broker and its client. Several workers may share one.
//
// Sources are created when first used. What is published to a name before it has
// any source is kept for those that come.
type Transport struct {
	lockDuration time.Duration

	mu     sync.Mutex // guards the whole broker
	topics map[string]*topic
	links  map[*receiver]struct{}
	faults Faults
	healed signal // raised when faults change
	closed bool
}

type topic struct {
	queues map[string]*queue // by group; "" is the work queue
	early  []*entry
}

var errClosed = errors.New("memory: the transport is closed")

// New returns an empty broker.
func New(config Config) *Transport {
	return &Transport{
		lockDuration: cmp.Or(config.LockDuration, time.Minute),
		topics:       map[string]*topic{},
		links:        map[*receiver]struct{}{},
	}
}

// System returns "memory".
func (*Transport) System() string { return "memory" }

// Declare creates sources, so that a group gets what is published before its worker starts.
func (t *Transport) Declare(sources ...transport.Source) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range sources {
		t.queue(s)
	}
}

// Open implements [transport.Transport].
func (t *Transport) Open(ctx context.Context, source transport.Source, plan transport.Plan) (transport.Receiver, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.reach(ctx); err != nil {
		return nil, err
	}
	r := &receiver{broker: t, queue: t.queue(source), ordered: plan.Ordered, link: transport.NewLease()}
	t.links[r] = struct{}{}
	return r, nil
}

// DeadLetters implements [transport.Transport].
func (t *Transport) DeadLetters(ctx context.Context, source transport.Source) (deadletter.Queue, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.reach(ctx); err != nil {
		return nil, err
	}
	return &deadLetters{broker: t, queue: t.queue(source)}, nil
}

// Publish gives a copy of each message to the destination's work queue and to each of its groups.
func (t *Transport) Publish(ctx context.Context, destination string, messages ...handler.Outgoing) error {
	messages, err := transport.Prepare(destination, messages, false)
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.reach(ctx); err != nil {
		return err
	}
	now, to := time.Now(), t.topic(destination)
	for _, o := range messages {
		e := entry{due: now.Add(o.Delay), message: detach(handler.Message{
			ID: o.ID, Type: o.Type, Key: o.Key, CorrelationID: o.CorrelationID, ContentType: o.ContentType,
			Body: o.Body, Headers: o.Headers, EnqueuedAt: now,
		})}
		if len(to.queues) == 0 {
			to.early = append(to.early, new(e))
		}
		for _, q := range to.queues {
			q.add(new(e), now)
		}
	}
	return nil
}

// Peek implements [transport.Peeker]. Delayed messages and retry copies come last.
func (t *Transport) Peek(ctx context.Context, source transport.Source) iter.Seq2[*handler.Message, error] {
	return func(yield func(*handler.Message, error) bool) {
		var waiting []*entry
		t.mu.Lock()
		err := t.reach(ctx)
		if err == nil {
			waiting = t.queue(source).snapshot()
		}
		t.mu.Unlock()
		if err != nil {
			yield(nil, err)
		}
		for _, e := range waiting {
			m := detach(e.message)
			state, _ := stamp.Read(m.Headers)
			stamp.Restore(&m)
			m.Attempt, m.Headers = state.Attempts+1, stamp.Strip(m.Headers)
			if !yield(&m, nil) {
				return
			}
		}
	}
}

// Close breaks every link. All later calls fail.
func (t *Transport) Close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	t.cutAll(errClosed)
	return nil
}

// reach returns the error that a call to the broker would meet.
func (t *Transport) reach(ctx context.Context) error {
	switch {
	case t.closed:
		return errClosed
	case t.faults.Down:
		return errDown
	}
	return ctx.Err()
}

func (t *Transport) topic(name string) *topic {
	if t.topics[name] == nil {
		t.topics[name] = &topic{queues: map[string]*queue{}}
	}
	return t.topics[name]
}

func (t *Transport) queue(source transport.Source) *queue {
	from := t.topic(source.Name)
	if q := from.queues[source.Group]; q != nil {
		return q
	}
	q, now := newQueue(source), time.Now()
	from.queues[source.Group] = q
	for _, e := range from.early {
		q.add(new(*e), now)
	}
	if source.Group == "" {
		from.early = nil
	}
	return q
}

// detach returns a copy of m that shares no memory with it, as the wire would.
func detach(m handler.Message) handler.Message {
	m.Body, m.Headers = slices.Clone(m.Body), slices.Clone(m.Headers)
	for i, h := range m.Headers {
		m.Headers[i].Value = detachValue(h.Value)
	}
	return m
}

func detachValue(value any) any {
	switch v := value.(type) {
	case []byte:
		return slices.Clone(v)
	case []any:
		list := slices.Clone(v)
		for i, e := range v {
			list[i] = detachValue(e)
		}
		return list
	case map[string]any:
		table := make(map[string]any, len(v))
		for k, e := range v {
			table[k] = detachValue(e)
		}
		return table
	}
	return value
}
