package deadletter

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

// RedriveOptions say how letters go back to their consumer.
type RedriveOptions struct {
	Options
	// OutOfOrder consents to sending letters that have a key, although later messages
	// with that key may have run. Without it they are skipped.
	OutOfOrder bool
	// MaxRedrives skips letters that were redriven this often, unless the filter names
	// them. Zero means 3, and a negative number no limit.
	MaxRedrives int
	// Trial is the pause after the first 20 letters, in which they can show that they
	// still fail. Zero means half a second, and a negative duration no pause.
	Trial time.Duration
	// KeepGoing turns off the trial, and the stop with [ErrReturning].
	KeepGoing bool
}

// Redrive sends letters back to their consumer, and removes each once the broker has
// stored its copy. The copy keeps its id, starts again at attempt 1, and does not expire.
//
// It covers the letters present when it starts, and may be cancelled and run again.
// A crash or a second operator can cause a duplicate, but no loss.
func (m *Manager) Redrive(ctx context.Context, o RedriveOptions) (Result, error) {
	s, err := m.newSending(ctx, o, true)
	if err != nil {
		return Result{}, err
	}
	return s.over(ctx, m.Queue)
}

// Replay is [Manager.Redrive] without a send: it calls handle on one letter after
// another and removes those for which it returns nil. Each is given as [Queue.Send]
// would get it, with the settle-* headers of a redriven copy.
func (m *Manager) Replay(ctx context.Context, o RedriveOptions, handle func(context.Context, *Letter) error) (Result, error) {
	s, err := m.newSweep(o.Options)
	if err != nil {
		return Result{}, err
	}
	s.admit = o.admission(s)
	var lastFailure error
	s.gate = func(context.Context) (int, error) {
		if r := s.result; !o.KeepGoing && mostly(r.Failed, r.Failed+r.Done) {
			return 0, fmt.Errorf("%w: %d of %d failed again, the last with: %w", ErrReturning, r.Failed, r.Failed+r.Done, lastFailure)
		}
		return minReturns, nil
	}
	s.apply = func(work context.Context, batch []*Letter) error {
		var handled []*Letter
		for i, next := range m.successors(batch) {
			if ctx.Err() != nil {
				break
			}
			if err := handle(ctx, next); err == nil {
				handled = append(handled, batch[i])
			} else if ctx.Err() == nil {
				s.result.Failed++
				lastFailure = err
			}
		}
		if len(handled) == 0 {
			return nil
		}
		s.result.Done += len(handled)
		return m.remove(work, handled, "handled")
	}
	return s.over(ctx, m.Queue)
}

// newSending prepares a sweep that sends letters, and if they are claimed, removes them.
func (m *Manager) newSending(ctx context.Context, o RedriveOptions, claimed bool) (*sweep, error) {
	s, err := m.newSweep(o.Options)
	if err != nil {
		return nil, err
	}
	s.admit = o.admission(s)
	var watch *returnWatch
	if !o.KeepGoing && !o.DryRun {
		if watch, err = watchReturns(ctx, m.Queue, cmp.Or(o.Trial, 500*time.Millisecond), &s.result); err != nil {
			return nil, err
		}
		s.gate = watch.gate
	}
	s.apply = func(ctx context.Context, batch []*Letter) error {
		copies := m.successors(batch)
		if watch != nil {
			watch.sending(copies, claimed)
		}
		if err := m.Queue.Send(ctx, copies); err != nil {
			return fmt.Errorf("send to %s: %w", m.String(), err)
		}
		s.result.Done += len(batch)
		if !claimed {
			return nil
		}
		return m.remove(ctx, batch, "sent")
	}
	return s, nil
}

func (m *Manager) remove(ctx context.Context, letters []*Letter, done string) error {
	if err := m.Queue.Remove(ctx, letters); err != nil {
		return fmt.Errorf("%d letters were %s but may still be in the dead-letter queue: %w", len(letters), done, err)
	}
	return nil
}

// admission returns the test of whether a letter may run again.
func (o *RedriveOptions) admission(s *sweep) func(*Letter) bool {
	most, named, r := cmp.Or(o.MaxRedrives, 3), s.sieve.names(), &s.result
	return func(l *Letter) bool {
		conflict := l.Record.Reason == ReasonConflict
		switch {
		case l.Unsendable != "":
			r.Skipped.Unsendable++
		case conflict && !named:
			r.Skipped.Conflicts++
		case most > 0 && l.Message.Redrives >= most && !named:
			r.Skipped.Repeated++
		case l.Message.Key != "" && !o.OutOfOrder:
			r.Skipped.Keyed++
		default:
			if conflict {
				r.Distinct++
			}
			return true
		}
		return false
	}
}

// successors returns the copies of letters that their consumer is to get.
func (m *Manager) successors(letters []*Letter) []*Letter {
	copies, list := make([]Letter, len(letters)), make([]*Letter, len(letters))
	var room handler.Headers // several copies share one allocation
	for i, l := range letters {
		copies[i], list[i] = *l, &copies[i]
		msg := &copies[i].Message
		msg.Attempt, msg.Redrives, msg.ExpiresAt = 0, msg.Redrives+1, time.Time{}
		if most := len(msg.Headers) + stamp.Most; cap(room) < most {
			room = make(handler.Headers, 0, max(most, min(most*(len(letters)-i), 1000)))
		}
		room = stamp.AppendOthers(room, msg.Headers)
		room = stamp.Append(room, msg, stamp.State{Source: m.Source, Group: m.Group, Distinct: l.Record.Reason == ReasonConflict})
		msg.Headers, room = slices.Clip(room), room[len(room):]
	}
	return list
}
