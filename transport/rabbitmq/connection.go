package rabbitmq

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"
)

// A connection is an AMQP connection and the goroutines that use it. It never
// reconnects: the client's own recovery would let an old tag settle a new message.
type connection struct {
	client *amqp.Connection
	socket *socket
	alarm  atomic.Pointer[error] // set while the broker blocks it
	lanes  lanes

	mu      sync.Mutex
	closing bool
	jobs    sync.WaitGroup
}

func dial(ctx context.Context, e endpoint, secure *tls.Config, name string) (*connection, error) {
	ctx, cancel := context.WithTimeout(ctx, e.timeout)
	defer cancel()
	raw, err := new(net.Dialer).DialContext(ctx, "tcp", e.address)
	if err != nil {
		return nil, err
	}
	c := &connection{socket: &socket{Conn: raw}, lanes: newLanes()}
	keep := context.AfterFunc(ctx, c.cut)

	err = c.greet(ctx, e, secure, name)
	if !keep() {
		err = fmt.Errorf("no AMQP greeting: %w", context.Cause(ctx))
	}
	if err != nil {
		c.cut()
		return nil, explain(err)
	}
	blocks := c.client.NotifyBlocked(make(chan amqp.Blocking, 1))
	c.spawn(func() { c.followAlarms(blocks) })
	return c, nil
}

// greet does the TLS itself, since the sieve must see plain frames.
func (c *connection) greet(ctx context.Context, e endpoint, secure *tls.Config, name string) (err error) {
	var conn net.Conn = c.socket
	if e.secure {
		if secure, err = e.tlsConfig(secure); err != nil {
			return err
		}
		encrypted := tls.Client(conn, secure)
		if err := encrypted.HandshakeContext(ctx); err != nil {
			return err
		}
		conn = encrypted
	}
	frames := newSieve(conn)
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName(name)
	c.client, err = amqp.DialConfig(e.url, amqp.Config{Properties: properties, Dial: func(string, string) (net.Conn, error) { return frames, nil }})
	if err == nil {
		frames.frameSize.Store(int64(c.client.Config.FrameSize))
	}
	return err
}

func (c *connection) followAlarms(blocks <-chan amqp.Blocking) {
	for b := range blocks {
		if b.Active {
			c.alarm.Store(new(fmt.Errorf("the broker blocks publishing until its alarm clears: %s", b.Reason)))
		} else {
			c.alarm.Store(nil)
		}
	}
	c.alarm.Store(nil)
}

// blocked names the broker's resource alarm, which a connection learns of only
// once it has published.
func (c *connection) blocked() error {
	if err := c.alarm.Load(); err != nil {
		return *err
	}
	return nil
}

// major is the broker's major version.
func (c *connection) major() int {
	version, _ := c.client.Properties["version"].(string)
	version, _, _ = strings.Cut(version, ".")
	n, _ := strconv.Atoi(version)
	return n
}

// headerRoom is how many bytes all the properties of a message may take.
func (c *connection) headerRoom() int {
	return c.client.Config.FrameSize - frameOverhead
}

// spawn runs job, which must end with the connection, unless that is closing.
func (c *connection) spawn(job func()) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closing {
		c.jobs.Go(job)
	}
	return !c.closing
}

// await runs job and waits for it until ctx ends. The client's calls take no
// context, so an abandoned job goes on until it is answered or the connection ends.
func await[T any](ctx context.Context, c *connection, job func() (T, error)) (T, error) {
	var value, none T
	done := make(chan error, 1)
	started := ctx.Err() == nil && c.spawn(func() {
		var err error
		value, err = job()
		done <- err
	})
	if !started && ctx.Err() == nil {
		return none, amqp.ErrClosed
	}
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

func (c *connection) cut() { _ = c.socket.Close() }

// close says goodbye until ctx ends, and waits for every job.
func (c *connection) close(ctx context.Context) {
	c.mu.Lock()
	c.closing = true
	c.mu.Unlock()
	defer context.AfterFunc(ctx, c.cut)()
	if c.blocked() == nil && !c.socket.readsHeld() {
		_ = c.client.Close() // whatever the outcome, the broker returns what was unsettled
	}
	c.cut()
	c.jobs.Wait()
}
