package worker

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/settle/settle/transport"
)

// A tenure is the worker's hold on a lease, for as long as it has items under it.
type tenure struct {
	link  *link
	lease *transport.Lease
	items list
	// ctx ends with the lease, or when the worker stops waiting for its handlers.
	ctx     context.Context
	cancel  context.CancelCauseFunc
	unwatch func() bool

	draining, lost bool
	// vacated is closed when the last item has gone. It is made by whoever waits for that.
	vacated chan struct{}
}

var errRevoked = fmt.Errorf("%w: the broker took it back before the handler finished", transport.ErrLeaseLost)

func (s *scheduler) tenureOf(l *link, lease *transport.Lease) *tenure {
	if t := s.tenures[lease]; t != nil {
		return t
	}
	t := &tenure{link: l, lease: lease, items: list{uses: tenureLinks}, lost: l.closed, draining: s.stopping && !l.traits.AtMostOnce}
	t.ctx, t.cancel = context.WithCancelCause(lease.Context())
	t.unwatch = context.AfterFunc(lease.Context(), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.lose(t)
		s.poke()
	})
	lease.Hold()
	s.tenures[lease] = t
	return t
}

// vacate takes an item out of its tenure, and ends the tenure with its last one.
func (s *scheduler) vacate(it *item) {
	t := it.tenure
	if t.items.remove(it); t.items.head != nil {
		return
	}
	delete(s.tenures, t.lease)
	t.unwatch()
	vacated := t.vacated
	s.mu.afterUnlock(func() {
		t.cancel(nil)
		t.lease.Release()
		if vacated != nil {
			close(vacated)
		}
	})
}

func (t *tenure) whenVacated() <-chan struct{} {
	if t.vacated == nil {
		t.vacated = make(chan struct{})
	}
	return t.vacated
}

// lose drops the tenure's items, each as soon as no runner or lane has it.
func (s *scheduler) lose(t *tenure) {
	t.lost = true
	s.reconsider(t)
}

// drain releases the tenure's items, but for those that run and their results.
func (s *scheduler) drain(t *tenure) {
	t.draining = true
	s.reconsider(t)
}

func (s *scheduler) reconsider(t *tenure) {
	items := slices.DeleteFunc(slices.Collect(t.items.all()), func(it *item) bool { return it.stage >= running })
	for _, it := range items {
		it.giveBack()
		s.move(it, blocked)
	}
	s.advanceAll(items)
}

// giveBack turns whatever the item was waiting for into a release, unless it has a
// result that the broker may yet accept.
func (it *item) giveBack() {
	refused := it.stalls > 0 && it.copy != nil
	if !it.decided || it.action == transport.Note || refused {
		it.decide(transport.Release, nil)
	}
}

// Drain implements [transport.Sink].
func (l *link) Drain(ctx context.Context, lease *transport.Lease) {
	s := l.scheduler
	s.mu.Lock()
	t := s.tenures[lease]
	if t == nil {
		s.mu.Unlock()
		return
	}
	vacated := t.whenVacated()
	if !l.traits.AtMostOnce {
		s.drain(t)
	}
	s.poke()
	s.mu.Unlock()

	// Handlers that are cancelled a little early can still be released with their marks.
	if deadline, ok := ctx.Deadline(); ok {
		left := time.Until(deadline)
		defer time.AfterFunc(left-min(left/10, cancelTimeout), func() { t.cancel(errRevoked) }).Stop()
	}
	select {
	case <-vacated:
	case <-lease.Context().Done():
	case <-ctx.Done():
		lease.Lose(errRevoked)
	}
}
