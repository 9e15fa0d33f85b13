package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/transport"
)

// Open starts consuming a source on a connection of its own.
func (t *Transport) Open(ctx context.Context, source transport.Source, plan transport.Plan) (transport.Receiver, error) {
	o, err := t.topology(source)
	if err != nil {
		return nil, wrap(err)
	}
	conn, err := t.connect(ctx, "consuming "+o.Queue)
	if err != nil {
		return nil, wrap(err)
	}
	r := &receiver{transport: t, topology: o, plan: plan, history: t.history(source), lease: transport.NewLease(), active: newBell()}
	r.feed = feed{conn: conn, queue: o.Queue, inbox: newInbox(conn.socket, max(plan.WindowBytes, 1)), prepare: r.prepare, fail: r.fail}
	if err := r.start(ctx); err != nil {
		r.lease.Lose(err)
		r.inbox.discard()
		t.hangUp(ctx, conn)
		return nil, wrap(err)
	}
	return r, nil
}

// A setup is what the broker turned out to offer a source.
type setup struct {
	args arguments
	dead route
	// noRetry and noMarks say why those are not to be had.
	noRetry, noMarks error
}

func (r *receiver) start(ctx context.Context) error {
	known := r.history.load()
	s, err := inSession(ctx, r.conn, func(s *session) (setup, error) { return r.setUp(s, known) })
	if err != nil {
		return err
	}
	if !known.opened {
		if err := r.checkRights(ctx, &s); err != nil {
			return err
		}
		r.warn(s)
		r.history.update(func(h *facts) { h.args, h.sharing = s.args, cmp.Or(r.topology.sharing(s.args), h.sharing) })
	}
	r.dead, r.args = s.dead, s.args
	if r.rescuer, err = newRescuer(r); err != nil {
		return err
	}
	// Several batches of copies may wait for their confirms at once.
	r.traits = transport.Traits{Waiters: maxWaiters, Retry: r.plan.BrokerRetry && s.noRetry == nil, Marks: s.noMarks == nil, Settlers: 4}
	if r.traits.Marks {
		r.marks = newMarks(r.topology.MarkStream, r.transport, r.publish)
	}
	_, err = await(ctx, r.conn, func() (struct{}, error) {
		// A paused or halted worker that took its messages again would spend their
		// delivery limit, one renewal after another.
		if err := r.open(); err != nil || known.renewed {
			return struct{}{}, err
		}
		return struct{}{}, r.subscribe(r.firstPrefetch(), nil)
	})
	if err != nil {
		return fmt.Errorf("consuming queue %q: %w", r.queue, explain(err))
	}
	// With rights missing, each link looks again, so that granting them needs no restart.
	r.history.update(func(h *facts) { h.opened = s.noRetry == nil && s.noMarks == nil })
	if r.marks != nil {
		r.conn.spawn(func() { r.marks.keepStoring(r.lease.Context()) })
	}
	if r.rescuer != nil {
		r.conn.spawn(func() { r.rescuer.keepStoring(r.lease.Context()) })
	}
	return nil
}

func (r *receiver) setUp(s *session, known facts) (found setup, err error) {
	o := r.topology
	p := provisioner{s, o, r.transport.config.Provision}
	if err := p.ensureSource(); err != nil {
		return found, err
	}
	if found.args = known.args; found.args == nil {
		found.args = s.arguments(o.sourceQueue())
	}
	if found.args.text(argType) == amqp.QueueTypeStream {
		return found, fmt.Errorf("%q is a stream, which does not remove what is handled; consume a quorum or classic queue", o.Queue)
	}
	if found.dead, err = p.deadRoute(found.args); err != nil {
		return found, fmt.Errorf("dead letters have nowhere to go: %w", err)
	}
	if r.plan.BrokerRetry {
		found.noRetry = p.ensureSide(o.retryQueues()...)
	}
	found.noMarks = p.ensureSide(o.markStream())
	if s.conn.client.IsClosed() {
		return found, errors.Join(found.noRetry, found.noMarks)
	}
	return found, nil
}

func (r *receiver) checkRights(ctx context.Context, s *setup) error {
	if !r.topology.DeadLetter.Reject {
		if err := r.transport.mayPublish(ctx, s.dead.exchange); err != nil {
			return fmt.Errorf("dead letters have nowhere to go: %w", err)
		}
	}
	if exchange, keyed := r.topology.rejectsByMessageKey(s.args); keyed {
		switch err := r.transport.mayPublish(ctx, exchange); {
		case unavailable(err):
			s.noRetry = fmt.Errorf("a copy loses its routing key, so rejecting it could delete it, and it cannot be published to the dead-letter exchange: %w", err)
		case err != nil:
			return err
		}
	}
	switch err := r.transport.mayPublish(ctx, ""); {
	case unavailable(err):
		s.noRetry, s.noMarks = err, err
	case err != nil:
		return err
	}
	return nil
}

func (r *receiver) warn(s setup) {
	log := r.plan.Logger
	if r.plan.BrokerRetry && s.noRetry != nil {
		log.Warn("the retry queues cannot be used", "error", s.noRetry)
	}
	if s.noMarks != nil {
		log.Warn("the stream for marks cannot be used", "error", s.noMarks)
	}
	var found findings
	found.examineSource(r.topology, s.args, r.plan, r.conn.major())
	for _, f := range found {
		log.Warn("the queue's settings put messages at risk", "queue", f.Entity, "problem", f.Problem, "fix", f.Fix)
	}
}

func (o *topology) sharing(args arguments) sharing {
	switch {
	case args[argSingleActive] == true, args == nil && o.SingleActiveConsumer:
		return singleActive
	case args == nil:
		return sharingUnknown
	}
	return competing
}
