package servicebustest

import (
	"cmp"
	"maps"
	"slices"

	"github.com/google/uuid"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

const deadLetterCondition = "com.microsoft:dead-letter"

func (l *link) onFlow(limit uint32, drain, echo bool) {
	if l.outgoing {
		l.limit = limit
	}
	if !l.answered {
		return
	}
	if l.outgoing {
		l.pump()
	}
	if drain = drain && l.outgoing; drain {
		l.server.ns.Dispatch()
		l.count += l.credit()
		l.pump()
	}
	if (drain || echo) && !l.detached {
		l.sendFlow(drain)
	}
}

// pump uses the link's credit: on waiting replies, or by asking for messages.
func (l *link) pump() {
	if l.detached {
		return
	}
	if l.consumer != nil {
		l.consumer.Want(l.credit() > 0)
	}
	for len(l.replies) > 0 && l.credit() > 0 {
		l.transfer(uuid.New(), l.replies[0], true)
		l.replies[0], l.replies = nil, l.replies[1:]
	}
}

// MessageReady implements [broker.Receiver].
func (l *link) MessageReady() {
	var m *broker.Message
	err := l.server.perform(OpDeliver, l.queue.Key, func() error {
		m = l.consumer.Take(l.peekLock)
		return nil
	})
	if err != nil {
		l.detachOn(err)
		return
	}
	l.server.spend(1)
	token := m.Token()
	if l.peekLock {
		l.channel.unsettled[l.channel.nextDelivery] = delivery{l, token}
	} else {
		token = uuid.New()
	}
	l.server.scratch = m.Append(l.server.scratch[:0], true)
	l.transfer(token, l.server.scratch, !l.peekLock)
	l.pump()
}

// transfer sends one message, in as many frames as it takes.
func (l *link) transfer(token uuid.UUID, payload []byte, settled bool) {
	// The tag is the token with its first three groups little-endian, as .NET stores a GUID.
	slices.Reverse(token[0:4])
	slices.Reverse(token[4:6])
	slices.Reverse(token[6:8])
	ch := l.channel
	for len(payload) > 0 {
		n := min(len(payload), ch.conn.frameSize-transferOverhead)
		ch.send(wire.Transfer, payload[:n],
			wire.Uint(l.handle), wire.Uint(ch.nextDelivery), wire.Binary(token[:]), wire.Uint(0), wire.Bool(settled), wire.Bool(n < len(payload)))
		payload = payload[n:]
	}
	ch.nextDelivery++
	l.count++
}

func (ch *channel) onDisposition(f *wire.Fields) {
	fromReceiver, first, settled, state := f[0].Bool(), f[1].Uint(), f[3].Bool(), f[4]
	if !fromReceiver {
		return
	}
	var span uint32
	if !f[2].IsNull() {
		span = f[2].Uint() - first
	}
	if int64(span) <= int64(len(ch.unsettled)) {
		for i := range span + 1 {
			ch.settle(first+i, state, settled)
		}
		return
	}
	for _, id := range slices.SortedFunc(maps.Keys(ch.unsettled), func(a, b uint32) int { return cmp.Compare(a-first, b-first) }) {
		if id-first <= span {
			ch.settle(id, state, settled)
		}
	}
}

func (ch *channel) settle(id uint32, state wire.Value, settled bool) {
	d, ok := ch.unsettled[id]
	if !ok {
		return
	}
	delete(ch.unsettled, id)
	outcome, changes, err := readOutcome(state)
	if err == nil {
		err = d.link.server.perform(opOf(outcome), d.link.queue.Key, func() error {
			return d.link.queue.Settle(d.token, outcome, changes)
		})
	}
	if d.link.mayAnswer(err) && !settled {
		ch.sendDisposition(false, id, err)
	}
}

// readOutcome returns what a delivery state asks for, and the properties that it sets.
func readOutcome(state wire.Value) (broker.Outcome, []wire.Value, error) {
	kind, _ := state.Described()
	switch f := state.Fields(); {
	case kind == wire.Accepted:
		return broker.Complete, nil, nil
	case kind == wire.Released:
		return broker.Release, nil, nil
	case kind == wire.Modified && f[1].Bool():
		return broker.Defer, propertyChanges(f[2]), nil
	case kind == wire.Modified:
		return broker.Abandon, propertyChanges(f[2]), nil
	case kind == wire.Rejected && f[0].Fields()[0].Text() == deadLetterCondition:
		return broker.DeadLetter, propertyChanges(f[0].Fields()[2]), nil
	}
	return 0, nil, broker.Errorf(broker.NotImplemented, "only accepted, released, modified and rejected with %s are modelled", deadLetterCondition)
}

// propertyChanges turns a map, whose keys may be symbols, into application properties.
func propertyChanges(m wire.Value) (changes []wire.Value) {
	for key, value := range m.Pairs() {
		if name := key.Text(); !value.IsNull() || name != broker.ReasonKey && name != broker.DescriptionKey {
			changes = append(changes, wire.String(name), value)
		}
	}
	return changes
}

func opOf(o broker.Outcome) Op {
	return [...]Op{
		broker.Complete: OpComplete, broker.Abandon: OpAbandon, broker.Defer: OpDefer,
		broker.DeadLetter: OpDeadLetter, broker.Release: OpRelease,
	}[o]
}
