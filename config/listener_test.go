package config

import (
	"context"
	"io"
	"net"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"go.opentelemetry.io/otel"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/worker"
)

// listening returns a worker on memory:// and the address of its listener.
func listening(t *testing.T, options Options) (*worker.Worker, string) {
	var log logBook
	options.Broker, options.Defaults.Listen, options.Logger = "memory://", "127.0.0.1:0", log.logger()
	w := must(Open(t.Context(), options))
	return w, regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(log.String())
}

func get(address, path string) (status int, body string) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + address + path)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	return response.StatusCode, string(must(io.ReadAll(response.Body)))
}

func TestProbesFollowTheWorkerAndEndWithIt(t *testing.T) {
	w, address := listening(t, Options{})
	want := func(path string, status int, text string) {
		t.Helper()
		if got, body := get(address, path); got != status || !strings.Contains(body, text) {
			t.Errorf("%s gave %d %q, want %d and %q", path, got, body, status, text)
		}
	}
	want("/livez", http.StatusOK, "ok")
	want("/readyz", http.StatusServiceUnavailable, "not started")
	w.Handle(worker.Consumer{Source: "orders", OnExhausted: worker.Halt}, handler.Router{})
	stop := start(t, w)
	want("/readyz", http.StatusOK, "ok")

	if err := w.Publish(t.Context(), "orders", handler.Outgoing{ID: "order-7"}); err != nil {
		t.Fatal(err)
	}
	testenv.Eventually(t, "the halt", func() bool { return w.Ready() != nil })
	want("/readyz", http.StatusServiceUnavailable, "order-7")
	want("/livez", http.StatusOK, "ok")

	_, err := Open(t.Context(), Options{Broker: "memory://", Defaults: Defaults{Listen: address, Store: "sqlite:" + t.TempDir() + "/closed-again.db"}})
	wantError(t, err, address, "choose another address")
	stop()
	must(net.Listen("tcp", address)).Close()
}

func TestAMeterProviderAndTheListenerBothGetEveryMetric(t *testing.T) {
	for _, way := range []string{"as an option", "as the global one, set later"} {
		t.Run(way, func(t *testing.T) {
			reader := sdkmetric.NewManualReader()
			provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
			var options Options
			if way == "as an option" {
				options.MeterProvider = provider
			}
			w, address := listening(t, options)
			w.Handle(worker.Consumer{Source: "orders"}, handler.JSON(func(context.Context, int) error { return nil }))
			start(t, w)
			if options.MeterProvider == nil {
				otel.SetMeterProvider(provider)
			}
			if err := w.Publish(t.Context(), "orders", handler.Outgoing{Body: []byte("1")}, handler.Outgoing{Body: []byte("bad")}); err != nil {
				t.Fatal(err)
			}

			const instruments = 17
			var collected metricdata.ResourceMetrics
			testenv.Eventually(t, "every instrument to have a value", func() bool {
				return reader.Collect(t.Context(), &collected) == nil && len(collected.ScopeMetrics) == 1 && len(collected.ScopeMetrics[0].Metrics) >= instruments
			})
			for _, m := range collected.ScopeMetrics[0].Metrics {
				testenv.Eventually(t, m.Name+" at /metrics", func() bool {
					_, page := get(address, "/metrics")
					return strings.Contains(page, "\n"+strings.ReplaceAll(m.Name, ".", "_"))
				})
			}
			testenv.Eventually(t, "one success at /metrics", func() bool {
				_, page := get(address, "/metrics")
				return strings.Contains(page, `settle_outcome="success"} 1`+"\n")
			})
		})
	}
}
