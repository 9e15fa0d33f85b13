package worker

import (
	"time"
)

// fitsBatch reports whether the item may share a batch. One that may not takes the
// way of a single message.
func (s *scheduler) fitsBatch(it *item) bool {
	needsID := it.id == "" && s.inbox != nil && s.inbox.Transactional()
	return !needsID && !s.suspect(it) && s.refusal(it) == nil
}

// gather fills j with a batch if one is full or has waited long enough, and
// otherwise sets the alarm. The next ready item must fit a batch.
func (s *scheduler) gather(j *job) bool {
	if !s.batchDue() {
		return false
	}
	bytes := 0
	fits := func(it *item) bool {
		return len(j.items) == 0 || len(j.items) < s.Batch.Size && bytes+it.size <= s.Batch.Bytes && s.fitsBatch(it)
	}
	add := func(it *item) {
		s.move(it, running)
		j.items, bytes = append(j.items, it), bytes+it.size
	}
	// Each key brings its whole queue, so that as many keys as possible are left for other batches.
	for it := s.nextReady(); it != nil && fits(it); it = s.nextReady() {
		add(it)
		for next := it.behind; next != nil && next.canFollow() && fits(next); next = next.behind {
			add(next)
		}
	}
	return true
}

// canFollow reports whether only the message ahead of it keeps the item from running.
func (it *item) canFollow() bool {
	return it.stage == blocked && !it.decided && !it.tenure.draining && !it.tenure.lost && (it.due.IsZero() || time.Until(it.due) <= 0)
}

func (s *scheduler) batchDue() bool {
	var pending load
	for _, stage := range [...]stage{blocked, untried} {
		pending.messages += s.in[stage].messages
		pending.bytes += s.in[stage].bytes
	}
	full := pending.messages >= s.Batch.Size || pending.bytes >= s.Batch.Bytes || s.held.messages >= s.Window || s.held.bytes >= s.WindowBytes
	if full || s.stopping || s.ready[1].head != nil {
		return true
	}
	due := s.ready[0].head.arrived.Add(s.Batch.Wait)
	if time.Until(due) > 0 {
		s.wakeAt(due)
		return false
	}
	return true
}
