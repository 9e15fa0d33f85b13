package chaos

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

// A scenario is a workload and what befalls it.
type scenario struct {
	workload
	workers, faults int
	defect          defect
	// enough, if set, ends a run that will never finish.
	enough func(verdict) bool
}

// stall is how long a run may make no progress before it is given up.
const stall = 2 * time.Minute

// A run belongs to its test's goroutine, which restarts dead workers whenever it waits.
type run struct {
	t *testing.T
	brief
	broker, database server
	client           transport.Transport
	pool             *pgxpool.Pool

	seats  []*seat
	deaths int
	// released is how many messages the publisher may have sent, and sent how many it has.
	released, sent atomic.Int64
}

// A seat is a place for one worker process, with its own ways to the servers.
type seat struct {
	child                *testenv.Child
	toBroker, toDatabase *testenv.TCPProxy
}

func (r *run) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// play runs the scenario to its end, and returns what is wrong with its history.
func play(t *testing.T, s scenario, broker, database server) verdict {
	r := &run{t: t, broker: broker, database: database, brief: brief{
		workload: s.workload, Broker: broker.address, Alone: s.workers == 1, Name: testenv.Name(t), Defect: s.defect, Dir: t.ArtifactDir(),
	}}
	r.prepare(s.workers)
	publishing, stop := context.WithCancel(t.Context())
	var publisher sync.WaitGroup
	defer publisher.Wait()
	defer stop()
	publisher.Go(func() { r.publish(publishing) })

	began := time.Now()
	midFlight := r.inflict(s.faults)
	r.released.Store(int64(s.Messages))
	r.finish(s)
	for _, seat := range r.seats {
		if strings.Contains(seat.child.Output(), "started") {
			_ = seat.child.Stop() // the history says whether it mattered
		}
		seat.child.Kill()
	}
	r.seats = nil
	h := r.history(s.faults)
	v := check(s.workload, h)
	t.Logf("seed %d: %d messages, %d faults (%d with work in flight), %d workers replaced, %d effects, %d dead letters, in %v\n%v",
		s.Seed, s.Messages, s.faults, midFlight, r.deaths, len(h.effects), len(h.letters), time.Since(began).Round(time.Second), v)
	return v
}

func (r *run) prepare(workers int) {
	t, ctx := r.t, r.t.Context()
	var err error
	r.pool, err = pgxpool.New(ctx, r.database.URL)
	r.must(err)
	t.Cleanup(func() {
		_, _ = r.pool.Exec(context.WithoutCancel(ctx), fmt.Sprintf("drop table if exists %[1]s_effects, %[1]s_inbox cascade", r.Name))
		r.pool.Close()
	})
	_, err = r.pool.Exec(ctx, "create table "+r.Name+"_effects (n bigserial primary key, id int not null)")
	r.must(err)

	r.client, err = r.connect(r.broker.address)
	r.must(err)
	t.Cleanup(func() { _ = r.client.Close() })
	for i := range sources {
		plan := worker.Consumer{Source: r.source(i).Name, Retry: r.policy()}.Plan(worker.Config{Logger: slog.New(slog.DiscardHandler)})
		r.must(provision(ctx, r.client, r.source(i), plan))
	}
	for range workers {
		r.seats = append(r.seats, &seat{toBroker: testenv.Proxy(t, r.broker.Host), toDatabase: testenv.Proxy(t, r.database.URL)})
	}
	for _, s := range r.seats {
		r.awaitStarted(s)
	}
}

// tend fills the seats that have no live worker. One process in three uses whole
// transactions, and the others queue their statements.
func (r *run) tend() {
	for i, s := range r.seats {
		if s.child != nil {
			if !s.child.Exited() {
				continue
			}
			r.deaths++
			if output := s.child.Output(); strings.Contains(output, "\ngoroutine ") {
				r.t.Errorf("worker %d crashed by itself", s.child.PID())
			}
		}
		b := r.brief
		b.Broker.Via, b.Database, b.Queued = s.toBroker.Addr(), s.toDatabase.URL(), (i+r.deaths)%3 != 0
		s.child = testenv.Spawn(r.t, "worker", b.variable())
	}
}

func (r *run) sleep(d time.Duration) {
	for end := time.Now().Add(d); ; time.Sleep(min(time.Until(end), 100*time.Millisecond)) {
		if r.tend(); !time.Now().Before(end) {
			return
		}
	}
}

func (r *run) await(what string, done func() bool) {
	r.t.Helper()
	r.tend()
	for deadline := time.Now().Add(stall); !done(); r.sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("gave up after %v waiting for %s", stall, what)
		}
	}
}

func (r *run) awaitStarted(s *seat) {
	r.t.Helper()
	r.await("a worker to start", func() bool { return strings.Contains(s.child.Output(), "started") })
}

// publish sends a wave at a time, again after an error. No key occurs twice in a wave, so
// whatever part of one arrives, each key's first copies are in order.
func (r *run) publish(ctx context.Context) {
	pause := func() bool {
		time.Sleep(20 * time.Millisecond)
		return ctx.Err() == nil
	}
	for from := 0; from < r.Messages; from += wave {
		for int64(from) >= r.released.Load() && pause() {
		}
		var batches [sources][]handler.Outgoing
		for id := from; id < min(from+wave, r.Messages); id++ {
			batch := &batches[sourceOf(id)]
			if *batch = append(*batch, message(id)); r.sentTwice(id) {
				*batch = append(*batch, message(id))
			}
		}
		var sends sync.WaitGroup
		for i, batch := range batches {
			send := func() error {
				ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
				defer cancel()
				return r.client.Publish(ctx, r.source(i).Name, batch...)
			}
			sends.Go(func() {
				for len(batch) > 0 && send() != nil && pause() {
				}
			})
		}
		if sends.Wait(); ctx.Err() != nil {
			return
		}
		r.sent.Store(int64(min(from+wave, r.Messages)))
	}
}

