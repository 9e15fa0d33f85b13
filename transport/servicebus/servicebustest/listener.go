package servicebustest

import (
	"bufio"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/coder/websocket"
)

const (
	webSocketPath = "/$servicebus/websocket"
	// The first byte that a client sends tells the protocols apart.
	startsTLS  = 0x16
	startsAMQP = 'A'
)

// TLSConfig returns a client configuration that trusts the server's certificate.
func (s *Server) TLSConfig() *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(s.certificate.Leaf)
	return &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}
}

// HTTPClient returns a client that trusts the server's certificate and keeps no idle
// connections. Use it as the Transport of an admin client, or to dial a WebSocket.
func (s *Server) HTTPClient() *http.Client {
	return &http.Client{Transport: &http.Transport{TLSClientConfig: s.TLSConfig(), DisableKeepAlives: true}}
}

func (s *Server) listen() (err error) {
	if s.listener, err = net.Listen("tcp", s.config.Addr); err != nil {
		return err
	}
	if s.certificate, err = selfSign(s.listener.Addr().(*net.TCPAddr)); err != nil {
		s.listener.Close()
	}
	return err
}

func selfSign(addr *net.TCPAddr) (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template := &x509.Certificate{
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().AddDate(1, 0, 0),
		DNSNames:    []string{"localhost", addr.String()}, // the Go SDK leaves the port in the name that it checks
		IPAddresses: []net.IP{addr.IP},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	if err != nil {
		return tls.Certificate{}, err
	}
	leaf, err := x509.ParseCertificate(der)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

// A socket is the TCP connection under whatever a client speaks.
type socket struct {
	tcp    net.Conn
	ctx    context.Context
	cancel context.CancelFunc
}

// cut never waits, unlike closing TLS or a WebSocket.
func (k *socket) cut() {
	k.cancel()
	k.tcp.Close()
}

func (s *Server) accept() {
	for {
		tcp, err := s.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of file descriptors, most likely
			time.Sleep(10 * time.Millisecond)
			continue
		}
		s.goroutines.Go(func() { s.serveSocket(tcp) })
	}
}

func (s *Server) serveSocket(tcp net.Conn) {
	k := &socket{tcp: tcp}
	k.ctx, k.cancel = context.WithCancel(context.Background())
	defer k.cut()

	s.lock()
	refused := s.down || s.closed
	s.sockets[k] = struct{}{}
	s.unlock()
	if !refused {
		s.serveStream(k, tcp)
	}
	s.lock()
	delete(s.sockets, k)
	s.unlock()
}

func (s *Server) serveStream(k *socket, stream net.Conn) {
	peeked := peekedConn{stream, bufio.NewReaderSize(stream, 16)}
	switch first, err := peeked.reader.Peek(1); {
	case err != nil:
	case first[0] == startsTLS && stream == k.tcp:
		s.serveStream(k, tls.Server(peeked, &tls.Config{Certificates: []tls.Certificate{s.certificate}, MinVersion: tls.VersionTLS12}))
	case first[0] == startsAMQP:
		s.serveAMQP(k, peeked)
	default:
		s.serveHTTP(k, peeked)
	}
}

type peekedConn struct {
	net.Conn
	reader *bufio.Reader
}

func (c peekedConn) Read(b []byte) (int, error) { return c.reader.Read(b) }

// serveHTTP returns when net/http has finished with the stream.
func (s *Server) serveHTTP(k *socket, stream net.Conn) {
	l := &oneConnListener{conn: stream, addr: stream.LocalAddr(), done: make(chan struct{})}
	hijacked := false
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != webSocketPath {
				s.serveAdmin(k, w, r)
				return
			}
			s.serveWebSocket(k, w, r)
			if hijacked {
				l.Close()
			}
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			hijacked = state == http.StateHijacked
			if state == http.StateClosed {
				l.Close()
			}
		},
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
	}
	_ = server.Serve(l) // always net.ErrClosed
}

func (s *Server) serveWebSocket(k *socket, w http.ResponseWriter, r *http.Request) {
	ws, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{"amqp", "AMQPWSB10"}})
	if err != nil {
		return // Accept has answered
	}
	defer func() { _ = ws.CloseNow() }()
	s.serveAMQP(k, websocket.NetConn(k.ctx, ws, websocket.MessageBinary))
}

// A oneConnListener hands out one connection, then blocks until it is closed.
type oneConnListener struct {
	conn net.Conn
	addr net.Addr
	once sync.Once
	done chan struct{}
}

func (l *oneConnListener) Accept() (net.Conn, error) {
	if conn := l.conn; conn != nil {
		l.conn = nil
		return conn, nil
	}
	<-l.done
	return nil, net.ErrClosed
}

func (l *oneConnListener) Close() error {
	l.once.Do(func() { close(l.done) })
	return nil
}

func (l *oneConnListener) Addr() net.Addr { return l.addr }
