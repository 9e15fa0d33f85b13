package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/transport"
)

// Entities lists what the source needs, as RabbitMQ 4 would have it. It does not connect.
func (t *Transport) Entities(source transport.Source, plan transport.Plan) ([]transport.Entity, error) {
	o, err := t.topology(source)
	if err != nil {
		return nil, wrap(err)
	}
	const viaDefault = "write on amq.default"
	var list []transport.Entity
	add := func(e entity, purpose string, rights []string, bindings ...string) {
		if e.name != "" {
			list = append(list, transport.Entity{Kind: e.kind(), Name: e.name, Purpose: purpose, Rights: rights, Settings: append(e.settings(), bindings...)})
		}
	}
	add(o.sourceExchange(), "feeds the queue", nil)
	add(o.sourceQueue(), "the source", []string{"read"}, bindingSettings(o.Exchange, o.bindingKeys()...)...)
	if plan.BrokerRetry {
		for _, queue := range o.retryQueues() {
			add(queue, "delays retries", []string{viaDefault})
		}
	}
	var deadRights []string
	if !o.DeadLetter.Reject {
		deadRights = []string{"write"}
	}
	add(o.deadExchange(), "routes dead letters", deadRights)
	add(o.deadQueue(4), "holds dead letters", nil, bindingSettings(o.DeadLetter.Exchange, o.deadKey())...)
	add(o.markStream(), "holds attempt counts and crash marks", []string{"read", viaDefault})
	return list, nil
}

func (e entity) settings() []string {
	if e.exchangeType != "" {
		return []string{"type=" + e.exchangeType}
	}
	var settings []string
	for name, value := range e.args {
		settings = append(settings, fmt.Sprintf("%s=%v", name, value))
	}
	slices.Sort(settings)
	return settings
}

func bindingSettings(exchange string, keys ...string) []string {
	var settings []string
	for _, key := range keys {
		if exchange != "" {
			settings = append(settings, "binding="+exchange+"/"+key)
		}
	}
	return settings
}

// Provision creates those of the source's entities that are missing.
func (t *Transport) Provision(ctx context.Context, source transport.Source, plan transport.Plan) error {
	o, err := t.topology(source)
	if err != nil {
		return wrap(err)
	}
	_, err = inControl(ctx, t, func(s *session) (route, error) {
		p := provisioner{s, o, transport.ProvisionAll}
		if err := p.ensureSource(); err != nil {
			return route{}, err
		}
		if err := p.ensureSide(o.optional(plan)...); err != nil {
			return route{}, err
		}
		return p.deadRoute(s.arguments(o.sourceQueue()))
	})
	return wrap(err)
}

// optional lists the entities that a consumer can run without.
func (o *topology) optional(plan transport.Plan) []entity {
	if !plan.BrokerRetry {
		return []entity{o.markStream()}
	}
	return append(o.retryQueues(), o.markStream())
}

// Check reports what would lose or stall messages. It sees the arguments of queues
// that the user may configure, and no policies.
func (t *Transport) Check(ctx context.Context, source transport.Source, plan transport.Plan) ([]transport.Finding, error) {
	o, err := t.topology(source)
	if err != nil {
		return nil, wrap(err)
	}
	c, err := inControl(ctx, t, func(s *session) (*checker, error) {
		c := &checker{provisioner: provisioner{s, o, transport.ProvisionNone}, creates: t.config.Provision}
		return c, c.run(plan)
	})
	if err == nil && c.dead != (route{}) && !o.DeadLetter.Reject {
		if err = t.mayPublish(ctx, c.dead.exchange); unavailable(err) {
			c.add(true, cmp.Or(c.dead.exchange, c.dead.key), "dead letters cannot be published: "+err.Error(), "grant the right, or set DeadLetter.Reject")
			err = nil
		}
	}
	if err != nil {
		return nil, wrap(err)
	}
	return c.findings, nil
}

type checker struct {
	provisioner
	findings
	creates transport.Provision
	dead    route // set if it exists
}

