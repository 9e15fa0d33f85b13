package middleware

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/transport"
)

// TracingConfig says where spans go and what they describe.
type TracingConfig struct {
	// Provider is the global one if nil.
	Provider trace.TracerProvider
	// Propagator is W3C trace context and baggage if nil.
	Propagator propagation.TextMapPropagator

	System   string
	Source   transport.Source
	Consumer string
}

// Tracing makes a span for each attempt, as a child of the producer's span and
// linked to it, and puts the trace into the [Verdict].
func Tracing(config TracingConfig) handler.Middleware {
	tracer := telemetry.NewTracer(config.Provider, config.Propagator,
		telemetry.Destination{System: config.System, Name: config.Source.Name, Group: config.Source.Group, Consumer: config.Consumer})
	return func(next handler.Handler) handler.Handler {
		return handler.Func(func(ctx context.Context, m *handler.Message) error {
			ctx, span, continued := tracer.Process(ctx, m)
			defer span.End()
			err := next.Handle(ctx, m)

			decision := Success
			if v, ok := errors.AsType[*Verdict](err); ok {
				decision, v.TraceID = v.Decision, span.SpanContext().TraceID()
				if !continued && v.TraceID.IsValid() {
					v.Trace = tracer.Headers(trace.ContextWithSpan(context.Background(), span))
				}
				if errorType := v.ErrorType(); errorType != "" {
					telemetry.Fail(span, errorType, err)
				}
			} else if err != nil {
				telemetry.Fail(span, "", err)
				return err
			}
			if span.IsRecording() {
				span.SetAttributes(telemetry.OutcomeKey.String(decision.String()))
			}
			return err
		})
	}
}
