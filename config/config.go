// Package config builds a worker from the environment and an optional YAML file, so
// that one binary runs on any broker and store.
//
//	SETTLE_BROKER     memory://, amqp(s)://, kafka(s)://, sb://, or a Service Bus connection string
//	SETTLE_STORE      memory://, postgres://, mysql://, sqlite: or redis(s)://
//	SETTLE_PROVISION  side, all or none
//	SETTLE_LISTEN     the host:port that serves /livez, /readyz and /metrics
//	SETTLE_CONFIG     the file, which docs/configuration.md describes
//
// The environment overrides the file, which overrides the code's [Defaults].
//
// This package links every broker's client and every store's driver. To link only
// one, use [worker.New].
package config

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/config/internal/yamlfile"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

// Options holds what only code can give. The zero value is ready to use.
type Options struct {
	// File, Broker and Provision override the environment, as a flag would.
	File      string
	Broker    string
	Provision *transport.Provision
	// Defaults apply where nothing else gives a value.
	Defaults Defaults

	// Store is used instead of a store's URL. The caller closes it.
	Store idempotency.Store
	// Middleware wraps every handler but batch handlers.
	Middleware []handler.Middleware

	// Logger is [slog.Default] if nil.
	Logger *slog.Logger
	// TracerProvider and MeterProvider are OpenTelemetry's global ones if nil. With a
	// listener, the MeterProvider and /metrics both get every measurement.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
	// Propagator carries trace context in headers. Nil means W3C trace context and baggage.
	Propagator propagation.TextMapPropagator

	// TLS is for the broker, instead of the tls section of the file.
	TLS *tls.Config
	// AzureCredential signs in to an sb:// broker. Nil means Azure's default credential.
	AzureCredential azcore.TokenCredential
	// KafkaToken gives an OAUTHBEARER token for each connection to Kafka.
	KafkaToken func(context.Context) (string, error)
}

// Defaults are the code's own values for the settings of the same names.
type Defaults struct {
	// File must exist, unless SETTLE_CONFIG names another.
	File string
	// Broker has no default of its own, so that a lost variable is an error.
	Broker string
	// Store is memory:// if empty.
	Store     string
	Provision transport.Provision
	// Listen is off if empty.
	Listen string
	// Grace is 25 seconds if zero.
	Grace time.Duration
}

// Open returns a worker that is ready for its handlers. It connects to the store and
// starts the listener; the broker is first reached by [worker.Worker.Run], which also
// checks the file's overrides against the consumers, and closes all of it on return.
func Open(ctx context.Context, options Options) (*worker.Worker, error) {
	c, err := Load(options)
	if err != nil {
		return nil, err
	}
	var opened closers
	w, err := c.open(ctx, &opened)
	if err != nil {
		return nil, wrap(errors.Join(err, opened.Close()))
	}
	return w, nil
}

func (c *Config) open(ctx context.Context, opened *closers) (*worker.Worker, error) {
	t, err := c.newTransport()
	if err != nil {
		return nil, err
	}
	opened.add(t.Close)
	store, err := c.openStore(ctx, opened)
	if err != nil {
		return nil, err
	}
	l, err := c.listen(opened)
	if err != nil {
		return nil, err
	}
	o := c.options
	if l != nil {
		o.MeterProvider = l.meters
	}
	w := worker.New(t, worker.Config{
		Store: store, Middleware: o.Middleware, Grace: c.settings.Grace,
		Logger: o.Logger, TracerProvider: o.TracerProvider, MeterProvider: o.MeterProvider, Propagator: o.Propagator,
		Configure: c.configure, Closer: opened,
	})
	if l != nil {
		l.serve(w, opened)
	}
	return w, nil
}

// A Config is the settings in force, for a tool that needs less than a worker.
type Config struct {
	options  *Options
	settings *settings
	file     *yamlfile.File
	// origins names what gave a top-level setting, if the file did not.
	origins map[string]string
}

