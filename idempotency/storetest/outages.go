package storetest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/testenv"
)

// An outage is a way for the network to fail, and to recover.
type outage struct {
	name       string
	begin, end func(*testenv.TCPProxy)
}

const outageTimeout = 500 * time.Millisecond

func outageTests() []test {
	var tests []test
	for _, o := range []outage{
		{"Silent", (*testenv.TCPProxy).Freeze, func(p *testenv.TCPProxy) { p.Cut(); p.Thaw() }},
		{"Unreachable", func(p *testenv.TCPProxy) { p.Refuse(); p.Cut() }, (*testenv.TCPProxy).Accept},
	} {
		tests = append(tests,
			test{o.name + "StoreGivesNoAnswer", networked, o.givesNoAnswer},
			test{o.name + "StoreDoesNotOpen", networked, o.doesNotOpen},
			test{o.name + "StoreUnderAHandlerThatSucceeds", networked, o.underAHandlerThatSucceeds},
			test{o.name + "StoreUnderAHandlersStatement", networked, o.underAHandlersStatement},
		)
	}
	return tests
}

func (o outage) inbox(r *rig) (idempotency.Inbox, *testenv.TCPProxy) {
	proxy := testenv.Proxy(r, r.URL)
	inbox := r.inbox(Options{URL: proxy.URL(), Timeout: outageTimeout, Lease: 2 * time.Second})
	r.Cleanup(func() { o.end(proxy) })
	return inbox, proxy
}

// wantSettled is for a short timeout, under which a commit may land unconfirmed.
func (r *rig) wantSettled(inbox idempotency.Inbox, id string) {
	r.Helper()
	if err := r.redeliver(inbox, id); err != nil && !errors.Is(err, idempotency.ErrDuplicate) {
		r.Fatalf("message %s gave %v", id, err)
	}
	if inbox.Transactional() {
		r.wantEffects(1, id)
	}
}

func (o outage) givesNoAnswer(r *rig) {
	inbox, proxy := o.inbox(r)
	r.wantSettled(inbox, "done")
	o.begin(proxy)
	r.wantOutage("a duplicate", r.deliver(inbox, "done"))
	r.wantOutage("a new message", r.deliver(inbox, "new"))
	_, _, err := r.doBatch(inbox, []string{"done", "new"}, nil)
	r.wantOutage("a batch", err)
	r.wantEffects(0, "new")

	o.end(proxy)
	r.want("the duplicate, afterwards", r.redeliver(inbox, "done"), idempotency.ErrDuplicate)
	r.wantSettled(inbox, "new")
}

func (o outage) doesNotOpen(r *rig) {
	proxy := testenv.Proxy(r, r.URL)
	o.begin(proxy)
	defer o.end(proxy)
	_, err := r.Open(r.Context(), Options{URL: proxy.URL(), Timeout: outageTimeout})
	r.wantOutage("Open", err)
}

func (o outage) underAHandlerThatSucceeds(r *rig) {
	inbox, proxy := o.inbox(r)
	running := r.pause(inbox, "a", succeed)
	o.begin(proxy)
	r.wantOutage("the delivery", running.finish())
	o.end(proxy)
	r.wantSettled(inbox, "a")
}

func (o outage) underAHandlersStatement(r *rig) {
	if r.mode == idempotency.Claim {
		r.Skip("the mode has no transaction")
	}
	inbox, proxy := o.inbox(r)
	running := r.pause(inbox, "a", func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, outageTimeout)
		defer cancel()
		if err := r.write(ctx, "a"); err != nil {
			return fmt.Errorf("saving: %w", err)
		}
		return nil
	})
	o.begin(proxy)
	r.wantOutage("the delivery", running.finish())
	o.end(proxy)
	r.wantSettled(inbox, "a")
}
