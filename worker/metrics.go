package worker

import (
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/middleware"
	"github.com/settle/settle/transport"
)

// counts are kept under the scheduler's lock, and read only when metrics are collected.
type counts struct {
	outcomes           [middleware.Interrupted + 1]int64
	lost, unauthorized int64
	deadLetters        map[string]int64 // by reason
}

// maxReasons bounds the values of the reason label, which handlers choose.
const maxReasons = 32

func (c *counts) deadLettered(reason string) {
	if c.deadLetters == nil {
		c.deadLetters = map[string]int64{}
	}
	if _, known := c.deadLetters[reason]; !known && len(c.deadLetters) >= maxReasons {
		reason = "_OTHER"
	}
	c.deadLetters[reason]++
}

// metrics holds a worker's instruments. docs/observability.md lists them.
type metrics struct {
	provider metric.Meter

	process, operation, latency metric.Float64Histogram
	attempts                    metric.Int64Histogram
	sent                        metric.Int64Counter

	consumed, outcomes, deadLetters, lost, unauthorized metric.Int64ObservableCounter
	held, inFlight, waiting, backlog, state, depth, age metric.Int64ObservableGauge
}

func newMetrics(provider metric.MeterProvider) *metrics {
	m := &metrics{provider: provider.Meter(telemetry.Scope)}
	var errs []error
	seconds := func(name, description string, bounds ...float64) metric.Float64Histogram {
		h, err := m.provider.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description), metric.WithExplicitBucketBoundaries(bounds...))
		errs = append(errs, err)
		return h
	}
	counter := func(name, unit, description string) metric.Int64ObservableCounter {
		c, err := m.provider.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return c
	}
	gauge := func(name, unit, description string) metric.Int64ObservableGauge {
		g, err := m.provider.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return g
	}
	const messages = "{message}"
	durations := []float64{0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300}

	m.process = seconds("messaging.process.duration", "Duration of a run of a message or batch.", durations...)
	m.operation = seconds("messaging.client.operation.duration", "Duration of a publish or of a call that settles messages.", durations...)
	m.latency = seconds("settle.delivery.latency", "Time from a message's first arrival on the broker to its first run.", append(durations, 900, 3600, 21600, 86400)...)
	m.consumed = counter("messaging.client.consumed.messages", messages, "Messages delivered to the worker.")
	m.outcomes = counter("settle.outcomes", messages, "Runs of a message, by outcome.")
	m.deadLetters = counter("settle.dead_letters", messages, "Dead letters that the broker confirmed, by reason.")
	m.lost = counter("settle.lock.losses", messages, "Messages whose lock was lost before they were settled.")
	m.unauthorized = counter("settle.authorization.errors", "{error}", "Operations that the broker refused for want of a right.")
	m.held = gauge("settle.held", messages, "Messages in the window.")
	m.inFlight = gauge("settle.in_flight", messages, "Messages in handlers.")
	m.waiting = gauge("settle.waiting", messages, "Messages that wait in the process for a later time.")
	m.backlog = gauge("settle.backlog", messages, "Messages that wait on the broker.")
	m.state = gauge("settle.consumer.state", "{state}", "1 for the state that the consumer is in, and 0 for the others.")
	m.depth = gauge("settle.dlq.depth", messages, "Letters in the dead-letter queue.")
	m.age = gauge("settle.dlq.oldest_age", "s", "Age of the oldest dead letter.")

	var attemptsErr, sentErr error
	m.attempts, attemptsErr = m.provider.Int64Histogram("settle.attempts", metric.WithUnit("{attempt}"),
		metric.WithDescription("Attempts that a message took to succeed or be dead-lettered."), metric.WithExplicitBucketBoundaries(1, 2, 3, 4, 6, 8, 12, 20))
	m.sent, sentErr = m.provider.Int64Counter("messaging.client.sent.messages", metric.WithUnit(messages),
		metric.WithDescription("Messages that the worker tried to publish."))
	if err := errors.Join(append(errs, attemptsErr, sentErr)...); err != nil {
		otel.Handle(err)
	}
	return m
}

// observe reports on the schedulers until the returned function is called.
func (m *metrics) observe(schedulers []*scheduler) (stop func()) {
	registration, err := m.provider.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for _, s := range schedulers {
			s.meter.observe(o, s)
		}
		return nil
	}, m.consumed, m.outcomes, m.deadLetters, m.lost, m.unauthorized, m.held, m.inFlight, m.waiting, m.backlog, m.state, m.depth, m.age)
	if err != nil {
		otel.Handle(err)
		return func() {}
	}
	return func() { _ = registration.Unregister() }
}

// A meter records for one destination.
type meter struct {
	*metrics
	destination telemetry.Destination
	// on is whether anything collects metrics. It is looked up once a second.
	on    atomic.Bool
	plain []metric.RecordOption
	// sets has the options of each operation that was seen, and stats the last known of the DLQ.
	sets  sync.Map
	stats atomic.Pointer[deadletter.Stats]
}

type operation struct{ kind, name, errorType string }

func (m *metrics) meter(d telemetry.Destination) *meter {
	me := &meter{metrics: m, destination: d, plain: []metric.RecordOption{metric.WithAttributes(d.Attributes()...)}}
	me.refresh()
	return me
}

