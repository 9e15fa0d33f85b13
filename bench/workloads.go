package main

import (
	"slices"
	"time"
)

// A workload is one comparison. Its first contender is the one that ratios are of.
type workload struct {
	name, about string
	base        trial
	contenders  []contender
}

// A contender is a client, perhaps with a change to the trial.
type contender struct {
	name, client string
	change       func(*trial)
}

func plain(clients ...string) (contenders []contender) {
	for _, client := range clients {
		contenders = append(contenders, contender{name: client, client: client})
	}
	return contenders
}

func inFlight(n int) func(*trial) { return func(t *trial) { t.InFlight = n } }

// txOn64 gives Tx the pool that the hand-written code is fastest on, and messages to wait for it.
func txOn64(t *trial) { t.Mode, t.InFlight, t.Conns = inTx, 128, 64 }

const slow = 5 * time.Millisecond

func kafkaTrial(messages int) trial {
	return trial{Broker: onKafka, Shape: shape{Messages: messages, Bytes: 256, Headers: 1, Keys: 10_000, Partitions: 8}}
}

func rabbitTrial(messages int) trial {
	return trial{Broker: onRabbitMQ, Shape: shape{Messages: messages, Bytes: 256, Headers: 1}}
}

func serviceBusTrial(messages int) trial {
	return trial{Broker: onServiceBus, Shape: shape{Messages: messages, Bytes: 256, Headers: 1, RoundTrip: 10 * time.Millisecond}}
}

func (t trial) with(change func(*trial)) trial {
	change(&t)
	return t
}

func (t trial) sleeping(d time.Duration, inFlight int) trial {
	t.Work, t.InFlight = d, inFlight
	return t
}

func workloads() []workload { return slices.Concat(targets(), wide()) }

func targets() []workload {
	all := []workload{
		{"kafka/noop", "no-op handler, 8 partitions, 10,000 keys", kafkaTrial(2_000_000), plain("settle", "watermill", "gocloud", "raw")},
		{"kafka/slow-256", "5 ms handler, 256 in flight, in key order; the ceiling is 51,200", kafkaTrial(250_000).sleeping(slow, 256).with(func(t *trial) { t.Span = 3 * time.Second }), plain("settle", "watermill", "gocloud", "sleepers")},
		{"kafka/wait-256", "the same, with a handler that waits as for the network, and so takes no more than its 5 ms", kafkaTrial(250_000).sleeping(slow, 256).with(func(t *trial) { t.Span, t.Exact = 3*time.Second, true }), plain("settle", "watermill", "gocloud", "sleepers")},
		{"kafka/slow-1024", "5 ms handler, 1,024 in flight, in key order; the ceiling is 204,800", kafkaTrial(600_000).sleeping(slow, 1024), plain("settle", "watermill", "gocloud", "sleepers")},
		{"rabbitmq/noop", "no-op handler, quorum queue", rabbitTrial(80_000), plain("settle", "watermill", "gocloud", "raw")},
		{"rabbitmq/slow-512", "5 ms handler, 512 in flight; the ceiling is 102,400", rabbitTrial(70_000).sleeping(slow, 512), plain("settle", "watermill", "gocloud", "raw")},
		{"servicebus/slow-256", "test server, 10 ms round trip, 5 ms handler, 256 in flight", serviceBusTrial(80_000).sleeping(slow, 256), []contender{
			{name: "settle", client: "settle"},
			{name: "gocloud", client: "gocloud"},
			{"gocloud, 8 receivers", "gocloud", func(t *trial) { t.Receivers = 8 }},
			{"gocloud, 16 receivers", "gocloud", func(t *trial) { t.Receivers = 16 }},
			{name: "SDK batch loop", client: "raw"},
		}},
		{"effects/kafka-postgres", "Kafka to PostgreSQL, effects once", kafkaTrial(400_000).with(func(t *trial) { t.Store = inPostgres }), []contender{
			{"settle, batches", "settle", func(t *trial) { t.Mode, t.InFlight = batches, 4 }},
			{"settle, queued", "settle", func(t *trial) { t.Mode, t.InFlight = queued, 512 }},
			{"settle, Tx, 64 connections", "settle", txOn64},
			{"settle, Tx, default pool", "settle", func(t *trial) { t.Mode, t.InFlight = inTx, 64 }},
			{"raw, a transaction each", "raw", inFlight(64)},
		}},
		{"store/postgres", "the inbox alone, against a hand-written transaction for each message", trial{Store: inPostgres}, []contender{
			{"hand-written, 64", "raw", inFlight(64)},
			{"hand-written, 32", "raw", inFlight(32)},
			{"hand-written, 128", "raw", inFlight(128)},
			{"Tx, 64 connections", "settle", txOn64},
			{"Tx, default pool", "settle", func(t *trial) { t.Mode, t.InFlight = inTx, 64 }},
			{"queued, 512", "settle", func(t *trial) { t.Mode, t.InFlight = queued, 512 }},
			{"batches, 4 of 128", "settle", func(t *trial) { t.Mode, t.InFlight = batches, 4 }},
		}},
		{"store/redis", "claims alone, 256 in flight, against two commands for each message", trial{Store: inRedis, InFlight: 256}, plain("settle", "raw")},
	}

	for _, t := range []trial{kafkaTrial(250_000), rabbitTrial(130_000)} {
		t = t.sleeping(slow, 256)
		t.Shape.Keys, t.Flaky, t.Warm, t.Span = 0, true, 1300*time.Millisecond, 1200*time.Millisecond
		all = append(all, workload{t.Broker + "/retry", "10% fail once and back off for 1 s; 5 ms handler, 256 in flight, no keys", t, []contender{
			{name: "settle", client: "settle"},
			{"settle, no failures", "settle", func(t *trial) { t.Flaky = false }},
			{name: "watermill", client: "watermill"},
		}})
	}
	for _, t := range []trial{kafkaTrial(0), rabbitTrial(0)} {
		t.PerSecond = 400
		all = append(all, workload{t.Broker + "/light", "400 messages a second, and then none", t, plain("settle", "raw")})
	}
	for _, t := range []trial{kafkaTrial(500_000), rabbitTrial(40_000)} {
		t.Span = 5 * time.Second
		all = append(all, workload{t.Broker + "/backlog", "peak memory as the backlog grows tenfold", t, []contender{
			{name: "settle", client: "settle"},
			{"settle, ten times the backlog", "settle", func(t *trial) { t.Shape.Messages *= 10 }},
		}})
	}
	for _, t := range []trial{kafkaTrial(400_000), rabbitTrial(30_000), serviceBusTrial(20_000)} {
		t.Shape.Keys = 0
		sends := func(t *trial) { t.Sends = true }
		contenders := append(plain("redrive"),
			contender{"raw publish of the copies", "raw-publish", func(t *trial) { t.Sends, t.AsCopies = true, true }},
			contender{"raw publish", "raw-publish", sends},
			contender{name: "raw move", client: "raw-move"})
		all = append(all,
			workload{t.Broker + "/redrive", "against the raw client's confirmed publish, and a hand-written loop that moves letters unread", t, contenders},
			workload{t.Broker + "/publish", "against the raw client's confirmed publish", t.with(func(t *trial) { t.Sends, t.Shape.Messages = true, 3*t.Shape.Messages }), []contender{{name: "settle", client: "publish"}, {name: "raw", client: "raw-publish"}}})
	}
	return all
}

