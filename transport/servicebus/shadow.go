package servicebus

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
)

// A shadow keeps the mark of a session's message in the state of another session of the
// same entity, which never has messages. That needs no right but Listen, and leaves
// the session's own state to the handler. Only the session's holder uses its shadow.
type shadow struct {
	entity entity
	conn   *connection
	of     string

	gate   gate
	link   *azservicebus.SessionReceiver // nil until it is needed; guarded by gate
	stored bool                          // whether there may be state to clear; guarded by gate

	added     chan struct{}
	mu        sync.Mutex
	read      entry
	unwritten *entry
}

func newShadow(e entity, conn *connection, sessionID string) *shadow {
	return &shadow{entity: e, conn: conn, of: sessionID, gate: newGate(), added: make(chan struct{}, 1)}
}

func shadowID(sessionID string) string {
	digest := sha256.Sum256([]byte(sessionID))
	return "settle-mark-" + hex.EncodeToString(digest[:16])
}

// use does not renew the shadow's lock, but takes it again. One that a dead process has runs out soon.
func (s *shadow) use(ctx context.Context, fn func() error) error {
	leave, err := s.gate.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	again := func(err error) bool {
		return throttled(err) || sessionTaken(err) || hasCode(err, azservicebus.CodeLockLost)
	}
	return explain(persist(ctx, again, func() (err error) {
		if s.link == nil {
			// An accept that is left half done can make the SDK reset the connection, which other sessions share.
			ctx, cancel := context.WithTimeout(s.conn.life, callTimeout)
			defer cancel()
			if s.link, err = s.entity.accept(ctx, s.conn.client, shadowID(s.of)); err != nil {
				return err
			}
		}
		if err = fn(); err != nil {
			_ = s.link.Close(ctx)
			s.link = nil
		}
		return err
	}), rightListen, s.entity)
}

func (s *shadow) catchUp(ctx context.Context) error {
	return s.use(ctx, func() error {
		state, err := s.link.GetSessionState(ctx, nil)
		s.stored = s.stored || len(state) > 0
		if e, ok := parseEntry(string(state)); ok {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.read = e
		}
		return err
	})
}

func (s *shadow) lookUp(subject string) (entry, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.read, s.read.subject == subject
}

func (s *shadow) add(e entry) {
	s.swap(&e)
	nudge(s.added)
}

func (s *shadow) forget() { s.swap(nil) }

func (s *shadow) swap(e *entry) (old *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old, s.unwritten = s.unwritten, e
	return old
}

// overdue fires once a mark has been left unwritten for a second. Most retries are over by then.
func (s *shadow) overdue() <-chan time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unwritten == nil {
		return nil
	}
	return time.After(time.Second)
}

func (s *shadow) flush(ctx context.Context) error {
	var e *entry
	return s.use(ctx, func() error {
		if newer := s.swap(nil); newer != nil {
			e = newer
		}
		if e == nil {
			return nil
		}
		s.stored = true
		return s.link.SetSessionState(ctx, []byte(e.String()), nil)
	})
}

// close also clears the state if the message is settled, since the broker would keep it for ever.
func (s *shadow) close(ctx context.Context, settled bool) {
	leave, err := s.gate.enter(ctx)
	if err != nil {
		return
	}
	stored := s.stored
	leave()
	if settled && stored {
		_ = s.use(ctx, func() error { return s.link.SetSessionState(ctx, nil, nil) })
	}
	if leave, err = s.gate.enter(ctx); err == nil {
		defer leave()
		if s.link != nil {
			_ = s.link.Close(ctx)
		}
	}
}
