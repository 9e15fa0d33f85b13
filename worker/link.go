package worker

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
)

const (
	openTimeout = time.Minute
	// A link is replaced when it fails probeFailures probes in a row.
	probeInterval = 10 * time.Second
	probeTimeout  = 10 * time.Second
	probeFailures = 2
	// After the grace period, cancelled handlers get cancelTimeout to return, and the
	// receiver gets closeTimeout to close.
	cancelTimeout = 2 * time.Second
	closeTimeout  = 3 * time.Second
)

// stallDelay is the wait before the nth new try of something that was not a message's fault.
func stallDelay(n int) time.Duration {
	return retry.Policy{Initial: 50 * time.Millisecond, Multiplier: 2, Max: 4 * time.Second}.Delay(n)
}

// A link is one receiver, and the worker's side of it.
type link struct {
	scheduler *scheduler
	receiver  transport.Receiver
	traits    transport.Traits
	// ctx bounds settlements, and ends when the link is closed.
	ctx    context.Context
	cancel context.CancelFunc

	// The scheduler's lock guards the rest.
	lanes  [laneKinds]lane
	closed bool
	// crowdedUntil is the scheduler's clock when retries may wait in place again.
	crowdedUntil int64
}

func (s *scheduler) open(ctx context.Context) (*link, error) {
	opening, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	receiver, err := s.worker.transport.Open(opening, s.source(), s.plan)
	if err != nil {
		return nil, err
	}
	l := &link{scheduler: s, receiver: receiver, traits: receiver.Traits()}
	l.ctx, l.cancel = context.WithCancel(context.WithoutCancel(ctx))
	for kind := range l.lanes {
		l.lanes[kind].init(l, kind)
	}
	if s.Retry.Mode == retry.Broker && !l.traits.Retry {
		l.close(transport.ErrLeaseLost)
		return nil, errors.New("Retry.Mode is Broker, but retry copies cannot be sent; create the retry entities and grant the right to send, or leave the mode unset")
	}
	return l, nil
}

// start readies the scheduler for its first link, and says what that cannot do.
func (s *scheduler) start(values context.Context, l *link) {
	s.values = values
	s.attach(l)
	s.log.Info("consuming", "system", s.worker.transport.System(), "source", s.source().String(), "concurrency", s.Concurrency)
	if s.plan.BrokerRetry && !l.traits.Retry && !l.traits.AtMostOnce {
		s.log.Warn("retry copies cannot be sent, so every retry waits in this process")
	}
	if !l.traits.Marks && !l.traits.AtMostOnce {
		s.log.Warn("marks cannot be stored, so a message that kills the process is not quarantined, and a restart forgets attempts made in place")
	}
}

func (s *scheduler) attach(l *link) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.link, s.health.linkErr, s.health.started = l, nil, true
}

// consume receives on one link after another until ctx ends, and then drains.
func (s *scheduler) consume(ctx context.Context, l *link) error {
	for failures := 0; l != nil; failures++ {
		opened := time.Now()
		intake, err := l.receive(ctx)
		if ctx.Err() != nil {
			return s.shutDown(l, intake)
		}
		s.linkFailed(err)
		l.close(err)
		<-intake
		if time.Since(opened) > probeInterval {
			failures = 0
		}
		l = s.reopen(ctx, &failures)
	}
	return s.shutDown(nil, nil)
}

// reopen returns nil only if ctx ends.
func (s *scheduler) reopen(ctx context.Context, failures *int) *link {
	for ; *failures == 0 || timing.Sleep(ctx, stallDelay(*failures)); *failures++ {
		l, err := s.open(ctx)
		if err == nil {
			s.attach(l)
			return l
		}
		if ctx.Err() == nil {
			s.linkFailed(err)
		}
	}
	return nil
}

// receive returns when ctx ends or the link is no good, with the reason for the
// latter. The channel is closed once the receiver's intake has stopped.
func (l *link) receive(ctx context.Context) (<-chan struct{}, error) {
	errCycled := errors.New("the receiver asked for a new link")
	receiving, stop := context.WithCancelCause(ctx)
	intake := make(chan struct{})
	go func() {
		defer close(intake)
		var prober sync.WaitGroup
		prober.Go(func() { stop(l.probe(receiving)) })
		if err := l.receiver.Receive(receiving, l); err != nil {
			stop(err)
		}
		stop(errCycled)
		prober.Wait()
	}()
	<-receiving.Done()
	if err := context.Cause(receiving); !errors.Is(err, errCycled) {
		return intake, err
	}
	return intake, nil
}

// probe returns once ctx ends or the link has gone silent.
func (l *link) probe(ctx context.Context) error {
	s := l.scheduler
	for failures, wait := 0, time.Second; timing.Sleep(ctx, wait); {
		probing, cancel := context.WithTimeout(ctx, probeTimeout)
		backlog, err := l.receiver.Probe(probing)
		cancel()
		if ctx.Err() != nil {
			break
		}
		if failures, wait = failures+1, time.Second; err == nil {
			failures, wait = 0, probeInterval
		} else if err = fmt.Errorf("the broker does not answer: %w", err); failures == probeFailures {
			return err
		}
		s.probed(backlog, err)
	}
	return nil
}

// Report implements [transport.Sink].
func (l *link) Report(err error) {
	s := l.scheduler
	s.mu.Lock()
	defer s.mu.Unlock()
	if !l.closed {
		s.noteFailure(err)
		s.health.linkErr = err
	}
}

// close gives up whatever the link still holds, and waits for its goroutines.
func (l *link) close(cause error) {
	s := l.scheduler
	s.mu.Lock()
	l.closed = true
	if s.link == l {
		s.link, s.health.probeErr = nil, nil
	}
	tenures := l.tenures()
	for _, t := range tenures { // all at once, so that no message overtakes a dropped one
		t.lost = true
	}
	for _, t := range tenures {
		s.lose(t)
	}
	for i := range l.lanes {
		l.lanes[i].crew.close()
	}
	s.poke()
	s.mu.Unlock()

	for _, t := range tenures {
		t.cancel(transport.LeaseLost(cause))
	}
	l.cancel()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(l.ctx), closeTimeout)
	defer cancel()
	if err := l.receiver.Close(ctx); err != nil && errors.Is(cause, ErrShutdown) {
		s.log.Warn("the link did not close cleanly, so some finished messages may be delivered again", "error", err)
	}
	for i := range l.lanes {
		l.lanes[i].crew.wait()
	}
}

func (l *link) tenures() []*tenure {
	return slices.DeleteFunc(slices.Collect(maps.Values(l.scheduler.tenures)), func(t *tenure) bool { return t.link != l })
}
