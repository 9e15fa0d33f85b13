package storetest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/testenv"
)

func messageTests() []test {
	return []test{
		{"SecondDeliveryIsADuplicate", anyStore, secondDeliveryIsADuplicate},
		{"FailureIsNeverRecorded", anyStore, failureIsNeverRecorded},
		{"PanicLeavesTheMessageFree", anyStore, panicLeavesTheMessageFree},
		{"OtherBodyIsAConflict", anyStore, otherBodyIsAConflict},
		{"KeysOfAnyBytesStayDistinct", anyStore, keysOfAnyBytesStayDistinct},
		{"RunningMessageIsBusy", anyStore, runningMessageIsBusy},
		{"FiftyConcurrentDeliveriesHaveOneEffect", anyStore, fiftyConcurrentDeliveriesHaveOneEffect},
		{"SuccessIsRecordedAfterTheContextEnds", anyStore, successIsRecordedAfterTheContextEnds},
		{"PoolOfOneServesManyHandlers", anyStore, poolOfOneServesManyHandlers},
		{"RecordsOutliveTheStore", durable, recordsOutliveTheStore},
		{"RecordsExpireAfterTheirOwnRetention", durable, recordsExpireAfterTheirOwnRetention},
		{"FailureRollsEffectsBack", transactional, failureRollsEffectsBack},
	}
}

func secondDeliveryIsADuplicate(r *rig) {
	inbox := r.inbox(Options{})
	r.want("the first delivery", r.deliver(inbox, "a"), nil)
	r.want("the second delivery", do(r.Context(), inbox, "a", func(ctx context.Context) error {
		if r.mode != idempotency.Queued {
			r.Error("the handler ran for a duplicate")
		}
		return r.write(ctx, "a")
	}), idempotency.ErrDuplicate)
	r.wantEffects(1, "a")
}

func failures() []error {
	return []error{
		errHandler, io.EOF, context.DeadlineExceeded, idempotency.ErrDuplicate,
		handler.Permanent("Bad", nil), handler.Discard("Stale"), handler.Unavailable(errHandler), handler.RetryAfter(time.Second, nil),
	}
}

func failureIsNeverRecorded(r *rig) {
	inbox := r.inbox(Options{})
	for _, failure := range failures() {
		r.want("a failing handler", do(r.Context(), inbox, "a", func(context.Context) error { return failure }), failure)
	}
	r.want("the next delivery", r.deliver(inbox, "a"), nil)
	r.wantEffects(1, "a")
}

func failureRollsEffectsBack(r *rig) {
	inbox := r.inbox(Options{})
	for _, failure := range failures() {
		r.want("a failing handler", do(r.Context(), inbox, "a", func(ctx context.Context) error {
			if err := r.write(ctx, "a"); err != nil {
				return err
			}
			return failure
		}), failure)
	}
	r.wantEffects(0, "a")
}

func panicLeavesTheMessageFree(r *rig) {
	inbox := r.inbox(Options{Conns: 1})
	func() {
		defer func() { _ = recover() }()
		r.Errorf("Do returned %v from a panic", do(r.Context(), inbox, "a", func(context.Context) error { panic("boom") }))
	}()
	r.want("the next delivery", r.deliver(inbox, "a"), nil)
}

func otherBodyIsAConflict(r *rig) {
	inbox := r.inbox(Options{})
	send := func(key idempotency.Key, body string, result error) error {
		return inbox.Do(r.Context(), key, &handler.Message{Body: []byte(body)}, handler.Func(func(ctx context.Context, _ *handler.Message) error {
			if result != nil {
				return result
			}
			return r.write(ctx, body)
		}))
	}
	key := keyOf("a")
	r.want("a failing body", send(key, "broken", errHandler), errHandler)
	r.want("a corrected body", send(key, "first", nil), nil)
	r.want("another body", send(key, "second", nil), idempotency.ErrConflict)
	r.wantEffects(0, "second")
	r.want("the first body again", send(key, "first", nil), idempotency.ErrDuplicate)
	key.Variant = "v"
	r.want("the other body as a variant", send(key, "second", nil), nil)
	r.wantEffects(1, "first", "second")
}

func keysOfAnyBytesStayDistinct(r *rig) {
	long := strings.Repeat("x", 1<<20)
	keys := []idempotency.Key{{Consumer: "ab", ID: "c"}, {Consumer: "a", ID: "bc"}, {Consumer: "a", Type: "b", ID: "c"}, {Type: "ab", ID: "c"}}
	for _, id := range []string{"a", "A", "a ", " a", "a\x00", "a\x00b", "\xff", "\xfe", "\u00e9", "e\u0301", "e", "'; --", "{a}", long, long + "y"} {
		keys = append(keys, keyOf(id))
	}
	inbox := r.inbox(Options{})
	for _, want := range []error{nil, idempotency.ErrDuplicate} {
		for _, key := range keys {
			err := inbox.Do(r.Context(), key, &handler.Message{}, handler.Func(func(context.Context, *handler.Message) error { return nil }))
			r.want(fmt.Sprintf("key %.20q", key), err, want)
		}
	}
}