func (m *meter) refresh() {
	ctx := context.Background()
	m.on.Store(m.process.Enabled(ctx) || m.operation.Enabled(ctx) || m.latency.Enabled(ctx) || m.attempts.Enabled(ctx))
}

func (m *meter) options(op operation) []metric.RecordOption {
	options, ok := m.sets.Load(op)
	if !ok {
		options, _ = m.sets.LoadOrStore(op, []metric.RecordOption{metric.WithAttributes(m.destination.Operation(op.kind, op.name, op.errorType)...)})
	}
	return options.([]metric.RecordOption)
}

// start returns the time, or the zero time if nothing would record it.
func (m *meter) start() time.Time {
	if !m.on.Load() {
		return time.Time{}
	}
	return time.Now()
}

func (m *meter) processed(start time.Time, j *job) {
	if start.IsZero() {
		return
	}
	ctx, op := context.Background(), operation{kind: "process", name: "process"}
	for i, it := range j.items {
		v, spent := j.verdicts[i], it.mark().Attempts
		if v != nil && v.ErrorType() != "" {
			op.errorType = v.Decision.String()
		}
		if v == nil || v.Decision == middleware.DeadLetter {
			m.attempts.Record(ctx, int64(spent+1), m.plain...)
		}
		if enqueued := it.Message.EnqueuedAt; it.Mark == nil && !it.ran && it.Message.Redrives == 0 && !enqueued.IsZero() {
			m.latency.Record(ctx, max(start.Sub(enqueued), 0).Seconds(), m.plain...)
		}
	}
	m.process.Record(ctx, time.Since(start).Seconds(), m.options(op)...)
}

func (m *meter) settled(start time.Time, settlements []transport.Settlement) {
	if start.IsZero() {
		return
	}
	op := operation{kind: "settle", name: [...]string{"complete", "retry", "dead_letter", "release", "mark"}[settlements[0].Action]}
	for i := range settlements {
		if err := settlements[i].Err; err != nil {
			op.errorType = brokerErrorType(err)
		}
	}
	m.operation.Record(context.Background(), time.Since(start).Seconds(), m.options(op)...)
}

func brokerErrorType(err error) string {
	switch {
	case err == nil:
		return ""
	case errors.Is(err, transport.ErrLeaseLost):
		return "lock_lost"
	case errors.Is(err, transport.ErrUnauthorized):
		return "unauthorized"
	case errors.Is(err, transport.ErrNotFound):
		return "not_found"
	}
	return "_OTHER"
}

func (m *meter) observe(o metric.Observer, s *scheduler) {
	status := s.status()
	s.mu.Lock()
	c, arrivals := s.counts, s.arrivals
	c.deadLetters = maps.Clone(c.deadLetters)
	s.mu.Unlock()
	observe := func(instrument metric.Int64Observable, n int64, extra ...attribute.KeyValue) {
		o.ObserveInt64(instrument, n, metric.WithAttributes(m.destination.Attributes(extra...)...))
	}

	o.ObserveInt64(m.consumed, int64(arrivals), metric.WithAttributes(m.destination.Operation("receive", "receive", "")...))
	for decision, n := range c.outcomes {
		observe(m.outcomes, n, telemetry.OutcomeKey.String(middleware.Decision(decision).String()))
	}
	for reason, n := range c.deadLetters {
		observe(m.deadLetters, n, telemetry.ReasonKey.String(reason))
	}
	observe(m.lost, c.lost)
	observe(m.unauthorized, c.unauthorized)
	observe(m.held, int64(status.Held))
	observe(m.inFlight, int64(status.InFlight))
	observe(m.waiting, int64(status.Waiting))
	if status.Backlog >= 0 {
		observe(m.backlog, status.Backlog)
	}
	for _, state := range states() {
		var in int64
		if state == status.State {
			in = 1
		}
		observe(m.state, in, telemetry.StateKey.String(string(state)))
	}
	if stats := m.stats.Load(); stats != nil {
		observe(m.depth, stats.Depth)
		if !stats.Oldest.IsZero() {
			observe(m.age, int64(max(time.Since(stats.Oldest), 0).Seconds()))
		} else if stats.Depth == 0 {
			observe(m.age, 0)
		}
	}
}

const deadLetterPollInterval = time.Minute

// watchDeadLetters keeps the figures of each dead-letter queue fresh while metrics are collected.
func (w *Worker) watchDeadLetters(ctx context.Context, schedulers []*scheduler) {
	poll := func() {
		for _, s := range schedulers {
			if s.meter.on.Load() && ctx.Err() == nil {
				stats, err := s.deadLetterStats(ctx)
				if s.meter.stats.Store(stats); err != nil {
					s.log.Debug("the dead-letter queue cannot be measured", "error", err)
				}
			}
		}
	}
	poll()
	every(ctx, deadLetterPollInterval, poll)
}

func (s *scheduler) deadLetterStats(ctx context.Context) (*deadletter.Stats, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	queue, err := s.worker.transport.DeadLetters(ctx, s.source())
	if err != nil {
		return nil, err
	}
	defer queue.Close()
	stats, err := queue.Stats(ctx)
	if err != nil {
		return nil, err
	}
	return &stats, nil
}
