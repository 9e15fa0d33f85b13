package servicebus

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/coder/websocket"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport/servicebus/internal/tap"
)

const (
	dialTimeout  = 30 * time.Second
	closeTimeout = 5 * time.Second
)

// A connection is an SDK client that gets one socket and no second. Left alone,
// the SDK would reconnect for most of a minute to settle messages whose links are gone.
type connection struct {
	client *azservicebus.Client
	// life ends with the socket, and its cause is a *connectionError.
	life context.Context
	end  context.CancelCauseFunc

	mu     sync.Mutex // held while dialling
	socket atomic.Pointer[tap.Conn]
}

var errReset = errors.New("the SDK closed it, after an error on one of its links")

// A connectionError says why a connection ended.
type connectionError struct{ cause error }

func (e *connectionError) Error() string { return "the connection failed: " + e.cause.Error() }
func (e *connectionError) Unwrap() error { return e.cause }

// NonRetriable stops the SDK's own retries.
func (*connectionError) NonRetriable() {}

// final hides the cause of a connection's end from the SDK, and blame brings it back. The
// SDK looks for a network error before it looks for NonRetriable, and would repeat a
// token refresh that met one at once and for ever, so that its client never closed.
func final(err error) error {
	if ended, ok := errors.AsType[*connectionError](err); ok {
		return &connectionError{errors.New(ended.cause.Error())}
	}
	return err
}

// connect dials when the client is first used.
func (t *Transport) connect(hooks tap.Hooks) (c *connection, err error) {
	if t.closed.Load() {
		return nil, errClosed
	}
	c = &connection{}
	c.life, c.end = context.WithCancelCause(context.Background())
	if !t.config.AllowUntestedSDK {
		hooks.Opening = func(version string) error { return checkVersion(sdkModule, version) }
	}
	hooks.Ended = func(err error) {
		if errors.Is(err, net.ErrClosed) {
			err = errReset // any other closer has given its own cause first
		}
		c.fail(err)
	}
	options := &azservicebus.ClientOptions{
		ApplicationID: "settle",
		RetryOptions:  azservicebus.RetryOptions{MaxRetries: -1},
		// Despite its name, this hook takes any socket.
		NewWebSocketConn: func(ctx context.Context, _ azservicebus.NewWebSocketConnArgs) (net.Conn, error) {
			socket, err := c.open(ctx, t.dial, hooks)
			return socket, final(err)
		},
	}
	if t.credential == nil {
		c.client, err = azservicebus.NewClientFromConnectionString(t.endpoint.connectionString, options)
	} else {
		c.client, err = azservicebus.NewClient(t.endpoint.namespace(), &boundCredential{inner: t.credential, life: c.life}, options)
	}
	return c, err
}

func (c *connection) open(ctx context.Context, dial func(context.Context) (net.Conn, error), hooks tap.Hooks) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	defer context.AfterFunc(c.life, cancel)()

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.socket.Load() != nil {
		c.fail(net.ErrClosed)
	}
	if c.life.Err() != nil {
		return nil, context.Cause(c.life)
	}
	socket, err := dial(ctx)
	if err != nil {
		c.fail(err)
		return nil, context.Cause(c.life)
	}
	c.socket.Store(tap.New(socket, hooks))
	return c.socket.Load(), nil
}

func (t *Transport) dial(ctx context.Context) (net.Conn, error) {
	switch {
	case t.config.WebSockets:
		u := t.endpoint.web(0)
		u.Path = "/$servicebus/websocket"
		// A redirect could take the token to another host, or out of TLS.
		client := &http.Client{Transport: t.web, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
		//nolint:bodyclose // The library owns the response's body.
		ws, _, err := websocket.Dial(ctx, u.String(), &websocket.DialOptions{HTTPClient: client, Subprotocols: []string{"amqp"}})
		if err != nil {
			return nil, err
		}
		return webSocket{websocket.NetConn(context.WithoutCancel(ctx), ws, websocket.MessageBinary), ws}, nil
	case t.endpoint.emulator:
		return new(net.Dialer).DialContext(ctx, "tcp", t.endpoint.amqpAddress())
	}
	return (&tls.Dialer{Config: t.config.TLS}).DialContext(ctx, "tcp", t.endpoint.amqpAddress())
}

// A webSocket closes without waiting for the other side.
type webSocket struct {
	net.Conn
	ws *websocket.Conn
}

func (w webSocket) Close() error {
	err := w.ws.CloseNow()
	_ = w.Conn.Close()
	return err
}

func (c *connection) fail(cause error) { c.end(&connectionError{cause}) }

// blame replaces err with the end of the connection if that is behind it, since the SDK hides causes.
func (c *connection) blame(err error) error {
	if c.life.Err() != nil && (broken(err) || errors.Is(err, context.Canceled)) {
		return context.Cause(c.life)
	}
	return err
}

// cut ends every call on the connection at once.
func (c *connection) cut(cause error) {
	c.fail(cause)
	c.mu.Lock()
	defer c.mu.Unlock()
	if socket := c.socket.Load(); socket != nil {
		_ = socket.Cut()
	}
}

// within cuts the connection if ctx ends before stop is called. Parts of the SDK heed no context.
func (c *connection) within(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { c.cut(ctx.Err()) })
}

// close ends the links in good order, unless ctx ends first.
func (c *connection) close(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	if ctx.Err() != nil {
		c.cut(net.ErrClosed)
	}
	defer c.within(ctx)()
	_ = c.client.Close(ctx)
	c.cut(net.ErrClosed)
}

// A boundCredential gives up when its life ends. The SDK asks for tokens with no
// deadline, and repeats a failed refresh at once and for ever.
type boundCredential struct {
	inner      azcore.TokenCredential
	life       context.Context
	refreshing atomic.Bool
}

func (b *boundCredential) GetToken(_ context.Context, options policy.TokenRequestOptions) (azcore.AccessToken, error) {
	ctx, cancel := context.WithTimeout(b.life, time.Minute)
	defer cancel()
	token, err := b.inner.GetToken(ctx, options)
	if err == nil {
		b.refreshing.Store(true)
	} else if b.refreshing.Load() && !timing.Sleep(b.life, time.Second) {
		err = context.Cause(b.life)
	}
	return token, err
}
