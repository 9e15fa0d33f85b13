package rabbitmq

import (
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A socket adds what the client lacks: a way to stop reading, which is the only
// bound on bytes that AMQP leaves, and a way to join small writes.
type socket struct {
	net.Conn

	gate     atomic.Pointer[chan struct{}] // set while reading is held; closed to go on
	closed   atomic.Bool
	received atomic.Int64 // bytes in all
	silence  atomic.Int64 // how long the client last allowed a read to take

	writing sync.Mutex
	corks   int
	unsent  []byte
}

const corkSize = 64 << 10

func (s *socket) Read(p []byte) (int, error) {
	if gate := s.gate.Load(); gate != nil && !s.closed.Load() {
		<-*gate
		// The broker's heartbeats were waiting behind the gate too.
		if d := time.Duration(s.silence.Load()); d > 0 {
			_ = s.Conn.SetReadDeadline(time.Now().Add(d)) // a dead socket fails the read
		}
	}
	n, err := s.Conn.Read(p)
	s.received.Add(int64(n))
	if err != nil {
		// The client waits for a blocked publish before it closes the socket.
		_ = s.Close()
	}
	return n, err
}

func (s *socket) SetReadDeadline(t time.Time) error {
	s.silence.Store(int64(time.Until(t)))
	return s.Conn.SetReadDeadline(t)
}

// holdReads stops the client from reading until resumeReads or Close.
func (s *socket) holdReads() { s.gate.CompareAndSwap(nil, new(make(chan struct{}))) }

func (s *socket) resumeReads() {
	if gate := s.gate.Swap(nil); gate != nil {
		close(*gate)
	}
}

func (s *socket) readsHeld() bool { return s.gate.Load() != nil }

func (s *socket) Write(p []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.corks > 0 && len(s.unsent)+len(p) <= corkSize {
		s.unsent = append(s.unsent, p...)
		return len(p), nil
	}
	if err := s.flush(); err != nil {
		return 0, err
	}
	return s.Conn.Write(p)
}

// corked joins the writes made during send, which must not wait for a reply.
func (s *socket) corked(send func()) {
	s.writing.Lock()
	s.corks++
	s.writing.Unlock()

	send()

	s.writing.Lock()
	defer s.writing.Unlock()
	s.corks--
	if s.flush() != nil {
		_ = s.Close() // the client took these writes for done, so it must hear through its read
	}
}

func (s *socket) flush() error {
	if len(s.unsent) == 0 {
		return nil
	}
	_, err := s.Conn.Write(s.unsent)
	s.unsent = s.unsent[:0]
	return err
}

func (s *socket) Close() error {
	s.closed.Store(true)
	defer s.resumeReads()
	return s.Conn.Close()
}
