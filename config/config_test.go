package config

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/config/internal/yamlfile"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

func TestNoBrokerIsAnErrorAndNeverMemory(t *testing.T) {
	t.Setenv("SETTLE_BROKER", " ")
	_, err := Open(t.Context(), Options{})
	wantError(t, err, "no broker is set", "SETTLE_BROKER", "memory://")

	options := inFile(t, "broker: ${LOST_URL}")
	options.Defaults.Broker = "memory://"
	_, err = Open(t.Context(), options)
	wantError(t, err, "settle.yaml:1: broker: the variable LOST_URL is unset")
}

func TestOptionsBeatTheEnvironmentWhichBeatsTheFileAndTheDefaults(t *testing.T) {
	options := Options{Defaults: Defaults{Broker: "kafka://default", Store: "sqlite:default", Provision: transport.ProvisionAll, Listen: ":1", Grace: time.Second}}
	want := func(want string) {
		t.Helper()
		s := must(Load(options)).settings
		if got := fmt.Sprint(s.Broker, " ", s.Store, " ", s.Provision, " ", s.Listen, " ", s.Grace); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	want("kafka://default sqlite:default all :1 1s")
	options.Defaults.File = inFile(t, "{broker: 'kafka://file', store: 'sqlite:file', provision: side, listen: ':2', grace: 2s}").File
	want("kafka://file sqlite:file side :2 2s")
	t.Setenv("SETTLE_CONFIG", inFile(t, "grace: 3s").File)
	t.Setenv("SETTLE_BROKER", `"kafka://env"`)
	t.Setenv("SETTLE_STORE", "sqlite:env\r\n")
	t.Setenv("SETTLE_PROVISION", "None")
	t.Setenv("SETTLE_LISTEN", "off")
	want("kafka://env sqlite:env none off 3s")
	options.File, options.Broker, options.Provision = inFile(t, "grace: 4s").File, "kafka://option", new(transport.ProvisionSide)
	want("kafka://option sqlite:env side off 4s")
}

func TestOnlyWhatIsUsedNeedsItsVariables(t *testing.T) {
	options := inFile(t, "broker: ${UNSET_A}\nstore: ${UNSET_B}\nkafka:\n  sasl:\n    password: ${UNSET_C}\nredis:\n  prefix: ${UNSET_D}")
	t.Setenv("SETTLE_BROKER", "amqp://localhost")
	must(must(Load(options)).Transport()).Close()
	_, err := Open(t.Context(), options)
	wantError(t, err, "settle.yaml:2: store: the variable UNSET_B")

	t.Setenv("SETTLE_STORE", "memory://")
	must(Open(t.Context(), options)).Close()
	t.Setenv("SETTLE_BROKER", "kafka://localhost")
	_, err = Open(t.Context(), options)
	wantError(t, err, "settle.yaml:5: kafka.sasl.password: the variable UNSET_C")
}

func TestAMisspeltVariableIsPointedOut(t *testing.T) {
	t.Setenv("SETTLE_STROE", secret)
	t.Setenv("SETTLE_PORT", "tcp://set-by-kubernetes")
	var log logBook
	must(Load(Options{Logger: log.logger()}))
	if got := log.String(); !strings.Contains(got, "did_you_mean=SETTLE_STORE") || strings.Count(got, "\n") != 1 || strings.Contains(got, secret) {
		t.Errorf("logged %q", got)
	}
}

func TestTheFileOverridesWhatItNamesAndNothingElse(t *testing.T) {
	c := must(Load(inFile(t, `
consumers:
  all:
    source: s
    group: g
    concurrency: 1
    rate: 2.5
    timeout: 3s
    window: 40
    window_bytes: 5KiB
    batch: {size: 6, bytes: 7kB, wait: 8ms}
    retry: {max_attempts: 9, initial: 10ms, multiplier: 11, max: 12m, max_outage: 13h, mode: in_place}
    on_exhausted: halt
    ordering: unordered
    idempotency: off
    skip_conflicts: true
  some: {rate: 0, ordering: by_key, retry: {max_attempts: 2}}`)))
	got := []worker.Consumer{
		{Name: "all", Source: "all", Batch: worker.Batch{Size: 100}},
		{Name: "some", Source: "some", Concurrency: 3, Rate: 50, Ordering: worker.Unordered, Retry: retry.Policy{Initial: time.Second}},
		{Name: "none", Source: "none", Concurrency: 3},
	}
	if err := c.configure(got); err != nil {
		t.Fatal(err)
	}
	want := []worker.Consumer{
		{
			Name: "all", Source: "s", Group: "g", Concurrency: 1, Rate: 2.5, Timeout: 3 * time.Second, Window: 40, WindowBytes: 5120,
			Batch:       worker.Batch{Size: 6, Bytes: 7000, Wait: 8 * time.Millisecond},
			Retry:       retry.Policy{MaxAttempts: 9, Initial: 10 * time.Millisecond, Multiplier: 11, Max: 12 * time.Minute, MaxOutage: 13 * time.Hour, Mode: retry.InPlace},
			OnExhausted: worker.Halt, Ordering: worker.Unordered, Idempotency: idempotency.Off, SkipConflicts: true,
		},
		{Name: "some", Source: "some", Concurrency: 3, Retry: retry.Policy{MaxAttempts: 2, Initial: time.Second}},
		{Name: "none", Source: "none", Concurrency: 3},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("consumers (-want +got):\n%s", diff)
	}
	if listed := must(c.Consumers()); len(listed) != 2 || !cmp.Equal(listed[0], want[0]) || listed[1].Source != "some" {
		t.Errorf("without the code, the consumers are %+v", listed)
	}
}

// mirrors pairs each type of override with what it overrides.
func mirrors() map[reflect.Type]reflect.Type {
	return map[reflect.Type]reflect.Type{
		reflect.TypeFor[override]():      reflect.TypeFor[worker.Consumer](),
		reflect.TypeFor[batchOverride](): reflect.TypeFor[worker.Batch](),
		reflect.TypeFor[retryOverride](): reflect.TypeFor[retry.Policy](),
	}
}

func TestEverySettingOfAConsumerThatIsNotCodeCanBeOverridden(t *testing.T) {
	for mirror, original := range mirrors() {
		for field := range original.Fields() {
			isCode := field.Type.Kind() == reflect.Func || field.Name == "Middleware" || field.Name == "Name"
			if !isCode && !slices.ContainsFunc(yamlfile.Fields(mirror), func(f yamlfile.Field) bool { return f.Name == field.Name }) {
				t.Errorf("%v lacks %v.%s", mirror, original, field.Name)
			}
		}
	}
}

func TestAMistakeFailsAtStartWithItsPlaceAndFix(t *testing.T) {
	t.Setenv("A_SECRET", secret)
	for file, want := range map[string]string{
		"brokr: x": `:1: key "brokr" is not known here; did you mean "broker"?`,
		"consumers:\n orders:\n  retry:\n   maxAttempts: 3":                                  `:4: consumers.orders.retry: key "maxAttempts" is not known here; did you mean "max_attempts"?`,
		"consumers:\n orders:\n  max_attempts: 3":                                            ":3: consumers.orders: key \"max_attempts\" is not known here; it belongs at consumers.NAME.retry.max_attempts",
		"kafka:\n url: kafka://u:" + secret + "@h":                                           `:2: kafka: key "url" is not known here`,
		"consumers:\n orders:\n  timeout: 30":                                                ":3: consumers.orders.timeout: the duration has no unit",
		"grace: ${GRACE}":                                                                    ":1: grace: the variable GRACE is unset or empty; set it, or give a default",
		"grace: ${A_SECRET}":                                                                 ":1: grace: takes a duration",
		"provision: ${A_SECRET}":                                                             ":1: provision: takes one of side, all, none",
		"consumers:\n odrers:":                                                               `:2: consumers.odrers: no consumer has this name; did you mean "orders"?`,
		"consumers:\n invoices:":                                                             `:2: consumers.invoices: no consumer has this name; remove it, or use one of ["orders"]`,
		"consumers:\n orders:\n  batch: {size: 5}":                                           ":3: consumers.orders.batch: the consumer has no batch handler",
		"consumers:\n orders:\n  rate: 1\n  retry:\n   multiplier: 0.5":                      ":5: consumers.orders.retry.multiplier: consumer \"orders\": Retry.Multiplier is 0.5",
		"broker: amqp://h\nrabbitmq:\n sources:\n  order: {queue: q}":                        `:4: rabbitmq.sources.order: this is no consumer's source`,
		"broker: amqp://h\nrabbitmq:\n sources:\n  a: {prefetch: 1}\n  b: {prefetch: 70000}": ":5: rabbitmq.sources.b.prefetch: ",
		"broker: amqp://h\nrabbitmq:\n tls:":                                                 "use amqps://",
		"broker: amqps://h\nrabbitmq:\n tls:\n  ca: settle.yaml":                             ":4: rabbitmq.tls.ca: the file has no certificate",
		"broker: kafkas://h\nkafka:\n tls:\n  cert: ${A_SECRET}":                             ":4: kafka.tls.cert: loading the certificate and its key: no such file",
		"broker: kafkas://h\nkafka:\n tls:\n  key: k":                                        ":4: kafka.tls.key: a key needs its certificate",
		"broker: rabbit://u:" + secret + "@h":                                                ":1: broker: not a broker's URL; use amqp://",
		"broker: amqp://u:" + secret + "/@h":                                                 ":1: broker: rabbitmq: ",
		"broker: Endpoint=sb://h;SharedAccessKey=" + secret:                                  ":1: broker: servicebus: ",
		"store: host=h password=" + secret:                                                   ":1: store: not a store's URL",
		"store: postgres://u:" + secret + "%@h/d":                                            ":1: store: ",
		"store: postgres://h/d\nsql:\n table: Inbox!":                                        ":3: sql.table: ",
		"listen: 9464":                ":1: listen: takes a host and port",
		"listen: redis://u:" + secret: ":1: listen: takes a host and port",
	} {
		t.Run(want, func(t *testing.T) {
			options := inFile(t, file)
			options.Defaults.Broker = "memory://"
			w, err := Open(t.Context(), options)
			if err == nil {
				w.Handle(worker.Consumer{Source: "orders"}, handler.Router{})
				ended, cancel := context.WithCancel(t.Context()) // so that nothing connects
				cancel()
				err = w.Run(ended)
			}
			wantError(t, err, "settle.yaml:", want)
		})
	}
}

func TestAMistakeInAVariableNamesIt(t *testing.T) {
	for _, name := range []string{"SETTLE_BROKER", "SETTLE_STORE", "SETTLE_PROVISION", "SETTLE_LISTEN"} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(name, secret)
			_, err := Open(t.Context(), Options{Defaults: Defaults{Broker: "memory://"}})
			wantError(t, err, "config: "+name+": ")
		})
	}
}

