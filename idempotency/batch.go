package idempotency

import (
	"context"
	"errors"

	"github.com/settle/settle/handler"
)

// RunFresh is the middle of [Inbox.DoBatch], for those who write a store.
//
// On entry, results holds nil for each message that the store has claimed, and
// otherwise [ErrDuplicate], [ErrBusy] or [ErrConflict]. RunFresh calls h with the
// claimed ones. If it returns nil, those whose result is still nil are to be
// recorded as done, and the other claims given up.
//
// With atomic set, one failure turns the other claimed messages into
// [handler.ErrSkipped], so a transaction commits all of them or none. A busy or
// conflicting message does that too, without calling h, so that nothing overtakes it.
func RunFresh(ctx context.Context, batch []*handler.Message, h handler.BatchHandler, results []error, atomic bool) error {
	fresh := make([]*handler.Message, 0, len(batch))
	places := make([]int, 0, len(batch))
	held := false
	for i, result := range results {
		if result == nil {
			fresh, places = append(fresh, batch[i]), append(places, i)
		} else if !errors.Is(result, ErrDuplicate) {
			held = true
		}
	}

	failed := false
	if !held && len(fresh) > 0 {
		err := h.HandleBatch(ctx, fresh)
		failures, named := err.(handler.Failures) //nolint:errorlint // joined with another error, it would hide that one
		if err != nil && !named {
			return err
		}
		for j, i := range places {
			results[i] = failures[j]
			failed = failed || results[i] != nil
		}
	}
	if held || failed && atomic {
		for _, i := range places {
			if results[i] == nil {
				results[i] = handler.ErrSkipped
			}
		}
	}
	return nil
}
