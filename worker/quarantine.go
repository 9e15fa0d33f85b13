package worker

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/middleware"
	"github.com/settle/settle/transport"
)

// A message that may have killed a process is found out in steps. If it may have
// been delivered before, this worker's id is added to its mark before it runs, and
// all ids are taken out when the handler returns. So an id that is found there is
// of a process that died with the message running. With one or two the message runs
// alone, which clears its neighbours, and with three it is dead-lettered.

// casualties returns the other processes that did not return from the item's handler.
func (s *scheduler) casualties(it *item) []uint32 {
	if it.Mark == nil || len(it.Mark.Runners) == 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(it.Mark.Runners), func(id uint32) bool { return id == s.worker.id })
}

func (s *scheduler) suspect(it *item) bool {
	n := len(s.casualties(it))
	return n > 0 && n < transport.MaxRunners
}

func (s *scheduler) crashLoop(it *item) error {
	if len(s.casualties(it)) < transport.MaxRunners {
		return nil
	}
	return handler.Permanent(deadletter.ReasonCrashed,
		fmt.Errorf("%d processes in a row ended while handling this message, the last %d with nothing else running", transport.MaxRunners, transport.MaxRunners-1))
}

// prepare readies a job for its run, and reports whether it should still have one.
func (s *scheduler) prepare(j *job) bool {
	if j.alone && !s.worker.quarantine.enter(s, j.items[0]) {
		j.verdicts[0] = &middleware.Verdict{Decision: middleware.Interrupted, Err: handler.ErrSkipped}
		return false
	}
	if slices.ContainsFunc(j.items, s.needsWatching) {
		s.watch(j.items)
	}
	return true
}

func (s *scheduler) needsWatching(it *item) bool {
	if !it.Redelivered && it.Mark == nil {
		return false
	}
	doubtful := it.Redelivered && !it.acquitted || len(it.mark().Runners) > 0
	return doubtful && it.tenure.link.traits.Marks && s.refusal(it) == nil
}

// watch stores this worker's id in the items' marks, and waits for the broker. If that
// fails they run all the same, since stalling would be worse.
func (s *scheduler) watch(items []*item) {
	var stored []chan struct{}
	var watched []*item
	s.mu.Lock()
	for _, it := range items {
		if s.needsWatching(it) && !it.tenure.lost {
			mark := it.mark()
			mark.Runners = append(s.casualties(it), s.worker.id)
			it.Mark, it.marked, it.watched, it.action = &mark, true, true, transport.Note
			it.settled = make(chan struct{})
			stored, watched = append(stored, it.settled), append(watched, it)
			it.lane().add(it)
		}
	}
	s.mu.Unlock()
	for _, done := range stored {
		<-done
	}

	// What is stored next comes after the run.
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, it := range watched {
		mark := it.mark()
		mark.Runners = s.casualties(it)
		it.Mark = &mark
	}
}

// acquit clears the item of suspicion after a run, unless the handler was not put to the
// test. The claim of a process that died makes a message busy for a while after each crash.
func (it *item) acquit(v *middleware.Verdict) {
	if v != nil && (v.Decision == middleware.Busy || errors.Is(v, handler.ErrSkipped) && v.Decision == middleware.Interrupted) {
		return
	}
	if it.acquitted = true; it.watched {
		mark := it.mark()
		mark.Runners = nil
		it.Mark = &mark
	}
}

// A quarantine lets one job run with no other handler in the process. Healthy
// traffic pays only for reading a counter.
type quarantine struct {
	worker *Worker
	// wanted counts the jobs that run alone or wait to. No other starts meanwhile.
	wanted atomic.Int32
	turn   chan struct{}
	// suspect describes the message that has the turn.
	suspect atomic.Pointer[string]
	// quieter gets a value when another job has ended.
	quieter chan struct{}
}

func (q *quarantine) active() bool { return q.wanted.Load() > 0 }

func (q *quarantine) want() { q.wanted.Add(1) }

func (q *quarantine) notify() {
	if q.active() {
		select {
		case q.quieter <- struct{}{}:
		default:
		}
	}
}

// enter takes the turn and waits for other handlers to finish, or to outlive their
// timeouts. It reports false if the item's tenure is ending. Either way, leave must follow.
func (q *quarantine) enter(own *scheduler, it *item) bool {
	q.turn <- struct{}{}
	q.suspect.Store(new(fmt.Sprintf("%s of consumer %q was running when a process died", describe(it), own.Name)))
	for {
		own.mu.Lock()
		ending := it.tenure.draining || it.tenure.lost
		own.mu.Unlock()
		if ending || !slices.ContainsFunc(*q.worker.running.Load(), (*scheduler).mayStillReturn) {
			return !ending
		}
		select {
		case <-q.quieter:
		case <-time.After(time.Second):
		}
	}
}

// leave gives up the turn once the job's mark is gone, so that no later crash is laid at its door.
func (q *quarantine) leave(settled <-chan struct{}) {
	select {
	case <-settled:
	case <-time.After(markTimeout):
	}
	q.suspect.Store(nil)
	<-q.turn
	if q.wanted.Add(-1) > 0 {
		return
	}
	for _, s := range *q.worker.running.Load() {
		s.mu.Lock()
		s.poke()
		s.mu.Unlock()
	}
}

// mayStillReturn reports whether a handler is running that is not known to be stuck.
func (s *scheduler) mayStillReturn() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	stuck, _ := s.stuck()
	return s.executing > stuck
}
