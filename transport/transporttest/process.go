package transporttest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

var (
	errFailed  = errors.New("the handler failed")
	errInvalid = handler.Permanent("Invalid", errFailed)
	errCrashed = fmt.Errorf("%w: the process is dead", transport.ErrLeaseLost)
)

// plain is a consumer that retries quickly, and has no store to hide a second delivery.
func plain() worker.Consumer {
	return worker.Consumer{
		Idempotency: idempotency.Off,
		Retry:       retry.Policy{MaxAttempts: 3, Initial: 20 * time.Millisecond, Multiplier: 2},
	}
}

// viaBroker is plain, with retries through the broker if it can do that.
func (s *suite) viaBroker() worker.Consumer {
	c := plain()
	if s.BrokerRetry {
		c.Retry.Mode = retry.Broker
	}
	return c
}

func succeed(context.Context, *handler.Message) error { return nil }

// A gate holds handlers until it is opened.
type gate chan struct{}

func (g gate) wait(ctx context.Context) error {
	select {
	case <-g:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func work(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// A process is a worker with a client of its own.
type process struct {
	*worker.Worker
	name   string
	client *spy
	// signal starts a shutdown, and stop also waits for it.
	signal func()
	stop   func() error
}

// prepare makes a worker that has no consumer yet.
func (s *suite) prepare(config worker.Config) *process {
	p := &process{name: fmt.Sprint("worker-", len(s.workers)+1), client: &spy{Transport: s.Connect(), settled: map[settled]int{}}}
	config.Host, config.Logger = p.name, slog.New(slog.NewTextHandler(&s.log, nil)).With("worker", p.name)
	p.Worker = worker.New(p.client, config)
	s.workers = append(s.workers, p)
	return p
}

func (s *suite) aim(c worker.Consumer) worker.Consumer {
	c.Source, c.Group = cmp.Or(c.Source, s.Source.Name), cmp.Or(c.Group, s.Source.Group)
	return c
}

// start runs a worker whose calls go into the history.
func (s *suite) start(c worker.Consumer, h handler.Func) *process {
	s.Helper()
	return s.startWith(worker.Config{}, c, h)
}

func (s *suite) startWith(config worker.Config, c worker.Consumer, h handler.Func) *process {
	s.Helper()
	p := s.prepare(config)
	p.Handle(s.aim(c), s.record(p.name, h))
	s.must(s.run(p))
	return p
}

// run returns once the worker has started, or has failed to.
func (s *suite) run(p *process) error {
	ctx, cancel := context.WithCancel(s.Context())
	done := make(chan struct{})
	var err error
	go func() {
		defer close(done)
		err = p.Run(ctx)
	}()
	p.signal = cancel
	p.stop = sync.OnceValue(func() error {
		cancel()
		select {
		case <-done:
		case <-time.After(s.patience):
			s.Errorf("%s did not stop", p.name)
			return errors.New("the worker is still running")
		}
		if closing := p.client.Close(); !p.client.crashed() {
			return errors.Join(err, closing)
		}
		return nil
	})
	s.Cleanup(func() { _ = p.stop() })
	select {
	case <-p.Started():
		return nil
	case <-done:
		return err
	}
}

// crash ends the worker so that the broker hears nothing more from it.
func (p *process) crash() {
	p.client.crash()
	_ = p.stop()
}

func (p *process) status() worker.Status { return p.Status()[0] }

// awaitState returns the cause that goes with the state.
func (s *suite) awaitState(p *process, state worker.State) (cause string) {
	s.Helper()
	s.await("the state "+string(state), func() bool {
		status := p.status()
		cause = status.Cause
		return status.State == state
	})
	return cause
}

func (s *suite) awaitSettled(p *process, action transport.Action, ids ...string) {
	s.Helper()
	left := ids
	if !s.poll(func() bool {
		for len(left) > 0 && p.client.count(action, left[0]) > 0 {
			left = left[1:]
		}
		return len(left) == 0
	}) {
		s.giveUp(fmt.Sprintf("the settlement of %s", left[0]))
	}
}
