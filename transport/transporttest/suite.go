package transporttest

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// linger is how long a test looks out for something that must not happen.
const linger = 300 * time.Millisecond

// A suite is the state of one test.
type suite struct {
	*testing.T
	Harness
	Fixture
	history

	// patience is how long to wait for something that must happen.
	patience time.Duration
	// labelled carries the profiler label that the test's goroutines inherit.
	labelled context.Context
	// operator is the client that publishes and reads dead letters.
	operator transport.Transport
	workers  []*process
	log      tail
}

func fullSize() bool { return os.Getenv("SETTLE_TEST_FULL") == "1" }

// need skips the test unless the harness has what it takes.
func (s *suite) need(has bool, what string) {
	s.Helper()
	if !has {
		s.T.Skip("the harness has no " + what)
	}
}

// setup makes the test's source. Every test calls it, after the needs that Harness can answer.
func (s *suite) setup(groups ...string) {
	s.Helper()
	label := rand.Text()
	s.Cleanup(func() { // first, so that it runs after the fixture's own
		pprof.SetGoroutineLabels(context.Background())
		if s.Failed() {
			s.Logf("the last handler calls:\n%s\nthe last of the workers' log:\n%s", s.describeCalls(), &s.log)
		}
		if !s.Skipped() {
			s.wantNoGoroutines(label)
		}
	})
	s.Fixture = s.Setup(s.T, groups)
	s.labelled = pprof.WithLabels(context.Background(), pprof.Labels("transporttest", label))
	pprof.SetGoroutineLabels(s.labelled)
	s.operator = s.connect()
}

// hook runs code of the harness, whose goroutines are not the transport's.
func (s *suite) hook(f func()) {
	pprof.SetGoroutineLabels(context.Background())
	defer pprof.SetGoroutineLabels(s.labelled)
	f()
}

// fault starts a fault, and returns what ends it. The end of the test does so too.
func (s *suite) fault(start func() func()) (end func()) {
	var undo func()
	s.hook(func() { undo = start() })
	end = sync.OnceFunc(func() { s.hook(undo) })
	s.Cleanup(end)
	return end
}

// wantNoGoroutines goes by label, since other tests are running.
func (s *suite) wantNoGoroutines(label string) {
	var left []string
	for pause := time.Millisecond; pause < 20*time.Second; pause *= 2 {
		var profile strings.Builder
		_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder does not fail
		left = slices.DeleteFunc(strings.Split(profile.String(), "\n\n"), func(stack string) bool { return !strings.Contains(stack, label) })
		if len(left) == 0 {
			return
		}
		time.Sleep(pause)
	}
	s.Errorf("goroutines outlived their clients and workers:\n%s", strings.Join(left, "\n\n"))
}

func (s *suite) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

// ctx bounds one call to the broker.
func (s *suite) ctx() context.Context {
	ctx, cancel := context.WithTimeout(s.Context(), s.patience)
	s.Cleanup(cancel)
	return ctx
}

func (s *suite) connect() transport.Transport {
	client := s.Connect()
	s.Cleanup(func() { _ = client.Close() }) // it may have been cut off on purpose
	return client
}

