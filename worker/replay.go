package worker

import (
	"context"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/middleware"
	"github.com/settle/settle/transport"
)

// DeadLetters opens the dead letters of the named consumer, whether or not the
// worker is running. The caller closes the manager's Queue.
func (w *Worker) DeadLetters(ctx context.Context, consumer string) (*deadletter.Manager, error) {
	s, err := w.find(consumer)
	if err != nil {
		return nil, err
	}
	queue, err := w.transport.DeadLetters(ctx, s.source())
	if err != nil {
		return nil, err
	}
	return &deadletter.Manager{Queue: queue, Source: s.Source, Group: s.Group}, nil
}

// Replay runs the named consumer's handler on its dead letters, which needs no right
// to send. Each gets one attempt, through the same pipeline and store as any message,
// and one that fails stays where it is. The worker need not be running.
func (w *Worker) Replay(ctx context.Context, consumer string, options deadletter.RedriveOptions) (deadletter.Result, error) {
	manager, err := w.DeadLetters(ctx, consumer)
	if err != nil {
		return deadletter.Result{}, err
	}
	defer manager.Queue.Close()
	s, _ := w.find(consumer)
	sl, receipt := s.newSlot(), replayed{transport.NewLease()}
	return manager.Replay(ctx, options, func(ctx context.Context, letter *deadletter.Letter) error {
		it := new(item)
		s.read(it, &transport.Delivery{Message: letter.Message, Receipt: receipt}, time.Now())
		v := s.runOne(scope{ctx, ctx}, sl, it)
		if v == nil || v.Decision == middleware.Duplicate || v.Decision == middleware.Discard {
			return nil
		}
		return v
	})
}

// replayed is the receipt of a dead letter, which its queue keeps claimed.
type replayed struct{ lease *transport.Lease }

func (r replayed) Lease() *transport.Lease { return r.lease }
