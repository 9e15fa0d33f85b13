package servicebus

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/transport"
)

var (
	errSessionLeft = errors.New("the session was given up")
	errOvertaken   = errors.New("the message did not come back to its session")
)

// A session holds one message at a time. None can then overtake it, and a crash
// costs its followers no delivery.
type session struct {
	in    *sessionInlet
	link  *azservicebus.SessionReceiver
	id    string
	lease *transport.Lease

	hasSlot atomic.Bool
	leaving atomic.Bool
	// settling is nudged as the held message starts to be settled, and settled once it is gone.
	settling, settled chan struct{}
}

func newSession(in *sessionInlet, link *azservicebus.SessionReceiver, asked time.Time) *session {
	s := &session{in: in, link: link, id: link.SessionID(), settling: make(chan struct{}, 1), settled: make(chan struct{}, 1)}
	s.hasSlot.Store(true)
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
		s.await(life, s.settled)
	}

	s.lease.Lose(errSessionLeft)
	s.lease.Release()
	ctx, cancel := context.WithTimeout(life, closeTimeout)
	defer cancel()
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
		// The broker counts no delivery when a session ends with its link, so a crash may
		// leave no trace. Crashing processes are young, and the marks cost them little.
		if first && r.log != nil && time.Since(r.opened) < 2*longestLock {
			c.delivery.Redelivered = true
		}
		r.deliver(ctx, sink, c)

		// The next message is fetched while the broker confirms that this one is settled.
		if !s.await(ctx, s.settling) {
			return true
		}
		m = nil
		if !s.leaving.Load() && s.regainSlot() && (!s.in.crowded() || time.Since(start) < r.SessionTurn) {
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

func (s *session) await(ctx context.Context, signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	case <-s.lease.Context().Done():
	case <-ctx.Done():
	}
	return false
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

// regainSlot lets a session go on after a retry, unless others have taken its place.
func (s *session) regainSlot() bool { return s.hasSlot.Load() || !s.in.crowded() }

// waits lets another session in while this one's message waits for a retry.
func (s *session) waits(*receipt) { s.yieldSlot() }

func (s *session) gone(*receipt) {
	if s.in.r.ReceiveAndDelete {
		nudge(s.settling)
	}
	nudge(s.settled)
}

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

// remark stores a mark with no right but Listen. It abandons the message with the mark
// among its properties, and takes it again, which nobody else can while we have the session.
func (s *session) remark(ctx context.Context, c *receipt, mark *transport.Mark) error {
	if err := abandon(markProperty(c, mark)).once(ctx, s.link, c.message); err != nil {
		return err
	}
	again := s.next(ctx, callTimeout)
	if again == nil || position(again) != position(c.message) {
		return errOvertaken
	}
	c.message = again
	return nil
}

// A Session is the Service Bus session that a message belongs to.
type Session struct{ session *session }

// SessionFrom returns the session of the message being handled. It reports false if
// the entity has no sessions, on another broker, and in a batch handler.
func SessionFrom(ctx context.Context) (Session, bool) {
	if d := transport.DeliveryFrom(ctx); d != nil {
		if c, ok := d.Receipt.(*receipt); ok {
			s, ok := c.holder.(*session)
			return Session{s}, ok
		}
	}
	return Session{}, false
}

// ID is the session's id.
func (s Session) ID() string { return s.session.id }

// State returns what [Session.SetState] last stored, or nil.
func (s Session) State(ctx context.Context) (state []byte, err error) {
	err = s.call(ctx, func() (err error) {
		state, err = s.session.link.GetSessionState(ctx, nil)
		return err
	})
	return state, err
}

// SetState stores bytes with the session, or with nil, clears them. It takes effect at
// once, and is not undone if the message then fails or is delivered again.
func (s Session) SetState(ctx context.Context, state []byte) error {
	return s.call(ctx, func() error { return s.session.link.SetSessionState(ctx, state, nil) })
}

func (s Session) call(ctx context.Context, op func() error) error {
	lease := s.session.lease
	if err := lease.Err(); err != nil {
		return err
	}
	err := explain(persist(ctx, throttled, op), rightListen, s.session.in.entity)
	if errors.Is(err, transport.ErrLeaseLost) {
		lease.Lose(err)
	}
	return err
}
