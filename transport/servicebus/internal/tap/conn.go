// Package tap sits between the Service Bus SDK and its socket, and supplies what
// the SDK has no call for:
//
//   - It mends messages that would close the link or panic the SDK.
//   - It says when messages are about to arrive, and when the broker ends a link.
//   - It turns an abandon without properties into a release, which the broker does
//     not count as a delivery, and a grant of [NoCredit] into a grant of none.
//   - It completes or releases many messages in one call, and joins small writes.
package tap

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/Azure/go-amqp"
)

// NoCredit is the link credit to ask the SDK for in order to take all credit back.
// It is the most that the SDK allows, so the link can get none afterwards.
const NoCredit = 5000

// MaxCredit is the most that a link can really be given. Any grant above it counts as [NoCredit].
const MaxCredit = 4096

// ErrUnknownSDK ends a connection on which the SDK does what this package does not expect.
var ErrUnknownSDK = errors.New("the Azure SDK does not behave like the version that Settle was tested with; build with the azservicebus and go-amqp of Settle's go.mod")

const (
	frameHeader  = 8
	maxFrame     = 16 << 20
	readSize     = 64 << 10
	maxUnsent    = 1 << 20
	writeTimeout = 30 * time.Second
)

// Hooks tell the owner of a [Conn] what happens on it. Any may be nil.
type Hooks struct {
	// Opening is given the version that the SDK is about to announce. An error ends the connection.
	Opening func(version string) error
	// Arriving is called before messages are passed to the SDK, and holds them,
	// with all else that the broker sent, until it returns. With it, the SDK must pass
	// each of them on, and [Conn.Settle] can settle them.
	Arriving func([]Delivery)
	// Detached is called when the broker ends or refuses a link with an error.
	Detached func(*amqp.Error)
	// Revoked is called once a grant of [NoCredit] is ahead of all later writes.
	Revoked func()
	// Ended is called, perhaps more than once, when the socket fails or is closed.
	Ended func(error)
}

// A Conn carries AMQP 1.0. Each Write must be one whole frame, as go-amqp's are.
type Conn struct {
	net.Conn
	hooks Hooks

	in      []byte // the start of a frame
	out     bytes.Buffer
	partial map[linkID]partial
	arrived []Delivery // in the read that is being passed on

	mu      sync.Mutex
	changed sync.Cond
	unsent  []byte
	err     error
	flushed chan struct{}
	// sessions are by the broker's channel. Only the reader changes the map.
	sessions map[uint16]*session
}

// A partial is a message that spans frames.
type partial struct {
	Delivery
	payload []byte
}

type linkID struct {
	channel uint16
	handle  uint64
}

// New takes over socket.
func New(socket net.Conn, hooks Hooks) *Conn {
	c := &Conn{Conn: socket, hooks: hooks, partial: map[linkID]partial{}, sessions: map[uint16]*session{}, flushed: make(chan struct{})}
	c.changed.L = &c.mu
	go c.flush()
	return c
}

func (c *Conn) Read(p []byte) (int, error) {
	for c.out.Len() == 0 {
		if err := c.fill(); err != nil {
			c.end(err)
			return 0, err
		}
	}
	return c.out.Read(p)
}

// fill reads once, and moves the frames that are then whole to c.out.
func (c *Conn) fill() error {
	c.in = slices.Grow(c.in, readSize)
	n, err := c.Conn.Read(c.in[len(c.in):cap(c.in)])
	if n == 0 {
		return err
	}
	rest := c.in[:len(c.in)+n]
	for len(rest) >= frameHeader {
		size := frameSize(rest)
		if size < frameHeader || size > maxFrame {
			return errors.New("the server does not speak AMQP 1.0")
		}
		if size > len(rest) {
			break
		}
		c.pass(rest[:size])
		rest = rest[size:]
	}
	c.in = append(c.in[:0], rest...)
	if len(c.arrived) > 0 && c.hooks.Arriving != nil {
		c.hooks.Arriving(slices.Clone(c.arrived))
	}
	c.arrived = c.arrived[:0]
	return nil
}

// pass moves a frame to c.out.
func (c *Conn) pass(frame []byte) {
	code, list, payload := performative(frame)
	channel := binary.BigEndian.Uint16(frame[6:])
	if code == codeTransfer {
		c.passTransfer(channel, frame[:len(frame)-len(payload)], list, payload)
		return
	}
	if code == codeDetach && c.hooks.Detached != nil {
		if cause := errorIn(field(list, 2)); cause != nil {
			c.hooks.Detached(cause)
		}
	}
	if code == codeDetach || code == codeEnd {
		// The rest of a message will not come, and the next link may get the same numbers.
		maps.DeleteFunc(c.partial, func(link linkID, _ partial) bool {
			return link.channel == channel && (code == codeEnd || link.handle == number(field(list, 0)))
		})
	}
	if c.hooks.Arriving != nil {
		c.track(channel, code, list)
	}
	c.out.Write(frame)
}

