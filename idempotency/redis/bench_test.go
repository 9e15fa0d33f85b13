package redis_test

import (
	"context"
	"crypto/rand"
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/redis"
	"github.com/settle/settle/internal/testenv"
)

func drive(b *testing.B, handle func(ctx context.Context, id string) error) {
	const inFlight = 256
	b.SetParallelism(max(inFlight/runtime.GOMAXPROCS(0), 1))
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			if err := handle(b.Context(), rand.Text()); err != nil {
				b.Error(err)
			}
		}
	})
	b.StopTimer()
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msgs/s")
}

func BenchmarkTwoCommands(b *testing.B) {
	prefix, client := newPrefix(b), connect(b, testenv.URL(b, testenv.Redis))
	drive(b, func(ctx context.Context, id string) error {
		return errors.Join(client.SetNX(ctx, prefix+id, "claimed", time.Minute).Err(), client.Set(ctx, prefix+id, "done", time.Hour).Err())
	})
}

func BenchmarkStore(b *testing.B) {
	inbox := newInbox(b, connect(b, testenv.URL(b, testenv.Redis)), redis.Config{Prefix: newPrefix(b)})
	drive(b, func(ctx context.Context, id string) error {
		return inbox.Do(ctx, idempotency.Key{ID: id}, &handler.Message{}, handler.Func(nothing))
	})
}
