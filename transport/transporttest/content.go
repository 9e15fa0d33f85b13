package transporttest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/go-cmp/cmp"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

// rich returns a message that uses every field.
func (s *suite) rich() handler.Outgoing {
	return handler.Outgoing{
		ID: "rich", Type: "OrderPlaced", Key: "customer-ü", CorrelationID: "checkout-7", ContentType: "application/octet-stream",
		Body: []byte("\x00\xff\xfe<b>\r\n\x1b[2J"), Headers: s.Headers,
	}
}

// wantContent compares m with what was published. A broker may add headers, and reorder those with different keys.
func (s *suite) wantContent(what string, m handler.Message, want handler.Outgoing) {
	s.Helper()
	if slices.ContainsFunc(m.Headers, stamp.Owned) {
		s.Errorf("%s shows Settle's own headers: %v", what, m.Headers)
	}
	got := handler.Outgoing{ID: m.ID, Type: m.Type, Key: m.Key, CorrelationID: m.CorrelationID, ContentType: m.ContentType, Body: m.Body}
	byKey := func(a, b handler.Header) int { return strings.Compare(a.Key, b.Key) }
	for _, h := range m.Headers {
		if _, ok := want.Headers.Get(h.Key); ok {
			got.Headers = append(got.Headers, h)
		}
	}
	slices.SortStableFunc(got.Headers, byKey)
	want.Headers = slices.SortedStableFunc(slices.Values(want.Headers), byKey)
	if diff := cmp.Diff(want, got, cmp.Exporter(func(reflect.Type) bool { return true })); diff != "" {
		s.Errorf("%s differs from what was published (-want +got):\n%s", what, diff)
	}
}

func publishKeepsEveryField(s *suite) {
	s.setup()
	s.start(plain(), succeed)
	s.publish(s.rich(), handler.Outgoing{Key: "unnamed"}, handler.Outgoing{Key: "unnamed"})
	m := s.awaitCalls("rich", 1)[0].Message
	s.wantContent("the message", m, s.rich())
	if m.Attempt != 1 || m.Redrives != 0 || m.Origin.Entity == "" || !m.ExpiresAt.IsZero() && time.Until(m.ExpiresAt) < time.Hour {
		s.Errorf("it has attempt %d, %d redrives, origin %q and expiry %v", m.Attempt, m.Redrives, m.Origin, m.ExpiresAt)
	}

	s.await("the messages that had no id", func() bool { return len(s.calls()) >= 3 })
	var ids []string
	for _, c := range s.calls() {
		ids = append(ids, c.ID)
	}
	if ids = distinct(ids); len(ids) != 3 || ids[0] == "" {
		s.Errorf("three messages have the ids %q", ids)
	}
	forged := handler.Outgoing{Key: "key", Headers: handler.Headers{{Key: stamp.Attempt, Value: "9"}}}
	if s.operator.Publish(s.ctx(), s.Source.Name, forged) == nil {
		s.Error("a message with a reserved header was published")
	}
}

func delayIsNeverEarly(s *suite) {
	const delay = 1500 * time.Millisecond
	s.setup()
	s.start(plain(), succeed)
	delayed := s.rich()
	delayed.Delay = delay
	sent := time.Now()
	s.publish(delayed)
	c := s.awaitCalls(delayed.ID, 1)[0]
	if waited := c.start.Sub(sent); waited < delay-5*time.Millisecond || c.Attempt != 1 {
		s.Errorf("it ran as attempt %d after %v, with a delay of %v", c.Attempt, waited, delay)
	}
	s.wantContent("the message", c.Message, s.rich())
}

func expiredMessageIsDeadLettered(s *suite) {
	s.setup()
	c := plain()
	c.Name = "paused"
	p := s.start(c, succeed)
	s.must(p.Pause(c.Name))
	s.publish(handler.Outgoing{ID: "brief", Key: "key", TTL: linger}, handler.Outgoing{ID: "lasting", Key: "key", TTL: time.Hour})
	time.Sleep(2 * linger)
	s.must(p.Resume(c.Name))

	if left := time.Until(s.awaitCalls("lasting", 1)[0].ExpiresAt); left < 50*time.Minute || left > time.Hour {
		s.Errorf("a message with a TTL of an hour expires in %v", left)
	}
	if reason := s.awaitLetter("brief").Record.Reason; !strings.Contains(strings.ToLower(reason), "expired") {
		s.Errorf("the reason is %q", reason)
	}
	s.wantAttempts("brief")
	s.redrive(s.dlq(), deadletter.Options{})
	s.awaitHandled("brief")
}

