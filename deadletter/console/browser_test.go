package console_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/deadletter/console"
	"github.com/settle/settle/deadletter/internal/fake"
	"github.com/settle/settle/handler"
)

type step = chromedp.Action[chromedp.Void]

type browser struct {
	t   *testing.T
	ctx context.Context
}

func newBrowser(t *testing.T) browser {
	path, err := exec.LookPath("chromium")
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip("chromium is not installed")
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), 5*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(path), chromedp.NoSandbox, chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	b := browser{t, ctx}
	b.do(chromedp.EmulateViewport(1280, 800))
	return b
}

func (b browser) do(steps ...step) {
	b.t.Helper()
	if err := chromedp.Do(b.ctx, steps...); err != nil {
		b.t.Fatal(err)
	}
}

// follow does what leads to another page, and waits for that.
func (b browser) follow(steps ...step) {
	b.t.Helper()
	if _, err := chromedp.RunResponse(b.ctx, steps...); err != nil {
		b.t.Fatal(err)
	}
}

func click(selector string) step { return chromedp.Click(chromedp.CSS(selector)) }

func fill(selector, text string) step { return chromedp.SendKeys(chromedp.CSS(selector), text) }

func (b browser) eval(script string) string {
	b.t.Helper()
	result, err := chromedp.Run(b.ctx, chromedp.Evaluate[string](script))
	if err != nil {
		b.t.Fatal(err)
	}
	return result
}

// see waits until an element holds the text.
func (b browser) see(selector, text string) {
	b.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		got := b.eval(fmt.Sprintf("document.querySelector(%q)?.innerText ?? ''", selector))
		if strings.Contains(got, text) {
			return
		}
		if time.Now().After(deadline) {
			b.t.Fatalf("%s holds %q, want %q", selector, got, text)
		}
	}
}

// photograph saves the page if SETTLE_TEST_SCREENSHOTS names a folder.
func (b browser) photograph(name string) {
	b.t.Helper()
	if dir := os.Getenv("SETTLE_TEST_SCREENSHOTS"); dir != "" {
		png, err := chromedp.Run(b.ctx, chromedp.CaptureScreenshot())
		if err := errors.Join(err, os.WriteFile(filepath.Join(dir, name+".png"), png, 0o600)); err != nil {
			b.t.Fatal(err)
		}
	}
}

func TestOperatorsMainFlowsInABrowser(t *testing.T) {
	b := newBrowser(t)
	orders, emails := incident(1500), &fake.Queue{Name: "emails.dlq"}
	emails.Add(&deadletter.Letter{
		Message: handler.Message{ID: hostile, Type: hostile, Key: hostile, Body: []byte(markup), Headers: handler.Headers{{Key: hostile, Value: hostile}}},
		Record:  deadletter.Record{Reason: hostile, Error: hostile, Stack: hostile, Chain: []string{hostile}, TraceID: hostile},
	})
	queues := map[string]*fake.Queue{
		"orders/billing": orders, "emails": emails, "orders/shipping": {Name: "orders.shipping.dlq"},
		"refunds": {Down: errors.New("dial tcp 127.0.0.1:5672: connect: connection refused")},
	}
	config := configFor(t, nil)
	config.Title = "production"
	config.Consumers = append(config.Consumers, console.Consumer{Source: "orders", Group: "shipping"}, console.Consumer{Source: "emails"}, console.Consumer{Source: "refunds"})
	config.Open = func(_ context.Context, c console.Consumer) (deadletter.Queue, error) { return queues[c.String()], nil }
	mux := http.NewServeMux()
	mux.Handle("/ops/dlq/", http.StripPrefix("/ops/dlq", open(t, config)))
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	home := server.URL + "/ops/dlq/"

	signIn(b, home)
	readALetterByKeyboard(b)
	redriveAGroup(b, orders)
	discardASelection(b, orders)
	searchAndStop(b, orders)

	b.do(chromedp.Navigate(home + "queue?source=emails"))
	b.see("#groups", "<img src=x")
	b.follow(click("#letter-0"))
	b.follow(click("#show-body"))
	b.see("#body", "<script>")
	b.see("#error", `\x1b[2J\u202e`)
	if got := b.eval("document.title + document.querySelectorAll('main img, main script').length"); got != "Letter in emails · Settle0" {
		t.Errorf("a letter's markup took effect: %s", got)
	}
	b.photograph("markup")

	b.do(chromedp.Navigate(home + "queue?source=orders&group=shipping"))
	b.see("#summary", "No dead letters")
	b.photograph("empty")
	b.do(chromedp.Navigate(home + "queue?source=refunds"))
	b.see("#summary", "connection refused")
	b.photograph("error")

	const background = "getComputedStyle(document.body).backgroundColor"
	light := b.eval(background)
	b.do(click("#theme"), chromedp.Navigate(home))
	if b.eval(background) == light {
		t.Error("the dark theme did not last to the next page")
	}
	b.see("#overview", "Recent runs")
	b.photograph("overview-dark")
	b.do(chromedp.Navigate(home + "queue?" + billing))
	b.photograph("queue-dark")
}

