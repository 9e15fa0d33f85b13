package storetest

import (
	"context"
	"errors"
	"time"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/testenv"
)

func claimTests() []test {
	return []test{
		{"ClaimIsRenewedWhileTheHandlerRuns", leased, claimIsRenewedWhileTheHandlerRuns},
		{"StalledClaimantCannotComplete", leased, func(r *rig) { stalledClaimantIsFenced(r, succeed) }},
		{"StalledClaimantCannotRelease", leased, func(r *rig) { stalledClaimantIsFenced(r, context.Cause) }},
	}
}

func claimIsRenewedWhileTheHandlerRuns(r *rig) {
	const lease = 3 * time.Second
	inbox, other := r.inbox(Options{Lease: lease}), r.inbox(Options{})
	first := r.pause(inbox, "a", context.Cause)
	time.Sleep(lease + lease/2)
	r.want("a delivery after one lease", r.deliver(other, "a"), idempotency.ErrBusy)
	r.want("the first delivery", first.finish(), nil)
}

// stallable returns an inbox, and a function that cuts it off from the storage.
func (r *rig) stallable(o Options) (inbox idempotency.Inbox, stall func() (resume func())) {
	if r.URL == "" {
		store := r.store(o)
		return r.inboxOf(store), func() func() { return r.Stall(store) }
	}
	proxy := testenv.Proxy(r, r.URL)
	o.URL = proxy.URL()
	inbox = r.inbox(o)
	return inbox, func() func() {
		proxy.Freeze()
		r.Cleanup(proxy.Thaw)
		return proxy.Thaw
	}
}

func stalledClaimantIsFenced(r *rig, outcome func(context.Context) error) {
	inbox, stall := r.stallable(Options{Lease: time.Second})
	other := r.inbox(Options{})
	stalled := r.pause(inbox, "a", outcome)
	resume := stall()
	testenv.Eventually(r, "the stalled handler to be cancelled", func() bool { return stalled.ctx.Err() != nil })
	if cause := context.Cause(stalled.ctx); errors.Is(cause, context.Canceled) {
		r.Errorf("the handler was cancelled with %v, want a cause that names the claim", cause)
	}
	successor := r.pause(other, "a", func(context.Context) error { return errHandler })

	resume()
	r.wantOutage("the stalled delivery", stalled.finish())
	r.want("a delivery while the successor runs", r.deliver(other, "a"), idempotency.ErrBusy)
	r.want("the successor", successor.finish(), errHandler)
	r.want("a delivery after the successor failed", r.deliver(other, "a"), nil)
}
