package memory

import (
	"errors"
)

// Faults are ways in which the broker misbehaves. The zero value is a healthy broker.
type Faults struct {
	// Down breaks every link and fails every call. Messages survive it.
	Down bool
	// Blocked makes retry copies and dead letters wait, as a RabbitMQ alarm does.
	Blocked bool
	// Retry, DeadLetter and Note are returned for settlements with that action.
	Retry, DeadLetter, Note error
	// Renew is returned for renewals, so that locks run out.
	Renew error
}

var (
	errDown = errors.New("memory: the broker is down")
	errCut  = errors.New("memory: the link was cut")
)

// Inject replaces the broker's faults.
func (t *Transport) Inject(faults Faults) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.faults = faults
	if faults.Down {
		t.cutAll(errDown)
	}
	t.healed.raise()
}

// Cut breaks the links that are open, as a crash would. What they hold is
// delivered again at once, with its marks.
func (t *Transport) Cut() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cutAll(errCut)
}

// Silence makes the links that are open stop delivering and answering, as
// half-open connections do. New links work.
func (t *Transport) Silence() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for r := range t.links {
		r.silent = true
	}
}

func (t *Transport) cutAll(cause error) {
	for r := range t.links {
		r.cut(cause)
	}
}

// A signal wakes those who wait for a change. The broker's mutex guards it.
type signal struct{ raised chan struct{} }

func (s *signal) next() <-chan struct{} {
	if s.raised == nil {
		s.raised = make(chan struct{})
	}
	return s.raised
}

func (s *signal) raise() {
	if s.raised != nil {
		close(s.raised)
		s.raised = nil
	}
}
