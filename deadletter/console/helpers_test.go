package console_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/deadletter/console"
	"github.com/settle/settle/deadletter/internal/fake"
	"github.com/settle/settle/handler"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	token   = "a-token-for-the-tests"
	billing = "source=orders&group=billing"
	markup  = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"
	hostile = markup + "\x1b[2J\u202e"
	stack   = "goroutine 81 [running]:\npanic({0x8f2a40, 0xd41c70})\n\t/usr/local/go/src/runtime/panic.go:792 +0x132\n" +
		"shop/billing.applyCoupon(0x0)\n\t/src/billing/coupon.go:57 +0x1d\nshop/billing.Charge({0xa31f28, 0xc000412000})\n\t/src/billing/charge.go:112 +0x2a5\n"
)

// incident makes n letters: six in ten from a gateway's bad hour, three in ten
// invalid, and one in ten from a panic.
func incident(n int) *fake.Queue {
	random := rand.New(rand.NewPCG(1, 2))
	var letters []*deadletter.Letter
	for i := range n {
		id := fmt.Sprint("order-", 48200+i)
		r := deadletter.Record{Reason: deadletter.ReasonExhausted, Attempts: 8}
		var hoursAgo float64
		switch {
		case i%10 < 6:
			r.Error, hoursAgo = fmt.Sprintf("charge %s: payment gateway answered %d", id, 502+i%3), 4+random.NormFloat64()*0.7
		case i%10 < 9:
			r.Reason, r.Attempts = "ValidationFailed", 1
			r.Error, hoursAgo = fmt.Sprintf("line %d: quantity %d is negative", 1+i%4, -1-i%7), random.Float64()*14
		default:
			r.Error, r.Stack, hoursAgo = "panic: runtime error: invalid memory address or nil pointer dereference", stack, random.Float64()*2
		}
		r.Chain = []string{"*fmt.wrapError: handle " + id + ": " + r.Error, "*errors.errorString: " + r.Error}
		r.DeadAt = time.Now().Add(-time.Duration(hoursAgo * float64(time.Hour)))
		r.FirstFailure, r.Consumer, r.Host = r.DeadAt.Add(-time.Minute), "orders.billing", "billing-7d9f-x2x4q"
		r.TraceID = fmt.Sprintf("%016x%016x", random.Uint64(), random.Uint64())
		letters = append(letters, &deadletter.Letter{Record: r, Message: handler.Message{
			ID: id, Type: "OrderPlaced", ContentType: "application/json", EnqueuedAt: r.FirstFailure,
			Body:    fmt.Appendf(nil, `{"order":%q,"card":"4242-private"}`, id),
			Headers: handler.Headers{{Key: "tenant", Value: "north"}, {Key: "schema", Value: int32(3)}},
			Origin:  handler.Origin{Entity: "orders", Offset: int64(i)},
		}})
	}
	slices.SortFunc(letters, func(a, b *deadletter.Letter) int { return a.Record.DeadAt.Compare(b.Record.DeadAt) })
	q := &fake.Queue{Name: "orders.billing.dlq"}
	q.Add(letters...)
	return q
}

func configFor(t *testing.T, q deadletter.Queue) console.Config {
	return console.Config{
		Consumers:  []console.Consumer{{Source: "orders", Group: "billing"}},
		Open:       func(context.Context, console.Consumer) (deadletter.Queue, error) { return q, nil },
		Token:      token,
		JournalDir: t.TempDir(),
		Logger:     slog.New(slog.NewTextHandler(t.Output(), nil)),
	}
}

func open(t *testing.T, config console.Config) *console.Console {
	t.Helper()
	c, err := console.New(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	})
	return c
}

// A visitor calls a console without a network, so that it can do so on fake time.
type visitor struct {
	t       *testing.T
	console *console.Console
	cookie  string
}

type answer struct {
	*httptest.ResponseRecorder
	html string
}

func visit(t *testing.T, config console.Config) *visitor {
	v := &visitor{t: t, console: open(t, config)}
	v.cookie, _, _ = strings.Cut(v.get("?token="+token).Header().Get("Set-Cookie"), ";")
	return v
}

func (v *visitor) do(method, address, form string, headers ...string) answer {
	r := httptest.NewRequest(method, "http://localhost:8080/"+address, io.NopCloser(strings.NewReader(form)))
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	r.Header.Set("Cookie", v.cookie)
	for pair := range slices.Chunk(headers, 2) {
		if r.Header.Set(pair[0], pair[1]); pair[0] == "Host" {
			r.Host = pair[1]
		}
	}
	w := httptest.NewRecorder()
	v.console.ServeHTTP(w, r)
	return answer{w, w.Body.String()}
}

func (v *visitor) get(address string) answer { return v.do(http.MethodGet, address, "") }

// start posts a form whose page showed more letters than there are, unless it says otherwise.
func (v *visitor) start(form string, headers ...string) answer {
	return v.do(http.MethodPost, "start", billing+"&"+form+"&shown=1000000", headers...)
}

// confirm gives the hidden fields of the page that asks before a redrive.
func (v *visitor) confirm() url.Values {
	form := url.Values{}
	for _, field := range regexp.MustCompile(`type="hidden" name="(\w+)" value="(.*?)"`).FindAllStringSubmatch(v.get("confirm?do=redrive&"+billing).html, -1) {
		form.Add(field[1], field[2])
	}
	return form
}

// expect checks that a page holds each text.
func (v *visitor) expect(address string, texts ...string) {
	v.t.Helper()
	page := v.get(address).html
	for _, text := range texts {
		if !strings.Contains(page, text) {
			v.t.Errorf("%s lacks %q:\n%.6000s", address, text, page)
		}
	}
}
