package broker

import (
	"fmt"
	"iter"
	"time"

	"github.com/google/uuid"
	"github.com/tidwall/btree"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// A Queue holds the messages of an entity or of one of its dead-letter queues.
// That of a topic holds only scheduled messages.
type Queue struct {
	Entity *Entity
	// Key is the path of the queue in lower case.
	Key string

	ns        *Namespace
	all       btree.Map[int64, *Message]
	lane      lane // with sessions, its consumers are those waiting for one
	locks     map[uuid.UUID]*Message
	inState   [scheduled + 1]int
	completed int

	sessions  map[string]*Session
	held      map[*Session]struct{}
	available btree.Map[uint64, *Session] // free and with messages, longest waiting first
	listed    btree.Map[string, *Session] // with messages or state
}

func newQueue(e *Entity, key string) *Queue {
	q := &Queue{
		Entity: e, Key: key, ns: e.ns,
		locks: map[uuid.UUID]*Message{}, sessions: map[string]*Session{}, held: map[*Session]struct{}{},
	}
	q.lane.queue = q
	return q
}

// HasSessions reports whether q is read by session. A dead-letter queue never is.
func (q *Queue) HasSessions() bool { return q.Entity.Sessions && !q.isDeadLetter() }

func (q *Queue) isDeadLetter() bool { return q != q.Entity.main }

func (m *Message) lane() *lane {
	if m.session != nil {
		return &m.session.lane
	}
	return &m.queue.lane
}

func (q *Queue) add(m *Message) {
	m.queue, m.session = q, nil
	q.all.Set(m.sequence, m)
	q.inState[m.state]++
	q.Entity.grow(m.content.Size())
	if m.state == scheduled {
		return
	}
	if q.HasSessions() {
		id, _ := m.sessionID()
		m.session = q.session(id)
		m.session.all.Set(m.sequence, m)
	}
	q.makeReady(m)
}

func (q *Queue) remove(m *Message) {
	q.unlock(m)
	q.all.Delete(m.sequence)
	q.inState[m.state]--
	q.Entity.grow(-m.content.Size())
	m.lane().ready.Delete(m.sequence)
	if s := m.session; s != nil {
		s.all.Delete(m.sequence)
		s.refile()
	}
}

// makeReady offers an unlocked message to receivers, unless it is deferred or has expired.
func (q *Queue) makeReady(m *Message) {
	if m.state == deferred {
		return
	}
	if m.expired() {
		q.expire(m)
		return
	}
	if m.mortal() {
		m.timer = q.ns.At(m.enqueued.Add(m.ttl), func() { q.expire(m) })
	}
	m.lane().ready.Set(m.sequence, m)
	m.lane().stir()
	if m.session != nil {
		m.session.refile()
	}
}

func (m *Message) mortal() bool { return m.ttl != Forever && !m.queue.isDeadLetter() }

func (m *Message) expired() bool { return m.mortal() && m.queue.ns.now.Sub(m.enqueued) >= m.ttl }

// expire ends the life of m and, as the service does, of all that wait in its session.
func (q *Queue) expire(m *Message) {
	doomed := []*Message{m}
	if m.session != nil {
		m.session.lane.ready.Delete(m.sequence)
		doomed = append(doomed, m.session.lane.ready.Values()...)
	}
	for _, m := range doomed {
		q.remove(m)
		if q.Entity.DeadLetterExpired {
			q.Entity.bury(m.because("TTLExpiredException", "The message expired and was dead lettered."))
		}
	}
}

// lock locks m for holder, which is nil for a deferred message outside a session.
func (q *Queue) lock(m *Message, holder *Consumer) {
	q.ns.Stop(m.timer)
	m.lane().ready.Delete(m.sequence)
	m.token, m.holder = uuid.New(), holder
	q.locks[m.token] = m
	if holder != nil {
		holder.locked[m] = struct{}{}
	}
	if m.session != nil {
		m.lockedUntil = m.session.lockedUntil
		return
	}
	q.extend(m)
}

func (q *Queue) extend(m *Message) {
	q.ns.Stop(m.timer)
	m.lockedUntil = q.ns.now.Add(q.Entity.LockDuration)
	m.timer = q.ns.At(m.lockedUntil, func() { q.fail(m) })
}

func (q *Queue) unlock(m *Message) {
	q.ns.Stop(m.timer)
	delete(q.locks, m.token)
	if m.holder != nil {
		delete(m.holder.locked, m)
	}
	m.timer, m.token, m.holder = nil, uuid.Nil, nil
}

func (q *Queue) release(m *Message) {
	q.unlock(m)
	q.makeReady(m)
}

// fail unlocks m and counts the delivery against it.
func (q *Queue) fail(m *Message) {
	if !q.isDeadLetter() {
		m.failures++
		if limit := q.Entity.MaxDeliveryCount; m.failures >= limit {
			q.remove(m)
			q.Entity.bury(m.because("MaxDeliveryCountExceeded", fmt.Sprintf("Message could not be consumed after %d delivery attempts.", limit)))
			return
		}
	}
	q.release(m)
}

func (q *Queue) lockedBy(token uuid.UUID) (*Message, error) {
	if m, ok := q.locks[token]; ok {
		return m, nil
	}
	if q.HasSessions() {
		return nil, ErrSessionLockLost
	}
	return nil, Errorf(LockLost, "The lock supplied is invalid. Either the lock expired, or the message has already been removed from the queue.")
}

// Renew extends a message lock by the entity's lock duration and returns its new end.
func (q *Queue) Renew(token uuid.UUID) (time.Time, error) {
	if q.HasSessions() {
		return time.Time{}, Errorf(NotAllowed, "a message in a session has no lock of its own; renew the session's")
	}
	m, err := q.lockedBy(token)
	if err != nil {
		return time.Time{}, err
	}
	q.extend(m)
	return m.lockedUntil, nil
}

// An Outcome is what a receiver does with a locked message.
type Outcome int

// The outcomes.
const (
	Complete Outcome = iota
	Abandon
	Defer
	DeadLetter
	Release
)

// Settle ends a lock. The keys and values in changes, in turn, are set as application properties.
func (q *Queue) Settle(token uuid.UUID, outcome Outcome, changes []wire.Value) error {
	m, err := q.lockedBy(token)
	if err != nil {
		return err
	}
	if outcome == DeadLetter && q.isDeadLetter() {
		return Errorf(NotAllowed, "a message in a dead-letter queue cannot be dead-lettered")
	}
	if len(changes) > 0 {
		content := m.content
		content.Application = content.Application.With(changes...)
		if err := checkProperties(&content); err != nil {
			return err
		}
		q.Entity.grow(content.Size() - m.content.Size())
		m.content = content
	}
	switch outcome {
	case Complete:
		q.completed++
		q.remove(m)
	case Abandon:
		q.fail(m)
	case Defer:
		q.inState[m.state]--
		m.state = deferred
		q.inState[m.state]++
		q.fail(m)
	case DeadLetter:
		q.remove(m)
		q.Entity.bury(m)
	case Release:
		q.release(m)
	}
	return nil
}

// ExpireLocks ends every message and session lock in q as if its time had run out.
func (q *Queue) ExpireLocks() {
	for s := range q.held {
		s.expire()
	}
	for _, m := range q.locks {
		q.fail(m)
	}
}

// Peek yields the messages from a sequence number onwards: of one session, or all if session is nil.
func (q *Queue) Peek(from int64, session *string) iter.Seq[*Message] {
	q.Entity.touch()
	return func(yield func(*Message) bool) {
		messages := &q.all
		if session != nil {
			s, ok := q.sessions[*session]
			if !ok {
				return
			}
			messages = &s.all
		}
		messages.Ascend(from, func(_ int64, m *Message) bool { return yield(m) })
	}
}

// Snapshots describes every message, in the order of their sequence numbers.
func (q *Queue) Snapshots() []Snapshot {
	var all []Snapshot
	for _, m := range q.all.Values() {
		all = append(all, m.snapshot())
	}
	return all
}

// TakeDeferred locks or removes deferred messages: all of them, or none if one is not to be had.
// With sessions, holder is the consumer that has theirs; otherwise it is nil.
func (q *Queue) TakeDeferred(numbers []int64, lock bool, holder *Consumer) ([]*Message, error) {
	var found []*Message
	seen := map[*Message]bool{}
	for _, n := range numbers {
		m, ok := q.all.Get(n)
		ok = ok && m.state == deferred && !m.locked() && !seen[m] && (m.session == nil || m.session == holder.session)
		if ok && m.expired() {
			q.expire(m)
			ok = false
		}
		if !ok {
			return nil, Errorf(MessageNotFound, "%q has no unlocked deferred message %d", q.Key, n)
		}
		found, seen[m] = append(found, m), true
	}
	for _, m := range found {
		q.take(m, lock, holder)
	}
	return found, nil
}

func (q *Queue) take(m *Message, lock bool, holder *Consumer) {
	q.Entity.touch()
	if lock {
		q.lock(m, holder)
		return
	}
	q.completed++
	q.remove(m)
}
