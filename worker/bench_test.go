package worker_test

import (
	"context"
	"log/slog"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

// A firehose is a transport that costs next to nothing, so that what is left is the worker.
type firehose struct {
	transport.Transport
	ids   string // idLength bytes each, so that the collector has no pointers to follow
	keys  []string
	lease *transport.Lease
	left  atomic.Int64
	done  func()
}

func (*firehose) System() string                       { return "firehose" }
func (*firehose) Traits() transport.Traits             { return transport.Traits{} }
func (*firehose) Probe(context.Context) (int64, error) { return -1, nil }
func (f *firehose) Lease() *transport.Lease            { return f.lease }

const idLength = 16

type nozzle struct{ *firehose }

func (nozzle) Close(context.Context) error { return nil }

func (f *firehose) Open(context.Context, transport.Source, transport.Plan) (transport.Receiver, error) {
	return nozzle{f}, nil
}

func (f *firehose) Receive(ctx context.Context, sink transport.Sink) error {
	body := make([]byte, 256)
	var batch []*transport.Delivery
	total := len(f.ids) / idLength
	for sent := 0; sent < total; batch = batch[:0] {
		room, err := sink.Room(ctx)
		if err != nil {
			return err
		}
		deliveries := make([]transport.Delivery, min(room.Messages, total-sent))
		for i := range deliveries {
			d := &deliveries[i]
			d.Message.ID, d.Message.Key, d.Message.Body, d.Receipt = f.ids[sent*idLength:][:idLength], f.keys[sent%len(f.keys)], body, f
			batch, sent = append(batch, d), sent+1
		}
		sink.Deliver(batch...)
	}
	<-ctx.Done()
	return nil
}

func (f *firehose) Settle(_ context.Context, settlements []transport.Settlement) {
	if f.left.Add(-int64(len(settlements))) == 0 {
		f.done()
	}
}

// pump returns a function that takes n messages through a worker with default settings.
func pump(tb testing.TB, n int, keys []string, register func(*worker.Worker)) func() {
	ids := strings.Join(numbered("order-%010d", n), "")
	return func() {
		ctx, stop := context.WithCancel(tb.Context())
		defer stop()
		f := &firehose{ids: ids, keys: keys, lease: transport.NewLease(), done: stop}
		f.left.Store(int64(n))
		w := worker.New(f, worker.Config{Logger: slog.New(slog.DiscardHandler)})
		register(w)
		if err := w.Run(ctx); err != nil {
			tb.Fatal(err)
		}
	}
}

func handleNothing(w *worker.Worker) {
	w.Handle(worker.Consumer{Source: source}, handler.Func(succeed))
}

func handleBatchesOfNothing(w *worker.Worker) {
	w.HandleBatch(worker.Consumer{Source: source}, handler.BatchFunc(func(context.Context, []*handler.Message) error { return nil }))
}

// BenchmarkWorker times all that lies between a transport and a handler that does nothing.
func BenchmarkWorker(b *testing.B) {
	measure := func(name string, keys []string, register func(*worker.Worker)) {
		b.Run(name, func(b *testing.B) {
			run := pump(b, b.N, keys, register)
			b.ReportAllocs()
			b.ResetTimer()
			run()
		})
	}
	measure("unkeyed", []string{""}, handleNothing)
	for _, n := range []int{1, 1000, 100_000} {
		measure("keys="+strconv.Itoa(n), numbered("key-%d", n), handleNothing)
	}
	measure("batches", []string{""}, handleBatchesOfNothing)
}

func TestAMessageCostsAtMostEightAllocations(t *testing.T) {
	const n = 20_000
	if each := testing.AllocsPerRun(1, pump(t, n, numbered("key-%d", 100), handleNothing)) / n; each > 8 {
		t.Errorf("a message costs %.1f allocations", each)
	}
}
