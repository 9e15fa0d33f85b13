package worker

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/middleware"
	"github.com/settle/settle/transport"
)

// A pipeline holds the parts that each runner puts together.
type pipeline struct {
	inbox idempotency.Inbox // nil if idempotency is off
	rules middleware.Rules
	// tracer is for batches; tracing makes its own.
	tracer  *telemetry.Tracer
	tracing handler.Middleware
	timeout handler.Middleware
	// handler is the user's, in their middleware. For batches it makes a batch of one.
	handler handler.Handler
	batch   handler.BatchHandler
}

func newScheduler(w *Worker, r registration, inbox idempotency.Inbox) *scheduler {
	c, config := r.consumer, w.config
	destination := telemetry.Destination{System: w.transport.System(), Name: c.Source, Group: c.Group, Consumer: c.Name}
	s := &scheduler{
		Consumer: c,
		worker:   w,
		plan:     c.Plan(config),
		meter:    w.metrics().meter(destination),
		tenures:  map[*transport.Lease]*tenure{},
		keys:     map[string]*item{},
		pace:     newPace(c),
		health:   health{backlog: -1},
		pipeline: pipeline{
			inbox:  inbox,
			rules:  middleware.Rules{Policy: c.Retry, SkipConflicts: c.SkipConflicts},
			tracer: telemetry.NewTracer(config.TracerProvider, config.Propagator, destination),
			tracing: middleware.Tracing(middleware.TracingConfig{
				Provider: config.TracerProvider, Propagator: config.Propagator, System: destination.System, Source: c.source(), Consumer: c.Name,
			}),
			timeout: middleware.Timeout(c.Timeout),
			batch:   r.batch,
		},
	}
	if s.handler = batchOfOne(r.batch); r.batch == nil {
		s.handler = handler.Chain(r.single, slices.Concat(config.Middleware, c.Middleware)...)
	}
	s.log = s.plan.Logger
	s.clock.Store(1)
	s.runners.init(&s.mu, c.Concurrency, s.work)
	return s
}

// judged wraps h in the stages that decide what its result means.
func (p *pipeline) judged(h handler.Handler, rules middleware.Rules) handler.Handler {
	if p.inbox != nil {
		h = middleware.Idempotency(p.inbox)(h)
	}
	return handler.Chain(h, p.tracing, middleware.Retry(rules), middleware.LockRenewal())
}

// refusing returns a pipeline whose handler only returns refusal. A message that is
// done, or running elsewhere, is still found out.
func (p *pipeline) refusing(refusal error) handler.Handler {
	rules := p.rules
	rules.Policy.Classify = nil
	return p.judged(handler.Func(func(context.Context, *handler.Message) error { return refusal }), rules)
}

// A slot is one runner's pipeline, which notes how long the handler has been running.
type slot struct {
	scheduler *scheduler
	pipeline  handler.Handler
	// since is the scheduler's clock when the handler was entered, or 0 outside it.
	since atomic.Int64
	// first is the first item of the job, under the scheduler's lock.
	first *item
}

func (s *scheduler) newSlot() *slot {
	sl := &slot{scheduler: s}
	sl.pipeline = s.judged(sl.guarded(s.handler), s.rules)
	return sl
}

// guarded wraps h in the stages that contain it.
func (sl *slot) guarded(h handler.Handler) handler.Handler {
	s := sl.scheduler
	h = handler.Chain(h, s.timeout, middleware.Recover())
	return handler.Func(func(ctx context.Context, m *handler.Message) error {
		sl.since.Store(s.clock.Load())
		defer sl.since.Store(0)
		return h.Handle(ctx, m)
	})
}

// A scope is a context that ends as one does, and also has the values of another.
type scope struct {
	life, values context.Context
}

func (c *scope) Deadline() (time.Time, bool) { return c.life.Deadline() }
func (c *scope) Done() <-chan struct{}       { return c.life.Done() }
func (c *scope) Err() error                  { return c.life.Err() }

func (c *scope) Value(key any) any {
	if v := c.life.Value(key); v != nil {
		return v
	}
	return c.values.Value(key)
}

// A call is the context of one attempt, with all that the attempt needs in one allocation.
type call struct {
	scope
	message  handler.Message
	delivery *transport.Delivery
	key      idempotency.Key
}

func (c *call) Value(key any) any {
	switch key.(type) {
	case *handler.Message:
		return &c.message
	case *transport.Delivery:
		return c.delivery
	case *idempotency.Key:
		return &c.key
	}
	return c.scope.Value(key)
}

// attempt fills in the message and key of the item's next run.
func (s *scheduler) attempt(it *item, m *handler.Message, key *idempotency.Key) {
	*m = it.Message
	m.ID, m.Attempt = it.id, 1
	if it.Mark != nil {
		m.Attempt += it.Mark.Attempts
	}
	if it.trace != nil {
		m.Headers = slices.Concat(m.Headers, it.trace)
	}
	*key = idempotency.Key{Consumer: s.Name, Type: m.Type, ID: m.ID}
	if it.distinct {
		digest := idempotency.Digest(m.Body)
		key.Variant = string(digest[:])
	}
}
