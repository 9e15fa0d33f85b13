package kafka_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
	"github.com/settle/settle/worker"
)

// runWorker is a child process. It appends "pid number attempt" to a journal, which all
// workers share, for each record that it handles. One in twenty fails at first.
func runWorker(ctx context.Context) error {
	config := kafka.Config{URL: os.Getenv("BROKER"), SessionTimeout: session}
	pause, err := time.ParseDuration(os.Getenv("PAUSE"))
	concurrency, badConcurrency := strconv.Atoi(os.Getenv("CONCURRENCY"))
	if err = errors.Join(err, badConcurrency, config.Protocol.UnmarshalText([]byte(os.Getenv("PROTOCOL")))); err != nil {
		return err
	}
	if proxy := os.Getenv("DIAL"); proxy != "" {
		routed(func() string { return proxy })(&config)
	}
	k, err := kafka.New(config)
	if err != nil {
		return err
	}
	defer k.Close()
	journal, err := os.OpenFile(os.Getenv("JOURNAL"), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	defer journal.Close()

	w := worker.New(k, worker.Config{Logger: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))})
	w.Handle(worker.Consumer{
		Source: os.Getenv("SOURCE"), Concurrency: concurrency, Idempotency: idempotency.Off,
		Retry: retry.Policy{Initial: 50 * time.Millisecond, Mode: retry.InPlace},
	}, handler.JSON(func(ctx context.Context, n int) error {
		attempt := handler.MessageFrom(ctx).Attempt
		if failsAtFirst(n) && attempt == 1 {
			return errors.New("not yet")
		}
		_, err := fmt.Fprintln(journal, os.Getpid(), n, attempt)
		time.Sleep(pause)
		return err
	}))
	return w.Run(ctx)
}

func failsAtFirst(n int) bool { return n*2654435761%100 < 5 }

// A fleet is worker processes on one topic.
type fleet struct {
	*testing.T
	cluster *cluster
	source  transport.Source
	journal string
	env     []string
}

type run struct{ pid, number int }

const keys = 997

func newFleet(t *testing.T, partitions int, protocol kafka.Protocol, concurrency int, pause time.Duration) *fleet {
	f := &fleet{T: t, cluster: realCluster(t), journal: filepath.Join(t.TempDir(), "journal")}
	f.source = f.cluster.source(t, partitions)
	check(t, os.WriteFile(f.journal, nil, 0o600))
	f.env = []string{
		"BROKER=" + f.cluster.url, "SOURCE=" + f.source.Name, "JOURNAL=" + f.journal,
		"PROTOCOL=" + protocol.String(), "PAUSE=" + pause.String(), "CONCURRENCY=" + strconv.Itoa(concurrency),
	}
	return f
}

func (f *fleet) publish(from, to int) {
	var messages []handler.Outgoing
	for n := from; n < to; n++ {
		messages = append(messages, handler.Outgoing{Key: strconv.Itoa(n % keys), Body: []byte(strconv.Itoa(n))})
	}
	check(f, f.cluster.connect(f).Publish(f.Context(), f.source.Name, messages...))
}

func (f *fleet) runs() (all []run) {
	text, err := os.ReadFile(f.journal)
	check(f, err)
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); strings.HasSuffix(line, "\n") {
			pid, _ := strconv.Atoi(fields[0])
			number, _ := strconv.Atoi(fields[1])
			all = append(all, run{pid, number})
		}
	}
	return all
}

// join starts a worker, and calls feed until it has handled something.
func (f *fleet) join(feed func()) *testenv.Child {
	child := testenv.Spawn(f.T, "worker", f.env...)
	testenv.Eventually(f, "a new worker to get records", func() bool {
		feed()
		text, err := os.ReadFile(f.journal)
		return err == nil && strings.Contains("\n"+string(text), fmt.Sprintf("\n%d ", child.PID()))
	})
	return child
}