func TestASourceMayRenameWhatIsOnlyPublishedTo(t *testing.T) {
	c := must(Load(inFile(t, "broker: kafka://h\ndestinations: [audit]\nkafka: {sources: {audit: {topic: prod.audit}, orders.billing: {}}}")))
	if err := c.configure([]worker.Consumer{{Name: "n", Source: "orders", Group: "billing"}}); err != nil {
		t.Error(err)
	}
}

func TestANameWithADotIsNotGuessedAt(t *testing.T) {
	_, err := must(Load(inFile(t, "consumers:\n  orders.billing: {concurrency: 2}"))).Consumers()
	wantError(t, err, "settle.yaml:2: consumers.orders.billing: ", "add source")
}

func TestBrokerIsShownWithoutSecrets(t *testing.T) {
	for url, want := range map[string]string{
		"memory://": "memory://",
		"amqps://u:SECRET@a:5671,b/vhost?heartbeat=5":   "amqps://a:5671,b/vhost",
		"amqp://u:a@b/SECRET@[::1]:5672":                "amqp://[::1]:5672",
		"amqp://u:SECRET":                               "amqp://",
		"KAFKA://h?password=a@SECRET":                   "kafka://",
		"sb://ns/;SharedAccessKey=SECRET":               "sb://",
		"SharedAccessKey=SECRET;endpoint=sb://ns.net/;": "sb://ns.net/",
		"SECRET": "",
	} {
		c := must(Load(Options{Broker: strings.ReplaceAll(url, "SECRET", secret)}))
		if got := c.Broker(); got != want {
			t.Errorf("%s is shown as %q, want %q", url, got, want)
		}
		if printed := fmt.Sprintf("%v %+v %#v", c, *c, c); strings.Contains(printed, secret) {
			t.Errorf("printing the configuration gives %s", printed)
		}
	}
}

func TestAFileThatCannotBeOpenedIsNamedUnlessItMayBeASecret(t *testing.T) {
	for value, want := range map[string]string{
		"missing.yaml":                               `"missing.yaml"`,
		"amqp://u:" + secret + "@h":                  "give the path",
		"Endpoint=sb://h;SharedAccessKey=" + secret:  "give the path",
		"kafka:\n  sasl: {password: " + secret + "}": "give the path",
	} {
		t.Setenv("SETTLE_CONFIG", value)
		_, err := Load(Options{})
		wantError(t, err, "config: SETTLE_CONFIG: ", want)
	}
}
