package deadletter_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

func TestRecordListsCausesOutermostFirst(t *testing.T) {
	err := handler.Permanent("Declined", fmt.Errorf("charge: %w", errors.Join(errors.New("a"), errors.New("b"))))
	want := deadletter.Record{Reason: "Declined", Error: "charge: a\nb", Chain: []string{
		"*fmt.wrapError: charge: a b", "*errors.joinError: a b", "*errors.errorString: a", "*errors.errorString: b",
	}}
	if diff := cmp.Diff(want, deadletter.NewRecord("Declined", err)); diff != "" {
		t.Error(diff)
	}
}

func TestRecordOfHugeErrorIsSmallAndPrintable(t *testing.T) {
	huge := strings.Repeat("é\x1b[2J\xff", 200_000)
	var err error = &handler.PanicError{Value: huge, Stack: huge}
	for range 20 {
		err = errors.Join(err)
	}
	r := deadletter.NewRecord(huge, err)
	all := r.Reason + r.Error + r.Stack + strings.Join(r.Chain, "")
	if r.Stack == "" || len(all) > 10<<10 || !utf8.ValidString(all) || strings.Contains(all, "\x1b") {
		t.Errorf("the record has %d bytes, %d of them stack: %.80q", len(all), len(r.Stack), all)
	}
}

func deadMessage() (handler.Message, deadletter.Record) {
	return handler.Message{
			ID: "id\x00", Key: "\xff\xfe", Body: []byte("x"), Redrives: 2, EnqueuedAt: noon, ExpiresAt: noon.Add(time.Hour),
			Headers: handler.Headers{{Key: "n", Value: int16(7)}},
			Origin:  handler.Origin{Entity: "orders", RoutingKey: "eu", Partition: 3, Offset: 41},
		}, deadletter.Record{
			Reason: "Declined", Error: strings.Repeat("é", 500), Chain: []string{"a: b", "c: d"}, Stack: "main.f()\n\tf.go:1", Attempts: 8,
			Consumer: "billing", Source: "orders", Group: "billing", Host: "pod-1", TraceID: "abc", FirstFailure: noon, DeadAt: noon.Add(time.Minute),
		}
}

func TestParseRestoresMessageAndRecord(t *testing.T) {
	m, r := deadMessage()
	stored := handler.Message{ID: "the broker's own", Body: m.Body, Headers: append(r.Headers(&m, 1<<20), m.Headers...)}
	before := len(stored.Headers)
	if diff := cmp.Diff(&deadletter.Letter{Ref: "7", Message: m, Record: r}, deadletter.Parse("7", stored)); diff != "" {
		t.Error(diff)
	}
	if stored.Headers[before-1].Key != "n" || stored.Headers[0].Key != stamp.Reason {
		t.Errorf("Parse changed its argument's headers to %v", stored.Headers)
	}
}

func TestRecordHeadersKeepToAnyBudget(t *testing.T) {
	m, r := deadMessage()
	rapid.Check(t, func(t *rapid.T) {
		budget := rapid.IntRange(0, 2500).Draw(t, "budget")
		h := r.Headers(&m, budget)
		if h.Size() > budget || budget >= 40 && h.Text(stamp.Reason) != "Declined" || !utf8.ValidString(h.Text(stamp.Error)) {
			t.Errorf("%d bytes: %v", h.Size(), h)
		}
	})
}

func TestParseCountsAttemptsOfRetryCopyThatTheBrokerKilled(t *testing.T) {
	l := deadletter.Parse("", handler.Message{Headers: stamp.Write(&handler.Message{ID: "a"}, stamp.State{Attempts: 3})})
	if l.Record.Reason != "" || l.Record.Attempts != 3 || l.Message.ID != "a" {
		t.Errorf("got %+v", l)
	}
}
