package worker

import (
	"context"
	"fmt"
	"time"
)

// shutDown drains the scheduler. The link is nil if there is none; otherwise intake
// is closed when it delivers no more.
func (s *scheduler) shutDown(l *link, intake <-chan struct{}) error {
	grace := s.worker.config.Grace
	graceful, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	s.mu.Lock()
	s.stopping = true
	if l != nil && !l.traits.AtMostOnce {
		for _, t := range l.tenures() {
			s.drain(t)
		}
	}
	s.poke()
	s.mu.Unlock()

	if l != nil {
		select {
		case <-intake:
		case <-graceful.Done():
		}
	}
	var err error
	if !s.awaitEmpty(graceful) {
		err = s.cancelHandlers(grace)
		late, cancel := context.WithTimeout(context.Background(), cancelTimeout)
		defer cancel()
		s.awaitEmpty(late)
	}
	if l != nil {
		l.close(ErrShutdown)
		<-intake
	}

	s.mu.Lock()
	s.runners.close()
	if s.alarm != nil {
		s.alarm.Stop()
	}
	stuck := s.in[running].messages > 0
	s.mu.Unlock()
	if !stuck { // nothing can make a handler return
		s.runners.wait()
	}
	s.log.Info("stopped")
	return err
}

// awaitEmpty reports whether the window emptied before ctx ended.
func (s *scheduler) awaitEmpty(ctx context.Context) bool {
	for {
		var vacated <-chan struct{}
		s.mu.Lock()
		for _, t := range s.tenures {
			vacated = t.whenVacated()
			break
		}
		s.mu.Unlock()
		if vacated == nil {
			return true
		}
		select {
		case <-vacated:
		case <-ctx.Done():
			return false
		}
	}
}

// cancelHandlers ends the grace period, and returns what was left undone.
func (s *scheduler) cancelHandlers(grace time.Duration) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	active, others := s.in[running].messages, s.held.messages-s.in[running].messages
	for _, t := range s.tenures {
		s.drain(t)
		s.mu.afterUnlock(func() { t.cancel(ErrShutdown) })
	}
	if active == 0 {
		return fmt.Errorf("consumer %q: %d messages were still unsettled after the grace period of %v", s.Name, others, grace)
	}
	return fmt.Errorf("consumer %q: %w: %d messages were still running after the grace period of %v", s.Name, ErrShutdown, active, grace)
}
