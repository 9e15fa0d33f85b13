// Package idempotency remembers which messages are done, so that one delivered
// twice is handled once.
//
// [Memory] is the default store. The subpackages hold durable ones.
package idempotency

import (
	"context"
	"errors"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/enum"
)

// What an [Inbox] answers instead of running the handler. It returns these
// unwrapped, which tells them from a handler's own errors.
var (
	// ErrDuplicate means that the message is done already.
	ErrDuplicate = errors.New("the message is done already")
	// ErrBusy means that another delivery of it is running now.
	ErrBusy = errors.New("another delivery of the message is running")
	// ErrConflict means that a message with this key and another body is done.
	ErrConflict = errors.New("a message with the same id and a different body is done already")
)

// A Store holds the records of many consumers.
type Store interface {
	// Inbox returns the store's way of working in the given mode, or an error
	// that says which modes it has. It is never asked for [Off].
	Inbox(Mode) (Inbox, error)
}

// An Inbox runs handlers for messages that are not done yet.
//
// It records a message as done only after the handler has returned nil, and
// returns the handler's error unchanged. A failure to reach its own storage is
// [handler.Unavailable], never an answer.
type Inbox interface {
	// Do runs h unless key is done or being worked on.
	Do(ctx context.Context, key Key, m *handler.Message, h handler.Handler) error

	// DoBatch is Do for a batch with distinct keys; [RunFresh] does the part that
	// all stores share. It leaves in results, which starts all nil, what Do would
	// have returned for each message. If it returns an error, nothing is done and
	// results means nothing.
	DoBatch(ctx context.Context, keys []Key, batch []*handler.Message, h handler.BatchHandler, results []error) error

	// Transactional reports whether the handler's writes commit with the record.
	Transactional() bool
}

// A Patient inbox has a time limit of its own, which must not end a handler's work first.
type Patient interface {
	// Outlast is told how long a handler may run, before the inbox is first used.
	Outlast(timeout time.Duration)
}

// A Mode is how a consumer uses its store.
type Mode int

const (
	// Auto is Transaction on a store that has transactions, and Claim on the rest.
	Auto Mode = iota
	// Transaction runs the handler inside the transaction that records the message.
	Transaction
	// Queued is for handlers that only write. Their statements are queued, then
	// committed with the record, many messages at a time. The handler also runs
	// for a duplicate, whose statements are dropped.
	Queued
	// Claim holds a renewed claim and no transaction while the handler runs. It
	// suits handlers that call other services.
	Claim
	// Off runs the handler for every delivery.
	Off
)

func modeNames() []string { return []string{"auto", "transaction", "queued", "claim", "off"} }

func (m Mode) String() string { return enum.Name(m, modeNames()) }

// UnmarshalText accepts "auto", "transaction", "queued", "claim" and "off".
func (m *Mode) UnmarshalText(text []byte) error { return enum.Parse(m, text, modeNames()) }