func signIn(b browser, home string) {
	b.do(chromedp.Navigate(home))
	b.follow(fill("#token", "wrong"+kb.Enter))
	b.see("main", "not this console's token")
	b.photograph("signin")
	b.follow(fill("#token", token+kb.Enter))
	b.see("#total", "1,501")
	b.see("#overview", "Cannot be read")
	b.photograph("overview")
}

func readALetterByKeyboard(b browser) {
	b.follow(chromedp.KeyEvent("j" + kb.Enter))
	b.see("#reading", "1,500 letters in")
	b.see("#groups h2", "3")
	b.photograph("queue")
	b.follow(chromedp.KeyEvent("jjjjk" + kb.Enter))
	b.see(".pattern", "panic in billing.applyCoupon at coupon.go:57")
	b.follow(chromedp.KeyEvent("j" + kb.Enter))
	b.see("#stack", "charge.go:112")
	b.see("#headers", "int32")
	if strings.Contains(b.eval("document.documentElement.outerHTML"), "4242-private") {
		b.t.Error("the body was sent before it was asked for")
	}
	b.photograph("letter")
	b.follow(click("#show-body"))
	b.see("#body", `"card": "4242-private"`)
	b.follow(chromedp.KeyEvent("u"))
}

func redriveAGroup(b browser, q *fake.Queue) {
	release := make(chan struct{})
	q.OnSend = func(ctx context.Context, _ []*deadletter.Letter) error {
		if len(q.Sent()) > 0 {
			select {
			case <-release:
			case <-ctx.Done():
			}
		}
		return nil
	}
	b.follow(click("#groups tbody tr .button"))
	b.see("h1", "Redrive 900 letters?")
	b.photograph("confirm")
	b.follow(click("#go"))
	b.see("#moved", "20 letters redriven")
	b.photograph("progress")
	close(release)
	b.see("#outcome", "Done")
	b.see("#moved", "900 letters redriven")
	b.follow(click("#back"))
	b.see("#reading", "600 letters in")
}

func discardASelection(b browser, q *fake.Queue) {
	b.do(chromedp.Focus(chromedp.CSS("#letter-0")), chromedp.KeyEvent("xjjx"))
	b.see("#selected", "2 selected")
	b.photograph("selection")
	second := b.eval("document.getElementById('letter-2').innerText")
	b.follow(click("#discard-selected"))
	b.see("h1", "Discard 2 letters?")
	b.follow(fill("#by", "on-call"), fill("#why", "test orders"+kb.Enter))
	b.see("#outcome", "Done")
	journal, err := os.ReadFile(b.eval("document.getElementById('journal').innerText"))
	if q.Depth() != 598 || strings.Count(string(journal), `"why":"test orders"`) != 2 || !strings.Contains(string(journal), second) {
		b.t.Errorf("%d are left; %v %s", q.Depth(), err, journal)
	}
	b.follow(click("#back"))
}

func searchAndStop(b browser, q *fake.Queue) {
	b.follow(chromedp.KeyEvent("/COUPON" + kb.Enter))
	b.see("#reading", "150 letters of 598")
	b.follow(click("#redrive-all"))
	b.follow(fill("#rate", "0.01"+kb.Enter))
	b.see("#moved", "1 letter redriven")
	b.follow(click("#stop"))
	b.see("#outcome", "Stopped")
	if q.Depth() != 597 {
		b.t.Errorf("%d are left", q.Depth())
	}
}