func (f *fleet) awaitAll(n int) {
	testenv.Eventually(f, "every record to be handled", func() bool {
		seen := map[int]bool{}
		for _, r := range f.runs() {
			seen[r.number] = true
		}
		return len(seen) == n
	})
}

// audit fails the test if a key is out of order, and returns how many runs were repeats.
// After a crash a key may go back, but it must never jump ahead.
func (f *fleet) audit() (repeats int) {
	last, seen := map[int]int{}, map[int]bool{}
	for _, r := range f.runs() {
		before, ok := last[r.number%keys]
		if !ok {
			before = r.number%keys - keys
		}
		if r.number > before+keys {
			f.Fatalf("record %d ran right after record %d of its key", r.number, before)
		}
		if seen[r.number] {
			repeats++
		}
		last[r.number%keys], seen[r.number] = r.number, true
	}
	return repeats
}

func TestWorkersJoinLeaveAndDieUnderKeyedTraffic(t *testing.T) {
	t.Parallel()
	for _, protocol := range []kafka.Protocol{kafka.ProtocolClassic, kafka.ProtocolConsumer} {
		t.Run(protocol.String(), func(t *testing.T) {
			t.Parallel()
			total := size(6000, 100_000)
			f := newFleet(t, 6, protocol, size(4, 32), 10*time.Millisecond)
			sent := 0
			send := func(n int) {
				f.publish(sent, sent+n)
				sent += n
			}
			feed := func() { // keeps a backlog, however slow the machine is
				if sent-len(f.runs()) < total/20 {
					send(total / 10)
				}
			}

			a, b, c := f.join(feed), f.join(feed), f.join(feed)
			check(t, a.Stop())
			a = f.join(feed)
			send(max(total/2-sent, 0))
			check(t, b.Stop())
			b = f.join(feed)
			f.awaitAll(sent)
			same(t, "repeats after clean rebalances", f.audit(), 0)
			clean := sent

			send(max(total-sent, total/4))
			testenv.Eventually(t, "work to be under way", func() bool { return len(f.runs()) > clean+total/20 })
			c.Kill()
			c = f.join(feed)
			a.Kill()
			f.awaitAll(sent)
			check(t, errors.Join(b.Stop(), c.Stop()))
			t.Logf("%d records, %d of them under clean rebalances; two kills repeated %d", sent, clean, f.audit())
			same(t, "dead letters", depth(t, openQueue(t, f.cluster.connect(t), f.source)), 0)
		})
	}
}

func TestWorkerSuspendedPastItsSessionRunsAndCommitsNothingStale(t *testing.T) {
	t.Parallel()
	const backlog = 1000
	f := newFleet(t, 1, kafka.ProtocolClassic, 1, 20*time.Millisecond)
	f.publish(0, backlog)
	proxy := testenv.Proxy(t, f.cluster.url)
	f.env = append(f.env, "DIAL="+proxy.Addr())
	sleeper := f.join(func() {})
	sleeper.Pause()

	heir := receive(t, f.cluster.connect(t), f.source)
	testenv.Eventually(t, "the partition to move", func() bool {
		d := heir.takeAll()
		heir.complete(d...)
		return len(d) > 0 && d[len(d)-1].Message.Origin.Offset == backlog-1
	})
	heir.close()
	before := len(f.runs())
	f.publish(backlog, backlog+1)
	proxy.Freeze() // so that only its clock can tell it
	sleeper.Resume()
	time.Sleep(time.Second)
	proxy.Thaw()

	testenv.Eventually(t, "the sleeper to rejoin", func() bool { return f.runs()[len(f.runs())-1].number == backlog })
	check(t, sleeper.Stop())
	// One handler may have been just about to write.
	if stale := len(f.runs()) - before - 1; stale > 1 {
		t.Errorf("the resumed worker ran %d records that another had finished", stale)
	}
	same(t, "committed offset", f.cluster.committed(t, f.source, 0).At, backlog+1)
}
