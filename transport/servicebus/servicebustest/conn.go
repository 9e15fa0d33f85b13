package servicebustest

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"math"
	"sync"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

const (
	minFrameSize = 512
	minHeartbeat = 10 * time.Millisecond
	framingError = "amqp:connection:framing-error"
)

// A phase is what a connection waits for next.
type phase int

const (
	awaitSASLHeader phase = iota
	awaitSASLInit
	awaitAMQPHeader
	awaitOpen
	opened
	ended
)

// A conn is one AMQP connection.
type conn struct {
	server    *Server
	socket    *socket
	outbox    outbox
	written   []byte // since the last flush
	unflushed bool
	phase     phase
	frameSize int
	heartbeat *broker.Timer
	channels  map[uint16]*channel
	grants    map[string]*grant // by the path that they cover
	holders   map[sessionKey]*link
	receivers map[string]*link // those that the client receives messages on, by name
}

func (s *Server) serveAMQP(k *socket, stream io.ReadWriter) {
	c := &conn{
		server: s, socket: k, outbox: outbox{wake: make(chan struct{}, 1)},
		channels: map[uint16]*channel{}, grants: map[string]*grant{},
		holders: map[sessionKey]*link{}, receivers: map[string]*link{},
	}
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		c.outbox.drain(k.ctx, stream)
		k.cut()
	})

	s.lock()
	s.conns[c] = struct{}{}
	s.unlock()
	r := bufio.NewReaderSize(stream, 2*wire.MaxFrameSize)
	for need := 1; need > 0; {
		_, err := r.Peek(need)
		s.lock()
		if err != nil || k.ctx.Err() != nil {
			c.cut()
		}
		need = c.readBuffered(r)
		s.unlock()
	}
}

// readBuffered acts on all that has arrived whole. It returns how many bytes it
// needs to go on, or 0 once the connection has ended.
func (c *conn) readBuffered(r *bufio.Reader) int {
	for c.phase != ended {
		b, _ := r.Peek(r.Buffered())
		size, err := c.read(b)
		if err != nil {
			c.close(err)
		} else if size > len(b) {
			return size
		}
		_, _ = r.Discard(size) // cannot fail: the bytes are buffered
	}
	return 0
}

// read acts on the header or frame at the start of b, and returns its size as [wire.ParseFrame] does.
func (c *conn) read(b []byte) (int, error) {
	if c.phase == awaitSASLHeader || c.phase == awaitAMQPHeader {
		size := len(wire.AMQPHeader)
		if len(b) < size {
			return size, nil
		}
		return size, c.onHeader(string(b[:size]))
	}
	var f wire.Frame
	size, err := wire.ParseFrame(b, &f)
	if err != nil {
		return 0, broker.Errorf(framingError, "%v", err)
	}
	if size > len(b) || f.Kind == 0 {
		return size, nil
	}
	return size, c.onFrame(&f)
}

func (c *conn) onHeader(header string) error {
	want := wire.AMQPHeader
	if c.phase == awaitSASLHeader {
		want = wire.SASLHeader
	}
	c.write([]byte(want))
	if header != want {
		return errors.New("unsupported protocol header")
	}
	if c.phase++; c.phase == awaitSASLInit {
		c.send(0, wire.SASLMechanisms, wire.Array(wire.Symbol("ANONYMOUS")))
	}
	return nil
}

func (c *conn) onFrame(f *wire.Frame) error {
	ch := c.channels[f.Channel]
	switch {
	case c.phase == awaitSASLInit && f.Kind == wire.SASLInit:
		return c.onSASLInit(f.Fields[0].Text())
	case c.phase == awaitOpen && f.Kind == wire.Open:
		c.onOpen(f.Fields[2], time.Duration(f.Fields[4].Uint())*time.Millisecond)
	case c.phase == opened && f.Kind == wire.Close:
		c.close(nil)
	case c.phase == opened && f.Kind == wire.Begin && ch == nil:
		c.begin(f)
	case ch != nil:
		return ch.onFrame(f)
	default:
		return unexpected(f)
	}
	return nil
}

func unexpected(f *wire.Frame) error {
	return broker.Errorf(framingError, "unexpected frame %#x on channel %d", uint64(f.Kind), f.Channel)
}

func (c *conn) onSASLInit(mechanism string) error {
	const ok, refused = 0, 1
	if mechanism != "ANONYMOUS" {
		c.send(0, wire.SASLOutcome, wire.Ubyte(refused))
		return errors.New("unsupported SASL mechanism")
	}
	c.send(0, wire.SASLOutcome, wire.Ubyte(ok))
	c.phase++
	return nil
}

func (c *conn) onOpen(frameSize wire.Value, idleTimeout time.Duration) {
	c.phase, c.frameSize = opened, wire.MaxFrameSize
	if !frameSize.IsNull() {
		c.frameSize = int(min(max(frameSize.Int(), minFrameSize), wire.MaxFrameSize))
	}
	c.send(0, wire.Open, wire.String("servicebustest"), nil, wire.Uint(wire.MaxFrameSize), wire.Ushort(math.MaxUint16))
	if idleTimeout > 0 {
		c.beat(max(idleTimeout/2, minHeartbeat))
	}
}

func (c *conn) beat(interval time.Duration) {
	ns := &c.server.ns
	c.heartbeat = ns.At(ns.Now().Add(interval), func() {
		c.write([]byte(wire.Heartbeat))
		c.beat(interval)
	})
}

func (c *conn) send(channel uint16, kind wire.Descriptor, fields ...wire.Value) {
	c.written = wire.AppendFrame(c.written, channel, kind, nil, fields...)
	c.flushLater()
}

func (c *conn) write(b []byte) {
	c.written = append(c.written, b...)
	c.flushLater()
}

func (c *conn) flushLater() {
	if !c.unflushed {
		c.unflushed = true
		c.server.unflushed = append(c.server.unflushed, c)
	}
}

func (c *conn) flush() {
	due := time.Now().Add(time.Duration(c.server.latency.Load()))
	c.outbox.put(parcel{data: bytes.Clone(c.written), due: due, last: c.phase == ended})
	c.written, c.unflushed = c.written[:0], false
}

// close ends the connection in order, telling the client of err if AMQP is open.
func (c *conn) close(err error) {
	if c.phase == opened {
		c.send(0, wire.Close, encodeError(err))
	}
	c.flushLater()
	c.end(err != nil)
}

// cut ends the connection as a network failure does. What is not yet sent is lost.
func (c *conn) cut() {
	c.socket.cut()
	c.end(true)
}

func (c *conn) end(lost bool) {
	c.phase = ended
	for _, ch := range c.channels {
		ch.end(lost)
	}
	c.server.ns.Stop(c.heartbeat)
	for _, g := range c.grants {
		c.server.ns.Stop(g.expiry)
	}
	delete(c.server.conns, c)
}

// detachIf detaches each link for which reason gives one.
func (c *conn) detachIf(reason func(*link) error) {
	for _, ch := range c.channels {
		for _, l := range ch.links {
			if l.detached || l.queue == nil {
				continue
			}
			if err := reason(l); err != nil {
				l.detach(err)
			}
		}
	}
}

func conditionOf(err error) string {
	if e, ok := errors.AsType[*broker.Error](err); ok {
		return e.Condition
	}
	return broker.InternalError
}

func encodeError(err error) wire.Value {
	if err == nil {
		return nil
	}
	return wire.Composite(wire.Error, wire.Symbol(conditionOf(err)), wire.String(err.Error()))
}
