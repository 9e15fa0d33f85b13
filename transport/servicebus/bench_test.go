package servicebus_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	sbtest "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

// BenchmarkConsume has 10 ms of round trip, a 5 ms handler and 256 in flight. The server
// shares the process. Run it with a fixed count, such as -benchtime 60000x.
func BenchmarkConsume(b *testing.B) {
	const inFlight, work = 256, 5 * time.Millisecond
	fill := func(b *testing.B) *namespace {
		n := startQueue(b, sbtest.Queue{})
		n.publish("orders", b.N, 0)
		n.SetLatency(10 * time.Millisecond)
		return n
	}
	report := func(b *testing.B) { b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s") }

	b.Run("Settle", func(b *testing.B) {
		n := fill(b)
		var handled atomic.Int64
		done := make(chan struct{})
		consume(b, n.client, worker.Consumer{Concurrency: inFlight}, func(context.Context, *handler.Message) error {
			time.Sleep(work)
			if handled.Add(1) == int64(b.N) {
				close(done)
			}
			return nil
		})
		b.ResetTimer()
		<-done
		n.awaitEmpty("orders")
		b.StopTimer()
		report(b)
	})

	b.Run("BatchLoop", func(b *testing.B) {
		receiver, err := fill(b).sdk().NewReceiverForQueue("orders", nil)
		check(b, err)
		_, err = receiver.PeekMessages(b.Context(), 1, nil)
		check(b, err)
		b.ResetTimer()
		for left := b.N; left > 0; {
			batch, err := receiver.ReceiveMessages(b.Context(), min(left, inFlight), nil)
			check(b, err)
			var handlers sync.WaitGroup
			for _, m := range batch {
				handlers.Go(func() {
					time.Sleep(work)
					if err := receiver.CompleteMessage(b.Context(), m, nil); err != nil {
						b.Error(err)
					}
				})
			}
			handlers.Wait()
			left -= len(batch)
		}
		b.StopTimer()
		report(b)
	})
}
