package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// A sample is what one run measured.
type sample struct {
	PerSecond float64 `json:"per_second"`
	// Handled counts the messages up to the end of timing. A report leaves it out.
	Handled int64 `json:"handled,omitzero"`
	// CPU is the process's user and system time for each message, in microseconds.
	CPU float64 `json:"cpu_us"`
	// Memory is its peak resident size in MiB.
	Memory float64 `json:"memory_mib"`
	// Start is the time to the first message, and Drain the time to stop, in milliseconds.
	Start float64 `json:"start_ms"`
	Drain float64 `json:"drain_ms"`
	// Under light load, the time from publish to handler, and the share of a core used when idle.
	P50  float64 `json:"p50_ms,omitzero"`
	P99  float64 `json:"p99_ms,omitzero"`
	Idle float64 `json:"idle_cpu_percent,omitzero"`
}

// A meter is the handler that every contender runs, and counts its successes.
type meter struct {
	trial      trial
	began      time.Time
	total      int64
	warmAt     int64
	handled    atomic.Int64
	failedOnce []atomic.Bool
	waiter     waiter

	first, warm, last, stopped chan struct{}

	mu        sync.Mutex
	latencies []time.Duration
}

// lightSpan is how long messages are published under light load.
const lightSpan = 4 * time.Second

func newMeter(t trial) *meter {
	m := &meter{trial: t, waiter: newWaiter(t.InFlight), began: time.Now(), total: int64(cmp.Or(t.Shape.Messages, math.MaxInt))}
	m.first, m.warm, m.last, m.stopped = make(chan struct{}), make(chan struct{}), make(chan struct{}), make(chan struct{})
	if t.PerSecond > 0 {
		m.total = int64(t.PerSecond) * int64(lightSpan/time.Second)
	}
	if t.Flaky {
		m.failedOnce = make([]atomic.Bool, t.Shape.Messages)
	}
	if m.warmAt = max(m.total/8, 1); t.Warm > 0 {
		m.warmAt = max(m.total/2, 1)
	}
	return m
}

var errFlaky = errors.New("the first attempt fails")

func (m *meter) handle(body []byte) error {
	t := &m.trial
	if t.PerSecond > 0 {
		latency := time.Since(sentAt(body))
		m.mu.Lock()
		m.latencies = append(m.latencies, latency)
		m.mu.Unlock()
	}
	if t.Decode {
		if err := json.Unmarshal(body, new(order)); err != nil {
			return err
		}
	}
	switch {
	case t.Uneven && numberOf(body)%10_000 == 9_999:
		time.Sleep(10 * time.Second)
	case t.Uneven:
		time.Sleep(2 * t.Work * time.Duration(numberOf(body)*7919%1000) / 1000)
	case t.Exact:
		if err := m.waiter.wait(t.Work); err != nil {
			return err
		}
	case t.Work > 0:
		time.Sleep(t.Work)
	}
	if t.Flaky {
		if n := numberOf(body); n%10 == 0 && !m.failedOnce[n].Swap(true) {
			return errFlaky
		}
	}
	m.count(1)
	return nil
}

// countUnless counts n messages if err, which it returns, is nil.
func (m *meter) countUnless(err error, n int) error {
	if err == nil {
		m.count(n)
	}
	return err
}

func (m *meter) count(n int) {
	after := m.handled.Add(int64(n))
	before := after - int64(n)
	if before == 0 && n > 0 {
		close(m.first)
	}
	if before < m.warmAt && after >= m.warmAt {
		close(m.warm)
	}
	if before < m.total && after >= m.total {
		close(m.last)
	}
}

type reading struct {
	at      time.Time
	cpu     time.Duration
	handled int64
}

func (m *meter) read() reading {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return reading{time.Now(), time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), m.handled.Load()}
}

func (m *meter) measure(ctx context.Context) (s sample, err error) {
	await := func(event <-chan struct{}, limit time.Duration) bool {
		select {
		case <-event:
			return true
		case <-ctx.Done():
		case <-time.After(limit):
		}
		return false
	}
	if !await(m.first, 3*time.Minute) {
		return s, cmp.Or(context.Cause(ctx), errors.New("no message came"))
	}
	s.Start = milliseconds(time.Since(m.began))

	span := cmp.Or(m.trial.Span, 1500*time.Millisecond)
	if m.trial.PerSecond > 0 {
		span = 5 * lightSpan
	}
	await(m.warm, cmp.Or(m.trial.Warm, time.Second))
	from := m.read()
	await(m.last, span)
	to := m.read()
	if ctx.Err() != nil {
		return s, context.Cause(ctx)
	}
	s.Handled = to.handled
	handled := float64(max(to.handled-from.handled, 1))
	s.PerSecond = float64(to.handled-from.handled) / to.at.Sub(from.at).Seconds()
	s.CPU = float64((to.cpu - from.cpu).Nanoseconds()) / 1e3 / handled

	if m.trial.PerSecond > 0 {
		m.mu.Lock()
		steady := slices.Sorted(slices.Values(m.latencies[min(int(m.warmAt), len(m.latencies)-1):]))
		m.mu.Unlock()
		s.P50, s.P99 = milliseconds(steady[len(steady)/2]), milliseconds(steady[len(steady)*99/100])
		await(nil, 2*time.Second)
		idle := m.read()
		s.Idle = 100 * float64(idle.cpu-to.cpu) / float64(idle.at.Sub(to.at))
	}
	s.Memory, err = peakMemory()
	return s, err
}

// peakMemory does not use getrusage, whose figure includes the parent's before exec.
func peakMemory() (mib float64, err error) {
	status, err := os.ReadFile("/proc/self/status")
	if err == nil {
		_, rest, _ := strings.Cut(string(status), "VmHWM:")
		_, err = fmt.Sscan(rest, &mib)
	}
	return mib / 1024, err
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
