package broker

import (
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// maxHops is how often a message may be forwarded.
const maxHops = 4

// An identity is what duplicate detection compares.
type identity struct{ id, partition string }

// CheckSend reports why q cannot be sent to, if it cannot.
func (q *Queue) CheckSend() error {
	switch e := q.Entity; {
	case q != e.main || e.Kind == KindSubscription:
		return Errorf(NotAllowed, "%q cannot be sent to: only a queue or a topic can", q.Key)
	case e.refusesMessages():
		return Errorf(Disabled, "sending to %q is disabled", e.Path)
	}
	return nil
}

func (e *Entity) refusesMessages() bool {
	return e.Status == statusDisabled || e.Status == statusSendDisabled
}

// Send accepts all of the messages or none, and returns their sequence numbers.
// It keeps the bytes that they point into.
func (q *Queue) Send(messages []wire.Message) ([]int64, error) {
	e := q.Entity
	batch := make([]envelope, len(messages))
	size := 0
	for i, content := range messages {
		var err error
		if batch[i], err = admit(content); err != nil {
			return nil, err
		}
		if err := e.check(&batch[i]); err != nil {
			return nil, err
		}
		if e.Partitioned && (e.Sessions || e.DetectDuplicates) && batch[i].partition() != batch[0].partition() {
			return nil, Errorf(NotAllowed, "the messages of a batch for the partitioned entity %q need one session id or partition key", e.Path)
		}
		size += content.Size()
	}
	if size > e.MaxMessageSize {
		return nil, Errorf(TooLarge, "%d bytes were sent to %q; its limit is %d", size, e.Path, e.MaxMessageSize)
	}
	if err := e.checkRoom(size); err != nil {
		return nil, err
	}
	numbers := make([]int64, len(batch))
	for i, v := range batch {
		numbers[i] = e.accept(v)
	}
	return numbers, nil
}

// SendRaw adds a message without checking it. Bytes that are not a message at all
// are delivered as they are, after the sections that the service adds.
func (q *Queue) SendRaw(encoded []byte) error {
	content, err := wire.ParseMessage(encoded)
	if err != nil {
		content = wire.Message{Body: encoded}
	}
	e, v := q.Entity, envelope{content: content, ttl: requestedTTL(&content), raw: true}
	if _, ok := v.sessionID(); q.HasSessions() && !ok {
		return Errorf(NotAllowed, "%q has sessions, so the message needs a group-id", e.Path)
	}
	v.origin = e.nextSequence()
	if q == e.main {
		e.route(v, v.origin)
	} else {
		q.add(&Message{envelope: v, sequence: v.origin, enqueued: e.ns.now})
	}
	return nil
}

func (e *Entity) check(v *envelope) error {
	if err := e.main.CheckSend(); err != nil {
		return err
	}
	id, ok := v.sessionID()
	if e.Sessions && !ok {
		return Errorf(NotAllowed, "%q has sessions, so a message for it needs a session id", e.Path)
	}
	if key := v.content.Annotations.Get(partitionKey); e.Partitioned && ok && key.IsText() && key.Text() != id {
		return Errorf(NotAllowed, "the partition key of a message must equal its session id")
	}
	return nil
}

func (e *Entity) nextSequence() int64 {
	e.sequence++
	return e.sequence
}

// accept drops, schedules or enqueues a checked message, and returns its sequence number.
func (e *Entity) accept(v envelope) int64 {
	ns, number := e.ns, e.nextSequence()
	e.touch()
	if e.DetectDuplicates && e.isDuplicate(&v) {
		e.duplicates++
		return number
	}
	if v.hops == 0 {
		v.origin = number
	}
	due := v.content.Annotations.Get(scheduledTimeKey).Time().Add(-ns.Skew)
	if v.hops > 0 || !due.After(ns.now) {
		e.route(v, number)
		return number
	}
	m := &Message{envelope: v, sequence: number, enqueued: ns.now, state: scheduled}
	e.main.add(m)
	// The sum puts the client's wall-clock time on the monotonic clock.
	m.timer = ns.At(ns.now.Add(due.Sub(ns.now)), func() {
		e.touch()
		e.main.remove(m)
		e.route(m.envelope, e.nextSequence())
	})
	return number
}

func (e *Entity) isDuplicate(v *envelope) bool {
	id := v.content.Properties.Fields()[wire.MessageID]
	key := identity{id: id.Text()}
	if !id.IsText() {
		key.id = string(id)
	}
	if e.Partitioned {
		key.partition = v.partition()
	}
	if _, ok := e.seen[key]; ok {
		return true
	}
	if e.seen == nil {
		e.seen = map[identity]struct{}{}
	}
	e.seen[key] = struct{}{}
	e.ns.At(e.ns.now.Add(e.DuplicateWindow), func() { delete(e.seen, key) })
	return false
}

// Cancel removes scheduled messages: all of them, or none if one is not there.
func (q *Queue) Cancel(numbers []int64) error {
	for _, n := range numbers {
		if m, ok := q.all.Get(n); !ok || m.state != scheduled {
			return Errorf(MessageNotFound, "%q has no scheduled message %d", q.Key, n)
		}
	}
	for _, n := range numbers {
		if m, ok := q.all.Get(n); ok {
			q.remove(m)
		}
	}
	return nil
}

// route puts a message that is due where receivers will find it.
func (e *Entity) route(v envelope, number int64) {
	v.ttl = min(v.ttl, e.TTL)
	if e.Kind == KindTopic {
		for _, sub := range e.subscriptions {
			sub.offer(v)
		}
		return
	}
	m := &Message{envelope: v, sequence: number, enqueued: e.ns.now}
	if e.ForwardTo != "" {
		e.forward(m, e.ForwardTo)
	} else if _, ok := v.sessionID(); e.Sessions && !ok {
		e.bury(m.because("Session id is null.", "The subscription has sessions and the message has no session id."))
	} else {
		e.main.add(m)
	}
}

// offer gives a subscription one copy of a message if any of its rules matches.
func (e *Entity) offer(v envelope) {
	if e.refusesMessages() {
		return
	}
	var failure error
	for _, rule := range e.Rules {
		match, err := rule.Match(&v.content)
		if match {
			e.route(v, e.nextSequence())
			return
		}
		if err != nil {
			failure = err
		}
	}
	if failure != nil && e.DeadLetterFilterErrors {
		m := &Message{envelope: v, sequence: e.nextSequence(), enqueued: e.ns.now}
		e.bury(m.because("FilterException", failure.Error()))
	}
}

// forward sends m, which is in no queue, to target, or else to the transfer dead-letter queue.
func (e *Entity) forward(m *Message, target string) {
	if m.hops >= maxHops {
		e.transferDead.add(m.because("MaxTransferHopCountExceeded", "The message was forwarded too many times."))
		return
	}
	to, err := e.ns.Entity(PathOf(target))
	if err == nil {
		err = to.check(&m.envelope)
	}
	if err == nil {
		err = to.checkRoom(m.content.Size())
	}
	if err != nil {
		e.transferDead.add(m.because("ForwardingFailed", err.Error()))
		return
	}
	m.hops++
	to.accept(m.envelope)
}

func (q *Queue) forwardWaiting(target string) {
	for _, m := range q.lane.ready.Values() {
		q.remove(m)
		q.Entity.forward(m, target)
	}
}

// bury makes a dead letter of m, which is in no queue.
func (e *Entity) bury(m *Message) {
	m.state = active
	if e.ForwardDeadLettersTo == "" {
		e.dead.add(m)
		return
	}
	m.source, m.ttl = e.Path, Forever
	e.forward(m, e.ForwardDeadLettersTo)
}

// because records why m, which is in no queue, becomes a dead letter.
func (m *Message) because(reason, description string) *Message {
	m.content.Application = m.content.Application.With(
		wire.String(ReasonKey), wire.String(reason), wire.String(DescriptionKey), wire.String(description))
	return m
}
