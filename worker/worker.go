// Package worker runs handlers on a broker's messages.
//
// A [Worker] has one transport and any number of consumers. For each it takes in
// a bounded window of messages, runs them concurrently and in order by key,
// retries and dead-letters those that fail, and replaces a broken link. Package
// config builds one from the environment; [New] links only the broker given to it.
package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

// ErrShutdown is the cause with which a handler's context ends when the grace
// period runs out. [Worker.Run] then returns an error that wraps it.
var ErrShutdown = errors.New("the worker stopped before the handler finished")

// A Worker runs consumers. Its methods are safe for concurrent use.
type Worker struct {
	transport transport.Transport
	config    Config
	// id tells this worker's marks from those of a process that died.
	id         uint32
	quarantine quarantine
	metrics    func() *metrics

	mu         sync.Mutex
	registered []registration
	sealed     bool

	prepare func() ([]*scheduler, error)
	// running holds the schedulers from the moment that Run has them.
	running atomic.Pointer[[]*scheduler]
	ran     atomic.Bool
	ended   atomic.Bool
	started chan struct{}
	close   func() error
}

// A registration has either kind of handler.
type registration struct {
	consumer Consumer
	single   handler.Handler
	batch    handler.BatchHandler
}

// New returns a worker on t. The caller closes t, and any store, after [Worker.Run] returns.
func New(t transport.Transport, config Config) *Worker {
	w := &Worker{transport: t, config: config.withDefaults(), id: rand.Uint32(), started: make(chan struct{})}
	w.quarantine = quarantine{worker: w, turn: make(chan struct{}, 1), quieter: make(chan struct{}, 1)}
	w.metrics = sync.OnceValue(func() *metrics { return newMetrics(w.config.MeterProvider) })
	w.prepare = sync.OnceValues(w.newSchedulers)
	w.close = sync.OnceValue(func() error {
		if w.config.Closer == nil {
			return nil
		}
		return w.config.Closer.Close()
	})
	return w
}

// Handle adds a consumer. [Worker.Run] reports a mistake in its settings. Handle
// panics if the worker's consumers are already in use.
func (w *Worker) Handle(c Consumer, h handler.Handler) {
	w.register(registration{consumer: c, single: h})
}

// HandleBatch is [Worker.Handle] for a handler that takes many messages at once,
// as c.Batch says. A batch has one transaction and one span.
func (w *Worker) HandleBatch(c Consumer, h handler.BatchHandler) {
	c.Batch = c.Batch.withDefaults()
	w.register(registration{consumer: c, batch: h})
}

func (w *Worker) register(r registration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.sealed {
		panic("worker: add every consumer before using the worker")
	}
	r.consumer.Name = cmp.Or(r.consumer.Name, r.consumer.source().String())
	w.registered = append(w.registered, r)
}

func (w *Worker) newSchedulers() ([]*scheduler, error) {
	w.mu.Lock()
	w.sealed = true
	w.mu.Unlock()
	switch {
	case w.transport == nil:
		return nil, errors.New("worker: the transport is nil")
	case len(w.registered) == 0:
		return nil, errors.New("worker: there is no consumer; call Handle or HandleBatch first")
	case w.config.Grace < 0:
		return nil, fmt.Errorf("worker: Config.Grace is %v; use 0 for the default or a positive duration", w.config.Grace)
	}

	consumers := make([]Consumer, len(w.registered))
	for i, r := range w.registered {
		consumers[i] = r.consumer
	}
	if w.config.Configure != nil {
		if err := w.config.Configure(consumers); err != nil {
			return nil, err
		}
	}

	var schedulers []*scheduler
	var errs []error
	for i, r := range w.registered {
		r.consumer = consumers[i].withDefaults()
		s, err := w.newScheduler(r, schedulers)
		if errs = append(errs, err); err == nil {
			schedulers = append(schedulers, s)
		}
	}
	return schedulers, errors.Join(errs...)
}

func (w *Worker) newScheduler(r registration, others []*scheduler) (*scheduler, error) {
	c := r.consumer
	if err := c.Validate(); err != nil {
		return nil, err
	}
	var inbox idempotency.Inbox
	var err error
	switch {
	case r.single == nil && r.batch == nil:
		err = errors.New("the handler is nil")
	case c.batched() != (r.batch != nil):
		err = errors.New("Batch goes with HandleBatch, and only with it")
	case c.batched() && len(c.Middleware) > 0:
		err = errors.New("a batch handler takes no Middleware; wrap the handler instead")
	case slices.ContainsFunc(others, func(s *scheduler) bool { return s.source() == c.source() }):
		err = errors.New("another consumer has the same Source and Group, so each would get only some of the messages; give each its own Group, or use a handler.Router")
	case slices.ContainsFunc(others, func(s *scheduler) bool { return s.Name == c.Name }):
		err = errors.New("another consumer has the same Name")
	case c.Idempotency != idempotency.Off:
		inbox, err = w.config.Store.Inbox(c.Idempotency)
	}
	if err != nil {
		return nil, fmt.Errorf("consumer %q: %w", c.Name, err)
	}
	if patient, ok := inbox.(idempotency.Patient); ok {
		patient.Outlast(c.Timeout)
	}
	return newScheduler(w, r, inbox), nil
}

