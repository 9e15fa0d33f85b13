package kafka_test

import (
	"bytes"
	"context"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
)

// A link is an open receiver with a sink that does only what the test tells it to.
type link struct {
	transport.Receiver
	t     testing.TB
	log   *logBuffer
	stop  context.CancelFunc
	ended chan struct{}
	err   error // of Receive, once it has ended

	mu       sync.Mutex
	waiting  []*transport.Delivery
	paused   bool
	asked    int // calls of Room
	reported error
	onDrain  func(context.Context, *transport.Lease)
}

type logBuffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}

func plan() transport.Plan {
	return transport.Plan{Concurrency: 8, Window: 1 << 20, WindowBytes: 1 << 30, Ordered: true, Grace: time.Minute, Logger: slog.New(slog.DiscardHandler)}
}

func withRetryTopics(p *transport.Plan) { p.BrokerRetry = true }

func receive(t testing.TB, k transport.Transport, source transport.Source, edits ...func(*transport.Plan)) *link {
	t.Helper()
	l := &link{t: t, log: new(logBuffer), ended: make(chan struct{})}
	p := plan()
	p.Logger = slog.New(slog.NewTextHandler(l.log, nil))
	for _, edit := range edits {
		edit(&p)
	}
	var err error
	l.Receiver, err = k.Open(t.Context(), source, p)
	check(t, err)
	ctx, stop := context.WithCancel(context.Background())
	l.stop = stop
	go func() {
		defer close(l.ended)
		l.err = l.Receive(ctx, l)
	}()
	t.Cleanup(func() {
		if _ = l.end(context.Background()); t.Failed() {
			t.Logf("Receive returned %v, and logged:\n%s", l.err, l.log)
		}
	})
	return l
}

func (l *link) Room(ctx context.Context) (transport.Room, error) {
	for ctx.Err() == nil {
		l.mu.Lock()
		paused := l.paused
		l.asked++
		l.mu.Unlock()
		if !paused {
			return transport.Room{Messages: 1000, Bytes: 1 << 30}, nil
		}
		time.Sleep(5 * time.Millisecond)
	}
	return transport.Room{}, ctx.Err()
}

func (l *link) Deliver(deliveries ...*transport.Delivery) {
	l.locked(func() { l.waiting = append(l.waiting, deliveries...) })
}

func (l *link) Drain(ctx context.Context, lease *transport.Lease) {
	var onDrain func(context.Context, *transport.Lease)
	l.locked(func() { onDrain = l.onDrain })
	if onDrain != nil {
		onDrain(ctx, lease)
	}
}

func (l *link) Report(err error) { l.locked(func() { l.reported = err }) }

func (l *link) locked(fn func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	fn()
}

func (l *link) report() (err error) {
	l.locked(func() { err = l.reported })
	return err
}

// take waits for the next n deliveries.
func (l *link) take(n int) (taken []*transport.Delivery) {
	l.t.Helper()
	testenv.Eventually(l.t, "deliveries", func() bool {
		l.locked(func() {
			if len(l.waiting) >= n {
				taken, l.waiting = slices.Clone(l.waiting[:n]), slices.Clone(l.waiting[n:])
			}
		})
		if taken == nil && l.hasEnded() {
			l.t.Fatalf("Receive returned %v before %d deliveries", l.err, n)
		}
		return taken != nil
	})
	return taken
}

func (l *link) takeAll() (taken []*transport.Delivery) {
	l.locked(func() { taken, l.waiting = l.waiting, nil })
	return taken
}

// try returns the error of each settlement.
func (l *link) try(settlements ...transport.Settlement) []error {
	l.Settle(l.t.Context(), settlements)
	errs := make([]error, len(settlements))
	for i, s := range settlements {
		errs[i] = s.Err
	}
	return errs
}

func (l *link) settle(settlements ...transport.Settlement) {
	l.t.Helper()
	for _, err := range l.try(settlements...) {
		check(l.t, err)
	}
}

func each(action transport.Action, deliveries ...*transport.Delivery) []transport.Settlement {
	settlements := make([]transport.Settlement, len(deliveries))
	for i, d := range deliveries {
		settlements[i] = transport.Settlement{Delivery: d, Action: action}
	}
	return settlements
}

func (l *link) complete(deliveries ...*transport.Delivery) {
	l.t.Helper()
	l.settle(each(transport.Complete, deliveries...)...)
}

func deadLetter(source transport.Source, d *transport.Delivery, cause error) transport.Settlement {
	record := deadletter.NewRecord("Failed", cause)
	record.Source, record.Group, record.DeadAt = source.Name, source.Group, time.Now()
	return transport.Settlement{Delivery: d, Action: transport.DeadLetter, Copy: &transport.Copy{Record: &record}}
}

func (l *link) end(ctx context.Context) error {
	l.stop()
	<-l.ended
	return l.Close(ctx)
}

func (l *link) close() {
	l.t.Helper()
	check(l.t, l.end(l.t.Context()))
}

// crash closes the link without a word to the broker.
func (l *link) crash() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = l.end(ctx)
}

// failure waits until Receive ends by itself.
func (l *link) failure() error {
	l.t.Helper()
	select {
	case <-l.ended:
	case <-time.After(testenv.Patience):
		l.t.Fatal("Receive did not return")
	}
	return l.err
}

func offsets(deliveries []*transport.Delivery) []int64 {
	all := make([]int64, len(deliveries))
	for i, d := range deliveries {
		all[i] = d.Message.Origin.Offset
	}
	return all
}

func (l *link) hasEnded() bool {
	select {
	case <-l.ended:
		return true
	default:
		return false
	}
}
