package broker

import (
	"container/list"

	"github.com/tidwall/btree"
)

// A Receiver is the client's side of a [Consumer].
type Receiver interface {
	// MessageReady must take the message from the consumer, or close it.
	MessageReady()
	// SessionReady must call AcceptNext on the consumer, or close it.
	SessionReady()
	// SessionLost says that the session lock ran out and the consumer is closed.
	SessionLost()
}

// A lane pairs ready messages with the consumers that want them.
type lane struct {
	queue   *Queue
	ready   btree.Map[int64, *Message]
	waiting list.List // of *Consumer, served in turn
	stirred bool
}

// stir has the next Dispatch look at l.
func (l *lane) stir() {
	if !l.stirred && l.waiting.Len() > 0 {
		l.stirred = true
		l.queue.ns.stirred = append(l.queue.ns.stirred, l)
	}
}

// Dispatch offers messages and sessions to the receivers that wait for them.
func (ns *Namespace) Dispatch() {
	for i := 0; i < len(ns.stirred); i++ {
		l := ns.stirred[i]
		for l.waiting.Len() > 0 && l.serve() {
		}
		l.stirred, ns.stirred[i] = false, nil
	}
	ns.stirred = ns.stirred[:0]
}

func (l *lane) serve() bool {
	first := l.waiting.Front()
	receiver := first.Value.(*Consumer).receiver
	switch {
	case l.ready.Len() > 0:
		l.waiting.MoveToBack(first)
		receiver.MessageReady()
	case l == &l.queue.lane && l.queue.available.Len() > 0:
		receiver.SessionReady()
	default:
		return false
	}
	return true
}

// A Consumer receives from a queue, or from one session of it.
type Consumer struct {
	receiver Receiver
	queue    *Queue
	lane     *lane
	session  *Session
	place    *list.Element // in lane.waiting
	locked   map[*Message]struct{}
}

// CheckReceive reports why q cannot be received from, if it cannot.
func (q *Queue) CheckReceive() error {
	switch e := q.Entity; {
	case e.Kind == KindTopic:
		return Errorf(NotAllowed, "%q is a topic; receive from one of its subscriptions", e.Path)
	case e.Status == statusDisabled || e.Status == statusReceiveDisabled:
		return Errorf(Disabled, "receiving from %q is disabled", e.Path)
	case q == e.main && e.ForwardTo != "" || q == e.dead && e.ForwardDeadLettersTo != "":
		return Errorf(NotAllowed, "%q forwards its messages, so it cannot be received from", q.Key)
	}
	return nil
}

// Consume returns a consumer that wants nothing yet.
func (q *Queue) Consume(r Receiver, bySession bool) (*Consumer, error) {
	if err := q.CheckReceive(); err != nil {
		return nil, err
	}
	if q.HasSessions() && !bySession {
		return nil, Errorf(NotAllowed, "It is not possible for an entity that requires sessions to create a non-sessionful message receiver. Entity: %q", q.Key)
	}
	if bySession && !q.HasSessions() {
		return nil, Errorf(NotAllowed, "%q has no sessions, so a session receiver cannot read it", q.Key)
	}
	return &Consumer{receiver: r, queue: q, lane: &q.lane, locked: map[*Message]struct{}{}}, nil
}

// Want says whether c wants messages or, if it has yet to accept one, a session.
func (c *Consumer) Want(want bool) {
	switch {
	case want && c.place == nil:
		c.place = c.lane.waiting.PushBack(c)
		c.lane.stir()
	case !want && c.place != nil:
		c.lane.waiting.Remove(c.place)
		c.place = nil
		c.queue.Entity.touch()
	}
}

// Take locks or removes the message that MessageReady announced.
func (c *Consumer) Take(lock bool) *Message {
	_, m, _ := c.lane.ready.Min()
	c.queue.take(m, lock, c)
	return m
}

// Close stops deliveries. With unlock, the consumer's messages and session are freed
// at once and no delivery is counted; without, their locks run out in their own time.
func (c *Consumer) Close(unlock bool) {
	c.Want(false)
	c.receiver = nil
	if unlock {
		c.letGo(c.queue.release)
	}
}