// wide returns inputs that the defaults were not chosen for.
func wide() (all []workload) {
	add := func(name, about string, base trial, change func(*trial), clients ...string) {
		all = append(all, workload{"wide/" + base.Broker + "/" + name, about, base.with(change), plain(clients...)})
	}
	body := func(bytes, messages int) func(*trial) {
		return func(t *trial) { t.Shape.Bytes, t.Shape.Messages = bytes, messages }
	}
	kafka, rabbit, serviceBus := kafkaTrial(1_000_000), rabbitTrial(60_000), serviceBusTrial(30_000)
	three := []string{"settle", "watermill", "raw"}

	add("100B", "100 B bodies", kafka, body(100, 1_000_000), three...)
	add("16KiB", "16 KiB bodies", kafka, body(16<<10, 50_000), three...)
	add("1MiB", "1 MiB bodies", kafka, body(1<<20, 800), three...)
	add("16KiB", "16 KiB bodies", rabbit, body(16<<10, 15_000), "settle", "watermill", "gocloud", "raw")
	add("1MiB", "1 MiB bodies", rabbit, body(1<<20, 400), three...)
	add("1MiB", "1 MiB bodies", serviceBus.sleeping(slow, 32), body(1<<20, 400), "settle", "raw")
	for _, base := range []trial{kafkaTrial(200_000), rabbitTrial(20_000)} {
		add("headers", "50 headers", base, func(t *trial) { t.Shape.Headers = 50 }, three...)
	}
	add("one-key", "one key, so one message at a time", kafka, func(t *trial) { t.Shape.Keys = 1 }, three...)
	add("million-keys", "a million keys", kafka, func(t *trial) { t.Shape.Keys = 1_000_000 }, three...)
	add("skewed-keys", "keys by Zipf's law, 5 ms handler; the hottest key sets the pace", kafkaTrial(100_000).sleeping(slow, 256), func(t *trial) { t.Shape.Skewed = true }, "settle", "watermill")
	add("1-partition", "one partition", kafka, func(t *trial) { t.Shape.Partitions = 1 }, three...)
	add("200-partitions", "200 partitions", kafka, func(t *trial) { t.Shape.Partitions = 200 }, three...)
	add("json", "the handler decodes JSON", kafka, func(t *trial) { t.Decode = true }, three...)
	add("sessions", "2,000 sessions, 5 ms handler, 256 in flight", serviceBus.sleeping(slow, 256), func(t *trial) { t.Shape.Keys, t.Warm = 2000, 2*time.Second }, "settle")
	for _, base := range []trial{kafkaTrial(250_000), rabbitTrial(150_000)} {
		add("outliers", "handlers of 0 to 10 ms, and one in 10,000 of 10 s; 256 in flight", base.sleeping(slow, 256), func(t *trial) { t.Uneven, t.Span = true, 3*time.Second }, "settle", "watermill", "gocloud")
	}

	versus := func(name, about string, base trial, changed string, change func(*trial)) {
		all = append(all, workload{"wide/" + base.Broker + "/" + name, about, base, []contender{{changed, "settle", change}, {name: "settle", client: "settle"}}})
	}
	versus("telemetry", "OpenTelemetry's SDK, with every span recorded", kafka, "settle, traces and metrics", func(t *trial) { t.Telemetry = true })
	for _, base := range []trial{kafkaTrial(500_000), rabbitTrial(50_000)} {
		versus("100-consumers", "the same messages over 100 sources in one process", base, "settle, 100 consumers", func(t *trial) { t.Shape.Sources, t.Shape.Partitions = 100, 1 })
	}
	for _, base := range []trial{kafkaTrial(30_000), rabbitTrial(30_000), serviceBus} {
		base.Warm, base.Span = 4500*time.Millisecond, 2*time.Second
		versus("two-processes", "50 ms handler, 32 in flight in each process", base.sleeping(50*time.Millisecond, 32), "settle, two processes", func(t *trial) { t.Processes = 2 })
	}
	return all
}
