package worker_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/worker"
)

// batches runs h on one batch at a time, and returns a list of what it was given.
func (r *rig) batches(c worker.Consumer, h func(ids []string) error) func() []string {
	var calls []string
	c.Concurrency = 1
	r.startBatch(c, func(_ context.Context, batch []*handler.Message) error {
		var ids []string
		for _, m := range batch {
			ids = append(ids, m.ID+strings.Repeat("'", m.Attempt-1))
		}
		r.mu.Lock()
		calls = append(calls, strings.Join(ids, " "))
		r.mu.Unlock()
		return h(ids)
	})
	return func() []string {
		r.mu.Lock()
		defer r.mu.Unlock()
		return slices.Clone(calls)
	}
}

func TestBatchEndsBySizeBytesOrWait(t *testing.T) {
	inRig(t, func(r *rig) {
		calls := r.batches(worker.Consumer{Batch: worker.Batch{Size: 3, Bytes: 100, Wait: time.Minute}}, func([]string) error { return nil })
		r.send("a", "b", "c", "d")
		pass(59 * time.Second)
		want(r, "by size", calls(), "a b c")
		pass(time.Second)
		want(r, "by wait", calls(), "a b c", "d")
		r.publish(handler.Outgoing{ID: "e", Body: make([]byte, 60)}, handler.Outgoing{ID: "f", Body: make([]byte, 200)})
		pass(0)
		want(r, "by bytes", calls(), "a b c", "d", "e", "f")
	})
}

func TestBatchOutcomes(t *testing.T) {
	on := func(id string, err func(i int) error) func([]string) error {
		return func(ids []string) error {
			if i := slices.Index(ids, id); i >= 0 {
				return err(i)
			}
			return nil
		}
	}
	bad := handler.Permanent("Bad", errFailed)
	for name, c := range map[string]struct {
		send        []string
		handler     func([]string) error
		calls, dead []string
	}{
		"a named failure holds only its followers": {
			send:    []string{"a1/a", "a2/a", "a3/a", "b"},
			handler: on("a2", func(i int) error { return fmt.Errorf("wrapped: %w", handler.Failures{i: errFailed}) }),
			calls:   []string{"a1 a2 a3 b", "a2' a3"},
		},
		"a follower's failure is not held against it": {
			send:    []string{"a1/a", "a2/a"},
			handler: on("a1", func(int) error { return handler.Failures{0: errFailed, 1: bad} }),
			calls:   []string{"a1 a2", "a1' a2"},
		},
		"an unnamed failure is bisected": {
			send:    []string{"a", "b", "c", "d"},
			handler: on("c", func(int) error { return bad }),
			calls:   []string{"a b c d", "a b", "c d", "c", "d"},
			dead:    []string{"c:Bad"},
		},
		"bisection keeps key order": {
			send:    []string{"a1/a", "a2/a", "a3/a", "a4/a"},
			handler: on("a1", func(int) error { panic("boom") }),
			calls:   []string{"a1 a2 a3 a4", "a1 a2", "a1", "a1' a2 a3 a4"},
		},
		"failures joined with another error fail the batch": {
			send:    []string{"a", "b"},
			handler: on("a", func(i int) error { return errors.Join(handler.Failures{i: errFailed}, errFailed) }),
			calls:   []string{"a b", "a", "b", "a'"},
		},
		"an index out of range fails the batch": {
			send:    []string{"a"},
			handler: on("a", func(int) error { return handler.Failures{1: errFailed} }),
			calls:   []string{"a", "a'"},
		},
		"skipping everything is a failure": {
			send:    []string{"a"},
			handler: func([]string) error { return handler.Failures{0: handler.ErrSkipped} },
			calls:   []string{"a", "a'"},
			dead:    []string{"a:RetriesExhausted"},
		},
		"a repeat in the batch runs once": {
			send:    []string{"a1/a", "a1/a", "a2/a", "b", "b"},
			handler: func([]string) error { return nil },
			calls:   []string{"a1 a2 b"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			inRig(t, func(r *rig) {
				r.send(c.send...)
				calls := r.batches(worker.Consumer{Retry: retry.Policy{MaxAttempts: 2}}, c.handler)
				pass(time.Minute)
				want(r, "calls", calls(), c.calls...)
				want(r, "dead", r.dead(), c.dead...)
			})
		})
	}
}

