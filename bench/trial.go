package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime/pprof"
	"sync/atomic"
	"time"
)

// The brokers, stores, and ways to use a SQL store.
const (
	onKafka      = "kafka"
	onRabbitMQ   = "rabbitmq"
	onServiceBus = "servicebus"

	inPostgres = "postgres"
	inRedis    = "redis"

	inTx    = "tx"
	queued  = "queued"
	batches = "batches"
)

// trialVariable carries a trial to the process that runs it.
const trialVariable = "SETTLE_BENCH_TRIAL"

// A trial is one run of one client.
type trial struct {
	Client, Broker string
	Shape          shape
	Store, Mode    string

	// Work is how long the handler sleeps, on average if Uneven is set.
	Work   time.Duration
	Uneven bool
	// Exact has it wait for Work with a [waiter], and not with time.Sleep.
	Exact bool
	// InFlight is how many handlers may run. Zero leaves each client at its best for a no-op.
	InFlight, Receivers, Processes int
	// Conns is the size of the store's pool, or zero for its default.
	Conns int
	// Flaky fails every tenth message once.
	Flaky, Decode, Telemetry bool
	// PerSecond publishes at this rate during the run, and Sends leaves publishing to the client.
	PerSecond int
	Sends     bool
	// AsCopies gives what it sends the headers of a redriven message.
	AsCopies bool
	// Timing starts after Warm, or by default a second or an eighth of the messages, and lasts up to Span.
	Warm, Span time.Duration

	// The rest is filled in for each run.
	URL, StoreURL, Group, Profile string
	Sources                       []string
}

// A client consumes or sends until ctx ends, and tells the meter of each message.
type client func(ctx context.Context, t trial, m *meter) error

func clientFor(t trial) client {
	return map[string]client{
		"kafka/settle": settleClient, "rabbitmq/settle": settleClient, "servicebus/settle": settleClient,
		"kafka/redrive": settleRedrive, "rabbitmq/redrive": settleRedrive, "servicebus/redrive": settleRedrive,
		"kafka/publish": settlePublish, "rabbitmq/publish": settlePublish, "servicebus/publish": settlePublish,
		"kafka/raw-publish": rawPublish, "rabbitmq/raw-publish": rawPublish, "servicebus/raw-publish": rawPublish,
		"kafka/raw-move": rawMove, "rabbitmq/raw-move": rawMove, "servicebus/raw-move": rawMove,
		"kafka/watermill": watermillKafka, "rabbitmq/watermill": watermillRabbitMQ,
		"kafka/gocloud": gocloudKafka, "rabbitmq/gocloud": gocloudRabbitMQ, "servicebus/gocloud": gocloudServiceBus,
		"kafka/raw": rawKafka, "rabbitmq/raw": rawRabbitMQ, "servicebus/raw": rawServiceBus,
		"kafka/sleepers": sleepers,
		"/settle":        settleStore, "/raw": rawStore,
	}[t.Broker+"/"+t.Client]
}

// sleepers runs the handler with no broker, which shows what the machine's timers allow.
func sleepers(ctx context.Context, t trial, m *meter) error {
	var calls atomic.Int64
	return repeat(ctx, t.InFlight, func(context.Context) error {
		if n := calls.Add(1); n <= int64(t.InFlight) { // out of step, as a consumer's handlers are
			time.Sleep(t.Work * time.Duration(n) / time.Duration(t.InFlight))
		}
		return m.handle(nil)
	})
}

// drainLimit is how long a client gets to stop. A handler may be asleep for longer.
const drainLimit = 2 * time.Second

// runTrial is the life of a contender's process. It prints one [sample].
func runTrial(spec string) error {
	var t trial
	if err := json.Unmarshal([]byte(spec), &t); err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(context.Background())
	defer stop(nil)
	m := newMeter(t)
	go func() {
		stop(cmp.Or(clientFor(t)(ctx, t, m), errors.New("the client stopped early")))
		close(m.stopped)
	}()

	if t.Profile != "" {
		select { // what a client does before its first message is not part of the figures
		case <-m.first:
		case <-ctx.Done():
		}
		file, err := os.Create(t.Profile)
		if err == nil {
			err = pprof.StartCPUProfile(file)
		}
		if err != nil {
			return err
		}
	}
	s, err := m.measure(ctx)
	pprof.StopCPUProfile()
	if err != nil {
		return fmt.Errorf("%s: %w", t.Client, err)
	}

	stop(nil)
	began := time.Now()
	select {
	case <-m.stopped:
	case <-time.After(drainLimit):
	}
	s.Drain = milliseconds(time.Since(began))
	return json.NewEncoder(os.Stdout).Encode(s)
}