// Run consumes until ctx ends, and then drains: it stops intake, lets running
// handlers finish, settles them, and gives the rest back to the broker. It returns
// nil after a clean drain. Handlers see the values of ctx, but not its end.
//
// If any consumer cannot start, none does. After that, Run outlasts every failure
// of the broker, and [Worker.Ready] says what is wrong. It can be called once.
func (w *Worker) Run(ctx context.Context) (err error) {
	if w.ran.Swap(true) {
		return errors.New("worker: Run was called before; make a new worker")
	}
	defer func() {
		w.ended.Store(true)
		err = errors.Join(err, w.closeAfter(err))
	}()
	schedulers, err := w.prepare()
	if err != nil {
		return err
	}
	w.running.Store(&schedulers)

	values := handlerValues(ctx)
	links, err := openAll(ctx, schedulers)
	if err != nil || links == nil {
		return err
	}
	w.announce(schedulers)
	defer w.metrics().observe(schedulers)()

	var consumers, helpers sync.WaitGroup
	errs := make([]error, len(schedulers))
	for i, s := range schedulers {
		s.start(values, links[i])
		consumers.Go(func() { errs[i] = s.consume(ctx, links[i]) })
	}
	close(w.started)

	watching, stop := context.WithCancel(values)
	helpers.Go(func() { monitor(watching, schedulers) })
	helpers.Go(func() { w.watchDeadLetters(ctx, schedulers) })
	consumers.Wait()
	stop()
	helpers.Wait()
	return errors.Join(errs...)
}

// handlerValues keeps the values of ctx but for its span, which would make one
// trace of every message that has none of its own.
func handlerValues(ctx context.Context) context.Context {
	if trace.SpanContextFromContext(ctx).IsValid() {
		ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{})
	}
	return context.WithoutCancel(ctx)
}

// openAll returns a link for every scheduler or for none. Being stopped is no error.
func openAll(ctx context.Context, schedulers []*scheduler) ([]*link, error) {
	links, errs := make([]*link, len(schedulers)), make([]error, len(schedulers))
	var wg sync.WaitGroup
	for i, s := range schedulers {
		wg.Go(func() {
			if links[i], errs[i] = s.open(ctx); errs[i] != nil {
				errs[i] = fmt.Errorf("consumer %q: %w", s.Name, errs[i])
			}
		})
	}
	wg.Wait()
	err := errors.Join(errs...)
	if err == nil {
		return links, nil
	}
	for _, l := range links {
		if l != nil {
			wg.Go(func() { l.close(transport.ErrLeaseLost) })
		}
	}
	wg.Wait()
	if ctx.Err() != nil {
		return nil, nil
	}
	return nil, err
}

func (w *Worker) announce(schedulers []*scheduler) {
	_, volatile := w.config.Store.(*idempotency.Memory)
	if volatile && slices.ContainsFunc(schedulers, func(s *scheduler) bool { return s.inbox != nil }) {
		w.config.Logger.Warn("duplicates are detected in memory only, so not across processes or restarts; configure a store for that")
	}
}

// monitor tells every scheduler that a second has passed.
func monitor(ctx context.Context, schedulers []*scheduler) {
	every(ctx, time.Second, func() {
		for _, s := range schedulers {
			s.tick()
		}
	})
}

func every(ctx context.Context, period time.Duration, f func()) {
	for timing.Sleep(ctx, period) {
		f()
	}
}

// Started is closed once [Worker.Run] has opened every consumer, so that the
// entities that it provisions exist. It stays open if Run fails to start.
func (w *Worker) Started() <-chan struct{} { return w.started }

// Close closes [Config.Closer], as [Worker.Run] does when it returns. Only a worker
// that is never run needs it.
func (w *Worker) Close() error { return w.close() }

// closeAfter does not wait long after a drain that failed, since a store's pool waits for
// the connection of a handler that may never return.
func (w *Worker) closeAfter(runErr error) error {
	if !errors.Is(runErr, ErrShutdown) {
		return w.Close()
	}
	closed := make(chan error, 1)
	go func() { closed <- w.Close() }()
	select {
	case err := <-closed:
		return err
	case <-time.After(time.Second):
		return nil
	}
}

func (w *Worker) find(name string) (*scheduler, error) {
	schedulers, err := w.prepare()
	if err != nil {
		return nil, err
	}
	names := make([]string, len(schedulers))
	for i, s := range schedulers {
		if names[i] = s.Name; s.Name == name {
			return s, nil
		}
	}
	return nil, fmt.Errorf("worker: no consumer is named %q; there are %q", name, names)
}
