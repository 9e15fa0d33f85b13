package config

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/settle/settle/worker"
)

// A listener serves a worker's health and metrics.
type listener struct {
	socket   net.Listener
	registry *prometheus.Registry
	meters   metric.MeterProvider
	log      *slog.Logger
}

// listen returns nil if there is to be no listener.
func (c *Config) listen(opened *closers) (*listener, error) {
	address := c.settings.Listen
	if err := c.need("listen"); err != nil || address == "" || strings.EqualFold(address, "off") {
		return nil, err
	}
	if _, port, err := net.SplitHostPort(address); err != nil || port == "" || strings.Trim(port, "0123456789") != "" || strings.ContainsAny(address, "@/") {
		return nil, c.from("listen", errors.New(`takes a host and port, such as 127.0.0.1:9464 or ":9464" for every interface, or off`))
	}

	l := &listener{registry: prometheus.NewRegistry(), log: c.options.Logger}
	l.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	exporter, err := otelprometheus.New(otelprometheus.WithRegisterer(l.registry), otelprometheus.WithoutScopeInfo(), otelprometheus.WithoutTargetInfo())
	if err != nil {
		return nil, err
	}
	scraped := sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter))
	opened.add(func() error { return scraped.Shutdown(context.Background()) })
	users := c.options.MeterProvider
	if users == nil {
		users = otel.GetMeterProvider()
	}
	l.meters = teeProvider{MeterProvider: users, second: scraped}

	if l.socket, err = net.Listen("tcp", address); err != nil {
		return nil, c.from("listen", fmt.Errorf("%w; choose another address, or off", err))
	}
	return l, nil
}

func (l *listener) serve(w *worker.Worker, opened *closers) {
	mux := http.NewServeMux()
	mux.Handle("GET /livez", probe(w.Live))
	mux.Handle("GET /readyz", probe(w.Ready))
	mux.Handle("GET /metrics", promhttp.HandlerFor(l.registry, promhttp.HandlerOpts{}))
	server := &http.Server{
		Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute,
		ErrorLog: slog.NewLogLogger(l.log.Handler(), slog.LevelWarn),
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(l.socket); !errors.Is(err, http.ErrServerClosed) {
			l.log.Error("the listener has stopped", "error", err)
		}
	})
	opened.add(func() error {
		defer serving.Wait()
		return server.Close()
	})
	l.log.Info("serving /livez, /readyz and /metrics", "address", l.socket.Addr().String())
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n")
	}
}
