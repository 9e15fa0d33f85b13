package acceptance_test

import (
	"net/http"
	"net/http/cookiejar"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
)

func TestOrdersExample(t *testing.T) {
	t.Parallel()
	orders := buildExample(t, "orders")
	event := regexp.MustCompile(`(?m)^[A-Z]+ ([a-z -]+) (?:consumer=orders )?id=\w+-(\w+) (\S+)`)
	showsItsStory := func(t *testing.T, env ...string) {
		child := orders.start(t, env...)
		check(t, child.Wait())
		var got []string
		for _, parts := range event.FindAllStringSubmatch(child.Output(), -1) {
			if parts[1] != "dead-lettered a message" { // it races with the line after it
				got = append(got, strings.Join(parts[1:], ", "))
			}
		}
		want := []string{
			"charged, book, attempt=1",
			"a message failed and will be retried, lamp, attempt=1",
			"charged, lamp, attempt=2",
			"skipped a duplicate, book, attempt=1",
			"found in the dead-letter queue, sofa, reason=ValidationFailed",
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("events (-want +got):\n%s", diff)
		}
	}

	t.Run("with no setting", func(t *testing.T) { showsItsStory(t) })

	onEachBroker(t, transport.Source{Name: "orders"}, func(t *testing.T, url string) {
		for range 2 {
			showsItsStory(t, "SETTLE_BROKER="+url)
		}
	})

	t.Run("console", func(t *testing.T) {
		t.Parallel()
		child := orders.with("-console").start(t, "TMPDIR="+t.TempDir())
		child.Await("Ctrl-C")
		address := regexp.MustCompile(`http://\S+`).FindString(child.Output())
		browser := &http.Client{Jar: must(cookiejar.New(nil))}
		link := regexp.MustCompile(`href="(queue\?[^"]*)"`).FindStringSubmatch(get(t, browser, address))
		if link == nil {
			t.Fatal("the overview does not link to the orders queue")
		}
		base, _, _ := strings.Cut(address, "?")
		testenv.Eventually(t, "the console to show every cause", func() bool {
			page := get(t, browser, base+link[1])
			for _, reason := range []string{"RetriesExhausted", "CardDeclined", "ValidationFailed", "MalformedBody", "IdempotencyConflict", "chargeBadly"} {
				if !strings.Contains(page, reason) {
					return false
				}
			}
			return true
		})
		stop(t, child)
	})
}
