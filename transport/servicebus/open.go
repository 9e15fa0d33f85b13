package servicebus

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/Azure/go-amqp"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus/internal/tap"
)

// A Settle call is one round trip of waiting, whatever its size, so many overlap. A session
// waits for each of its settlements; without sessions, fewer and larger calls cost less.
const plainSettlers, sessionSettlers = 16, 64

// Open links to a source and to those of its side entities that exist and that rights allow.
func (t *Transport) Open(ctx context.Context, source transport.Source, plan transport.Plan) (transport.Receiver, error) {
	l, err := t.layoutOf(source)
	if err != nil {
		return nil, err
	}
	r := newReceiver(t, l, plan)
	if err = r.prepare(ctx); err == nil {
		err = r.link(ctx)
	}
	if err != nil {
		_ = r.Close(ctx)
		return nil, err
	}
	return r, nil
}

// prepare does what needs Manage rights, and carries on without them.
func (r *receiver) prepare(ctx context.Context) error {
	found, err := r.t.describeSoon(ctx, r.source)
	if err != nil {
		r.plan.Logger.Debug("the entity's settings cannot be read, so nothing is created or checked", "error", err)
		return ctx.Err()
	}
	r.counted.Store(true)
	if found == nil && r.t.config.Provision == transport.ProvisionAll {
		if found, err = r.t.createSource(ctx, r.layout); err != nil {
			return err
		}
	}
	if found == nil {
		return nil // attaching gives the error
	}
	for _, f := range found.findings(r.source, r.plan) {
		r.plan.Logger.Warn(f.Problem, "entity", f.Entity, "fix", f.Fix)
	}
	if r.t.config.Provision != transport.ProvisionNone {
		if err := r.t.createSides(ctx, r.layout, found); err != nil {
			r.plan.Logger.Warn("a side queue could not be created", "error", err)
		}
	}
	return nil
}

// link takes a score of round trips for each entity, so they overlap.
func (r *receiver) link(ctx context.Context) error {
	var main, side inlet
	var sourceErr, sideErr, sendErr, marksErr error
	var group errgroup.Group
	try := func(err *error, fn func() error) { group.Go(func() error { *err = fn(); return nil }) }
	try(&sourceErr, func() (err error) { main, err = r.openInlet(ctx, r.source, r.plan.Window); return err })
	if r.hasRetryQueue() {
		// Credit on a queue that is mostly empty stays out, on top of the window, so it gets little.
		try(&sideErr, func() (err error) { side, err = r.openInlet(ctx, r.retries, max(r.plan.Window/8, 1)); return err })
	}
	if !r.ReceiveAndDelete {
		try(&sendErr, func() error { return r.t.maySend(ctx, r.retries) })
		try(&marksErr, func() (err error) { r.log, err = r.t.openMarkLog(ctx, r.marks); return err })
	}
	_ = group.Wait()

	switch {
	case sourceErr != nil:
		return sourceErr
	case sideErr != nil && (!unusable(sideErr) || r.RetryQueue != ""):
		return sideErr
	case marksErr != nil && (!unusable(marksErr) || r.MarkQueue != ""):
		return marksErr
	case broken(sendErr) || throttled(sendErr) || ctx.Err() != nil:
		return errors.Join(sendErr, ctx.Err())
	}
	r.inlets = []inlet{main}
	if side != nil {
		r.inlets = append(r.inlets, side)
	}
	onlySessions, settlers := true, plainSettlers
	for _, in := range r.inlets {
		_, sessions := in.(*sessionInlet)
		onlySessions = onlySessions && sessions
		if sessions {
			settlers = sessionSettlers
		}
	}
	retryErr := errors.Join(sideErr, sendErr)
	r.traits = transport.Traits{
		Retry:      !r.ReceiveAndDelete && retryErr == nil,
		Marks:      !r.ReceiveAndDelete && (r.log != nil || onlySessions),
		AtMostOnce: r.ReceiveAndDelete,
		Settlers:   settlers,
	}
	if retryErr != nil && r.plan.BrokerRetry {
		r.plan.Logger.Info("there is nowhere to send retry copies", "cause", retryErr)
	}
	if marksErr != nil && !r.traits.Marks {
		r.plan.Logger.Info("there is no mark queue, so only MaxDeliveryCount stops a message that kills the process", "cause", marksErr)
	}
	if r.log != nil {
		r.tasks.Go(func() { r.log.maintain(r.life, r.plan.Logger) })
	}
	return nil
}

// openInlet tries a plain link, which an entity with sessions refuses.
func (r *receiver) openInlet(ctx context.Context, e entity, share int) (in inlet, err error) {
	var linked atomic.Bool
	f := newFeed()
	hooks := f.hooks()
	hooks.Detached = func(cause *amqp.Error) {
		if linked.Load() {
			r.end(explain(fmt.Errorf("the broker ended the link: %w", cause), rightListen, e))
		}
	}
	conn, err := r.t.connect(hooks)
	if err != nil {
		return nil, explain(err, rightListen, e)
	}
	if err := f.attach(ctx, conn, e, r.mode()); err != nil {
		conn.close(ctx)
		if notAllowed(err) {
			return r.openSessions(ctx, e)
		}
		return nil, explain(err, rightListen, e)
	}
	linked.Store(true)
	r.adopt(conn, e)
	r.tasks.Go(func() { r.end(explain(conn.blame(f.run(r.life)), rightListen, e)) })
	return newPump(r, e, f, share), nil
}

// openSessions makes sure that sessions are why a plain link was refused.
func (r *receiver) openSessions(ctx context.Context, e entity) (inlet, error) {
	conn, err := r.t.connect(tap.Hooks{})
	if err != nil {
		return nil, explain(err, rightListen, e)
	}
	r.adopt(conn, e)
	defer conn.within(ctx)()
	in := newSessionInlet(r, e, conn)
	err = persist(ctx, throttled, func() error {
		unused, err := e.accept(ctx, conn.client, "settle-"+rand.Text())
		if err != nil {
			return err
		}
		_ = unused.Close(ctx)
		in.probeLink, err = e.deadLetters().attach(ctx, conn.client, r.mode())
		return err
	})
	if notAllowed(err) {
		err = fmt.Errorf("it cannot be received from; if it is a topic, give the consumer a group, and if it forwards, consume the target: %w", err)
	}
	if err != nil {
		return nil, explain(conn.blame(err), rightListen, e)
	}
	return in, nil
}