func TestBatchOutageIsNotBisected(t *testing.T) {
	inRig(t, func(r *rig) {
		r.send("a1/a", "a2/a", "a3/a")
		calls := r.batches(worker.Consumer{Retry: retry.Policy{Initial: time.Second}}, func([]string) error {
			if time.Since(r.began) < time.Second {
				return handler.Unavailable(errFailed)
			}
			return nil
		})
		pass(time.Minute)
		want(r, "calls", calls(), "a1 a2 a3", "a1 a2 a3")
	})
}

func TestMalformedBodyLeavesItsBatch(t *testing.T) {
	inRig(t, func(r *rig) {
		r.publish(
			handler.Outgoing{ID: "a", Key: "k", Body: []byte("1")},
			handler.Outgoing{ID: "b", Key: "k", Body: []byte("{")},
			handler.Outgoing{ID: "c", Key: "k", Body: []byte("3")},
		)
		values := make(chan int, 9)
		r.startBatch(worker.Consumer{}, handler.JSONBatch(func(_ context.Context, items []handler.Item[int]) error {
			for _, item := range items {
				values <- item.Value
			}
			return nil
		}).HandleBatch)
		pass(time.Second)
		want(r, "dead", r.dead(), "b:MalformedBody")
		want(r, "count and values", []int{len(values), <-values, <-values}, 2, 1, 3)
	})
}

// allOrNothing is a store that rolls a batch back as a transaction does.
type allOrNothing struct{ claimedUntil }

func (s allOrNothing) Inbox(idempotency.Mode) (idempotency.Inbox, error) { return s, nil }

func (allOrNothing) DoBatch(ctx context.Context, _ []idempotency.Key, batch []*handler.Message, h handler.BatchHandler, results []error) error {
	return idempotency.RunFresh(ctx, batch, h, results, true)
}

func TestSkippingNeverRepeatsABatchForEver(t *testing.T) {
	inRig(t, func(r *rig) {
		r.config.Store = allOrNothing{}
		r.send("a", "b", "c", "d")
		calls := r.batches(worker.Consumer{}, func(ids []string) error {
			time.Sleep(time.Second)
			if len(ids) > 2 {
				return handler.Failures{2: handler.ErrSkipped, 3: handler.ErrSkipped}
			}
			return nil
		})
		pass(10 * time.Second)
		want(r, "calls in a transaction", calls(), "a b c d", "a b", "c d")
	})
	inRig(t, func(r *rig) {
		r.send("a")
		r.batches(worker.Consumer{Retry: retry.Policy{MaxAttempts: 2}}, func([]string) error {
			time.Sleep(time.Second)
			return handler.ErrSkipped
		})
		pass(10 * time.Second)
		want(r, "dead after a bare ErrSkipped", r.dead(), "a:RetriesExhausted")
	})
}

func TestFailureInARearrangedBatchIsNotPinnedOnAnotherMessage(t *testing.T) {
	for _, h := range []handler.BatchHandler{
		handler.BatchFunc(func(_ context.Context, batch []*handler.Message) error {
			slices.Reverse(batch)
			if i := slices.IndexFunc(batch, func(m *handler.Message) bool { return m.ID == "bad" }); i >= 0 {
				return handler.Failures{i: handler.Permanent("Bad", nil)}
			}
			return nil
		}),
		handler.JSONBatch(func(_ context.Context, items []handler.Item[int]) error {
			items = slices.DeleteFunc(items, func(item handler.Item[int]) bool { return item.Value == 1 })
			if len(items) > 0 {
				return handler.Failures{0: handler.Permanent("Bad", nil)}
			}
			return nil
		}),
	} {
		inRig(t, func(r *rig) {
			r.publish(handler.Outgoing{ID: "good", Body: []byte("1")}, handler.Outgoing{ID: "bad", Body: []byte("2")})
			r.startBatch(worker.Consumer{}, h.HandleBatch)
			pass(time.Second)
			want(r, "dead", r.dead(), "bad:Bad")
		})
	}
}
