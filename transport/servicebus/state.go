package servicebus

import (
	"context"
	"errors"

	"github.com/settle/settle/transport"
)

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
