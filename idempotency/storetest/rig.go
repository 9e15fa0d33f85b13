package storetest

import (
	"cmp"
	"context"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/testenv"
)

// A rig is one test in one mode.
type rig struct {
	*testing.T
	Fixture
	harness Harness
	mode    idempotency.Mode

	mu      sync.Mutex
	effects map[string]int // in claim mode
}

func (r *rig) store(o Options) idempotency.Store {
	r.Helper()
	o.URL, o.Conns = cmp.Or(o.URL, r.URL), cmp.Or(o.Conns, 4)
	store, err := r.Open(r.Context(), o)
	// On a busy machine a short timeout may not be enough to start in.
	for deadline := time.Now().Add(testenv.Patience); o.Timeout != 0 && isOutage(err) && time.Now().Before(deadline); {
		time.Sleep(o.Timeout)
		store, err = r.Open(r.Context(), o)
	}
	if err != nil {
		r.Fatal(err)
	}
	if closer, ok := store.(io.Closer); ok {
		r.Cleanup(func() { _ = closer.Close() })
	}
	return store
}

func (r *rig) inboxOf(store idempotency.Store) idempotency.Inbox {
	r.Helper()
	inbox, err := store.Inbox(r.mode)
	if err != nil {
		r.Fatal(err)
	}
	return inbox
}

func (r *rig) inbox(o Options) idempotency.Inbox {
	r.Helper()
	return r.inboxOf(r.store(o))
}

// write makes an effect: in the transaction, if the mode has one.
func (r *rig) write(ctx context.Context, effect string) error {
	if r.mode != idempotency.Claim {
		return r.Write(ctx, r.mode, effect)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.effects == nil {
		r.effects = map[string]int{}
	}
	r.effects[effect]++
	return nil
}

func (r *rig) wantEffects(want int, effects ...string) {
	r.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, effect := range effects {
		got := r.effects[effect]
		if r.mode != idempotency.Claim {
			var err error
			if got, err = r.Count(r.Context(), effect); err != nil {
				r.Fatal(err)
			}
		}
		if got != want {
			r.Errorf("effect %q happened %d times, want %d", effect, got, want)
		}
	}
}

// want compares by identity: an inbox wraps neither its answers nor the handler's error.
func (r *rig) want(what string, got, want error) {
	r.Helper()
	if got != want { //nolint:errorlint // identity is the contract
		r.Fatalf("%s gave %v, want %v", what, got, want)
	}
}

func isOutage(err error) bool { return handler.OutcomeOf(err).Kind == handler.KindUnavailable }

func (r *rig) wantOutage(what string, err error) {
	r.Helper()
	if !isOutage(err) {
		r.Fatalf("%s gave %v, want an outage", what, err)
	}
}

func keyOf(id string) idempotency.Key { return idempotency.Key{Consumer: "c", Type: "t", ID: id} }

func messageOf(id string) *handler.Message { return &handler.Message{ID: id, Body: []byte("body")} }

// do delivers the message id to fn.
func do(ctx context.Context, inbox idempotency.Inbox, id string, fn func(context.Context) error) error {
	return inbox.Do(ctx, keyOf(id), messageOf(id), handler.Func(func(ctx context.Context, _ *handler.Message) error { return fn(ctx) }))
}

// deliver runs a handler whose effect is named id.
func (r *rig) deliver(inbox idempotency.Inbox, id string) error {
	return do(r.Context(), inbox, id, func(ctx context.Context) error { return r.write(ctx, id) })
}

// redeliver delivers until the result is one that a worker would not retry at no cost.
func (r *rig) redeliver(inbox idempotency.Inbox, id string) (err error) {
	r.Helper()
	testenv.Eventually(r, "an answer for "+id, func() bool {
		err = r.deliver(inbox, id)
		return !isOutage(err) && err != idempotency.ErrBusy //nolint:errorlint // identity is the contract
	})
	return err
}

// A paused delivery waits inside its handler.
type paused struct {
	ctx context.Context // the handler's
	// finish lets the handler go on, and returns the delivery's result.
	finish func() error
}

// pause starts a delivery whose handler waits, and then does then.
func (r *rig) pause(inbox idempotency.Inbox, id string, then func(context.Context) error) paused {
	r.Helper()
	entered, resume, result := make(chan context.Context), make(chan struct{}), make(chan error, 1)
	var p paused
	testenv.Eventually(r, "the handler to start", func() bool {
		go func() {
			result <- do(r.Context(), inbox, id, func(ctx context.Context) error {
				entered <- ctx
				<-resume
				return then(ctx)
			})
		}()
		select {
		case p.ctx = <-entered:
		case err := <-result:
			r.Logf("the handler did not start: %v", err) // a short lease or timeout on a busy machine
		}
		return p.ctx != nil
	})
	p.finish = sync.OnceValue(func() error {
		close(resume)
		return <-result
	})
	r.Cleanup(func() { _ = p.finish() })
	return p
}

func succeed(context.Context) error { return nil }