// Load reads the environment and the file, and connects to nothing. It needs no broker,
// and no variable that only the section of a broker or store refers to.
func Load(options Options) (*Config, error) {
	options.Logger = cmp.Or(options.Logger, slog.Default())
	warnOfSlips(options.Logger)
	c := &Config{options: &options, settings: &settings{}, file: &yamlfile.File{}, origins: map[string]string{}}
	if err := c.readFile(); err != nil {
		return nil, wrap(err)
	}
	s, defaults := c.settings, options.Defaults
	s.Grace = cmp.Or(s.Grace, defaults.Grace)
	c.choose("broker", &s.Broker, options.Broker, defaults.Broker)
	c.choose("store", &s.Store, "", defaults.Store)
	c.choose("listen", &s.Listen, "", defaults.Listen)
	if err := errors.Join(c.chooseProvision(), c.file.Need("grace", "consumers", "destinations")); err != nil {
		return nil, wrap(err)
	}
	return c, nil
}

func (c *Config) readFile() (err error) {
	var name string
	if c.choose("config", &name, c.options.File, c.options.Defaults.File); name == "" {
		return nil
	}
	c.file, err = yamlfile.Read(name, c.settings)
	unread, ok := errors.AsType[*fs.PathError](err)
	if !ok {
		return err
	}
	shown := strconv.Quote(name)
	if strings.ContainsAny(name, "@=\n") || strings.Contains(name, "://") || strings.Contains(name, ": ") {
		shown = "the file" // a URL or the file's content, either of which may hold a secret
	}
	return c.from("config", fmt.Errorf("reading %s: %w; give the path of a YAML file, absolute or from the working directory", shown, unread.Err))
}

func (c *Config) choose(key string, value *string, given, fallback string) {
	switch *value = strings.TrimSpace(*value); {
	case given != "":
		*value, c.origins[key] = strings.TrimSpace(given), "the "+key+" option"
	case variable(key) != "":
		*value, c.origins[key] = variable(key), variableName(key)
	case *value == "" && c.file.Need(key) == nil:
		*value, c.origins[key] = fallback, "the default "+key
	}
}

func (c *Config) chooseProvision() error {
	switch s := c.settings; {
	case c.options.Provision != nil:
		s.Provision = c.options.Provision
	case variable("provision") != "":
		c.origins["provision"] = variableName("provision")
		return c.from("provision", yamlfile.Set(&s.Provision, variable("provision")))
	default:
		s.Provision = cmp.Or(s.Provision, &c.options.Defaults.Provision)
		return c.file.Need("provision")
	}
	return nil
}

// need returns the failure of a reference in a top-level setting, unless that was overridden.
func (c *Config) need(key string) error {
	if c.origins[key] != "" {
		return nil
	}
	return c.file.Need(key)
}

// from puts the origin of a top-level setting before err.
func (c *Config) from(key string, err error) error {
	if origin := c.origins[key]; origin != "" && err != nil {
		return fmt.Errorf("%s: %w", origin, err)
	}
	return c.file.At(err, key)
}

// blame puts before err the setting in the section that it names, or else the origin of the URL.
func (c *Config) blame(err error, section, key string) error {
	if blamed := c.file.Blame(err, section); blamed != err { //nolint:errorlint // whether it was wrapped
		return blamed
	}
	return c.from(key, err)
}

const variablePrefix = "SETTLE_"

func variableName(key string) string { return variablePrefix + strings.ToUpper(key) }

// variable drops the quotes that Docker's --env-file leaves around a value.
func variable(key string) string {
	value := strings.TrimSpace(os.Getenv(variableName(key)))
	if last := len(value) - 1; last > 0 && value[0] == value[last] && strings.ContainsRune(`"'`, rune(value[0])) {
		return value[1:last]
	}
	return value
}

func warnOfSlips(log *slog.Logger) {
	known := []string{"BROKER", "STORE", "PROVISION", "LISTEN", "CONFIG"}
	for _, pair := range os.Environ() {
		name, _, _ := strings.Cut(pair, "=")
		key, ours := strings.CutPrefix(name, variablePrefix)
		if !ours || slices.Contains(known, key) {
			continue
		}
		if near := yamlfile.Nearest(key, known); near != "" {
			log.Warn("a variable is not one that Settle reads", "variable", name, "did_you_mean", variableName(near))
		}
	}
}

func wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("config: %w", err)
}

// closers closes what was opened, last first.
type closers []func() error

func (c *closers) add(f func() error) { *c = append(*c, f) }

func (c *closers) Close() error {
	var errs []error
	for _, f := range slices.Backward(*c) {
		errs = append(errs, f())
	}
	return errors.Join(errs...)
}
