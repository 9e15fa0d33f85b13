package acceptance_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/config"
	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

func TestOneTraceFollowsRetriesTheDeadLetterAndItsRedrive(t *testing.T) {
	t.Parallel()
	source := testenv.Name(t)
	onEachBroker(t, transport.Source{Name: source}, func(t *testing.T, url string) {
		spans := tracetest.NewSpanRecorder()
		provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
		w := must(config.Open(t.Context(), config.Options{Broker: url, Provision: new(transport.ProvisionAll), TracerProvider: provider, Logger: testLog(t)}))
		policy := retry.Policy{MaxAttempts: 3, Initial: 10 * time.Millisecond, Mode: retry.Broker}
		w.Handle(worker.Consumer{Source: source, Retry: policy}, handler.Func(func(_ context.Context, m *handler.Message) error {
			if m.Redrives == 0 {
				return errors.New("not fixed yet")
			}
			return nil
		}))
		runWorker(t, w)

		ctx, checkout := provider.Tracer("shop").Start(t.Context(), "checkout")
		check(t, w.Publish(ctx, source, handler.Outgoing{Body: []byte("order")}))
		checkout.End()
		traceID := checkout.SpanContext().TraceID()

		dead := must(w.DeadLetters(t.Context(), source))
		defer dead.Queue.Close()
		var letters []*deadletter.Letter
		testenv.Eventually(t, "the dead letter", func() bool {
			letters = listLetters(t.Context(), dead)
			return len(letters) > 0
		})
		if got := letters[0].Record.TraceID; got != traceID.String() {
			t.Errorf("the dead letter names trace %q, want %s", got, traceID)
		}
		must(dead.Redrive(t.Context(), deadletter.RedriveOptions{KeepGoing: true}))
		testenv.Eventually(t, "the redriven message", func() bool { return len(spans.Ended()) >= 6 })

		ended := spans.Ended()
		slices.SortFunc(ended, func(a, b sdktrace.ReadOnlySpan) int { return a.StartTime().Compare(b.StartTime()) })
		names := map[trace.SpanID]string{{}: "nothing"}
		var got []string
		for _, span := range ended {
			if span.SpanContext().TraceID() != traceID {
				t.Errorf("span %q is in another trace", span.Name())
			}
			names[span.SpanContext().SpanID()] = span.SpanKind().String()
			words := []string{span.SpanKind().String(), "under", names[span.Parent().SpanID()]}
			attributes := attribute.NewSet(span.Attributes()...)
			for _, key := range []attribute.Key{"settle.redrives", "settle.attempt", "settle.outcome"} {
				if value, ok := attributes.Value(key); ok {
					words = append(words, fmt.Sprintf("%s=%v", key, value.AsInterface()))
				}
			}
			got = append(got, strings.Join(words, " "))
		}
		want := []string{
			"internal under nothing",
			"producer under internal",
			"consumer under producer settle.attempt=1 settle.outcome=retry",
			"consumer under producer settle.attempt=2 settle.outcome=retry",
			"consumer under producer settle.attempt=3 settle.outcome=dead_letter",
			"consumer under producer settle.redrives=1 settle.attempt=1 settle.outcome=success",
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("spans (-want +got):\n%s", diff)
		}
	})
}
