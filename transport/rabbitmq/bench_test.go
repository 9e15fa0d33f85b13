//go:build unix

package rabbitmq_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport/rabbitmq"
)

// Give these a fixed count, as in -benchtime 100000x, since each fills a queue first.

// filled gives a source with b.N messages in the queue that has the suffix.
func filled(b *testing.B, queueType rabbitmq.QueueType, suffix string) (*broker, *rabbitmq.Transport) {
	br := newBroker(b)
	tr := br.provision(rabbitmq.SourceConfig{QueueType: queueType})
	br.publish("", br.name+suffix, numbered(b.N, make([]byte, 256))...)
	return br, tr
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func measure(b *testing.B, run func()) {
	b.ReportAllocs()
	before := cpuTime()
	b.ResetTimer()
	run()
	b.StopTimer()
	b.ReportMetric(float64(cpuTime()-before)/float64(b.N), "cpu-ns/op")
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msgs/s")
}

func BenchmarkConsume(b *testing.B) {
	for _, queueType := range []rabbitmq.QueueType{rabbitmq.Quorum, rabbitmq.Classic} {
		b.Run(fmt.Sprint(queueType, "/raw"), func(b *testing.B) {
			br, _ := filled(b, queueType, "")
			ch := br.channel()
			defer ch.Close()
			check(b, ch.Qos(512, 0, false))
			measure(b, func() {
				deliveries := must(ch.Consume(br.name, "", false, false, false, false, nil))(b)
				for range b.N {
					if d := <-deliveries; d.DeliveryTag%64 == 0 {
						check(b, d.Ack(true))
					}
				}
			})
		})
		b.Run(fmt.Sprint(queueType, "/worker"), func(b *testing.B) {
			br, tr := filled(b, queueType, "")
			var handled atomic.Int64
			done := make(chan struct{})
			measure(b, func() {
				start(b, tr, inPlace(br.name), func(context.Context, *handler.Message) error {
					if handled.Add(1) == int64(b.N) {
						close(done)
					}
					return nil
				})
				<-done
			})
		})
	}
}

func BenchmarkPublish(b *testing.B) {
	b.Run("raw", func(b *testing.B) {
		br := newBroker(b)
		br.provision(rabbitmq.SourceConfig{})
		messages := numbered(b.N, make([]byte, 256))
		measure(b, func() { br.publish("", br.name, messages...) })
	})
	b.Run("redrive", func(b *testing.B) {
		br, tr := filled(b, rabbitmq.Quorum, ".dlq")
		manager := deadletter.Manager{Queue: br.deadLetters(tr), Source: br.name}
		measure(b, func() { must(manager.Redrive(b.Context(), deadletter.RedriveOptions{Trial: -1}))(b) })
	})
}

// BenchmarkBrowse also reports how long the first page takes, before and after a full read.
func BenchmarkBrowse(b *testing.B) {
	br, tr := filled(b, rabbitmq.Quorum, ".dlq")
	q := br.deadLetters(tr)
	firstPage := func() float64 {
		began := time.Now()
		browse(b, q, 50)
		return time.Since(began).Seconds() * 1000
	}
	fresh, before, peak, n := firstPage(), liveHeap(), 0, 0
	measure(b, func() {
		for _, err := range q.Browse(b.Context()) {
			check(b, err)
			if n++; n%50_000 == 0 {
				peak = max(peak, liveHeap()-before)
			}
		}
	})
	b.ReportMetric(fresh, "first-page-ms")
	b.ReportMetric(firstPage(), "first-page-again-ms")
	b.ReportMetric(float64(peak)/(1<<20), "heap-MiB")
}
