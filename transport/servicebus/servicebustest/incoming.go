package servicebustest

import (
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

const (
	senderCredit = 1000
	batchFormat  = 0x80013700
	// requestOverhead is the room that a request gets beside the messages in it.
	requestOverhead = 256 << 10
)

// An arrival is a message from the client, which may take several frames.
type arrival struct {
	id, format uint32
	settled    bool
	size       int
	data       []byte // stops growing at the link's limit
}

func (l *link) maxMessageSize() int {
	switch {
	case l.queue == nil:
		return requestOverhead
	case l.node == managementNode:
		return l.queue.Entity.MaxMessageSize + requestOverhead
	}
	return l.queue.Entity.MaxMessageSize
}

func (l *link) grantCredit() {
	l.limit = l.count + senderCredit
	l.sendFlow(false)
}

func (l *link) onTransfer(f *wire.Frame) error {
	if l.detached {
		return nil // sent before the client knew
	}
	if l.outgoing || !l.answered {
		return unexpected(f)
	}
	id, format, settled, more, aborted := f.Fields[1], f.Fields[3], f.Fields[4], f.Fields[5], f.Fields[9]
	if l.arriving == nil {
		l.arriving = &arrival{id: id.Uint(), format: format.Uint()}
	}
	a := l.arriving
	a.settled = a.settled || settled.Bool()
	if a.size += len(f.Payload); a.size <= l.maxMessageSize() {
		a.data = append(a.data, f.Payload...)
	}
	if more.Bool() && !aborted.Bool() {
		return nil
	}
	l.arriving = nil
	if l.count++; l.credit() < senderCredit/2 {
		l.grantCredit()
	}
	if !aborted.Bool() {
		l.receive(a)
	}
	return nil
}

func (l *link) receive(a *arrival) {
	messages, err := l.unpack(a)
	if err == nil && l.node == entityNode {
		err = l.server.perform(OpSend, l.queue.Key, func() error {
			_, err := l.enqueue(messages)
			return err
		})
	}
	if l.mayAnswer(err) && !a.settled {
		l.channel.sendDisposition(true, a.id, err)
	}
	if err == nil && l.node != entityNode {
		l.onRequest(&messages[0])
	}
}

// unpack returns the messages in a: at least one.
func (l *link) unpack(a *arrival) ([]wire.Message, error) {
	if limit := l.maxMessageSize(); a.size > limit {
		return nil, broker.Errorf(broker.TooLarge, "the message has %d bytes; the limit on this link is %d", a.size, limit)
	}
	messages, err := parseMessages([][]byte{a.data})
	switch {
	case err != nil || a.format == 0:
		return messages, err
	case a.format != batchFormat:
		return nil, broker.Errorf(broker.NotImplemented, "the message format %#x is not modelled", a.format)
	}
	var batch [][]byte
	for _, section := range messages[0].Sections(wire.SectionData) {
		batch = append(batch, section.Bytes())
	}
	return parseMessages(batch)
}

func parseMessages(encoded [][]byte) ([]wire.Message, error) {
	if len(encoded) == 0 {
		return nil, broker.Errorf(broker.NotAllowed, "the batch has no messages")
	}
	messages := make([]wire.Message, len(encoded))
	for i, b := range encoded {
		var err error
		if messages[i], err = wire.ParseMessage(b); err != nil {
			return nil, broker.Errorf(broker.DecodeError, "%v", err)
		}
	}
	return messages, nil
}

func (l *link) enqueue(messages []wire.Message) ([]int64, error) {
	if err := l.server.admit(len(messages) * (1 + l.queue.Entity.FilterCount())); err != nil {
		return nil, err
	}
	return l.queue.Send(messages)
}
