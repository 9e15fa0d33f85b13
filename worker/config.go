package worker

import (
	"cmp"
	"io"
	"log/slog"
	"os"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
)

// Config holds what a worker's consumers share. The zero value is ready to use.
type Config struct {
	// Store remembers which messages are done. Nil means an [idempotency.Memory],
	// which forgets on restart and is not shared between processes.
	Store idempotency.Store
	// Middleware wraps every handler but batch handlers, outside the consumer's own.
	Middleware []handler.Middleware
	// Grace is how long running handlers get to finish on shutdown. [Worker.Run]
	// returns about 5 seconds after that at the latest. Zero means 25 seconds.
	Grace time.Duration

	// Logger is [slog.Default] if nil.
	Logger *slog.Logger
	// TracerProvider and MeterProvider are OpenTelemetry's global ones if nil.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
	// Propagator carries trace context in headers. Nil means W3C trace context and baggage.
	Propagator propagation.TextMapPropagator
	// Host names this process in dead letters. Empty means the machine's host name.
	Host string

	// Configure may edit the consumers in place, or refuse them. It is called once,
	// before the first is used, with each Name filled in and a non-zero Batch on
	// those that have a batch handler. Package config applies its overrides here.
	Configure func([]Consumer) error
	// Closer is closed when [Worker.Run] returns, or by [Worker.Close]. Package
	// config hands over what it opened here.
	Closer io.Closer
}

func (c Config) withDefaults() Config {
	c.Grace = cmp.Or(c.Grace, 25*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	if c.Store == nil {
		c.Store = &idempotency.Memory{}
	}
	if c.MeterProvider == nil {
		c.MeterProvider = otel.GetMeterProvider()
	}
	if c.Host == "" {
		c.Host, _ = os.Hostname()
	}
	return c
}
