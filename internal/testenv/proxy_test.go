package testenv_test

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/internal/testenv"
)

func TestCutClosesOpenConnectionsOnly(t *testing.T) {
	proxy := testenv.Proxy(t, echoServer(t))
	old := dial(t, proxy)
	check(t, echo(old, testenv.Patience))
	proxy.Cut()
	wantClosed(t, old)
	check(t, echo(dial(t, proxy), testenv.Patience))
	if got := proxy.Accepted(); got != 2 {
		t.Errorf("accepted %d connections, want 2", got)
	}
}

func TestRefuseClosesNewConnectionsOnly(t *testing.T) {
	proxy := testenv.Proxy(t, echoServer(t))
	old := dial(t, proxy)
	check(t, echo(old, testenv.Patience))
	proxy.Refuse()
	wantClosed(t, dial(t, proxy))
	check(t, echo(old, testenv.Patience))
	proxy.Accept()
	check(t, echo(dial(t, proxy), testenv.Patience))
}

func TestFreezeHoldsDataUntilThaw(t *testing.T) {
	proxy := testenv.Proxy(t, echoServer(t))
	conn := dial(t, proxy)
	check(t, echo(conn, testenv.Patience))
	proxy.Freeze()
	if err := echo(conn, 200*time.Millisecond); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("while frozen got %v, want a timeout", err)
	}
	proxy.Thaw()
	check(t, receive(conn, testenv.Patience))

	proxy.Freeze()
	proxy.Cut()
	wantClosed(t, conn)
}

func TestProxyURLKeepsAllButTheHost(t *testing.T) {
	proxy := testenv.Proxy(t, "amqp://user:pass@127.0.0.1:1/vhost?heartbeat=1")
	if got, want := proxy.URL(), "amqp://user:pass@"+proxy.Addr()+"/vhost?heartbeat=1"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func echoServer(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			wg.Go(func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			})
		}
	})
	t.Cleanup(func() {
		listener.Close()
		wg.Wait()
	})
	return listener.Addr().String()
}

func dial(t *testing.T, proxy *testenv.TCPProxy) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", proxy.Addr())
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func echo(conn net.Conn, wait time.Duration) error {
	if _, err := conn.Write([]byte{1}); err != nil {
		return err
	}
	return receive(conn, wait)
}

func receive(conn net.Conn, wait time.Duration) error {
	if err := conn.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, 1))
	return err
}

func wantClosed(t *testing.T, conn net.Conn) {
	t.Helper()
	if err := echo(conn, testenv.Patience); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v, want a closed connection", err)
	}
}
