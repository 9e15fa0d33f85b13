package servicebustest

import (
	"math"

	"github.com/google/uuid"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

const (
	// openWindow is the window that the server always offers: link credit is limit enough.
	openWindow = math.MaxInt32
	// transferOverhead bounds what a transfer frame takes beside its payload.
	transferOverhead = 64
)

// A channel is an AMQP session, named apart from the sessions of Service Bus.
// The server's channel numbers and link handles mirror the client's.
type channel struct {
	conn      *conn
	number    uint16
	links     map[uint32]*link
	unsettled map[uint32]delivery // by delivery id

	nextIncoming uint32 // transfer frames
	nextOutgoing uint32 // transfer frames, held ones included
	windowEnd    uint32 // the first transfer frame that the client has no room for
	nextDelivery uint32
	held         []heldFrame
}

type delivery struct {
	link  *link
	token uuid.UUID
}

// A heldFrame waits for the client's window to open, or behind a frame that does.
type heldFrame struct {
	data  []byte
	needs uint32 // the least windowEnd that lets it go
}

func (c *conn) begin(f *wire.Frame) {
	c.channels[f.Channel] = &channel{
		conn: c, number: f.Channel, links: map[uint32]*link{}, unsettled: map[uint32]delivery{},
		nextIncoming: f.Fields[1].Uint(), windowEnd: min(f.Fields[2].Uint(), openWindow),
	}
	c.send(f.Channel, wire.Begin, wire.Ushort(f.Channel), wire.Uint(0), wire.Uint(openWindow), wire.Uint(openWindow))
}

func (ch *channel) onFrame(f *wire.Frame) error {
	switch f.Kind {
	case wire.Attach:
		return ch.onAttach(f)
	case wire.Flow:
		ch.onFlow(&f.Fields)
	case wire.Disposition:
		ch.onDisposition(&f.Fields)
	case wire.End:
		ch.end(false)
		ch.conn.send(ch.number, wire.End)
	case wire.Transfer, wire.Detach:
		l := ch.links[f.Fields[0].Uint()]
		if l == nil {
			return broker.Errorf("amqp:session:unattached-handle", "no link has the handle %d", f.Fields[0].Uint())
		}
		if f.Kind == wire.Transfer {
			ch.nextIncoming++
			return l.onTransfer(f)
		}
		l.detach(nil)
		delete(ch.links, l.handle)
	default:
		return unexpected(f)
	}
	return nil
}

func (ch *channel) end(lost bool) {
	for _, l := range ch.links {
		l.stop(lost)
	}
	delete(ch.conn.channels, ch.number)
}

func (ch *channel) onFlow(f *wire.Fields) {
	nextIncoming, window, handle, count, credit, drain, echo := f[0], f[1], f[4], f[5], f[6], f[8], f[9]
	ch.windowEnd = nextIncoming.Uint() + min(window.Uint(), openWindow)
	for len(ch.held) > 0 && ch.hasRoom(ch.held[0].needs) {
		ch.conn.write(ch.held[0].data)
		ch.held[0], ch.held = heldFrame{}, ch.held[1:]
	}
	if handle.IsNull() {
		if echo.Bool() {
			ch.sendFlow()
		}
	} else if l := ch.links[handle.Uint()]; l != nil && !l.detached {
		l.onFlow(count.Uint()+min(credit.Uint(), openWindow), drain.Bool(), echo.Bool())
	}
}

// hasRoom compares as serial numbers, which wrap.
func (ch *channel) hasRoom(needs uint32) bool { return int32(ch.windowEnd-needs) >= 0 }

func (ch *channel) sendFlow(linkFields ...wire.Value) {
	fields := []wire.Value{wire.Uint(ch.nextIncoming), wire.Uint(openWindow), wire.Uint(ch.nextOutgoing), wire.Uint(openWindow)}
	ch.send(wire.Flow, nil, append(fields, linkFields...)...)
}

func (ch *channel) send(kind wire.Descriptor, payload []byte, fields ...wire.Value) {
	if kind == wire.Transfer {
		ch.nextOutgoing++
	}
	if len(ch.held) > 0 || kind == wire.Transfer && !ch.hasRoom(ch.nextOutgoing) {
		ch.held = append(ch.held, heldFrame{wire.AppendFrame(nil, ch.number, kind, payload, fields...), ch.nextOutgoing})
		return
	}
	ch.conn.written = wire.AppendFrame(ch.conn.written, ch.number, kind, payload, fields...)
	ch.conn.flushLater()
}

// sendDisposition settles one delivery: the client's if asReceiver, or else the server's.
func (ch *channel) sendDisposition(asReceiver bool, id uint32, err error) {
	outcome := wire.Composite(wire.Accepted)
	if err != nil {
		outcome = wire.Composite(wire.Rejected, encodeError(err))
	}
	ch.send(wire.Disposition, nil, wire.Bool(asReceiver), wire.Uint(id), nil, wire.Bool(true), outcome)
}
