package worker

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/settle/settle/internal/redact"
	"github.com/settle/settle/transport"
)

// A State is how a consumer is doing. If several apply, it is the first listed.
type State string

// The states of a consumer.
const (
	// Starting has not opened its source yet, and Stopping is draining or has stopped.
	Starting State = "starting"
	Stopping State = "stopping"
	// Stuck has a handler that runs on well past its timeout: by as long again, but
	// by at least 2 seconds and at most a minute. Only a restart ends that.
	Stuck State = "handler_stuck"
	// Unreachable cannot receive from the broker, and keeps trying.
	Unreachable State = "broker_unreachable"
	// Halted has stopped at a message; see [Halt].
	Halted State = "halted"
	// Refused has a dead letter, retry copy or other settlement that the broker
	// refuses or does not confirm. The message stays where it is.
	Refused State = "copy_refused"
	// Paused was told to wait by [Worker.Pause].
	Paused State = "paused"
	// Isolating starts nothing, so that a message which may have killed a process can run alone.
	Isolating State = "isolating"
	// Throttled waits for as long as a handler said, with handler.Throttled.
	Throttled State = "throttled"
	// BreakerOpen has slowed to probes, because a dependency is unavailable.
	BreakerOpen State = "breaker_open"
	// Blocked can take in no more, because what it holds waits for retries.
	Blocked State = "window_full"
	// Running has nothing wrong, whether or not it has work.
	Running State = "running"
)

func states() []State {
	return []State{Starting, Stopping, Stuck, Unreachable, Halted, Refused, Paused, Isolating, Throttled, BreakerOpen, Blocked, Running}
}

// Status is a snapshot of one consumer.
type Status struct {
	Consumer string `json:"consumer"`
	State    State  `json:"state"`
	// Cause says more about the state, naming the message, key or error.
	Cause string `json:"cause,omitempty"`
	// Held counts unsettled messages, of which InFlight are in handlers and Waiting
	// wait for a time to pass.
	Held     int `json:"held"`
	InFlight int `json:"in_flight"`
	Waiting  int `json:"waiting"`
	// Backlog is how many messages waited on the broker a few seconds ago, or -1 if that is not known.
	Backlog int64 `json:"backlog"`
}

// Ready reports whether the consumer is doing its work, or waits on purpose.
func (s Status) Ready() bool {
	return s.State == Running || s.State == Paused || s.State == Isolating || s.State == Throttled
}

func (s Status) err() error {
	if s.Cause == "" {
		return fmt.Errorf("consumer %q: %s", s.Consumer, s.State)
	}
	return fmt.Errorf("consumer %q: %s: %s", s.Consumer, s.State, s.Cause)
}

// Status describes each consumer. It is empty until [Worker.Run] has checked their settings.
func (w *Worker) Status() []Status {
	var all []Status
	if schedulers := w.running.Load(); schedulers != nil {
		for _, s := range *schedulers {
			all = append(all, s.status())
		}
	}
	return all
}

// Live returns an error only if restarting the process would help: a handler is
// stuck, or [Worker.Run] has returned. No outage fails it.
func (w *Worker) Live() error {
	return w.check(func(s Status) bool { return s.State != Stuck })
}

// Ready returns an error that names each consumer that is not [Status.Ready], and the cause.
func (w *Worker) Ready() error {
	if w.running.Load() == nil && !w.ended.Load() {
		return errors.New("the worker has not started")
	}
	return w.check(Status.Ready)
}

func (w *Worker) check(well func(Status) bool) error {
	if w.ended.Load() {
		return errors.New("the worker has stopped")
	}
	var errs []error
	for _, s := range w.Status() {
		if !well(s) {
			errs = append(errs, s.err())
		}
	}
	return errors.Join(errs...)
}

// Times on the scheduler's clock, in seconds.
const (
	// unconfirmedAfter is how long a settlement may take before that is reported.
	unconfirmedAfter = 5
	// refusalLasts is how long a refusal is reported if nothing shows that it is over.
	refusalLasts = 15
	// blockedAfter is how long a key may hold up a backlog, short of filling the window, before that is reported.
	blockedAfter = 5
)

// health is what a scheduler remembers in order to say how it is doing.
type health struct {
	started           bool
	linkErr, probeErr error
	backlog           int64

	refusal       error
	refusedAction transport.Action
	refusedAt     int64

	// progressAt is when the broker last accepted a settlement, to the second.
	progressAt int64
	progressed bool
	reported   State
}

func (h *health) accepted(action transport.Action) {
	h.progressed = true
	if h.refusal != nil && action == h.refusedAction {
		h.refusal = nil
	}
}

func (s *scheduler) refused(it *item, err error) {
	what := map[transport.Action]string{transport.Retry: "a retry copy", transport.DeadLetter: "a dead letter", transport.Note: "a mark"}[it.action]
	s.health.refusal = fmt.Errorf("the broker did not take %s for %s: %w", cmp.Or(what, "the completion"), describe(it), err)
	s.health.refusedAction, s.health.refusedAt = it.action, s.clock.Load()
}

func (s *scheduler) noteFailure(err error) {
	if errors.Is(err, transport.ErrUnauthorized) {
		s.counts.unauthorized++
	}
}