func (c *checker) run(plan transport.Plan) error {
	const fix = "create it with `settle provision`"
	sourceFound, err := c.exists(c.sourceQueue())
	if err != nil {
		return err
	}
	var args arguments
	if !sourceFound {
		c.add(c.creates != transport.ProvisionAll, c.Queue, "the queue does not exist", "check its name, or "+fix)
	} else if args = c.arguments(c.sourceQueue()); args == nil {
		c.add(false, c.Queue, "its arguments cannot be read, so a delivery limit or TTL would go unnoticed", "run the check as a user who may configure it")
	}
	if err := c.checkSourceBound(); errors.Is(err, transport.ErrNotFound) {
		c.add(true, c.Queue, "its provisioning was cut short before it was bound, so it gets no messages", "complete that with `settle provision`")
	} else if err != nil {
		return err
	}
	c.examineSource(c.topology, args, plan, c.conn.major())

	switch to, err := c.deadRoute(args); {
	case errors.Is(err, transport.ErrNotFound):
		severe := c.creates == transport.ProvisionNone || c.DeadLetter.Queue == "" || c.DeadLetter.Exchange == ""
		c.add(severe, cmp.Or(c.DeadLetter.Queue, c.DeadLetter.Exchange, c.Queue), "dead letters have nowhere to go: "+err.Error(), fix+", or correct DeadLetter")
	case err != nil:
		return err
	default:
		c.dead = to
		if queue := c.deadQueue(c.conn.major()); queue.name != "" {
			if found, _ := c.exists(queue); found {
				c.examineDeadQueue(queue.name, c.arguments(queue), c.conn.major())
			}
		}
	}

	for _, e := range append(c.optional(plan), c.sourceExchange()) {
		if e.name == "" {
			continue
		}
		if found, err := c.exists(e); err != nil {
			return err
		} else if !found {
			c.add(false, e.name, "the "+e.kind()+" does not exist, so "+withoutIt(e), fix)
		}
	}
	return nil
}

func withoutIt(e entity) string {
	switch e.kind() {
	case "exchange":
		return "nothing feeds the queue"
	case "stream":
		return "a message that kills the process would not be quarantined"
	}
	return "retries would wait in the worker"
}

type findings []transport.Finding

func (f *findings) add(severe bool, entity, problem, fix string) {
	*f = append(*f, transport.Finding{Severe: severe, Entity: entity, Problem: problem, Fix: fix})
}

func (f *findings) examineSource(o *topology, args arguments, plan transport.Plan, major int) {
	if timeout := cmp.Or(o.ConsumerTimeout, defaultConsumerTimeout); plan.Timeout >= timeout {
		f.add(false, o.Queue, fmt.Sprintf("a handler may run for %v, but the broker takes its message back after %v", plan.Timeout, timeout),
			"shorten the handler's timeout, or raise the broker's consumer_timeout and set ConsumerTimeout to match")
	}
	if args == nil {
		return
	}
	if o.SingleActiveConsumer && args[argSingleActive] != true {
		f.add(false, o.Queue, "it exists without a single active consumer, so several workers would not keep its order", "create it again")
	}
	deletes, fate := !args.has(argDeadExchange), "dead-letters a message"
	if deletes {
		fate = "deletes a message, unless a policy gives it a dead-letter exchange,"
	}
	if limit, bites := args.deliveryLimit(major); bites {
		f.add(deletes, o.Queue, fmt.Sprintf("it %s once workers have stopped or reconnected %d times while holding it", fate, limit+1),
			fmt.Sprintf("set a policy with delivery-limit %d", ownDeliveryLimit))
	}
	if deletes {
		f.examineRetention(o.Queue, args, "set a policy with a dead-letter-exchange")
	}
}

func (f *findings) examineDeadQueue(name string, args arguments, major int) {
	if limit, bites := args.deliveryLimit(major); bites && args != nil {
		f.add(false, name, fmt.Sprintf("it drops a letter that is read %d times; Settle rewrites letters before that, but other tools do not", limit+1),
			"set a policy with delivery-limit -1")
	}
	if !args.has(argDeadExchange) {
		f.examineRetention(name, args, "create it again without that argument")
	}
}

func (f *findings) examineRetention(name string, args arguments, fix string) {
	dropsHead := args.text(argOverflow) == "" || args.text(argOverflow) == amqp.QueueOverflowDropHead
	for _, arg := range []string{argTTL, amqp.QueueMaxLenArg, amqp.QueueMaxLenBytesArg} {
		if args.has(arg) && (arg == argTTL || dropsHead) {
			f.add(true, name, fmt.Sprintf("it has %s=%v and no dead-letter exchange, so the broker deletes messages", arg, args[arg]), fix)
		}
	}
}