func runningMessageIsBusy(r *rig) {
	inbox, other := r.inbox(Options{}), r.inbox(Options{})
	first := r.pause(inbox, "a", func(ctx context.Context) error { return r.write(ctx, "a") })
	r.want("a second delivery", r.deliver(inbox, "a"), idempotency.ErrBusy)
	// In queued mode nothing is held until the commit.
	if r.mode == idempotency.Claim || r.mode == idempotency.Transaction && !r.harness.OneWriter {
		r.want("a delivery to another process", r.deliver(other, "a"), idempotency.ErrBusy)
		r.want("another message", r.deliver(other, "b"), nil)
	}
	r.want("the first delivery", first.finish(), nil)
	r.want("a later delivery", r.deliver(other, "a"), idempotency.ErrDuplicate)
	r.wantEffects(1, "a")
}

func fiftyConcurrentDeliveriesHaveOneEffect(r *rig) {
	inboxes := make([]idempotency.Inbox, 5)
	for i := range inboxes {
		inboxes[i] = r.inbox(Options{})
	}
	for round := range 5 {
		id, start := strconv.Itoa(round), make(chan struct{})
		var deliveries sync.WaitGroup
		var successes, calls atomic.Int32
		for i := range 50 {
			deliveries.Go(func() {
				<-start
				for settled := false; !settled; {
					// In odd rounds the first two runs fail, so the message changes hands.
					err := do(r.Context(), inboxes[i%len(inboxes)], id, func(ctx context.Context) error {
						time.Sleep(5 * time.Millisecond)
						if round%2 == 1 && calls.Add(1) <= 2 {
							return errHandler
						}
						return r.write(ctx, id)
					})
					switch settled = true; {
					case err == nil:
						successes.Add(1)
					case errors.Is(err, idempotency.ErrBusy), errors.Is(err, errHandler):
						settled = false
						time.Sleep(20 * time.Millisecond)
					case !errors.Is(err, idempotency.ErrDuplicate):
						r.Errorf("a delivery gave %v", err)
					}
				}
			})
		}
		close(start)
		deliveries.Wait()
		if n := successes.Load(); n != 1 {
			r.Errorf("%d deliveries succeeded, want 1", n)
		}
		r.wantEffects(1, id)
	}
}

func successIsRecordedAfterTheContextEnds(r *rig) {
	inbox := r.inbox(Options{})
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	r.want("a handler that succeeds late", do(ctx, inbox, "a", func(ctx context.Context) error {
		err := r.write(ctx, "a")
		cancel()
		time.Sleep(20 * time.Millisecond) // for whatever watches the context
		return err
	}), nil)
	r.want("the next delivery", r.deliver(inbox, "a"), idempotency.ErrDuplicate)
	r.wantEffects(1, "a")
}

func poolOfOneServesManyHandlers(r *rig) {
	inbox := r.inbox(Options{Conns: 1})
	ids := numbered(64)
	var deliveries sync.WaitGroup
	for i, id := range ids {
		deliveries.Go(func() {
			if i%4 == 0 {
				_ = do(r.Context(), inbox, id, func(context.Context) error { return errHandler })
			}
			if err := r.deliver(inbox, id); err != nil {
				r.Errorf("message %s gave %v", id, err)
			}
		})
	}
	deliveries.Wait()
	r.wantEffects(1, ids...)
}

func numbered(n int) []string {
	ids := make([]string, n)
	for i := range ids {
		ids[i] = strconv.Itoa(i)
	}
	return ids
}

func recordsOutliveTheStore(r *rig) {
	store := r.store(Options{})
	inbox := r.inboxOf(store)
	r.want("the first delivery", r.deliver(inbox, "a"), nil)
	if closer, ok := store.(io.Closer); ok {
		r.want("Close", closer.Close(), nil)
		r.wantOutage("a delivery to the closed store", r.deliver(inbox, "b"))
	}
	store = r.store(Options{})
	for _, mode := range r.harness.Modes {
		inbox, err := store.Inbox(mode)
		r.want("Inbox", err, nil)
		r.want(fmt.Sprintf("a delivery in %v mode", mode), do(r.Context(), inbox, "a", succeed), idempotency.ErrDuplicate)
	}
}

func recordsExpireAfterTheirOwnRetention(r *rig) {
	const retention = 500 * time.Millisecond
	short, long := r.inbox(Options{Retention: retention}), r.inbox(Options{})
	r.want("the message to keep", r.deliver(long, "kept"), nil)
	start := time.Now()
	r.want("the message to forget", r.deliver(short, "forgotten"), nil)
	testenv.Eventually(r, "the record to expire", func() bool { return r.deliver(short, "forgotten") == nil })
	if age := time.Since(start); age < retention-10*time.Millisecond {
		r.Errorf("the record was forgotten after %v, want at least %v", age, retention)
	}
	r.want("the kept message", r.deliver(short, "kept"), idempotency.ErrDuplicate)
}