// linkFailed takes nil for a link that was only due for replacement.
func (s *scheduler) linkFailed(err error) {
	if err == nil {
		return
	}
	s.mu.Lock()
	s.noteFailure(err)
	s.health.linkErr, s.health.backlog = err, -1
	s.mu.Unlock()
	s.report()
}

func (s *scheduler) probed(backlog int64, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.noteFailure(err)
	if s.health.probeErr = err; err == nil {
		s.health.backlog = backlog
	}
}

// tick advances the scheduler's clock by a second.
func (s *scheduler) tick() {
	now := s.clock.Add(1)
	s.meter.refresh()
	s.mu.Lock()
	s.finished = [2]int{0, s.finished[0]}
	if s.health.progressed || s.held.messages == 0 {
		s.health.progressAt, s.health.progressed = now, false
	}
	s.mu.Unlock()
	s.report()
}

// report logs a change of state.
func (s *scheduler) report() {
	status := s.status()
	s.mu.Lock()
	before := cmp.Or(s.health.reported, Running)
	s.health.reported = status.State
	s.mu.Unlock()
	switch {
	case status.State == before || status.State == Stopping:
	case status.Ready():
		s.log.Info("the consumer changed state", "state", status.State, "was", before, "cause", status.Cause)
	default:
		s.log.Error("the consumer is unwell", "state", status.State, "cause", status.Cause)
	}
}

func (s *scheduler) status() Status {
	s.mu.Lock()
	status := Status{Consumer: s.Name, Held: s.held.messages, InFlight: s.in[running].messages, Waiting: s.in[waiting].messages, Backlog: s.health.backlog}
	var cause error
	status.State, cause = s.diagnose()
	s.mu.Unlock()
	if cause != nil {
		status.Cause = redact.Error(cause, 2*maxLogged) // that of an outage is the handler's
	}
	return status
}

func (s *scheduler) diagnose() (State, error) {
	h, p := &s.health, &s.pace
	stuck, example := s.stuck()
	refusal, suspect := s.settlementTrouble(), s.worker.quarantine.suspect.Load()
	switch {
	case !h.started:
		return Starting, nil
	case s.stopping:
		return Stopping, nil
	case stuck > 0:
		return Stuck, fmt.Errorf("%d handlers have not returned after their timeout of %v, one of them on %s", stuck, s.Timeout, describe(example))
	case h.linkErr != nil || h.probeErr != nil:
		return Unreachable, cmp.Or(h.linkErr, h.probeErr)
	case p.halted != "":
		return Halted, errors.New(p.halted)
	case refusal != nil:
		return Refused, refusal
	case p.paused:
		return Paused, nil
	case suspect != nil:
		return Isolating, errors.New(*suspect)
	case time.Until(p.throttled) > 0:
		return Throttled, p.outage
	case p.breaker.open && s.held.messages > 0:
		return BreakerOpen, p.outage
	}
	if cause := s.blockage(); cause != nil {
		return Blocked, cause
	}
	return Running, nil
}

// stuck counts the handlers that are well past their timeout, and gives an item of one.
func (s *scheduler) stuck() (n int, example *item) {
	limit := s.Timeout + min(max(s.Timeout, 2*time.Second), time.Minute)
	now := s.clock.Load()
	for _, sl := range s.slots {
		if since := sl.since.Load(); since > 0 && sl.first != nil && time.Duration(now-since-1)*time.Second >= limit {
			n, example = n+1, sl.first
		}
	}
	return n, example
}

func (s *scheduler) settlementTrouble() error {
	now := s.clock.Load()
	if s.health.refusal != nil && now-s.health.refusedAt <= refusalLasts {
		return s.health.refusal
	}
	if s.link != nil {
		for i := range s.link.lanes {
			if n := &s.link.lanes[i]; n.calls > 0 && now-n.since > unconfirmedAfter {
				return fmt.Errorf("the broker has not confirmed a settlement for %d seconds; it may be short of memory or disk", now-n.since)
			}
		}
	}
	return nil
}

// blockage says why nothing can run although the broker has more. A transport may stop
// short of the window, so a long stall behind a key counts even if there is room.
func (s *scheduler) blockage() error {
	idle := s.in[untried].messages+s.in[tried].messages+s.in[running].messages+s.in[settling].messages == 0
	if !idle || len(s.timers) == 0 || s.health.progressed {
		return nil
	}
	full := s.held.messages >= s.Window || s.held.bytes >= s.WindowBytes
	stalled := s.in[blocked].messages >= s.Consumer.slots() && s.health.backlog != 0 && s.clock.Load()-s.health.progressAt >= blockedAfter
	if !full && !stalled {
		return nil
	}

	var worst *item
	most := 0
	for _, it := range s.timers {
		n := 0
		for next := it.behind; next != nil; next = next.behind {
			n++
		}
		if n > most {
			worst, most = it, n
		}
	}
	if worst == nil {
		return fmt.Errorf("%d messages wait in this process for a later time", len(s.timers))
	}
	return fmt.Errorf("%d messages wait behind key %.200q, whose %s runs again in %v", most, worst.key, describe(worst), time.Until(worst.due).Round(time.Second))
}
