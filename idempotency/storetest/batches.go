package storetest

import (
	"context"
	"fmt"
	"slices"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
)

func batchTests() []test {
	return []test{
		{"BatchLeavesOutDuplicates", anyStore, batchLeavesOutDuplicates},
		{"FailedBatchRecordsNothing", anyStore, failedBatchRecordsNothing},
		{"BatchHasAResultForEachMessage", anyStore, batchHasAResultForEachMessage},
		{"NothingInABatchOvertakesAHeldMessage", anyStore, nothingInABatchOvertakesAHeldMessage},
		{"LargeBatch", anyStore, largeBatch},
	}
}

// doBatch returns the ids that the handler saw, with the results. The handler makes
// an effect for each, unless they are many, and then returns failure.
func (r *rig) doBatch(inbox idempotency.Inbox, ids []string, failure error) (seen []string, results []error, err error) {
	keys, batch := make([]idempotency.Key, len(ids)), make([]*handler.Message, len(ids))
	for i, id := range ids {
		keys[i], batch[i] = keyOf(id), messageOf(id)
	}
	results = make([]error, len(ids))
	err = inbox.DoBatch(r.Context(), keys, batch, handler.BatchFunc(func(ctx context.Context, fresh []*handler.Message) error {
		for _, m := range fresh {
			if seen = append(seen, m.ID); len(fresh) > 100 {
				continue
			}
			if err := r.write(ctx, m.ID); err != nil {
				return err
			}
		}
		return failure
	}), results)
	return seen, results, err
}

func (r *rig) wantBatch(inbox idempotency.Inbox, ids []string, failure error, wantSeen []string, want ...error) {
	r.Helper()
	seen, results, err := r.doBatch(inbox, ids, failure)
	r.want("the batch", err, nil)
	if !slices.Equal(seen, wantSeen) {
		r.Fatalf("the handler saw %q, want %q", seen, wantSeen)
	}
	for i := range ids {
		r.want(fmt.Sprintf("message %s of the batch", ids[i]), results[i], want[i])
	}
}

func batchLeavesOutDuplicates(r *rig) {
	inbox, ids, dup := r.inbox(Options{}), []string{"c", "b", "a"}, idempotency.ErrDuplicate
	r.want("a single message", r.deliver(inbox, "b"), nil)
	r.wantBatch(inbox, ids, nil, []string{"c", "a"}, nil, dup, nil)
	r.wantBatch(inbox, ids, nil, nil, dup, dup, dup)
	r.want("a message of the batch", r.deliver(inbox, "a"), dup)
	r.wantEffects(1, ids...)
}

func failedBatchRecordsNothing(r *rig) {
	inbox, ids := r.inbox(Options{}), []string{"a", "b"}
	_, _, err := r.doBatch(inbox, ids, errHandler)
	r.want("the failing batch", err, errHandler)
	if inbox.Transactional() {
		r.wantEffects(0, ids...)
	}
	r.wantBatch(inbox, ids, nil, ids, nil, nil)
}

func batchHasAResultForEachMessage(r *rig) {
	inbox, ids, dup := r.inbox(Options{}), []string{"done", "good", "bad"}, idempotency.ErrDuplicate
	r.want("a single message", r.deliver(inbox, "done"), nil)
	failure := handler.Failures{1: errHandler} // by place among those that the handler sees
	if inbox.Transactional() {
		r.wantBatch(inbox, ids, failure, ids[1:], dup, handler.ErrSkipped, errHandler)
		r.wantEffects(0, "good", "bad")
		r.wantBatch(inbox, ids, nil, ids[1:], dup, nil, nil)
	} else {
		r.wantBatch(inbox, ids, failure, ids[1:], dup, nil, errHandler)
		r.wantBatch(inbox, ids, nil, ids[2:], dup, dup, nil)
	}
	r.wantEffects(1, "good")

	one := []string{"alone"}
	r.wantBatch(inbox, one, handler.Failures{0: errHandler}, one, errHandler)
	r.wantBatch(inbox, one, nil, one, nil)
}

func nothingInABatchOvertakesAHeldMessage(r *rig) {
	inbox := r.inbox(Options{})
	running := r.pause(inbox, "busy", succeed)
	r.wantBatch(inbox, []string{"busy", "next"}, nil, nil, idempotency.ErrBusy, handler.ErrSkipped)
	r.want("the running message", running.finish(), nil)

	err := inbox.Do(r.Context(), keyOf("changed"), &handler.Message{}, handler.Func(func(context.Context, *handler.Message) error { return nil }))
	r.want("a message with another body", err, nil)
	r.wantBatch(inbox, []string{"changed", "next"}, nil, nil, idempotency.ErrConflict, handler.ErrSkipped)
	r.want("the skipped message", r.deliver(inbox, "next"), nil)
}

func largeBatch(r *rig) {
	inbox, ids := r.inbox(Options{}), numbered(1000)
	want := make([]error, len(ids))
	r.wantBatch(inbox, ids[:600], nil, ids[:600], want...)
	for i := range 600 {
		want[i] = idempotency.ErrDuplicate
	}
	r.wantBatch(inbox, ids, nil, ids[600:], want...)
}
