package telemetry

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/redact"
)

// A Tracer makes the spans of one destination.
type Tracer struct {
	destination Destination
	tracer      trace.Tracer
	propagator  propagation.TextMapPropagator

	processName    string
	processOptions []trace.SpanStartOption

	// Until a global provider is installed, its spans do nothing but allocate. One
	// that is seen to be such is left alone for a moment.
	global  bool
	dormant atomic.Bool
}

const dormancy = 50 * time.Millisecond

// NewTracer uses the global provider if provider is nil, and W3C trace context and
// baggage if propagator is nil.
func NewTracer(provider trace.TracerProvider, propagator propagation.TextMapPropagator, d Destination) *Tracer {
	global := provider == nil
	if global {
		provider = otel.GetTracerProvider()
	}
	if propagator == nil {
		propagator = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})
	}
	return &Tracer{
		destination: d,
		global:      global,
		tracer:      provider.Tracer(Scope, trace.WithSchemaURL(semconv.SchemaURL)),
		propagator:  propagator,
		processName: "process " + d.Name,
		processOptions: []trace.SpanStartOption{
			trace.WithSpanKind(trace.SpanKindConsumer),
			trace.WithAttributes(d.Operation("process", "process", "")...),
		},
	}
}

// Process starts the span of one attempt, as a child of the producer's and linked
// to it. It reports whether the message carried a producer's context.
func (t *Tracer) Process(ctx context.Context, m *handler.Message) (_ context.Context, _ trace.Span, continued bool) {
	var producer trace.SpanContext
	if len(m.Headers) > 0 {
		if extracted := t.propagator.Extract(ctx, carrier{&m.Headers}); extracted != ctx {
			ctx, producer = extracted, trace.SpanContextFromContext(extracted)
		}
	}
	if t.dormant.Load() {
		if producer.IsValid() {
			return ctx, trace.SpanFromContext(ctx), true
		}
		return ctx, trace.SpanFromContext(context.Background()), false
	}

	ctx, span := t.tracer.Start(ctx, t.processName, t.processOptions...)
	if span.IsRecording() {
		span.SetAttributes(t.destination.message(m)...)
		span.AddLink(trace.Link{SpanContext: producer})
	} else if t.global && span.SpanContext().Equal(producer) && !t.dormant.Swap(true) {
		time.AfterFunc(dormancy, func() { t.dormant.Store(false) })
	}
	return ctx, span, producer.IsValid()
}

// ProcessBatch starts one span with a link to each message's producer.
func (t *Tracer) ProcessBatch(ctx context.Context, batch []*handler.Message) (context.Context, trace.Span) {
	ctx, span := t.tracer.Start(ctx, t.processName, t.processOptions...)
	if span.IsRecording() {
		span.SetAttributes(semconv.MessagingBatchMessageCount(len(batch)))
		for _, m := range batch {
			if producer := t.Producer(m); producer.IsValid() {
				span.AddLink(trace.Link{SpanContext: producer, Attributes: t.destination.message(m)})
			}
		}
	}
	return ctx, span
}

// Producer returns the span context that m carries, which is invalid if there is none.
func (t *Tracer) Producer(m *handler.Message) trace.SpanContext {
	return trace.SpanContextFromContext(t.propagator.Extract(context.Background(), carrier{&m.Headers}))
}

// Send starts the span of a publish, and returns messages that carry its context.
// One that already carries a context keeps it.
func (t *Tracer) Send(ctx context.Context, messages []handler.Outgoing) (context.Context, trace.Span, []handler.Outgoing) {
	ctx, span := t.tracer.Start(ctx, "send "+t.destination.Name,
		trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(t.destination.Operation("send", "send", "")...))
	if len(messages) > 1 {
		span.SetAttributes(semconv.MessagingBatchMessageCount(len(messages)))
	}
	own := t.Headers(ctx)
	if len(own) == 0 {
		return ctx, span, messages
	}
	messages = slices.Clone(messages)
	for i := range messages {
		headers := &messages[i].Headers
		if t.Producer(&handler.Message{Headers: *headers}).IsValid() {
			continue
		}
		for _, h := range own {
			*headers = headers.With(h.Key, h.Value)
		}
	}
	return ctx, span, messages
}

// Headers returns those that carry the span and baggage of ctx.
func (t *Tracer) Headers(ctx context.Context) (h handler.Headers) {
	t.propagator.Inject(ctx, carrier{&h})
	return h
}

// Fail marks a span as failed. The errorType must have few distinct values.
func Fail(span trace.Span, errorType string, err error) {
	if span.IsRecording() {
		span.SetAttributes(semconv.ErrorTypeKey.String(cmp.Or(errorType, "_OTHER")))
		span.SetStatus(codes.Error, redact.Error(err, 1024))
	}
}

type carrier struct{ headers *handler.Headers }

// Get also finds traceparent under the name that Azure's clients give it.
func (c carrier) Get(key string) string {
	value := c.headers.Text(key)
	if value == "" && key == "traceparent" {
		return c.headers.Text("Diagnostic-Id")
	}
	return value
}

func (c carrier) Set(key, value string) { *c.headers = c.headers.With(key, value) }

func (c carrier) Keys() []string {
	keys := make([]string, len(*c.headers))
	for i, h := range *c.headers {
		keys[i] = h.Key
	}
	return keys
}
