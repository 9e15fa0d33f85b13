package acceptance_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v4"

	"github.com/settle/settle/config"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/worker"
)

func readCheckout(path ...string) string { return string(must(os.ReadFile(inCheckout(path...)))) }

func matches(pattern, text string) (found []string) {
	for _, parts := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, parts[1:]...)
	}
	return found
}

func TestAlertRulesPassTheirTests(t *testing.T) {
	t.Parallel()
	for _, alert := range matches(`- alert: (\w+)`, readCheckout("deploy", "alerts.yaml")) {
		if !strings.Contains(readCheckout("deploy", "alerts_test.yaml"), "alertname: "+alert+"\n") {
			t.Errorf("no test sees %s fire", alert)
		}
		if !strings.Contains(readCheckout("docs", "observability.md"), "`"+alert+"`") {
			t.Errorf("docs/observability.md lacks %s", alert)
		}
	}
	command(t, inCheckout("deploy"), nil, tool(t, "promtool"), "test", "rules", "alerts_test.yaml")
}

func freeAddress() string {
	socket := must(net.Listen("tcp", "127.0.0.1:0"))
	defer socket.Close()
	return socket.Addr().String()
}

func TestPrometheusScrapesWhatTheAlertsAndTheManualName(t *testing.T) {
	t.Parallel()
	prometheus, dir, target := tool(t, "prometheus"), t.TempDir(), freeAddress()
	w := must(config.Open(t.Context(), config.Options{Broker: "memory://", Defaults: config.Defaults{Listen: target}, Logger: testLog(t)}))
	w.Handle(worker.Consumer{Source: "orders"}, handler.JSON(func(context.Context, int) error { return nil }))
	runWorker(t, w)

	settings := fmt.Sprintf(`{global: {scrape_interval: 1s, evaluation_interval: 1s}, rule_files: [%q], scrape_configs: [{job_name: orders, static_configs: [{targets: [%q]}]}]}`,
		inCheckout("deploy", "alerts.yaml"), target)
	check(t, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(settings), 0o600))
	address := freeAddress()
	program{dir, []string{prometheus, "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=" + address}}.start(t).Await("ready to receive")
	values := func(label, selector string) []string {
		body := get(t, http.DefaultClient, "http://"+address+"/api/v1/label/"+label+"/values?match[]="+selector)
		var answer struct{ Data []string }
		check(t, json.Unmarshal([]byte(body), &answer))
		return answer.Data
	}

	testenv.Eventually(t, "the first scrape", func() bool { return len(values("__name__", "settle_backlog")) > 0 })
	check(t, w.Publish(t.Context(), "orders", handler.Outgoing{Body: []byte("1")}, handler.Outgoing{Body: []byte("malformed")}))
	testenv.Eventually(t, "the dead letter to raise its alert", func() bool {
		return slices.Equal(values("alertname", "ALERTS"), []string{"SettleDeadLettering"}) && len(values("__name__", "settle_dead_letters_total")) > 0
	})

	const ours = `{messaging_system_name="memory"}`
	scraped, rules := values("__name__", ours), readCheckout("deploy", "alerts.yaml")
	for _, name := range matches(`\b(settle_\w+)`, rules) {
		if !slices.Contains(scraped, name) && len(values(name, ours)) == 0 {
			t.Errorf("the rules name %s, which is neither a metric nor a label", name)
		}
	}
	for pair := range slices.Chunk(matches(`(settle_\w+)=~?"(.*?)"`, rules), 2) {
		for value := range strings.SplitSeq(pair[1], "|") {
			if !slices.Contains(values(pair[0], ours), value) {
				t.Errorf("the rules select %s=%q, which no series has", pair[0], value)
			}
		}
	}
	for i, name := range scraped {
		scraped[i] = regexp.MustCompile(`_(bucket|sum|count)$`).ReplaceAllString(name, "")
	}
	documented := matches("(?m)^\\| `((?:settle|messaging)_\\w+)` \\| `", readCheckout("docs", "observability.md"))
	slices.Sort(scraped)
	slices.Sort(documented)
	if scraped = slices.Compact(scraped); !slices.Equal(scraped, documented) {
		t.Errorf("docs/observability.md lists\n%q, and the worker serves\n%q", documented, scraped)
	}
}

func TestManifestFitsItsConfiguration(t *testing.T) {
	manifest := readCheckout("deploy", "kubernetes.yaml")
	var objects []struct {
		Data map[string]string
		Spec struct {
			Template struct {
				Spec struct {
					Seconds int `yaml:"terminationGracePeriodSeconds"`
				}
			}
		}
	}
	check(t, yaml.Load([]byte(manifest), &objects, yaml.WithAllDocuments()))
	settings, dir := objects[0].Data["settle.yaml"], t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "settle.yaml"), []byte(settings), 0o600))
	check(t, os.Mkdir(filepath.Join(dir, "secrets"), 0o700))
	for _, path := range matches(`path: (secrets/\w+)`, manifest) {
		check(t, os.WriteFile(filepath.Join(dir, path), []byte("memory://\n"), 0o600))
	}
	options := config.Options{File: filepath.Join(dir, "settle.yaml"), Logger: testLog(t)}

	grace := must(config.Load(options)).Plan(worker.Consumer{}).Grace
	if allowed := time.Duration(objects[1].Spec.Template.Spec.Seconds) * time.Second; allowed <= grace+5*time.Second {
		t.Errorf("Kubernetes allows %v, and a drain may take 5s more than %v", allowed, grace)
	}
	if ports := matches(`(?:listen: ":|containerPort: |prometheus.io/port: ")(\d+)`, manifest); len(ports) != 3 || len(slices.Compact(ports)) != 1 {
		t.Errorf("the listener, the container and the scrape have the ports %q", ports)
	}

	address := freeAddress()
	t.Setenv("SETTLE_LISTEN", address)
	w := must(config.Open(t.Context(), options))
	w.Handle(worker.Consumer{Source: "orders"}, handler.Router{})
	runWorker(t, w)
	for _, path := range matches(`httpGet: \{path: ([^,]+)`, manifest) {
		get(t, http.DefaultClient, "http://"+address+path)
	}
}