// persist repeats a call that may meet a connection which a fault has broken.
func (r *run) persist(what string, call func(context.Context) error) {
	r.t.Helper()
	failed := false
	r.await(what, func() bool {
		ctx, cancel := context.WithTimeout(r.t.Context(), stall/2)
		defer cancel()
		err := call(ctx)
		if err != nil {
			if !failed {
				r.t.Logf("%s: %v; trying again", what, err)
			}
			failed = true
			r.sleep(time.Second)
		}
		return err == nil
	})
}

// effectsAfter counts the rows written after a given one, and returns the last of them.
func (r *run) effectsAfter(row int) (count, last int) {
	r.persist("counting effects", func(ctx context.Context) error {
		return r.pool.QueryRow(ctx, "select count(*), coalesce(max(n), 0) from "+r.Name+"_effects where n > $1", row).Scan(&count, &last)
	})
	return count, last
}

// awaitEffects reports whether their number reached want before progress stalled.
func (r *run) awaitEffects(want int) (count int, reached bool) {
	base, row := r.effectsAfter(0)
	count = base
	for progressed := time.Now(); count < want; {
		r.sleep(min(20*time.Millisecond+time.Duration(want-count)*50*time.Microsecond, time.Second))
		if more, _ := r.effectsAfter(row); base+more > count {
			count, progressed = base+more, time.Now()
		} else if time.Since(progressed) > stall {
			return count, false
		}
	}
	return count, true
}

// inflict lets the messages out in equal shares, and strikes while each is being worked on.
// It returns how many faults found messages that were published and not yet handled.
func (r *run) inflict(faults int) (midFlight int) {
	dice := rand.New(rand.NewPCG(r.Seed, 0))
	// The messages before these that take effect without an operator's help.
	due := func(messages int) (n int) {
		for id := range messages {
			if r.kind(id) < fixable {
				n++
			}
		}
		return n
	}
	for i, f := range schedule(faults, dice) {
		share := r.Messages / faults
		r.released.Store(int64((i + 1) * share))
		count, reached := r.awaitEffects(due(i*share + share/10 + dice.IntN(share/3+1)))
		if !reached {
			r.t.Errorf("no message took effect for %v before fault %d", stall, i+1)
			break
		}
		if count < due(int(r.sent.Load())) {
			midFlight++
		}
		victim := r.seats[dice.IntN(len(r.seats))]
		r.t.Logf("%s fault %d at %d effects: %s (worker %d)", time.Now().Format(time.TimeOnly), i+1, count, f.name, victim.child.PID())
		f.strike(r, victim, dice)
	}
	return midFlight
}

func (r *run) redriveNow(o deadletter.Options) {
	r.persist("redriving", func(ctx context.Context) error { return r.redrive(ctx, r.client, o) })
}

// finish waits until every message has met its fate, or progress stalls.
func (r *run) finish(s scenario) {
	left, progressed := -1, time.Now()
	for time.Since(progressed) < stall {
		began := time.Now()
		r.redriveNow(deadletter.Options{})
		v := check(r.workload, r.history(s.faults))
		if len(v[lost]) == 0 || s.enough != nil && s.enough(v) {
			return
		}
		if len(v[lost]) != left {
			left, progressed = len(v[lost]), time.Now()
		}
		r.sleep(max(time.Second, time.Since(began)))
	}
}

func (r *run) history(faults int) history {
	h := history{upsets: faults + r.deaths}
	r.persist("reading effects", func(ctx context.Context) (err error) {
		rows, _ := r.pool.Query(ctx, "select id from "+r.Name+"_effects order by n") // CollectRows reports the error
		h.effects, err = pgx.CollectRows(rows, pgx.RowTo[int])
		return err
	})
	r.persist("reading dead letters", func(ctx context.Context) error {
		h.letters = nil
		return r.eachDeadLetterQueue(ctx, r.client, func(m *deadletter.Manager) error {
			for l, err := range m.List(ctx, deadletter.Filter{}) {
				if err != nil {
					return err
				}
				id, err := strconv.Atoi(l.Message.ID)
				r.must(err)
				h.letters = append(h.letters, letter{id, l.Record.Reason, l.Record.Error})
			}
			return nil
		})
	})
	files, err := filepath.Glob(filepath.Join(r.Dir, "*.runs"))
	r.must(err)
	for _, name := range files {
		runs, err := readRuns(name)
		r.must(err)
		h.runs = append(h.runs, runs...)
	}
	return h
}

func readRuns(name string) (runs []attempt, err error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	for lines := bufio.NewReader(file); ; {
		line, err := lines.ReadString('\n')
		if errors.Is(err, io.EOF) {
			return runs, nil
		}
		var a attempt
		if _, damaged := fmt.Sscanf(line, runFormat, &a.id, &a.number, &a.redrives, &a.at); err != nil || damaged != nil {
			return nil, fmt.Errorf("%s: %w", name, errors.Join(err, damaged))
		}
		runs = append(runs, a)
	}
}