func peekLeavesMessages(s *suite) {
	s.setup()
	peeker, ok := s.operator.(transport.Peeker)
	s.need(ok, "transport that can peek")
	ids := s.publish(numbered("m", 6, 2)...)
	for range 2 {
		var seen []string
		for m, err := range peeker.Peek(s.ctx(), s.Source) {
			if errors.Is(err, errors.ErrUnsupported) {
				s.T.Skip(err)
			}
			s.must(err)
			seen = append(seen, m.ID)
		}
		if slices.Sort(seen); !slices.Equal(seen, ids) {
			s.Errorf("a peek showed %q, want %q", seen, ids)
		}
	}
	s.start(plain(), succeed)
	s.awaitHandled(ids...)
	s.wantNoAttemptSpent()
	s.wantKeyOrder()
}

func explode() { panic("the ledger is closed") }

func deadLetterExplainsItself(s *suite) {
	s.setup()
	c := s.viaBroker()
	c.Name, c.Retry.MaxAttempts = "ledger", 2
	began := time.Now().Add(-time.Second)
	p := s.start(c, func(_ context.Context, m *handler.Message) error {
		if m.ID == "rich" {
			explode()
		}
		return handler.Permanent("NoAccount", fmt.Errorf("load the account: %w", fs.ErrNotExist))
	})
	s.publish(s.rich(), handler.Outgoing{ID: "wrapped"})
	s.awaitSettled(p, transport.DeadLetter, "rich", "wrapped")
	letters := s.awaitLetters(s.dlq(), "rich", "wrapped")

	l, first := letters["rich"], s.callsOf("rich")[0]
	s.wantContent("the dead letter", l.Message, s.rich())
	got := l.Record
	want := deadletter.Record{
		Reason: deadletter.ReasonExhausted, Error: "panic: the ledger is closed", Attempts: 2,
		Consumer: c.Name, Source: s.Source.Name, Group: s.Source.Group, Host: p.name,
		Chain: got.Chain, Stack: got.Stack, FirstFailure: got.FirstFailure, DeadAt: got.DeadAt,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		s.Errorf("the record differs (-want +got):\n%s", diff)
	}
	if !strings.Contains(got.Stack, "transporttest.explode") {
		s.Errorf("the stack does not show the panic:\n%s", got.Stack)
	}
	if !got.FirstFailure.After(began) || !got.DeadAt.After(got.FirstFailure) || got.DeadAt.After(time.Now()) {
		s.Errorf("it first failed at %v and died at %v", got.FirstFailure, got.DeadAt)
	}
	if l.Message.Origin != first.Origin || !l.Message.EnqueuedAt.Equal(first.EnqueuedAt) {
		s.Errorf("it arrived in %v at %v, but its dead letter says %v at %v", first.Origin, first.EnqueuedAt, l.Message.Origin, l.Message.EnqueuedAt)
	}
	if l.Ref == "" || l.Foreign || l.Unsendable != "" {
		s.Errorf("it has Ref %q, Foreign %v and Unsendable %q", l.Ref, l.Foreign, l.Unsendable)
	}

	r := letters["wrapped"].Record
	if r.Reason != "NoAccount" || r.Attempts != 1 || len(r.Chain) != 2 || !strings.Contains(r.Chain[0], "load the account") {
		s.Errorf("a permanent failure has the record %+v", r)
	}
}

func contentSurvivesRetryAndRedrive(s *suite) {
	s.setup()
	c := deduplicating(s.viaBroker())
	c.Retry.MaxAttempts = 2
	p := s.start(c, func(_ context.Context, m *handler.Message) error {
		if m.Redrives == 0 {
			return errFailed
		}
		return nil
	})
	s.publish(s.rich())
	s.awaitSettled(p, transport.DeadLetter, "rich")
	m := s.dlq()
	s.awaitLetters(m, "rich")
	if r, err := m.Redrive(s.ctx(), deadletter.RedriveOptions{}); err != nil || r.Done != 0 || r.Skipped.Keyed != 1 {
		s.Errorf("a keyed letter was redriven without consent: %+v, %v", r, err)
	}
	s.redrive(m, deadletter.Options{})
	s.awaitHandled("rich")

	s.wantAttempts("rich", 1, 2, 1)
	calls := s.calls()
	for i, c := range calls {
		s.wantContent(fmt.Sprint("run ", i+1), c.Message, s.rich())
		if c.Origin != calls[0].Origin {
			s.Errorf("run %d has origin %v, want %v", i+1, c.Origin, calls[0].Origin)
		}
	}
	s.awaitLetters(m)
}