// poll reports whether done came true in time.
func (s *suite) poll(done func() bool) bool {
	deadline := time.Now().Add(s.patience)
	for pause := time.Millisecond; !done(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// await ends the test unless done comes true. what completes "waiting for".
func (s *suite) await(what string, done func() bool) {
	s.Helper()
	if !s.poll(done) {
		s.giveUp(what)
	}
}

func (s *suite) giveUp(what string) {
	s.Helper()
	for _, p := range s.workers {
		s.Logf("%s: %+v", p.name, p.Status())
	}
	s.Fatalf("gave up after %v waiting for %s", s.patience, what)
}

// named returns messages with these ids, which are their bodies too.
func named(key string, ids ...string) []handler.Outgoing {
	messages := make([]handler.Outgoing, len(ids))
	for i, id := range ids {
		messages[i] = handler.Outgoing{ID: id, Key: key, Body: []byte(id)}
	}
	return messages
}

// numbered returns n messages whose ids sort in order, spread over so many keys, or none.
func numbered(prefix string, n, keys int) []handler.Outgoing {
	messages := make([]handler.Outgoing, n)
	for i := range messages {
		id := fmt.Sprintf("%s-%05d", prefix, i)
		messages[i] = handler.Outgoing{ID: id, Body: []byte(id)}
		if keys > 0 {
			messages[i].Key = fmt.Sprint("key-", i%keys)
		}
	}
	return messages
}

// publish sends messages and returns their ids.
func (s *suite) publish(messages ...handler.Outgoing) (ids []string) {
	s.Helper()
	const mostKeys = 64
	messages = slices.Clone(messages)
	for i := range messages {
		m := &messages[i]
		if ids = append(ids, m.ID); s.KeysRequired && m.Key == "" {
			if m.Key = "own-" + m.ID; len(messages) > mostKeys {
				m.Key = fmt.Sprint("shared-", i%mostKeys)
			}
		}
	}
	for chunk := range slices.Chunk(messages, 1000) {
		s.must(s.operator.Publish(s.ctx(), s.Source.Name, chunk...))
	}
	return ids
}

func (s *suite) send(ids ...string) { s.Helper(); s.publish(named("", ids...)...) }

// deadLetters opens the dead letters of the source on a client.
func (s *suite) deadLetters(client transport.Transport, source transport.Source) *deadletter.Manager {
	s.Helper()
	queue, err := client.DeadLetters(s.ctx(), source)
	s.must(err)
	s.Cleanup(func() { _ = queue.Close() })
	return &deadletter.Manager{Queue: queue, Source: source.Name, Group: source.Group}
}

func (s *suite) dlq() *deadletter.Manager { s.Helper(); return s.deadLetters(s.operator, s.Source) }

func (s *suite) list(m *deadletter.Manager, f deadletter.Filter) (letters []*deadletter.Letter) {
	s.Helper()
	for letter, err := range m.List(s.ctx(), f) {
		s.must(err)
		letters = append(letters, letter)
	}
	return letters
}

func idsOf(letters []*deadletter.Letter) (ids []string) {
	for _, l := range letters {
		ids = append(ids, l.Message.ID)
	}
	return ids
}

func distinct(ids []string) []string { return slices.Compact(slices.Sorted(slices.Values(ids))) }

// awaitLetters waits until the dead letters are of exactly these messages, and returns them by id.
func (s *suite) awaitLetters(m *deadletter.Manager, ids ...string) map[string]*deadletter.Letter {
	s.Helper()
	var letters []*deadletter.Letter
	want := distinct(ids)
	if !s.poll(func() bool {
		letters = s.list(m, deadletter.Filter{})
		return slices.Equal(distinct(idsOf(letters)), want)
	}) {
		s.Fatalf("the dead letters are %s, want %s", brief(idsOf(letters)), brief(want))
	}
	byID := map[string]*deadletter.Letter{}
	for _, l := range letters {
		byID[l.Message.ID] = l
	}
	return byID
}

func (s *suite) awaitLetter(id string) *deadletter.Letter {
	s.Helper()
	return s.awaitLetters(s.dlq(), id)[id]
}

func (s *suite) wantNoLetters() {
	s.Helper()
	if letters := s.list(s.dlq(), deadletter.Filter{}); len(letters) > 0 {
		s.Errorf("%s were dead-lettered, the first with %+v", brief(idsOf(letters)), letters[0].Record)
	}
}

// wantDrained stops the workers, and checks that a new one gets nothing old.
func (s *suite) wantDrained() {
	s.Helper()
	for _, p := range s.workers {
		s.must(p.stop())
	}
	before := len(s.calls())
	p := s.start(plain(), succeed)
	s.send("last")
	s.awaitHandled("last")
	time.Sleep(linger)
	s.must(p.stop())
	for _, c := range s.calls()[before:] {
		if c.ID != "last" {
			s.Errorf("%s was delivered again after it was settled", c.ID)
		}
	}
}

func brief(ids []string) string {
	const most = 12
	if len(ids) > most {
		return fmt.Sprintf("%q and %d more", ids[:most], len(ids)-most)
	}
	return fmt.Sprintf("%q", ids)
}

// A tail keeps the last lines written to it.
type tail struct {
	mu    sync.Mutex
	lines [][]byte
}

func (t *tail) Write(line []byte) (int, error) {
	const mostLines, longest = 40, 500
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lines = append(t.lines[max(len(t.lines)-mostLines, 0):], bytes.TrimSpace(bytes.Clone(line[:min(len(line), longest)])))
	return len(line), nil
}

func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return string(bytes.Join(t.lines, []byte("\n")))
}
