package broker

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/tidwall/btree"
)

// ErrSessionLockLost refuses an operation on a session that the client does not hold.
var ErrSessionLockLost = Errorf(SessionLockLost, "the session lock has expired; accept the session again")

// A Session is the messages of a queue that share a session id, and their state.
type Session struct {
	ID string

	lane        lane
	all         btree.Map[int64, *Message]
	state       []byte
	stateSet    time.Time
	holder      *Consumer
	lockedUntil time.Time
	timer       *Timer
	ticket      uint64 // its key in Queue.available, or 0
}

func (q *Queue) session(id string) *Session {
	s, ok := q.sessions[id]
	if !ok {
		s = &Session{ID: id}
		s.lane.queue = q
		q.sessions[id] = s
	}
	return s
}

// refile brings the queue's indexes up to date after a change to s.
func (s *Session) refile() {
	q := s.lane.queue
	switch available := s.holder == nil && s.lane.ready.Len() > 0; {
	case available && s.ticket == 0:
		s.ticket = q.ns.ticket()
		q.available.Set(s.ticket, s)
		q.lane.stir()
	case !available && s.ticket != 0:
		q.available.Delete(s.ticket)
		s.ticket = 0
	}
	if s.all.Len() > 0 || s.state != nil {
		q.listed.Set(s.ID, s)
		return
	}
	q.listed.Delete(s.ID)
	if s.holder == nil {
		delete(q.sessions, s.ID)
	}
}

// Accept locks the named session, which need have no messages.
func (c *Consumer) Accept(id string) error {
	s := c.queue.session(id)
	if s.holder != nil {
		return Errorf(SessionHeld, "the session %q cannot be accepted: another receiver has locked it", id)
	}
	c.hold(s)
	return nil
}

// AcceptNext locks the session that SessionReady announced.
func (c *Consumer) AcceptNext() {
	_, s, _ := c.queue.available.Min()
	c.hold(s)
}

func (c *Consumer) hold(s *Session) {
	c.Want(false)
	c.session, c.lane, s.holder = s, &s.lane, c
	c.queue.held[s] = struct{}{}
	s.Renew()
	s.refile()
}

// Session returns the session that c holds, or nil.
func (c *Consumer) Session() *Session { return c.session }

// letGo ends the locks of c, oldest message first, and frees its session.
func (c *Consumer) letGo(end func(*Message)) {
	for _, m := range slices.SortedFunc(maps.Keys(c.locked), func(a, b *Message) int { return cmp.Compare(a.sequence, b.sequence) }) {
		end(m)
	}
	if s := c.session; s != nil {
		c.queue.ns.Stop(s.timer)
		delete(c.queue.held, s)
		c.session, s.holder = nil, nil
		s.refile()
	}
}

func (s *Session) expire() {
	c, receiver := s.holder, s.holder.receiver
	c.Close(false)
	c.letGo(c.queue.fail)
	if receiver != nil {
		receiver.SessionLost()
	}
}

// Renew extends the lock by the entity's lock duration.
func (s *Session) Renew() {
	q := s.lane.queue
	q.ns.Stop(s.timer)
	s.lockedUntil = q.ns.now.Add(q.Entity.LockDuration)
	s.timer = q.ns.At(s.lockedUntil, s.expire)
}

// LockedUntil is when the lock runs out.
func (s *Session) LockedUntil() time.Time { return s.lockedUntil }

// State returns the state of s, or nil.
func (s *Session) State() []byte { return s.state }

// SetState stores a copy of state. An empty one clears it.
func (s *Session) SetState(state []byte) error {
	e, growth := s.lane.queue.Entity, len(state)-len(s.state)
	if len(state) > e.MaxMessageSize {
		return Errorf(TooLarge, "the session state has %d bytes; the limit is %d", len(state), e.MaxMessageSize)
	}
	if err := e.checkRoom(growth); err != nil && growth > 0 {
		return err
	}
	e.grow(growth)
	s.state, s.stateSet = nil, e.ns.now
	if len(state) > 0 {
		s.state = bytes.Clone(state)
	}
	s.refile()
	return nil
}

// SessionIDs returns a page of the sessions with messages or state, ordered by id.
// If since is not zero, only those whose state was set after it count.
func (q *Queue) SessionIDs(since time.Time, skip, top int) []string {
	var ids []string
	at := 0
	if since.IsZero() {
		at, skip = skip, 0
	}
	first, _, ok := q.listed.GetAt(at)
	if !ok {
		return nil
	}
	q.listed.Ascend(first, func(id string, s *Session) bool {
		if since.IsZero() || q.ns.Reported(s.stateSet).After(since) {
			if skip--; skip < 0 {
				ids = append(ids, id)
			}
		}
		return len(ids) < top
	})
	return ids
}
