package servicebustest

import (
	"bytes"
	"maps"
	"strings"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

const (
	cbsAddress       = "$cbs"
	managementSuffix = "/$management"

	sessionFilter      = "com.microsoft:session-filter"
	defaultSessionWait = time.Minute
	sendSettled        = 1 // a snd-settle-mode

	// unixEpochTicks is the start of 1970 in .NET ticks, of which a millisecond has 10,000.
	unixEpochTicks = 621_355_968_000_000_000
)

// Positions in an attach frame.
const (
	attachName = iota
	attachHandle
	attachRole
	attachSendMode
	attachReceiveMode
	attachSource
	attachTarget
	_
	_
	attachDeliveryCount
	attachMaxMessageSize
	_
	_
	attachProperties
)

// sourceFilter is the position of the filter map in a source.
const sourceFilter = 7

// A node is what a link is attached to.
type node int

const (
	entityNode node = iota
	managementNode
	cbsNode
)

// A link is one AMQP link.
type link struct {
	server   *Server
	channel  *channel
	request  wire.Fields // the client's attach
	name     string
	handle   uint32
	outgoing bool // the client receives
	node     node
	queue    *broker.Queue // nil for $cbs
	answered bool
	detached bool

	count uint32 // deliveries so far
	limit uint32 // the count at which credit runs out

	arriving *arrival
	replies  [][]byte // waiting for credit

	consumer *broker.Consumer
	peekLock bool
	session  *sessionKey
	timeout  *broker.Timer
}

type sessionKey struct {
	queue *broker.Queue
	id    string
}

func (ch *channel) onAttach(f *wire.Frame) error {
	l := &link{
		server: ch.conn.server, channel: ch,
		name: f.Fields[attachName].Text(), handle: f.Fields[attachHandle].Uint(), outgoing: f.Fields[attachRole].Bool(),
	}
	if ch.links[l.handle] != nil {
		return broker.Errorf("amqp:session:handle-in-use", "the handle %d is in use", l.handle)
	}
	for i, field := range f.Fields {
		l.request[i] = bytes.Clone(field)
	}
	ch.links[l.handle] = l
	l.detachOn(l.attach())
	return nil
}

// terminus is the position of the server's end of the link in an attach frame.
func (l *link) terminus() int {
	if l.outgoing {
		return attachSource
	}
	return attachTarget
}

func (l *link) attach() error {
	terminus := l.request[l.terminus()]
	if kind, _ := terminus.Described(); kind != wire.Source && kind != wire.Target {
		return broker.Errorf(broker.NotImplemented, "a link needs a source or a target; transactions are not modelled")
	}
	path, management := strings.CutSuffix(broker.PathOf(terminus.Fields()[0].Text()), managementSuffix)
	if path == cbsAddress {
		l.node = cbsNode
		l.answer()
		return nil
	}
	if management {
		l.node = managementNode
	}
	err := l.channel.conn.authorize(path, l.needs())
	if err != nil {
		return err
	}
	if l.queue, err = l.server.ns.Queue(path); err != nil {
		return err
	}
	if !management {
		if err := l.server.perform(OpAttach, path, l.open); err != nil {
			return err
		}
	}
	if l.consumer != nil && l.queue.HasSessions() {
		return l.awaitSession()
	}
	l.answer()
	return nil
}

// needs returns the rights of which the link needs at least one.
func (l *link) needs() Rights {
	switch {
	case l.node == managementNode:
		return Listen | Send
	case l.outgoing:
		return Listen
	}
	return Send
}

func (l *link) filters() wire.Value { return l.request[attachSource].Fields()[sourceFilter] }

func (l *link) open() (err error) {
	if !l.outgoing {
		return l.queue.CheckSend()
	}
	for name := range l.filters().Pairs() {
		if name.Text() != sessionFilter {
			return broker.Errorf(broker.NotImplemented, "the link filter %q is not modelled", name.Text())
		}
	}
	l.peekLock = l.request[attachSendMode].Int() != sendSettled
	if l.consumer, err = l.queue.Consume(l, l.filters().Get(sessionFilter) != nil); err == nil {
		l.channel.conn.receivers[l.name] = l
	}
	return err
}

func (l *link) awaitSession() error {
	if _, id := l.filters().Get(sessionFilter).Described(); !id.IsNull() {
		return l.acceptSession(func() error { return l.consumer.Accept(id.Text()) })
	}
	wait := defaultSessionWait
	if millis := l.request[attachProperties].Get("com.microsoft:timeout").Uint(); millis > 0 {
		wait = min(wait, time.Duration(millis)*time.Millisecond)
	}
	ns := &l.server.ns
	l.timeout = ns.At(ns.Now().Add(wait), func() {
		l.detach(broker.Errorf(broker.Timeout, "no session became available within %v", wait))
	})
	l.consumer.Want(true)
	return nil
}

// SessionReady implements [broker.Receiver].
func (l *link) SessionReady() {
	l.consumer.Want(false)
	l.server.ns.Stop(l.timeout)
	l.detachOn(l.acceptSession(func() error {
		l.consumer.AcceptNext()
		return nil
	}))
}

// SessionLost implements [broker.Receiver].
func (l *link) SessionLost() { l.detach(broker.ErrSessionLockLost) }

func (l *link) acceptSession(accept func() error) error {
	if err := l.server.perform(OpAcceptSession, l.queue.Key, accept); err != nil {
		return err
	}
	session := l.consumer.Session()
	l.session = &sessionKey{l.queue, session.ID}
	l.channel.conn.holders[*l.session] = l

	// The id goes back in the form in which it was asked for.
	id := wire.String(session.ID)
	if kind, _ := l.filters().Get(sessionFilter).Described(); kind != 0 {
		id = wire.Describe(kind, id)
	}
	source := l.request[attachSource].Fields()
	source[sourceFilter] = wire.Map(wire.Symbol(sessionFilter), id)
	l.request[attachSource] = wire.Composite(wire.Source, source[:]...)
	ticks := l.server.ns.Reported(session.LockedUntil()).UnixMilli()*10_000 + unixEpochTicks
	l.answer(wire.Symbol("com.microsoft:locked-until-utc"), wire.Long(ticks))
	return nil
}

// answer completes the attach and starts the flow of messages.
func (l *link) answer(properties ...wire.Value) {
	l.sendAttach(properties)
	if l.outgoing {
		l.pump()
		return
	}
	l.count = l.request[attachDeliveryCount].Uint()
	l.grantCredit()
}

func (l *link) sendAttach(properties []wire.Value) {
	var f wire.Fields
	copy(f[:attachTarget+1], l.request[:])
	f[attachRole] = wire.Bool(!l.outgoing)
	if l.outgoing {
		f[attachDeliveryCount] = wire.Uint(0)
	} else {
		f[attachMaxMessageSize] = wire.Ulong(uint64(l.maxMessageSize()))
	}
	if len(properties) > 0 {
		f[attachProperties] = wire.Map(properties...)
	}
	l.channel.send(wire.Attach, nil, f[:]...)
	l.answered = true
}

// detachOn detaches the link for a failure, unless that is a fault with an effect of its own.
func (l *link) detachOn(err error) {
	if err != nil && l.mayAnswer(err) {
		l.detach(err)
	}
}

// detach closes the server's end. A link that was never answered is refused.
func (l *link) detach(err error) {
	if l.detached {
		return
	}
	l.stop(false)
	if !l.answered {
		l.request[l.terminus()] = nil
		l.sendAttach(nil)
	}
	l.channel.send(wire.Detach, nil, wire.Uint(l.handle), wire.Bool(true), encodeError(err))
}

// stop gives up what the link holds. Lost says that its connection failed.
func (l *link) stop(lost bool) {
	if l.detached {
		return
	}
	l.detached = true
	l.server.ns.Stop(l.timeout)
	if l.consumer == nil {
		return
	}
	c, config := l.channel.conn, &l.server.config
	if c.receivers[l.name] == l {
		delete(c.receivers, l.name)
	}
	if l.session != nil {
		delete(c.holders, *l.session)
	}
	maps.DeleteFunc(l.channel.unsettled, func(_ uint32, d delivery) bool { return d.link == l })
	if l.queue.HasSessions() {
		l.consumer.Close(!lost || !config.KeepSessionLocks)
	} else {
		l.consumer.Close(config.DropLocksWithLink)
	}
}

func (l *link) credit() uint32 { return uint32(max(int32(l.limit-l.count), 0)) }

func (l *link) sendFlow(drain bool) {
	l.channel.sendFlow(wire.Uint(l.handle), wire.Uint(l.count), wire.Uint(l.credit()), nil, wire.Bool(drain))
}
