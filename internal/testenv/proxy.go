package testenv

import (
	"context"
	"net"
	"net/url"
	"strings"
	"sync"
	"testing"
)

// A TCPProxy forwards loopback connections to a server and breaks them on demand.
//
// A Kafka client leaves the proxy once it learns the broker's advertised address,
// so give it a dialer that always dials Addr.
type TCPProxy struct {
	listener net.Listener
	target   *url.URL
	wg       sync.WaitGroup

	mu       sync.Mutex
	links    context.Context // ends the connections made since the last Cut
	cut      context.CancelFunc
	thawed   chan struct{} // nil unless frozen
	refusing bool
	accepted int
}

// Proxy starts a proxy for the length of the test. The target is a URL with a
// port, or host:port.
func Proxy(t testing.TB, target string) *TCPProxy {
	t.Helper()
	p := &TCPProxy{target: &url.URL{Host: target}}
	if strings.Contains(target, "://") {
		p.target = parseURL(t, target)
	}
	var err error
	if p.listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		t.Fatal(err)
	}
	p.links, p.cut = context.WithCancel(context.Background())
	p.wg.Go(p.serve)
	t.Cleanup(func() {
		p.Refuse()
		p.Cut()
		_ = p.listener.Close()
		p.wg.Wait()
	})
	return p
}

// Addr returns the proxy's host and port.
func (p *TCPProxy) Addr() string { return p.listener.Addr().String() }

// URL returns the target URL with the proxy in place of the server.
func (p *TCPProxy) URL() string {
	u := *p.target
	u.Host = p.Addr()
	return u.String()
}

// Accepted counts the connections let through so far.
func (p *TCPProxy) Accepted() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.accepted
}

// Cut closes every connection and drops what it held back. New ones still work.
func (p *TCPProxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cut()
	p.links, p.cut = context.WithCancel(context.Background())
}

// Refuse closes each new connection at once, until Accept. Open ones carry on.
func (p *TCPProxy) Refuse() { p.setRefusing(true) }

// Accept undoes Refuse.
func (p *TCPProxy) Accept() { p.setRefusing(false) }

func (p *TCPProxy) setRefusing(refusing bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = refusing
}

// Freeze acts as a network partition: sockets, old and new, stay open, but
// neither data nor a close gets across until Thaw.
func (p *TCPProxy) Freeze() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.thawed == nil {
		p.thawed = make(chan struct{})
	}
}

// Thaw undoes Freeze and delivers what was held back.
func (p *TCPProxy) Thaw() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.thawed != nil {
		close(p.thawed)
		p.thawed = nil
	}
}

func (p *TCPProxy) serve() {
	for {
		client, err := p.listener.Accept()
		if err != nil {
			return
		}
		p.mu.Lock()
		if ctx := p.links; p.refusing {
			_ = client.Close()
		} else {
			p.accepted++
			p.wg.Go(func() { p.link(ctx, client) })
		}
		p.mu.Unlock()
	}
}

// link joins client to the target until either side closes or ctx ends.
func (p *TCPProxy) link(ctx context.Context, client net.Conn) {
	defer client.Close()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", p.target.Host)
	if err != nil {
		return
	}
	defer server.Close()
	ctx, end := context.WithCancel(ctx)
	p.wg.Go(func() { p.forward(ctx, server, client); end() })
	p.wg.Go(func() { p.forward(ctx, client, server); end() })
	<-ctx.Done()
}

func (p *TCPProxy) forward(ctx context.Context, to, from net.Conn) {
	buf := make([]byte, 32<<10)
	for {
		n, readErr := from.Read(buf)
		if !p.passable(ctx) {
			return
		}
		if _, err := to.Write(buf[:n]); err != nil || readErr != nil {
			return
		}
	}
}

// passable waits out a freeze and reports whether the link is still up.
func (p *TCPProxy) passable(ctx context.Context) bool {
	p.mu.Lock()
	thawed := p.thawed
	p.mu.Unlock()
	if thawed != nil {
		select {
		case <-thawed:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
