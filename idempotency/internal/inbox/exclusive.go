package inbox

import (
	"context"
	"sync"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
)

// Running is the set of records that this process is working on. It spares a
// second delivery from waiting, on a connection, for the first one's row lock.
// The zero value is ready to use.
type Running struct {
	mu  sync.Mutex
	ids map[[16]byte]struct{}
}

// Exclusive returns a runner that passes to r only records that are not running.
func (s *Running) Exclusive(r Runner) Runner { return exclusive{r, s} }

type exclusive struct {
	Runner
	running *Running
}

func (e exclusive) Run(ctx context.Context, records []Record, results []error, work Work) error {
	if !e.running.enter(records, results) {
		for _, i := range Fresh(results) {
			results[i] = handler.ErrSkipped
		}
		return nil
	}
	defer e.running.leave(records)
	return e.Runner.Run(ctx, records, results, work)
}

// enter adds all the records or, if any is busy, none.
func (s *Running) enter(records []Record, results []error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	free := true
	for i, r := range records {
		if _, busy := s.ids[r.ID]; busy {
			results[i], free = idempotency.ErrBusy, false
		}
	}
	if !free {
		return false
	}
	if s.ids == nil {
		s.ids = map[[16]byte]struct{}{}
	}
	for _, r := range records {
		s.ids[r.ID] = struct{}{}
	}
	return true
}

func (s *Running) leave(records []Record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range records {
		delete(s.ids, r.ID)
	}
}