func traceSurvivesCopies(s *suite) {
	s.setup()
	provider := sdktrace.NewTracerProvider()
	var mu sync.Mutex
	traces := map[string][]string{}
	c := s.viaBroker()
	c.Retry.MaxAttempts = 2
	p := s.startWith(worker.Config{TracerProvider: provider}, c, func(ctx context.Context, m *handler.Message) error {
		mu.Lock()
		defer mu.Unlock()
		traces[m.ID] = append(traces[m.ID], trace.SpanContextFromContext(ctx).TraceID().String())
		if m.Redrives == 0 {
			return errFailed
		}
		return nil
	})
	ctx, span := provider.Tracer("producer").Start(s.ctx(), "checkout")
	defer span.End()
	s.must(p.Publish(ctx, s.Source.Name, named("key", "traced")...))
	s.send("untraced")
	s.awaitSettled(p, transport.DeadLetter, "traced", "untraced")
	m := s.dlq()
	letters := s.awaitLetters(m, "traced", "untraced")
	s.redrive(m, deadletter.Options{})
	s.awaitHandled("traced", "untraced")

	mu.Lock()
	defer mu.Unlock()
	traces["traced"] = append(traces["traced"], span.SpanContext().TraceID().String())
	for id, l := range letters {
		if all := distinct(append(traces[id], l.Record.TraceID)); len(all) != 1 {
			s.Errorf("the runs and dead letter of the %s message are in traces %q", id, all)
		}
	}
}

func (s *suite) failAtLength(m handler.Outgoing) *deadletter.Letter {
	s.Helper()
	s.setup()
	c := s.viaBroker()
	c.Retry.MaxAttempts = 2
	p := s.start(c, func(context.Context, *handler.Message) error { return errors.New(strings.Repeat("é\xff", 1<<20/3)) })
	s.publish(m)
	s.awaitSettled(p, transport.DeadLetter, m.ID)
	l := s.awaitLetter(m.ID)
	if !bytes.Equal(l.Message.Body, m.Body) || l.Record.Reason != deadletter.ReasonExhausted {
		s.Errorf("the dead letter has reason %q, and %d bytes of body that should be the %d sent", l.Record.Reason, len(l.Message.Body), len(m.Body))
	}
	return l
}

func hugeErrorIsCutToFit(s *suite) {
	if text := s.failAtLength(named("key", "m")[0]).Record.Error; !strings.HasPrefix(text, "é") || len(text) > 64<<10 {
		s.Errorf("the error has %d bytes: %.40q", len(text), text)
	}
}

func largestMessageIsDeadLettered(s *suite) {
	s.need(s.MaxBody > 0, "MaxBody")
	body := make([]byte, s.MaxBody)
	_, _ = rand.Read(body) // so that it does not compress
	s.failAtLength(handler.Outgoing{ID: "m", Key: "k", Body: body})
}

func missingValueIsNeverZero(s *suite) {
	type order struct{ Quantity int }
	s.setup()
	byValue := handler.JSON(func(_ context.Context, o order) error {
		if o.Quantity != 3 {
			s.Errorf("the handler got %+v", o)
		}
		return nil
	})
	byPointer := handler.JSON(func(_ context.Context, o *order) error {
		if o != nil {
			s.Errorf("the handler got %+v, want nil", o)
		}
		return nil
	})
	s.start(plain(), func(ctx context.Context, m *handler.Message) error {
		if strings.HasPrefix(m.ID, "pointer") {
			return byPointer.Handle(ctx, m)
		}
		return byValue.Handle(ctx, m)
	})
	malformed := []byte("{\"Quantity\": \xff")
	s.publish(handler.Outgoing{ID: "marked", Body: []byte("\ufeff{\"Quantity\":3}")}, handler.Outgoing{ID: "malformed", Body: malformed})
	for name, body := range map[string][]byte{"nil": nil, "empty": {}, "null": []byte("null")} {
		s.publish(handler.Outgoing{ID: name, Body: body}, handler.Outgoing{ID: "pointer-" + name, Body: body})
	}

	s.awaitHandled("marked", "pointer-nil", "pointer-empty", "pointer-null")
	for id, l := range s.awaitLetters(s.dlq(), "malformed", "nil", "empty", "null") {
		want := handler.ReasonMissingValue
		if id == "malformed" {
			if want = handler.ReasonMalformedBody; !bytes.Equal(l.Message.Body, malformed) {
				s.Errorf("the malformed body became %q", l.Message.Body)
			}
		}
		if l.Record.Reason != want || l.Record.Attempts != 1 {
			s.Errorf("%s has reason %q after %d attempts, want %q after one", id, l.Record.Reason, l.Record.Attempts, want)
		}
	}
}
