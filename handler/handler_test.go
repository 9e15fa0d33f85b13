package handler_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/settle/settle/handler"
)

func TestOutcomesSurviveWrappingAndTheOutermostWins(t *testing.T) {
	cause := errors.New("cause")
	failure, outage := handler.Outcome{Kind: handler.KindFailure}, handler.Outcome{Kind: handler.KindUnavailable}
	for _, c := range []struct {
		err  error
		want handler.Outcome
	}{
		{cause, failure},
		{handler.Permanent("Bad", cause), handler.Outcome{Kind: handler.KindPermanent, Reason: "Bad"}},
		{handler.Permanent("", nil), handler.Outcome{Kind: handler.KindPermanent, Reason: "PermanentFailure"}},
		{handler.RetryAfter(time.Hour, cause), handler.Outcome{Kind: handler.KindFailure, Delay: time.Hour}},
		{handler.Throttled(time.Hour, nil), handler.Outcome{Kind: handler.KindUnavailable, Delay: time.Hour}},
		{handler.Discard("Spam"), handler.Outcome{Kind: handler.KindDiscard, Reason: "Spam"}},
		{handler.Unavailable(handler.Permanent("Bad", cause)), outage},
		{handler.RetryAfter(-1, syscall.ECONNREFUSED), failure},
		{&net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}, outage},
		{&url.Error{Op: "Get", Err: &net.DNSError{}}, outage},
		{&url.Error{Op: "parse", Err: cause}, failure},
		{context.DeadlineExceeded, failure},
	} {
		for _, err := range []error{c.err, fmt.Errorf("wrapped: %w", c.err), errors.Join(cause, c.err)} {
			if got := handler.OutcomeOf(err); got != c.want {
				t.Errorf("OutcomeOf(%v) = %+v, want %+v", err, got, c.want)
			}
		}
	}
	if !errors.Is(handler.Permanent("Bad", cause), cause) || handler.OutcomeOf(nil).Kind != handler.KindSuccess {
		t.Error("an outcome hides its cause, or nil is no success")
	}
}

type order struct{ Quantity int }

func TestJSONNeverPassesAMissingValueOffAsZero(t *testing.T) {
	for _, body := range [][]byte{nil, {}, []byte("null"), []byte("\ufeff null\r\n"), []byte(" \n")} {
		m := &handler.Message{Body: body}
		err := handler.JSON(func(context.Context, order) error { return nil }).Handle(t.Context(), m)
		if got := handler.OutcomeOf(err).Reason; got != handler.ReasonMissingValue {
			t.Errorf("%q as a value gave %v", body, err)
		}
		got := &order{}
		if err := handler.JSON(func(_ context.Context, o *order) error { got = o; return nil }).Handle(t.Context(), m); err != nil || got != nil {
			t.Errorf("%q as a pointer gave %v, %v", body, got, err)
		}
	}
}

func TestJSONAcceptsAByteOrderMarkAndKeepsTheEnvelope(t *testing.T) {
	m := &handler.Message{Body: []byte("\ufeff{\"quantity\": 2}\r\n")}
	ran := false
	err := handler.JSON(func(ctx context.Context, o order) error {
		ran = o.Quantity == 2 && handler.MessageFrom(ctx) == m
		return nil
	}).Handle(t.Context(), m)
	if err != nil || !ran {
		t.Errorf("got %v, ran as expected: %v", err, ran)
	}
}

func TestMalformedBodyIsPermanentAndStaysOutOfTheError(t *testing.T) {
	for _, body := range []string{`{"Quantity": secret}`, `{"Quantity": "secret"}`, `"secret"`, `{} secret`, strings.Repeat("[", 1<<20)} {
		err := handler.JSON(func(context.Context, order) error { return nil }).Handle(t.Context(), &handler.Message{Body: []byte(body)})
		if handler.OutcomeOf(err).Reason != handler.ReasonMalformedBody || strings.Contains(err.Error(), "secret") {
			t.Errorf("%.30s gave %v", body, err)
		}
	}
}

func TestDecoderOutageIsNotBlamedOnTheBody(t *testing.T) {
	for cause, want := range map[error]handler.Kind{
		&net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}: handler.KindUnavailable,
		handler.Unavailable(errors.New("503")):              handler.KindUnavailable,
		context.DeadlineExceeded:                            handler.KindFailure,
		errors.New("bad magic byte"):                        handler.KindPermanent,
	} {
		h := handler.Decode(func(context.Context, *handler.Message) (int, error) { return 0, cause }, func(context.Context, int) error { return nil })
		if got := handler.OutcomeOf(h.Handle(t.Context(), &handler.Message{Body: []byte("x")})).Kind; got != want {
			t.Errorf("%v is of kind %d, want %d", cause, got, want)
		}
	}
}

func TestRouterPicksByType(t *testing.T) {
	named := func(name string) handler.Handler {
		return handler.Func(func(context.Context, *handler.Message) error { return errors.New(name) })
	}
	router := handler.Router{Types: map[string]handler.Handler{"Placed": named("placed")}}
	if err := router.Handle(t.Context(), &handler.Message{Type: "Placed"}); err.Error() != "placed" {
		t.Errorf("a known type gave %v", err)
	}
	unknown := &handler.Message{Type: "placed"}
	if err := router.Handle(t.Context(), unknown); handler.OutcomeOf(err).Reason != handler.ReasonUnknownType || !strings.Contains(err.Error(), `"Placed"`) {
		t.Errorf("an unknown type gave %v", err)
	}
	router.Fallback = named("fallback")
	if err := router.Handle(t.Context(), unknown); err.Error() != "fallback" {
		t.Errorf("with a fallback it gave %v", err)
	}
}

func TestHeadersKeepOrderTypesAndRepeats(t *testing.T) {
	h := handler.Headers{
		{Key: "a", Value: "first"}, {Key: "n", Value: uint8(7)}, {Key: "a", Value: []byte("last")},
		{Key: "text", Value: []byte("-12")}, {Key: "huge", Value: uint64(1 << 63)},
	}
	if h.Text("a") != "last" || h.Text("n") != "" || len(slices.Collect(h.Values("a"))) != 2 {
		t.Errorf("text is read wrongly from %v", h)
	}
	for key, want := range map[string]int64{"n": 7, "text": -12, "huge": 0, "a": 0, "absent": 0} {
		if got, ok := h.Int(key); got != want || ok != (want != 0) {
			t.Errorf("Int(%q) = %d, %v", key, got, ok)
		}
	}
	if changed := h.With("a", "only"); len(changed) != 4 || changed.Text("a") != "only" || h[0].Value != "first" {
		t.Errorf("With gave %v and left %v", changed, h)
	}
}

func TestAddressThatDoesNotParseIsBlamedOnTheBody(t *testing.T) {
	parseURL := func(_ context.Context, m *handler.Message) (*url.URL, error) { return url.Parse(string(m.Body)) }
	for _, h := range []handler.Handler{
		handler.JSON(func(context.Context, net.IP) error { return nil }),
		handler.Decode(parseURL, func(context.Context, *url.URL) error { return nil }),
	} {
		err := h.Handle(t.Context(), &handler.Message{Body: []byte(`"secret%"`)})
		if handler.OutcomeOf(err).Reason != handler.ReasonMalformedBody || strings.Contains(err.Error(), "secret") {
			t.Errorf("got %v", err)
		}
	}
}
