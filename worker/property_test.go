package worker_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

const maxAttempts = 3

// A script says how one message behaves, and remembers what became of it.
type script struct {
	key      string
	work     time.Duration
	failures int // maxAttempts or more never succeeds
	outages  int

	done    bool
	attempt int
}

// A model checks each run against the promises.
type model struct {
	*rig
	concurrency int

	mu      sync.Mutex
	scripts []*script
	busy    map[string]bool
	running int
}

func (m *model) handle(ctx context.Context, batch []*handler.Message) error {
	m.mu.Lock()
	if m.running++; m.running > m.concurrency {
		m.Errorf("%d handlers are running, want at most %d", m.running, m.concurrency)
	}
	keys := map[string]bool{}
	for _, message := range batch {
		if keys[message.Key] = true; message.Key != "" && m.busy[message.Key] {
			m.Errorf("message %s started while another of its key was running", message.ID)
		}
	}
	for key := range keys {
		m.busy[key] = true
	}
	first, _ := strconv.Atoi(batch[0].ID)
	m.mu.Unlock()

	time.Sleep(m.scripts[first].work)

	m.mu.Lock()
	defer m.mu.Unlock()
	m.running--
	for key := range keys {
		m.busy[key] = false
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	failures, failed := handler.Failures{}, map[string]bool{}
	for i, message := range batch {
		if message.Key != "" && failed[message.Key] {
			continue // the worker must not take this for a success
		}
		if err := m.step(message); err != nil {
			failures[i], failed[message.Key] = err, true
		}
	}
	return failures
}

func (m *model) step(message *handler.Message) error {
	n, _ := strconv.Atoi(message.ID)
	s := m.scripts[n]
	for i, earlier := range m.scripts[:n] {
		if s.key != "" && earlier.key == s.key && !earlier.done && earlier.attempt < maxAttempts {
			m.Errorf("message %d overtook %d", n, i)
		}
	}
	if s.done || message.Attempt < s.attempt || message.Attempt > min(s.attempt+1, maxAttempts) {
		m.Errorf("message %d ran as attempt %d after %+v", n, message.Attempt, *s)
	}
	s.attempt = message.Attempt
	switch {
	case s.outages > 0:
		s.outages--
		return handler.Unavailable(errFailed)
	case message.Attempt <= s.failures:
		return errFailed
	}
	s.done = true
	return nil
}

func TestSchedulerKeepsItsPromisesUnderRandomFaults(t *testing.T) {
	for seed := range uint64(150) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			inRig(t, func(r *rig) { simulate(r, rand.New(rand.NewPCG(seed, 0))) })
		})
	}
}

func simulate(r *rig, random *rand.Rand) {
	r.broker = memory.New(memory.Config{LockDuration: []time.Duration{time.Minute, memory.NoExpiry}[random.IntN(2)]})
	r.config.Store = &idempotency.Memory{}
	consumer := worker.Consumer{
		Concurrency: 1 + random.IntN(8),
		Window:      8 + random.IntN(40),
		Retry:       retry.Policy{MaxAttempts: maxAttempts, Initial: time.Duration(1+random.IntN(3000)) * time.Millisecond, Mode: retry.Mode(random.IntN(2))},
	}
	m := &model{rig: r, concurrency: consumer.Concurrency, busy: map[string]bool{}}
	keys := 1 + random.IntN(10)
	for i := range 60 {
		s := &script{work: time.Duration(random.IntN(300)) * time.Millisecond, failures: max(random.IntN(12)-8, 0), outages: max(random.IntN(12)-9, 0)}
		if random.IntN(4) > 0 {
			s.key = fmt.Sprint("k", random.IntN(keys))
		}
		m.scripts = append(m.scripts, s)
		for range 1 + random.IntN(10)/9*max(1-s.failures-s.outages, 0) { // now and then a duplicate
			r.send(fmt.Sprintf("%d/%s", i, s.key))
		}
	}

	batchSize := random.IntN(2) * (1 + random.IntN(8))
	start := func() process {
		if consumer.Batch.Size = batchSize; batchSize > 0 {
			return r.startBatch(consumer, m.handle)
		}
		return r.start(consumer, func(ctx context.Context, message *handler.Message) error {
			err := m.handle(ctx, []*handler.Message{message})
			if failures, ok := err.(handler.Failures); ok { //nolint:errorlint // it is not wrapped
				return failures[0]
			}
			return err
		})
	}
	p := start()
	for range 10 {
		pass(time.Duration(random.IntN(2000)) * time.Millisecond)
		if held := p.Status()[0].Held; held > consumer.Window+consumer.Concurrency*batchSize+consumer.Concurrency {
			r.Errorf("%d messages are held, in a window of %d", held, consumer.Window)
		}
		switch random.IntN(5) {
		case 0:
			r.broker.Cut()
		case 1:
			if err := p.stop(); err != nil {
				r.Error(err)
			}
			p = start()
		case 2:
			r.broker.Inject(memory.Faults{Retry: errFailed, DeadLetter: errFailed})
		case 3:
			r.broker.Inject(memory.Faults{})
		}
	}
	r.broker.Inject(memory.Faults{})
	pass(5 * time.Minute)

	dead := map[string]int{}
	for _, l := range r.letters() {
		dead[l.Message.ID]++
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, s := range m.scripts {
		if doomed, letters := s.failures >= maxAttempts, dead[strconv.Itoa(i)]; s.done == doomed || (letters == 1) != doomed {
			r.Errorf("message %d ended as %+v with %d dead letters", i, *s, letters)
		}
	}
	if status := p.Status()[0]; status.Held != 0 || status.State != worker.Running {
		r.Errorf("the worker ended as %+v", status)
	}
}
