package worker_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

const (
	traceID     = "0af7651916cd43dd8448eb211c80319c"
	traceparent = "00-" + traceID + "-b7ad6b7169203331-01"
)

func (r *rig) traced() *tracetest.SpanRecorder {
	spans := tracetest.NewSpanRecorder()
	r.config.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	return spans
}

func encoded(attrs ...attribute.KeyValue) string {
	set := attribute.NewSet(attrs...)
	return set.Encoded(attribute.DefaultEncoder())
}

func TestAttemptsAndTheDeadLetterShareOneTrace(t *testing.T) {
	for _, header := range []string{"traceparent", "Diagnostic-Id", "none"} {
		for _, mode := range []retry.Mode{retry.InPlace, retry.Broker} {
			inRig(t, func(r *rig) {
				spans := r.traced()
				r.publish(handler.Outgoing{ID: "a", Headers: handler.Headers{{Key: header, Value: traceparent}}})
				r.start(worker.Consumer{Retry: retry.Policy{MaxAttempts: 3, Mode: mode}}, fail)
				pass(time.Minute)
				id := r.letters()[0].Record.TraceID
				if len(spans.Ended()) != 3 || (id == traceID) == (header == "none") {
					r.Fatalf("%s, %v: %d spans, and the letter has trace %q", header, mode, len(spans.Ended()), id)
				}
				for _, span := range spans.Ended() {
					if span.SpanContext().TraceID().String() != id || span.Status().Code != codes.Error {
						r.Errorf("%s, %v: a span is in trace %v with status %v", header, mode, span.SpanContext().TraceID(), span.Status())
					}
				}
			})
		}
	}
}

func TestSpanNamesAndAttributes(t *testing.T) {
	inRig(t, func(r *rig) {
		spans := r.traced()
		p := r.start(worker.Consumer{Group: "billing"}, succeed)
		if err := p.Publish(r.Context(), source, handler.Outgoing{ID: "a", Type: "Placed", Key: "secret", Body: []byte("secret")}); err != nil {
			r.Fatal(err)
		}
		pass(time.Second)
		send, process := spans.Started()[0], spans.Started()[1]
		want(r, "spans", []string{send.Name(), process.Name(), encoded(process.Attributes()...)}, "send orders", "process orders",
			"messaging.consumer.group.name=billing,messaging.destination.name=orders,messaging.message.id=a,messaging.operation.name=process,"+
				"messaging.operation.type=process,messaging.system.name=memory,settle.attempt=1,settle.consumer=orders.billing,settle.message.type=Placed,settle.outcome=success")
		if id := send.SpanContext().SpanID(); process.Parent().SpanID() != id || process.Links()[0].SpanContext.SpanID() != id {
			r.Error("the process span is not the child of the send span, and linked to it")
		}
	})
}

func TestBatchHasOneSpanLinkedToEachProducer(t *testing.T) {
	inRig(t, func(r *rig) {
		spans := r.traced()
		r.publish(slices.Repeat([]handler.Outgoing{{Headers: handler.Headers{{Key: "traceparent", Value: traceparent}}}}, 5)...)
		r.startBatch(worker.Consumer{}, func(context.Context, []*handler.Message) error { return nil })
		pass(time.Second)
		if ended := spans.Ended(); len(ended) != 1 || len(ended[0].Links()) != 5 {
			r.Errorf("got %d spans, want one with 5 links", len(ended))
		}
	})
}

// collect sums each metric's points, by name and by the values of Settle's own labels.
func collect(r *rig, reader sdkmetric.Reader) map[string]int64 {
	var data metricdata.ResourceMetrics
	if err := reader.Collect(r.Context(), &data); err != nil {
		r.Fatal(err)
	}
	sums := map[string]int64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		add := func(attrs attribute.Set, n int64) {
			name := []string{m.Name}
			for _, key := range []attribute.Key{"settle.outcome", "settle.reason", "settle.state"} {
				if value, ok := attrs.Value(key); ok {
					name = append(name, value.AsString())
				}
			}
			sums[strings.Join(name, " ")] += n
		}
		var points []metricdata.DataPoint[int64]
		switch d := m.Data.(type) {
		case metricdata.Sum[int64]:
			points = d.DataPoints
		case metricdata.Gauge[int64]:
			points = d.DataPoints
		case metricdata.Histogram[int64]:
			add(d.DataPoints[0].Attributes, d.DataPoints[0].Sum)
		case metricdata.Histogram[float64]:
			for _, p := range d.DataPoints {
				add(p.Attributes, int64(p.Count))
			}
		}
		for _, p := range points {
			add(p.Attributes, p.Value)
		}
	}
	return sums
}

