package servicebustest

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
)

// A Server is a Service Bus namespace on a loopback port. It is safe for concurrent use.
type Server struct {
	config      Config
	listener    net.Listener
	certificate tls.Certificate
	secret      string
	started     time.Time
	latency     atomic.Int64
	stop        context.CancelFunc
	goroutines  sync.WaitGroup

	// mu guards what follows and the state of every conn, channel and link.
	// Take it with lock and unlock. Nothing waits on the network while holding it.
	mu        sync.Mutex
	ns        broker.Namespace
	alarm     *time.Timer
	alarmAt   time.Time
	down      bool
	closed    bool
	sockets   map[*socket]struct{}
	conns     map[*conn]struct{}
	unflushed []*conn
	scratch   []byte                       // for encoding one delivery
	keys      map[string]map[string]Rights // by name, then by the path that they cover
	faults    []*Injection
	calls     map[call]int
	credits   int
	refillAt  time.Time
}

// Start creates the entities in cfg and begins to serve. The caller must call [Server.Close].
func Start(cfg Config) (*Server, error) {
	cfg.Addr = cmp.Or(cfg.Addr, "127.0.0.1:0")
	cfg.PeekLimit = cmp.Or(cfg.PeekLimit, 250)
	if err := cfg.validate(); err != nil {
		return nil, public(err)
	}
	s := &Server{
		config:  cfg,
		secret:  rand.Text(),
		started: time.Now(),
		ns:      broker.Namespace{Skew: cfg.ClockSkew, MaxMessageSize: cmp.Or(cfg.MaxMessageSize, 256<<10)},
		alarm:   time.NewTimer(broker.Forever),
		sockets: map[*socket]struct{}{},
		conns:   map[*conn]struct{}{},
		keys:    namespaceKeys(),
		calls:   map[call]int{},
	}
	s.ns.Changed = s.detachFrom
	s.SetLatency(cfg.Latency)
	for _, q := range cfg.Queues {
		if err := s.CreateQueue(q); err != nil {
			return nil, err
		}
	}
	for _, t := range cfg.Topics {
		if err := s.CreateTopic(t); err != nil {
			return nil, err
		}
	}
	if err := s.listen(); err != nil {
		return nil, public(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.goroutines.Go(s.accept)
	s.goroutines.Go(func() { s.keepTime(ctx) })
	return s, nil
}

// Close cuts every connection and waits for the server's goroutines. [Server.Counts]
// and [Server.Calls] still answer afterwards.
func (s *Server) Close() {
	s.lock()
	s.closed = true
	s.cutAll()
	s.unlock()
	s.stop()
	s.listener.Close()
	s.goroutines.Wait()
}

// Addr returns the host and port, which is also the name of the namespace.
func (s *Server) Addr() string { return s.listener.Addr().String() }

// lock takes the server's mutex and brings the namespace up to the present.
func (s *Server) lock() {
	s.mu.Lock()
	s.ns.Advance(time.Now())
}

// unlock delivers what has become ready, sends what was written and frees the mutex.
func (s *Server) unlock() {
	defer s.mu.Unlock()
	s.ns.Dispatch()
	for _, c := range s.unflushed {
		c.flush()
	}
	clear(s.unflushed)
	s.unflushed = s.unflushed[:0]

	// An alarm that rings early does no harm, so it is only ever brought forward.
	if next := s.ns.Next(); !next.IsZero() && (next.Before(s.alarmAt) || !s.alarmAt.After(s.ns.Now())) {
		s.alarmAt = next
		s.alarm.Reset(time.Until(next))
	}
}

// keepTime runs the namespace's timers while no client is calling.
func (s *Server) keepTime(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.alarm.C:
			s.lock()
			s.alarmAt = time.Time{}
			s.unlock()
		}
	}
}
