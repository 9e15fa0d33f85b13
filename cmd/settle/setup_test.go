package main

import (
	"io"
	"net/http"
	"net/http/cookiejar"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/settle/settle/internal/testenv"
)

func configFile(t *testing.T, text string) string {
	name := filepath.Join(t.TempDir(), "settle.yaml")
	if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return name
}

func TestFileNamesConsumersEntitiesAndStore(t *testing.T) {
	s := shell{t: t}
	file := configFile(t, `
broker: amqp://user:hunter2@broker.invalid/
store: mysql://user:hunter2@database.invalid/shop
sql: {table: shop_inbox}
consumers:
  charge: {source: orders, group: billing}
  eu/emails: {}
rabbitmq:
  sources:
    orders.billing: {dead_letter: {queue: graveyard}}
`)
	s.expect(0, words("plan -c", file), "orders/billing", "graveyard", "eu/emails.dlq")
	s.expect(0, words("plan charge -c", file), "graveyard")
	s.expect(0, words("plan eu/emails -c", file), "eu/emails.dlq")
	s.expect(0, words("__complete dlq list -c", file, ""), "orders/billing\n")
	s.expect(0, words("schema -c", file), "create table", "shop_inbox")
	s.expect(0, words("schema postgres --table other"), "create table", "other")
	s.expect(exitUsage, words("schema"), "not a SQL store")
	s.typed = "n\n"
	if o := s.expect(exitFailed, words("provision -c", file), "amqp://broker.invalid/?"); strings.Contains(o.log, "hunter2") {
		t.Errorf("the password is shown: %s", o.log)
	}

	unclear := configFile(t, "broker: kafka://broker.invalid:9092\nconsumers:\n  orders.billing: {concurrency: 4}\n")
	s.expect(exitFailed, words("plan -c", unclear), "add source")
	s.expect(0, words("plan orders/billing -c", unclear), "orders.billing.dlq")
}

func TestCommandSaysWhyItHasNoBroker(t *testing.T) {
	s := shell{t: t}
	s.expect(exitFailed, words("dlq list orders"), "SETTLE_BROKER")
	s.expect(exitFailed, words("dlq stats orders --broker memory://"), "mount the console")
	s.expect(0, words("version"), "settle ")
	s.expect(0, words("completion bash"), "complete ")
}

func TestMisspeltConsumerIsAnErrorAndCreatesNothing(t *testing.T) {
	onEachBroker(t, func(_ *testing.T, s site) {
		s.source.Name += "_typo"
		s.expect(exitFailed, s.args("dlq stats"), "not found")
		s.expect(exitFailed, s.args("dlq redrive --yes"), "not found")
		s.expect(exitAlert, s.args("check"), "SEVERE")
	})
}

func TestMisspeltGroupIsNotAnEmptyQueue(t *testing.T) {
	onEachBroker(t, func(t *testing.T, s site) {
		s.source.Group += "_typo"
		if remove := s.remove; strings.HasPrefix(s.url, "kafka") {
			entities := decode[[]entityJSON](t, s.expect(0, s.args("plan --json")))
			t.Cleanup(func() { _ = remove(entities[1:]) }) // there are none unless the test fails
		}
		s.expect(exitFailed, s.args("dlq redrive --yes"), "not found")
		s.expect(exitFailed, s.args("dlq stats --max-depth 0"), "not found")
	})
}

func TestConsoleServesUntilSignalled(t *testing.T) {
	broker, remove := onServiceBus(t, billing)
	defer remove(nil) //nolint:errcheck // it cannot fail
	child := spawn(t, "console", "orders/billing", "--listen", "127.0.0.1:0", "--broker", broker)
	child.Await("?token=")
	address := regexp.MustCompile(`http://\S+`).FindString(child.Output())
	jar, _ := cookiejar.New(nil)
	client := &http.Client{Jar: jar}
	defer client.CloseIdleConnections()
	testenv.Eventually(t, "the overview", func() bool {
		response, err := client.Get(address)
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		page, _ := io.ReadAll(response.Body)
		if strings.Contains(string(page), "SharedAccessKey") {
			t.Fatalf("the key is shown: %s", page)
		}
		return strings.Contains(string(page), ">Empty<")
	})
	if err := child.Stop(); err != nil {
		t.Error(err)
	}
}
