// Package transporttest checks a transport against the promises that Settle makes.
//
// [Run] drives real workers on real time. It sends few messages, waits for events
// and not for deadlines, and runs its tests side by side. SETTLE_TEST_FULL=1 makes
// the dead-letter tests use 40,000 letters.
package transporttest

import (
	"cmp"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// A Harness describes one configuration of a transport. A test that needs a
// feature or hook that it lacks is skipped.
type Harness struct {
	// Setup creates a source that no other test uses, and removes it in t.Cleanup.
	// It is a work queue if groups is empty, and otherwise a topic with those groups.
	// A harness may also make the former a topic, and name its group in the fixture.
	// Calls are concurrent.
	Setup func(t *testing.T, groups []string) Fixture

	// Groups is set if Setup can make a topic with groups.
	Groups bool
	// BrokerRetry and Marks are what the receivers' [transport.Traits] must say.
	BrokerRetry, Marks bool
	// KeysRequired is set if every message needs a key, as with sessions. The suite
	// then gives a key of its own to each message that would have none.
	KeysRequired bool
	// OrderAcrossWorkers is set if a key keeps its order when workers share a source.
	OrderAcrossWorkers bool
	// MissingSourceFails is set if opening a source that Setup did not make fails
	// with [transport.ErrNotFound].
	MissingSourceFails bool
	// Backlog is set if Probe counts the messages that wait.
	Backlog bool

	// Headers is the richest list that the broker carries unchanged: every type of
	// value that it has, and a repeated key if it allows one.
	Headers handler.Headers
	// MaxBody is a body size with which a message that has a short id and key, and no
	// headers, only just fits the source. Zero means no limit.
	MaxBody int
	// LockDuration is how long a lock lasts without renewal, or zero if locks need
	// none. A test runs for 2.5 times this, so keep it to a few seconds.
	LockDuration time.Duration

	// Skip maps the name of a test to the reason why it cannot hold here.
	Skip map[string]string
	// Patience is how long a test waits for something that must happen. Zero means a minute.
	Patience time.Duration
	// Parallel is how many tests run at once, whatever -parallel says. Zero means 12.
	Parallel int
}

// A Fixture is one test's source, and the ways to make the broker fail for it alone.
// Only Source and Connect are required.
type Fixture struct {
	// Source is what workers consume, and its Name is what the suite publishes to.
	// Its Group is ignored when Setup was given groups.
	Source transport.Source
	// Connect returns a new client, which the suite closes. The suite imitates a
	// crash by closing a receiver with a context that has ended, so the broker should
	// notice a dead client within a few seconds.
	Connect func() transport.Transport

	// Cut breaks the connections that are open. New ones work.
	Cut func()
	// Silence makes the connections that are open carry nothing more, without
	// closing them. New ones work, and get the messages of the old in a few seconds.
	Silence func()
	// Down breaks all connections and refuses new ones until up is called.
	Down func() (up func())
	// LoseLocks makes the broker take back what is held, in such a way that the
	// receiver finds out. Where a lease is a connection, it is the same as Cut.
	LoseLocks func()
	// RefuseRetries and RefuseDeadLetters make the broker refuse those copies from
	// a worker that is already running, until allow is called.
	RefuseRetries, RefuseDeadLetters func() (allow func())
	// Recreate deletes the source and creates it again, empty.
	Recreate func()
	// PublishBare sends a body as another client would, with no id and no headers.
	PublishBare func(body []byte)
}

// Run runs the suite as subtests of t. Each also fails if a goroutine that it
// started, through a client or a worker, outlives it.
func Run(t *testing.T, h Harness) {
	t.Helper()
	slots := make(chan struct{}, cmp.Or(h.Parallel, 12))
	var running sync.WaitGroup
	for _, test := range tests() {
		slots <- struct{}{}
		running.Go(func() {
			defer func() { <-slots }()
			t.Run(test.name, func(t *testing.T) {
				if reason, ok := h.Skip[test.name]; ok {
					t.Skip(reason)
				}
				test.run(&suite{T: t, Harness: h, history: history{successes: map[string]int{}}, patience: cmp.Or(h.Patience, time.Minute)})
			})
		})
	}
	running.Wait()
}
