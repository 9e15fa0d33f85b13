// Package storetest checks that an [idempotency.Store] keeps its contract.
package storetest

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/idempotency"
)

// A Harness describes a kind of store.
type Harness struct {
	// Modes are the modes that it has, besides [idempotency.Auto].
	Modes []idempotency.Mode
	// Setup makes empty storage that lasts as long as t.
	Setup func(t *testing.T) Fixture
	// Local is set for a store in one process's memory: it has no lease or retention.
	Local bool
	// OneWriter is set for a store that has one transaction open at a time.
	OneWriter bool
}

// A Fixture is the storage for one test.
type Fixture struct {
	// Open returns a store on it, as another process would open one. A store that is
	// an [io.Closer] is closed when the test ends.
	Open func(context.Context, Options) (idempotency.Store, error)
	// URL is the server's address, with a port. The suite puts a proxy in front of it
	// to make outages. It is empty for a store without a server.
	URL string
	// Stall keeps a store without a server from its storage until resume is called.
	Stall func(idempotency.Store) (resume func())
	// Write stores an effect through the handler's transaction, and Count returns how
	// often it is stored. They are for stores with transactions.
	Write func(ctx context.Context, mode idempotency.Mode, effect string) error
	Count func(ctx context.Context, effect string) (int, error)
}

// Options are the settings that a test needs. Zero means the store's default.
type Options struct {
	// URL is [Fixture.URL] or a proxy's.
	URL                       string
	Lease, Timeout, Retention time.Duration
	// Conns is the size of the pool.
	Conns int
}

// A trait is something that a test needs of a store and mode.
type trait int

const (
	anyStore trait = iota
	durable
	leased
	transactional
	networked
)

type test struct {
	name  string
	needs trait
	run   func(*rig)
}

// Run runs the suite in each of the store's modes, a few tests at a time.
func Run(t *testing.T, h Harness) {
	t.Helper()
	t.Run("RefusesModesThatItLacks", func(t *testing.T) { refusesModesThatItLacks(t, h) })
	for _, mode := range h.Modes {
		t.Run(mode.String(), func(t *testing.T) {
			var running sync.WaitGroup
			turns := make(chan struct{}, 6)
			for _, test := range slices.Concat(outageTests(), claimTests(), messageTests(), batchTests()) {
				if !h.has(test.needs, mode) {
					continue
				}
				turns <- struct{}{}
				running.Go(func() {
					defer func() { <-turns }()
					t.Run(test.name, func(t *testing.T) {
						r := &rig{T: t, Fixture: h.Setup(t), harness: h, mode: mode}
						if test.needs == networked && r.URL == "" {
							t.Skip("the store has no server")
						}
						test.run(r)
					})
				})
			}
			running.Wait()
		})
	}
}

func (h Harness) has(needs trait, mode idempotency.Mode) bool {
	switch needs {
	case anyStore:
		return true
	case leased:
		return !h.Local && mode == idempotency.Claim
	case transactional:
		return mode != idempotency.Claim
	default:
		return !h.Local
	}
}

func refusesModesThatItLacks(t *testing.T, h Harness) {
	r := &rig{T: t, Fixture: h.Setup(t), harness: h}
	store := r.store(Options{})
	for _, mode := range []idempotency.Mode{idempotency.Transaction, idempotency.Queued, idempotency.Claim, 99} {
		inbox, err := store.Inbox(mode)
		if has := slices.Contains(h.Modes, mode); has != (err == nil) {
			t.Errorf("Inbox(%v) gave error %v, and the store's modes are %v", mode, err, h.Modes)
		} else if has && inbox.Transactional() != (mode != idempotency.Claim) {
			t.Errorf("in %v mode Transactional() = %t", mode, inbox.Transactional())
		}
	}
	auto, err := store.Inbox(idempotency.Auto)
	if err != nil {
		t.Fatal(err)
	}
	if want := slices.Contains(h.Modes, idempotency.Transaction); auto.Transactional() != want {
		t.Errorf("in auto mode Transactional() = %t, want %t", auto.Transactional(), want)
	}
}

var errHandler = errors.New("the handler failed")
