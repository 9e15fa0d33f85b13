package worker

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/telemetry"
)

// Publish implements [handler.Publisher] on the worker's transport, and adds the trace
// context of ctx to each message. It works whether or not the worker is running. A
// publish is not part of a handler's transaction, so give each message an id.
func (w *Worker) Publish(ctx context.Context, destination string, messages ...handler.Outgoing) error {
	d := telemetry.Destination{System: w.transport.System(), Name: destination}
	ctx, span, messages := telemetry.NewTracer(w.config.TracerProvider, w.config.Propagator, d).Send(ctx, messages)
	defer span.End()
	start := time.Now()
	err := w.transport.Publish(ctx, destination, messages...)
	if err != nil {
		telemetry.Fail(span, brokerErrorType(err), err)
	}
	if m := w.metrics(); m.sent.Enabled(ctx) || m.operation.Enabled(ctx) {
		attrs := metric.WithAttributes(d.Operation("send", "send", brokerErrorType(err))...)
		m.sent.Add(ctx, int64(len(messages)), attrs)
		m.operation.Record(ctx, time.Since(start).Seconds(), attrs)
	}
	return err
}