func TestMetricsCountWhatHappenedWithBoundedLabels(t *testing.T) {
	inRig(t, func(r *rig) {
		reader := sdkmetric.NewManualReader()
		r.config.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
		r.send(append(numbered("bad%d", 100), "ok/k", "ok/k", "flaky")...)
		r.start(worker.Consumer{}, func(ctx context.Context, m *handler.Message) error {
			if strings.HasPrefix(m.ID, "bad") {
				return handler.Permanent(fmt.Sprint("Reason ", m.ID), nil)
			}
			return failing("flaky", 1, errFailed)(ctx, m)
		})
		pass(2 * time.Minute)
		got := collect(r, reader)
		for name, n := range map[string]int64{
			"messaging.client.consumed.messages": 103, "messaging.process.duration": 104, "settle.delivery.latency": 103, "settle.attempts": 103,
			"settle.outcomes success": 2, "settle.outcomes duplicate": 1, "settle.outcomes retry": 1, "settle.outcomes dead_letter": 100,
			"settle.dead_letters _OTHER": 68, "settle.dlq.depth": 100, "settle.dlq.oldest_age": 120,
			"settle.consumer.state running": 1, "settle.consumer.state breaker_open": 0, "settle.in_flight": 0, "settle.backlog": 0, "settle.lock.losses": 0,
		} {
			if value, ok := got[name]; !ok || value != n {
				r.Errorf("%s is %d (present: %v), want %d", name, value, ok, n)
			}
		}
	})
}

type (
	agelessBroker  struct{ transport.Transport }
	agelessLetters struct{ deadletter.Queue }
)

func (b agelessBroker) DeadLetters(ctx context.Context, source transport.Source) (deadletter.Queue, error) {
	queue, err := b.Transport.DeadLetters(ctx, source)
	return agelessLetters{queue}, err
}

func (agelessLetters) Stats(context.Context) (deadletter.Stats, error) {
	return deadletter.Stats{Depth: 7}, nil
}

func TestAnUnknownAgeOfDeadLettersIsNotReportedAsZero(t *testing.T) {
	inRig(t, func(r *rig) {
		reader := sdkmetric.NewManualReader()
		r.config.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
		w := worker.New(agelessBroker{r.broker}, r.config)
		w.Handle(worker.Consumer{Source: source}, handler.Func(succeed))
		r.run(w)
		pass(time.Second)
		got := collect(r, reader)
		if age, ok := got["settle.dlq.oldest_age"]; ok || got["settle.dlq.depth"] != 7 {
			r.Errorf("the depth is %d and the age %d (present: %v), want 7 and no age", got["settle.dlq.depth"], age, ok)
		}
	})
}

func TestBodiesAndEscapesStayOutOfLogs(t *testing.T) {
	inRig(t, func(r *rig) {
		r.publish(handler.Outgoing{ID: "\x1b[2J" + strings.Repeat("x", 1<<20), Body: []byte(`{"n": secret}`)})
		r.start(worker.Consumer{}, handler.JSON(func(context.Context, struct{ N int }) error { return nil }).Handle)
		pass(time.Second)
		if logs := r.logged(); !strings.Contains(logs, "MalformedBody") || strings.Contains(logs, "secret") || strings.Contains(logs, "x1b") || len(logs) > 4096 {
			r.Errorf("the log is %.2000q", logs)
		}
	})
}

func TestLatencyCountsAMessageThatItsPublisherStamped(t *testing.T) {
	inRig(t, func(r *rig) {
		reader := sdkmetric.NewManualReader()
		r.config.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
		r.publish(handler.Outgoing{TTL: time.Hour})
		r.start(worker.Consumer{}, succeed)
		pass(time.Second)
		want(r, "latencies", []int64{collect(r, reader)["settle.delivery.latency"]}, 1)
	})
}