// passTransfer mends a message whole, so its last frame carries all of it and the others
// go empty. They cannot be left out, since the session counts frames.
func (c *Conn) passTransfer(channel uint16, head, list, payload []byte) {
	var f [10][]byte
	fields(list, f[:])
	link := linkID{channel, number(f[0])}
	m, continued := c.partial[link]
	if continued {
		delete(c.partial, link)
	} else {
		m.id, m.session = uint32(number(f[1])), c.sessions[channel]
		copy(m.Tag[:], octets(f[2]))
	}
	numbered := false
	switch more, aborted := isTrue(f[5]), isTrue(f[9]); {
	case aborted:
	case more:
		m.payload, payload = append(m.payload, payload...), nil
		c.partial[link] = m
	case continued:
		payload, numbered = mend(append(m.payload, payload...))
	default:
		payload, numbered = mend(payload)
	}
	if numbered {
		c.arrived = append(c.arrived, m.Delivery)
	}
	c.out.Write(binary.BigEndian.AppendUint32(c.out.AvailableBuffer(), uint32(len(head)+len(payload))))
	c.out.Write(head[4:])
	c.out.Write(payload)
}

func (c *Conn) Write(frame []byte) (int, error) {
	if err := c.check(frame); err != nil {
		c.end(err)
		return 0, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.unsent) > maxUnsent && c.err == nil {
		c.changed.Wait()
	}
	if c.err != nil {
		return 0, c.err
	}
	c.unsent = append(c.unsent, frame...)
	c.rewrite(c.unsent[len(c.unsent)-len(frame):])
	c.changed.Broadcast()
	return len(frame), nil
}

// check refuses a write that would spoil the stream, or the order of messages.
func (c *Conn) check(frame []byte) error {
	if len(frame) < frameHeader || frameSize(frame) != len(frame) {
		return fmt.Errorf("%w (it wrote something other than one frame)", ErrUnknownSDK)
	}
	switch code, list, _ := performative(frame); {
	case code == codeOpen && c.hooks.Opening != nil:
		for key, value := range entries(field(list, 9)) {
			if string(text(key)) == "version" {
				return c.hooks.Opening(string(text(value)))
			}
		}
	case code == codeDisposition && c.hooks.Arriving != nil:
		if state, _ := described(field(list, 4)); state == codeReleased {
			return fmt.Errorf("%w (it gave back a message unasked)", ErrUnknownSDK)
		}
	}
	return nil
}

// frameSize reads a frame's header, or a protocol header.
func frameSize(header []byte) int {
	if bytes.HasPrefix(header, []byte("AMQP")) {
		return frameHeader
	}
	return int(binary.BigEndian.Uint32(header))
}

// rewrite changes an outgoing frame in place, or notes what it ends.
func (c *Conn) rewrite(frame []byte) {
	switch code, list, _ := performative(frame); code {
	case codeDisposition:
		if state := field(list, 4); bytes.Equal(state, []byte{typeDescribed, typeSmallUlong, codeModified, typeList0}) {
			state[2] = codeReleased
		}
	case codeDetach, codeEnd, codeClose:
		for _, s := range c.sessions {
			if code == codeClose || s.channel == binary.BigEndian.Uint16(frame[6:]) {
				s.end()
			}
		}
	case codeFlow:
		if credit := field(list, 6); number(credit) > MaxCredit {
			clear(credit[1:])
			if c.hooks.Revoked != nil {
				c.hooks.Revoked()
			}
		}
	}
}

// SetWriteDeadline does nothing. One caller's deadline must not break a socket
// that many share, so writes have a fixed limit instead.
func (*Conn) SetWriteDeadline(time.Time) error { return nil }

func (c *Conn) flush() {
	defer close(c.flushed)
	var sending []byte
	for {
		c.mu.Lock()
		for len(c.unsent) == 0 && c.err == nil {
			c.changed.Wait()
		}
		sending, c.unsent = c.unsent, sending[:0]
		c.changed.Broadcast()
		c.mu.Unlock()
		if len(sending) == 0 {
			return
		}
		_ = c.Conn.SetWriteDeadline(time.Now().Add(writeTimeout))
		if _, err := c.Conn.Write(sending); err != nil {
			c.end(fmt.Errorf("write: %w", err))
			_ = c.Conn.Close()
			return
		}
	}
}

func (c *Conn) end(err error) {
	c.mu.Lock()
	if c.err == nil {
		c.err = err
	}
	c.changed.Broadcast()
	c.mu.Unlock()
	if c.hooks.Ended != nil {
		c.hooks.Ended(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.sessions {
		s.end()
	}
}

// Close gives unsent frames a moment to leave, and closes the socket.
func (c *Conn) Close() error {
	c.end(net.ErrClosed)
	select {
	case <-c.flushed:
	case <-time.After(time.Second):
	}
	return c.Cut()
}

// Cut closes the socket at once.
func (c *Conn) Cut() error {
	c.end(net.ErrClosed)
	err := c.Conn.Close()
	<-c.flushed
	return err
}
