package config

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

// reach signs in to the broker, by asking it about a source that it lacks.
func reach(t *testing.T, options Options) error {
	c := must(Load(options))
	broker := must(c.Transport())
	defer broker.Close()
	source := transport.Source{Name: testenv.Name(t)}
	_, err := broker.(transport.Administrator).Check(t.Context(), source, c.Plan(worker.Consumer{Source: source.Name}))
	return err
}

func TestTLSFilesReachRealBrokers(t *testing.T) {
	for section, server := range map[string]testenv.Server{"rabbitmq": testenv.RabbitMQTLS, "kafka": testenv.KafkaTLS} {
		t.Run(section, func(t *testing.T) {
			t.Parallel()
			file := fmt.Sprintf("broker: %s\n%s:\n  tls:\n    ca: ca.pem\n    cert: client.pem\n    key: client.key\n", testenv.URL(t, server), section)
			options := inFile(t, file)
			dir := filepath.Dir(options.File)
			for _, name := range []string{"ca.pem", "client.pem", "client.key"} {
				save(t, dir, name, string(must(os.ReadFile(filepath.Join(testenv.Certs(t), name)))))
			}
			if err := reach(t, options); err != nil {
				t.Error(err)
			}
			save(t, dir, "settle.yaml", file+"    server_name: other.invalid")
			wantError(t, reach(t, options), "certificate")
		})
	}
}

func TestSecretsFromFilesSignInToRealBrokers(t *testing.T) {
	for server, file := range map[testenv.Server]string{
		testenv.RabbitMQ:  "broker: amqp://limited:${file:password}@%s",
		testenv.KafkaSASL: "broker: kafka://%s\nkafka:\n  sasl:\n    username: limited\n    password: ${file:password}",
	} {
		t.Run(string(server), func(t *testing.T) {
			t.Parallel()
			options := inFile(t, fmt.Sprintf(file, testenv.Host(t, server)))
			save(t, filepath.Dir(options.File), "password", testenv.LimitedPassword+"\n")
			if err := reach(t, options); err != nil {
				t.Error(err)
			}
			save(t, filepath.Dir(options.File), "password", secret+"/@#%")
			wantError(t, reach(t, options), transport.ErrUnauthorized.Error())
		})
	}
}

func TestKafkaTokenIsAskedFor(t *testing.T) {
	var asked atomic.Bool
	err := reach(t, Options{Broker: testenv.URL(t, testenv.KafkaSASL), KafkaToken: func(context.Context) (string, error) {
		asked.Store(true)
		return "eyJhbGciOiJub25lIn0.eyJzdWIiOiJhZG1pbiIsImV4cCI6NDEwMjQ0NDgwMH0.", nil // unsigned, for admin
	}})
	if err != nil || !asked.Load() {
		t.Errorf("asked: %v, error: %v", asked.Load(), err)
	}
}

func TestAzureCredentialServesAnSbURLAndYieldsToAConnectionString(t *testing.T) {
	server := must(servicebustest.Start(servicebustest.Config{Queues: []servicebustest.Queue{{Name: "orders"}}}))
	defer server.Close()
	credential := server.Credential(servicebustest.Send)
	for _, options := range []Options{
		{Broker: "sb://" + server.Addr(), AzureCredential: credential, TLS: server.TLSConfig()},
		{Broker: server.ConnectionString(), AzureCredential: credential},
	} {
		w := must(Open(t.Context(), options))
		if err := w.Publish(t.Context(), "orders", handler.Outgoing{}); err != nil {
			t.Error(err)
		}
		w.Close()
	}
	if got := must(server.Counts("orders")).Active; got != 2 {
		t.Errorf("%d messages arrived, want 2", got)
	}
}

func TestEachDurableStoreRemembersAcrossWorkers(t *testing.T) {
	for kind, server := range map[string]testenv.Server{"postgres": testenv.Postgres, "mysql": testenv.MySQL, "redis": testenv.Redis, "sqlite": ""} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			address, name := "sqlite:"+filepath.Join(t.TempDir(), "inbox.db"), testenv.Name(t)
			if server != "" {
				address = testenv.URL(t, server)
			}
			if kind == "postgres" || kind == "mysql" {
				defer testenv.Ctl(t, server, map[string]string{"postgres": "-c", "mysql": "-e"}[kind], "drop table "+name+", "+name+"_version")
			}
			options := inFile(t, fmt.Sprintf("broker: memory://\nstore: %s\nsql: {table: %s}\nredis: {prefix: %[2]s, retention: 5m}", address, name))
			if got, sql, err := must(Load(options)).Store(); got != kind || sql.Table != name || err != nil {
				t.Errorf("Store gave %s, %q, %v", got, sql.Table, err)
			}

			var runs atomic.Int32
			for range 2 {
				w, last := must(Open(t.Context(), options)), make(chan struct{})
				w.Handle(worker.Consumer{Source: "orders"}, handler.Func(func(_ context.Context, m *handler.Message) error {
					if m.ID == "repeated" {
						runs.Add(1)
					} else {
						close(last)
					}
					return nil
				}))
				stop := start(t, w)
				if err := w.Publish(t.Context(), "orders", handler.Outgoing{ID: "repeated", Key: "k"}, handler.Outgoing{ID: rand.Text(), Key: "k"}); err != nil {
					t.Fatal(err)
				}
				<-last
				stop()
			}
			if runs.Load() != 1 {
				t.Errorf("the message ran %d times, want once", runs.Load())
			}
		})
	}
}

func TestAStoreFromTheCodeWinsAndSaysSo(t *testing.T) {
	var log logBook
	unused := url.URL{Scheme: "unused", User: url.UserPassword("u", secret)}
	must(Open(t.Context(), Options{Broker: "memory://", Store: &idempotency.Memory{}, Defaults: Defaults{Store: unused.String()}, Logger: log.logger()})).Close()
	if got := log.String(); !strings.Contains(got, "not used") || strings.Contains(got, secret) {
		t.Errorf("logged %q", got)
	}
}
