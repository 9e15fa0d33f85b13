package rabbitmq

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/settle/settle/transport"
)

// A route is where a message is published.
type route struct{ exchange, key string }

func (r route) String() string {
	if r.exchange == "" {
		return fmt.Sprintf("queue %q", r.key)
	}
	return fmt.Sprintf("exchange %q with key %q", r.exchange, r.key)
}

// A provisioner finds a source's entities, and creates the ones that its mode allows.
type provisioner struct {
	*session
	*topology
	mode transport.Provision
}

// ensure fails with ErrNotFound if the entity is missing and may not be created.
func (p provisioner) ensure(e entity, create bool) (created bool, err error) {
	found, err := p.exists(e)
	switch {
	case err != nil || found:
		return false, err
	case !create:
		return false, fmt.Errorf("%v: %w; check its name and the user's rights, or create it with `settle provision`", e, transport.ErrNotFound)
	}
	return true, p.create(e)
}

func (p provisioner) ensureSide(entities ...entity) error {
	for _, e := range entities {
		if _, err := p.ensure(e, p.mode != transport.ProvisionNone); err != nil {
			return err
		}
	}
	return nil
}

// unavailable tells an entity that this user cannot have from a broken connection.
func unavailable(err error) bool {
	return errors.Is(err, transport.ErrNotFound) || errors.Is(err, transport.ErrUnauthorized)
}

// ensureSource comes before the side entities, so that a misspelt source leaves none behind.
func (p provisioner) ensureSource() error {
	if p.mode != transport.ProvisionAll {
		if _, err := p.ensure(p.sourceQueue(), false); err != nil {
			return err
		}
		return p.checkSourceBound()
	}
	if found, err := p.exists(p.sourceQueue()); err != nil {
		return err
	} else if !found {
		if p.DeadLetter.Exchange == "" {
			return fmt.Errorf("%v does not exist, and with DeadLetter.Reject alone it would be created with nowhere to reject to; set DeadLetter.Exchange and Queue", p.sourceQueue())
		}
		// The broker waits minutes before it tries a missing dead-letter target again.
		if err := p.ensureDeadLetters(); err != nil {
			return err
		}
	}
	if p.Exchange == "" {
		_, err := p.ensure(p.sourceQueue(), true)
		return err
	}
	return p.ensureFlagged(p.sourceExchange(), p.sourceQueue(), len(p.BindingKeys) > 0, p.bindingKeys()...)
}

// checkSourceBound does not complete the binding, which may have been begun with other keys.
func (p provisioner) checkSourceBound() error {
	if p.Exchange == "" {
		return nil
	}
	flagged, err := p.exists(unboundFlag(p.Queue))
	if flagged {
		return errUnbound(p.sourceQueue())
	}
	return err
}

func errUnbound(queue entity) error {
	return fmt.Errorf("%v is not yet bound, because its provisioning was cut short: %w; complete that with `settle provision`, or bind it and delete %v",
		queue, transport.ErrNotFound, unboundFlag(queue.name))
}

// ensureFlagged is ensureBound for a queue that must not be bound again once that is
// done. It works under a flag, which tells the next call if this one was cut short.
func (p provisioner) ensureFlagged(exchange, queue entity, rebind bool, keys ...string) error {
	flag := unboundFlag(queue.name)
	hasExchange, badExchange := p.exists(exchange)
	hasQueue, badQueue := p.exists(queue)
	flagged, badFlag := p.exists(flag) // last, since another process raises it first
	switch err, create := cmp.Or(badFlag, badExchange, badQueue), p.mode != transport.ProvisionNone; {
	case err != nil:
		return err
	case flagged && !create:
		return errUnbound(queue)
	case !flagged && (!create || hasExchange && hasQueue):
		return p.ensureBound(exchange, queue, rebind, keys...)
	}
	if err := p.create(flag); err != nil {
		return fmt.Errorf("%v and %v cannot be set up: %w", queue, exchange, err)
	}
	if err := p.ensureSide(exchange, queue); err != nil {
		if unavailable(err) && !flagged { // it falls to someone else, with keys of their own
			return errors.Join(err, p.deleteExchange(flag))
		}
		return err
	}
	if err := p.bind(queue.name, exchange.name, keys...); err != nil {
		return err
	}
	return p.deleteExchange(flag)
}

// ensureBound binds a queue to an exchange if it created either. With rebind it
// also does where rights allow, which completes work that a crash cut short.
func (p provisioner) ensureBound(exchange, queue entity, rebind bool, keys ...string) error {
	create := p.mode != transport.ProvisionNone
	newExchange, err := p.ensure(exchange, create)
	if err != nil {
		return err
	}
	newQueue, err := p.ensure(queue, create)
	switch {
	case err != nil:
		return err
	case newExchange || newQueue:
		return p.bind(queue.name, exchange.name, keys...)
	case rebind && create:
		if err := p.bind(queue.name, exchange.name, keys...); !unavailable(err) {
			return err
		}
	}
	return nil
}

// ensureDeadLetters creates an exchange only together with a queue to bind to it.
func (p provisioner) ensureDeadLetters() error {
	if p.DeadLetter.Queue == "" {
		_, err := p.ensure(p.deadExchange(), false)
		return err
	}
	if p.ownExchange {
		return p.ensureBound(p.deadExchange(), p.deadQueue(p.conn.major()), true, p.deadKey())
	}
	return p.ensureFlagged(p.deadExchange(), p.deadQueue(p.conn.major()), false, p.deadKey())
}

// deadRoute makes sure that dead letters have somewhere to go, and says where.
// The arguments are the source queue's.
func (p provisioner) deadRoute(args arguments) (route, error) {
	if p.DeadLetter.Exchange == "" {
		return route{}, p.checkReject(args)
	}
	to := route{p.DeadLetter.Exchange, p.deadKey()}
	if p.DeadLetter.RoutingKey == "" && !p.ownExchange && args.text(argDeadExchange) == to.exchange {
		to.key = cmp.Or(args.text(argDeadKey), to.key)
	}
	named := *p.topology
	named.DeadLetter.RoutingKey = to.key
	err := provisioner{p.session, &named, p.mode}.ensureDeadLetters()
	if unavailable(err) && p.ownExchange {
		if found, _ := p.exists(p.deadQueue(0)); found {
			return route{key: p.DeadLetter.Queue}, nil
		}
	}
	return to, err
}

// checkReject guards against a queue on which a rejection deletes the message.
func (p provisioner) checkReject(args arguments) error {
	target := entity{name: args.text(argDeadExchange), exchangeType: p.deadExchange().exchangeType}
	if !args.has(argDeadExchange) {
		return fmt.Errorf("DeadLetter.Reject is set, but no dead-letter exchange can be seen on %v: %w; "+
			"if it has one, from a policy or hidden from this user, name it in DeadLetter.Exchange", p.sourceQueue(), transport.ErrNotFound)
	}
	if target.name == "" {
		target = entity{name: cmp.Or(args.text(argDeadKey), p.Queue)}
	}
	_, err := p.ensure(target, false)
	return err
}
