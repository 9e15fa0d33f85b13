package servicebus

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/transport"
)

var errSessionLeft = errors.New("the session was given up")

// A session holds one message at a time. None can then overtake it, and a crash
// costs its followers no delivery.
type session struct {
	in     *sessionInlet
	link   *azservicebus.SessionReceiver
	id     string
	lease  *transport.Lease
	shadow *shadow

	hasSlot atomic.Bool
	leaving atomic.Bool
	// settling is nudged as the held message starts to be settled, and settled once it is gone.
	settling, settled chan struct{}
}

func newSession(in *sessionInlet, conn *connection, link *azservicebus.SessionReceiver, asked time.Time) *session {
	s := &session{in: in, link: link, id: link.SessionID(), settling: make(chan struct{}, 1), settled: make(chan struct{}, 1)}
	s.hasSlot.Store(true)
	s.shadow = newShadow(in.entity, conn, s.id)
	clock := &in.r.t.clock
	s.lease = transport.NewExpiringLease(clock.granted(link.LockedUntil(), asked), func(ctx context.Context) (time.Duration, error) {
		asked := time.Now()
		if err := link.RenewSessionLock(ctx, nil); err != nil {
			return 0, explain(err, rightListen, in.entity)
		}
		return clock.granted(link.LockedUntil(), asked), nil
	})
	return s
}

func (s *session) serve(intake context.Context, sink transport.Sink) {
	life := s.in.r.life
	s.lease.Hold()
	defer context.AfterFunc(life, func() { s.lease.Lose(context.Cause(life)) })()

	holding := s.deliver(intake, sink)
	if !holding && intake.Err() == nil && s.lease.Err() == nil {
		ctx, cancel := context.WithTimeout(intake, closeTimeout)
		sink.Drain(ctx, s.lease)
		cancel()
	}
	s.in.delivering.Done()
	if holding {
		holding = !s.await(life, s.settled)
	}

	ctx, cancel := context.WithTimeout(life, closeTimeout)
	defer cancel()
	s.shadow.close(ctx, !holding && s.lease.Err() == nil)
	s.lease.Lose(errSessionLeft)
	s.lease.Release()
	_ = s.link.Close(ctx)
	s.yieldSlot()
}

// deliver runs until the session is idle or has had its turn, and reports whether a message is still held.
func (s *session) deliver(intake context.Context, sink transport.Sink) (holding bool) {
	r := s.in.r
	ctx, cancel := context.WithCancel(intake)
	defer cancel()
	defer context.AfterFunc(s.lease.Context(), cancel)()

	// The broker had a message when it gave us the session, so that one is waited for longer.
	start := time.Now()
	m := s.next(ctx, max(r.SessionIdle, closeTimeout))
	for first := true; m != nil; first = false {
		c := r.receiptFor(s.in.entity, s, m)
		c.lease = s.lease
		if _, err := sink.Room(ctx); err != nil && !r.ReceiveAndDelete {
			return false
		}
		if first && r.traits.Marks && s.in.doubts.Add(-1) >= 0 {
			c.delivery.Redelivered = true
		}
		r.deliver(ctx, sink, c)

		// The next message is fetched while the broker confirms that this one is settled.
		if !s.await(ctx, s.settling) {
			return true
		}
		m = nil
		if !s.leaving.Load() && (!s.in.crowded() || s.hasSlot.Load() && time.Since(start) < r.SessionTurn) {
			idle := r.SessionIdle
			if s.in.crowded() {
				idle /= 4
			}
			m = s.next(ctx, idle)
		}
		if r.ReceiveAndDelete {
			s.await(r.life, s.settled)
		} else if !s.await(ctx, s.settled) {
			return true
		}
	}
	return false
}

// await waits for a signal, and meanwhile stores the marks of long waits.
func (s *session) await(ctx context.Context, signal <-chan struct{}) bool {
	for {
		select {
		case <-signal:
			return s.lease.Err() == nil
		case <-s.shadow.overdue():
			_ = s.shadow.flush(s.lease.Context())
		case <-s.shadow.added:
		case <-s.lease.Context().Done():
			return false
		case <-ctx.Done():
			return false
		}
	}
}

// next returns nil if no message comes in time.
func (s *session) next(ctx context.Context, patience time.Duration) *azservicebus.ReceivedMessage {
	wait, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	messages, err := s.receive(wait)
	if len(messages) > 0 {
		return messages[0]
	}
	switch {
	case wait.Err() == nil:
		// A further call would lock the session again without a word.
		s.lease.Lose(errors.Join(errLinkLost, err))
	case s.in.r.ReceiveAndDelete:
		// One may be on its way. The SDK keeps it through closing, and then has no more.
		s.leaving.Store(true)
		closing, cancel := context.WithTimeout(s.in.r.life, closeTimeout)
		defer cancel()
		_ = s.link.Close(closing)
		if messages, _ = s.receive(closing); len(messages) > 0 {
			return messages[0]
		}
	}
	return nil
}

func (s *session) receive(ctx context.Context) ([]*azservicebus.ReceivedMessage, error) {
	return guarded(func() ([]*azservicebus.ReceivedMessage, error) { return s.link.ReceiveMessages(ctx, 1, nil) })
}

func (s *session) yieldSlot() {
	if s.hasSlot.Swap(false) {
		s.in.active.Add(-1)
		<-s.in.slots
	}
}

// waits lets another session in while this one's message waits for a retry.
func (s *session) waits(*receipt) { s.yieldSlot() }

func (s *session) marks() markStore { return s.shadow }

func (s *session) gone(*receipt) {
	s.shadow.forget()
	if s.in.r.ReceiveAndDelete {
		nudge(s.settling)
	}
	nudge(s.settled)
}

func (s *session) complete(ctx context.Context, c *receipt) error { return s.dispose(ctx, c, complete) }

// dispose has one try, since a session's messages cannot be settled by token.
func (s *session) dispose(ctx context.Context, c *receipt, d disposition) error {
	nudge(s.settling)
	return d.once(ctx, s.link, c.message)
}

// release ends the session. That alone returns the message.
func (s *session) release(ctx context.Context, c *receipt, mark *transport.Mark) error {
	s.leaving.Store(true)
	if mark == nil {
		nudge(s.settling)
		return nil
	}
	return s.dispose(ctx, c, abandon(markProperty(c, mark)))
}
