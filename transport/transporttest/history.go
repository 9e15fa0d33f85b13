package transporttest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/settle/settle/handler"
)

// A call is one run of a handler.
type call struct {
	handler.Message
	worker     string
	start, end time.Time // end is zero while it runs
	err        error
}

// A history records the calls of all of a test's workers, in the order that they began.
type history struct {
	mu        sync.Mutex
	log       []call
	successes map[string]int
}

func (h *history) record(worker string, next handler.Func) handler.Func {
	return func(ctx context.Context, m *handler.Message) (err error) {
		h.mu.Lock()
		index := len(h.log)
		h.log = append(h.log, call{Message: *m, worker: worker, start: time.Now()})
		h.mu.Unlock()

		err = errFailed // if it panics
		defer func() {
			h.mu.Lock()
			defer h.mu.Unlock()
			if h.log[index].end, h.log[index].err = time.Now(), err; err == nil {
				h.successes[m.ID]++
			}
		}()
		return next(ctx, m)
	}
}

func (h *history) calls() []call {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.log)
}

func (h *history) callsOf(id string) []call {
	return slices.DeleteFunc(h.calls(), func(c call) bool { return c.ID != id })
}

// handled counts the successful runs of a message.
func (h *history) handled(id string) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.successes[id]
}

func (h *history) describeCalls() string {
	var b strings.Builder
	calls := h.calls()
	for _, c := range calls[max(len(calls)-30, 0):] {
		fmt.Fprintf(&b, "%s %s: %s key %q attempt %d: ", c.start.Format("15:04:05.000"), c.worker, c.ID, c.Key, c.Attempt)
		if c.end.IsZero() {
			b.WriteString("still running\n")
		} else {
			fmt.Fprintf(&b, "%.100q\n", fmt.Sprint(c.err))
		}
	}
	return b.String()
}

func (s *suite) awaitHandled(ids ...string) {
	s.Helper()
	left := slices.Clone(ids)
	if !s.poll(func() bool {
		left = slices.DeleteFunc(left, func(id string) bool { return s.handled(id) > 0 })
		return len(left) == 0
	}) {
		s.giveUp(brief(left) + " to be handled")
	}
}

// awaitCalls waits until n runs of a message have begun, and returns all that have.
func (s *suite) awaitCalls(id string, n int) []call {
	s.Helper()
	s.await(fmt.Sprintf("run %d of %s", n, id), func() bool { return len(s.callsOf(id)) >= n })
	return s.callsOf(id)
}

// wantAttempts checks the attempt numbers that a message was run with. A repeat is let
// pass, since a broker may deliver twice.
func (s *suite) wantAttempts(id string, want ...int) {
	s.Helper()
	var got []int
	for _, c := range s.callsOf(id) {
		got = append(got, c.Attempt)
	}
	if !slices.Equal(slices.Compact(got), want) {
		s.Errorf("%s ran as attempts %v, want %v", id, got, want)
	}
}

func (s *suite) wantNoAttemptSpent() {
	s.Helper()
	for _, c := range s.calls() {
		if c.Attempt != 1 {
			s.Fatalf("%s ran as attempt %d, though it had no fault of its own", c.ID, c.Attempt)
		}
	}
}

// wantKeyOrder checks that no message began before the one ahead of it, by id, had its
// last run. It is for tests in which nothing is delivered twice.
func (s *suite) wantKeyOrder() {
	s.Helper()
	last := map[string]call{}
	for _, c := range s.calls() {
		if before, ok := last[c.Key]; ok && (c.ID < before.ID || before.end.IsZero() || c.start.Before(before.end)) {
			s.Fatalf("in key %s, %s (attempt %d, %s) ran after or beside %s (attempt %d, %s)", c.Key, c.ID, c.Attempt, c.worker, before.ID, before.Attempt, before.worker)
		}
		last[c.Key] = c
	}
}

// wantFirstSuccessesInOrder is wantKeyOrder for tests in which finished work may be repeated.
func (s *suite) wantFirstSuccessesInOrder() {
	s.Helper()
	last, seen := map[string]string{}, map[string]bool{}
	for _, c := range s.calls() {
		if c.err != nil || c.end.IsZero() || seen[c.ID] {
			continue
		}
		if c.ID < last[c.Key] {
			s.Fatalf("in key %s, %s was first handled after %s", c.Key, c.ID, last[c.Key])
		}
		last[c.Key], seen[c.ID] = c.ID, true
	}
}
