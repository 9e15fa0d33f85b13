package servicebustest

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
)

// Config describes a server. The zero value is an empty Standard namespace.
type Config struct {
	// Addr is a loopback IP address and a port. Empty means a free port on 127.0.0.1.
	Addr string

	// Queues and then Topics are created in order, so list the target of a forward first.
	Queues []Queue
	Topics []Topic

	// Latency is the first value for [Server.SetLatency].
	Latency time.Duration
	// ClockSkew is the first value for [Server.SetClockSkew].
	ClockSkew time.Duration

	// MaxMessageSize limits a message or a batch, in bytes. Zero means 256 KiB.
	MaxMessageSize int
	// PeekLimit caps the messages that one peek returns. Zero means 250.
	PeekLimit int
	// CreditsPerSecond throttles the namespace, as the Standard tier does at 1,000.
	// A message sent, delivered or peeked costs 1, as does each filter tried, and an
	// admin call costs 10. With none left, sends, peeks and admin calls are refused
	// as server-busy until the second is over. Zero means no throttling.
	CreditsPerSecond int

	// DropLocksWithLink frees a receiver's messages when its link or connection ends.
	// By default they stay locked, and can be settled or renewed by lock token.
	DropLocksWithLink bool
	// KeepSessionLocks leaves a session locked, until its time runs out, when its
	// receiver's connection is lost. By default it is freed at once.
	KeepSessionLocks bool
}

func (c Config) validate() error {
	if c.Latency < 0 || c.MaxMessageSize < 0 || c.PeekLimit < 0 || c.CreditsPerSecond < 0 {
		return errors.New("Config.Latency, MaxMessageSize, PeekLimit and CreditsPerSecond cannot be negative; use 0 for the default")
	}
	if addr, err := netip.ParseAddrPort(c.Addr); err != nil || !addr.Addr().IsLoopback() {
		return fmt.Errorf("Config.Addr is %q; use a loopback IP address and a port, such as 127.0.0.1:5672", c.Addr)
	}
	return nil
}

// A Queue describes a queue. The admin API can set the remaining properties.
type Queue struct {
	Name string
	// LockDuration is at most 5 minutes. Zero means 1 minute.
	LockDuration time.Duration
	// MaxDeliveryCount is how many deliveries may fail before a message is dead-lettered. Zero means 10.
	MaxDeliveryCount int
	// TTL caps the life of a message. Zero means no cap.
	TTL time.Duration
	// DeadLetterExpired dead-letters expired messages, which are otherwise dropped.
	DeadLetterExpired bool
	// Sessions requires a session id on messages, and session receivers.
	Sessions bool
	// DuplicateWindow is how long message ids are remembered. Zero means no duplicate detection.
	DuplicateWindow time.Duration
	// MaxSize is the quota in bytes, dead letters included. Zero means 1 GiB.
	MaxSize int64
	// ForwardTo names a queue or topic that gets every message.
	ForwardTo string
}

// A Topic describes a topic. Its fields mean what those of a [Queue] do.
type Topic struct {
	Name            string
	TTL             time.Duration
	DuplicateWindow time.Duration
	MaxSize         int64
	Subscriptions   []Subscription
}

// A Subscription describes a subscription. Its fields mean what those of a [Queue] do.
type Subscription struct {
	Name              string
	LockDuration      time.Duration
	MaxDeliveryCount  int
	TTL               time.Duration
	DeadLetterExpired bool
	Sessions          bool
	ForwardTo         string
	// Rules select the messages that match any of them. None means all messages.
	Rules []Rule
}

// A Rule is a SQL filter. The admin API can add correlation filters and parameters.
type Rule struct {
	Name string
	SQL  string
}

// CreateQueue adds a queue.
func (s *Server) CreateQueue(q Queue) error {
	s.lock()
	defer s.unlock()
	_, err := s.ns.Create(broker.KindQueue, q.Name, broker.Settings{
		LockDuration: q.LockDuration, MaxDeliveryCount: q.MaxDeliveryCount,
		TTL: q.TTL, DeadLetterExpired: q.DeadLetterExpired, Sessions: q.Sessions,
		DetectDuplicates: q.DuplicateWindow != 0, DuplicateWindow: q.DuplicateWindow,
		MaxSize: q.MaxSize, ForwardTo: q.ForwardTo,
	})
	return public(err)
}

// CreateTopic adds a topic and its subscriptions, or nothing if one of them is refused.
func (s *Server) CreateTopic(t Topic) error {
	s.lock()
	defer s.unlock()
	topic, err := s.ns.Create(broker.KindTopic, t.Name, broker.Settings{
		TTL: t.TTL, DetectDuplicates: t.DuplicateWindow != 0, DuplicateWindow: t.DuplicateWindow, MaxSize: t.MaxSize,
	})
	if err != nil {
		return public(err)
	}
	for _, sub := range t.Subscriptions {
		if err := s.subscribe(t.Name, sub); err != nil {
			s.ns.Delete(topic)
			return public(err)
		}
	}
	return nil
}

// CreateSubscription adds a subscription to a topic.
func (s *Server) CreateSubscription(topic string, sub Subscription) error {
	s.lock()
	defer s.unlock()
	return public(s.subscribe(topic, sub))
}

func (s *Server) subscribe(topic string, sub Subscription) error {
	var rules []ruleXML
	for _, r := range sub.Rules {
		rules = append(rules, ruleXML{Name: r.Name, Filter: &filterXML{Type: sqlFilter, SQL: r.SQL}})
	}
	_, err := s.createSubscription(broker.SubscriptionPath(topic, sub.Name), broker.Settings{
		LockDuration: sub.LockDuration, MaxDeliveryCount: sub.MaxDeliveryCount,
		TTL: sub.TTL, DeadLetterExpired: sub.DeadLetterExpired, Sessions: sub.Sessions,
		ForwardTo: sub.ForwardTo, DeadLetterFilterErrors: true,
	}, rules)
	return err
}

// public marks an error, if there is one, as this package's.
func public(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("servicebustest: %w", err)
}
