package worker

import (
	"errors"
	"slices"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/panics"
	"github.com/settle/settle/middleware"
)

var errExpired = handler.Permanent(deadletter.ReasonExpired, errors.New("its time to live ended before it could be handled"))

// A job is what a runner takes at once: a message, or a batch.
type job struct {
	items []*item
	// verdicts has one for each item, nil for success.
	verdicts []*middleware.Verdict
	// alone is set if nothing else in the process may run beside it.
	alone bool
}

// work is the life of a runner.
func (s *scheduler) work() {
	sl := s.newSlot()
	s.slots = append(s.slots, sl)
	var j job
	defer func() {
		if len(j.items) > 0 {
			s.abandon(sl, &j)
		}
	}()
	for {
		if !s.take(&j) {
			if !s.runners.rest() {
				return
			}
			continue
		}
		sl.first = j.items[0]
		s.poke()
		s.mu.Unlock()

		if s.prepare(&j) {
			s.execute(sl, &j)
		}
		s.finish(sl, &j)
	}
}

// take fills j with what should run next, and reports whether anything should.
func (s *scheduler) take(j *job) bool {
	first := s.nextReady()
	if first == nil || s.worker.quarantine.active() || !s.mayStart() {
		return false
	}
	if s.batch == nil || !s.fitsBatch(first) {
		s.move(first, running)
		j.items = append(j.items, first)
	} else if !s.gather(j) {
		return false
	}
	s.triedLast = first.ran
	s.pace.started(len(j.items), s.Concurrency)
	j.verdicts = slices.Grow(j.verdicts, len(j.items))[:len(j.items)]

	if j.alone = s.suspect(first); j.alone {
		s.worker.quarantine.want()
	} else {
		s.executing++
	}
	return true
}

// nextReady takes turns between first runs and retries, so that neither starves. An
// open breaker prefers first runs, in case only the retried messages are affected.
func (s *scheduler) nextReady() *item {
	fresh, again := s.ready[0].head, s.ready[1].head
	if again == nil || fresh != nil && (s.triedLast || s.pace.breaker.open) {
		return fresh
	}
	return again
}

// refusal returns why the item must not reach its handler, if there is a reason.
func (s *scheduler) refusal(it *item) error {
	switch {
	case it.refusal != nil:
		return it.refusal
	case !it.Message.ExpiresAt.IsZero() && time.Until(it.Message.ExpiresAt) <= 0:
		return errExpired
	default:
		return s.crashLoop(it)
	}
}

func (s *scheduler) execute(sl *slot, j *job) {
	start := s.meter.start()
	if len(j.items) > 1 || s.batch != nil && s.fitsBatch(j.items[0]) {
		s.runBatch(sl, j)
	} else {
		j.verdicts[0] = s.runOne(scope{j.items[0].tenure.ctx, s.values}, sl, j.items[0])
	}
	s.meter.processed(start, j)
}

func (s *scheduler) runOne(ctx scope, sl *slot, it *item) *middleware.Verdict {
	c := &call{scope: ctx, delivery: it.Delivery}
	s.attempt(it, &c.message, &c.key)
	pipeline := sl.pipeline
	if refusal := s.refusal(it); refusal != nil {
		pipeline = s.refusing(refusal)
	}
	v, _ := errors.AsType[*middleware.Verdict](pipeline.Handle(c, &c.message))
	return v
}

// finish acts on the job's verdicts and empties it. It takes the lock and keeps it.
func (s *scheduler) finish(sl *slot, j *job) {
	for i, v := range j.verdicts {
		if v != nil {
			s.explain(j.items[i], v)
		}
	}

	s.mu.Lock()
	sl.first = nil
	var settled chan struct{}
	if j.alone {
		settled = make(chan struct{})
		j.items[0].settled = settled
	} else {
		s.executing--
		s.worker.quarantine.notify()
	}
	s.finished[0] += len(j.items)
	for i, it := range j.items {
		s.conclude(it, j.verdicts[i])
		s.move(it, blocked)
	}
	s.advanceAll(j.items)
	if j.alone && j.items[0].stage != settling {
		j.items[0].signal()
	}
	clear(j.items)
	clear(j.verdicts)
	j.items, j.verdicts = j.items[:0], j.verdicts[:0]

	if j.alone {
		s.mu.Unlock()
		s.worker.quarantine.leave(settled)
		s.mu.Lock()
	}
	s.offerRoom()
}

// abandon is for a runner whose goroutine is ending in the middle of a job, as it
// does when a handler calls runtime.Goexit or t.FailNow.
func (s *scheduler) abandon(sl *slot, j *job) {
	err := panics.Error("the handler's goroutine exited")
	for i, it := range j.items {
		m := handler.Message{Attempt: it.mark().Attempts + 1}
		j.verdicts[i] = s.rules.Judge(it.tenure.ctx, &m, it.Mark, err)
	}
	s.finish(sl, j)
	s.slots = slices.DeleteFunc(s.slots, func(other *slot) bool { return other == sl })
	s.runners.replace()
	s.mu.Unlock()
}
