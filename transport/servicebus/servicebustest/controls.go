package servicebustest

import (
	"bytes"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
)

// Counts is a snapshot of an entity.
type Counts struct {
	// Active counts the messages that are waiting, locked or deferred, as the admin API does.
	Active int
	// Locked and Deferred are parts of Active. A message can be both.
	Locked, Deferred int
	// Scheduled counts messages that are not yet due. Those for subscriptions wait in the topic.
	Scheduled int
	// DeadLetter and TransferDeadLetter count the entity's two dead-letter queues.
	DeadLetter, TransferDeadLetter int
	// LockedSessions counts the sessions that receivers hold.
	LockedSessions int
	// Completed counts the messages ever completed, or received and deleted.
	// Duplicates counts those ever dropped by duplicate detection.
	Completed, Duplicates int
	// Bytes is how much of the quota is used. Subscriptions share their topic's.
	Bytes int64
}

// Counts returns the counts at path. It fails if there is no such entity.
func (s *Server) Counts(path string) (c Counts, err error) {
	err = s.withQueue(path, func(q *broker.Queue) error {
		c = Counts(q.Counts())
		return nil
	})
	return c, err
}

// A Message is a copy of a message that the server holds.
type Message struct {
	SequenceNumber         int64
	ID, SessionID, Subject string
	// Properties has each application property as a string, bool, int64, float64 or
	// time.Time, or as nil if it has another type.
	Properties map[string]any
	// Body is the data sections, joined.
	Body []byte
	// DeliveryCount is how many deliveries have been counted against the message.
	// The Go SDK reports one more.
	DeliveryCount               int
	Locked, Deferred, Scheduled bool
}

// Messages returns the messages at path, ordered by sequence number. It changes nothing.
func (s *Server) Messages(path string) (messages []Message, err error) {
	err = s.withQueue(path, func(q *broker.Queue) error {
		for _, m := range q.Snapshots() {
			messages = append(messages, Message(m))
		}
		return nil
	})
	return messages, err
}

// ExpireLocks ends every message and session lock at path as if its time had run out.
func (s *Server) ExpireLocks(path string) error {
	return s.withQueue(path, func(q *broker.Queue) error {
		q.ExpireLocks()
		return nil
	})
}

// EnqueueRaw adds an encoded AMQP message at path, which may also be a subscription or a
// dead-letter queue. The message skips the checks on a send, and its annotations override
// the server's, so it can hold what an SDK cannot send or decode. Bytes that are not a
// message at all are delivered as they are, after the sections that the server adds.
func (s *Server) EnqueueRaw(path string, message []byte) error {
	return s.withQueue(path, func(q *broker.Queue) error { return q.SendRaw(bytes.Clone(message)) })
}

func (s *Server) withQueue(path string, use func(*broker.Queue) error) error {
	s.lock()
	defer s.unlock()
	q, err := s.ns.Queue(path)
	if err != nil {
		return public(err)
	}
	return public(use(q))
}

// SetLatency adds d to every round trip by holding back all that the server sends.
// Requests in flight together wait together, as they do on a network.
func (s *Server) SetLatency(d time.Duration) { s.latency.Store(int64(d)) }

// SetClockSkew puts the server's clock d ahead of the true one, or behind it if d is
// negative. That clock gives every time that the server reports, and decides when a
// newly scheduled message is due. Durations and the expiry of tokens are not affected.
func (s *Server) SetClockSkew(d time.Duration) {
	s.lock()
	defer s.unlock()
	s.ns.Skew = d
}

// CutConnections drops every connection without warning. Clients can reconnect at once.
func (s *Server) CutConnections() {
	s.lock()
	defer s.unlock()
	s.cutAll()
}

// Down cuts every connection, and cuts new ones until [Server.Up]. The server keeps
// its port and its messages, and time goes on for locks, schedules and TTLs.
func (s *Server) Down() {
	s.lock()
	defer s.unlock()
	s.down = true
	s.cutAll()
}

// Up ends an outage begun by [Server.Down].
func (s *Server) Up() {
	s.lock()
	defer s.unlock()
	s.down = false
}

func (s *Server) cutAll() {
	for c := range s.conns {
		c.cut()
	}
	for socket := range s.sockets {
		socket.cut()
	}
}
