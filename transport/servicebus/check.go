package servicebus

import (
	"context"
	"errors"
	"fmt"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"

	"github.com/settle/settle/transport"
)

// crashDeliveries is how many deliveries it can take to quarantine a message that kills the process.
const crashDeliveries = 8

// Check tries the rights that a worker would use, and with Manage rights, examines the settings.
func (t *Transport) Check(ctx context.Context, source transport.Source, plan transport.Plan) ([]transport.Finding, error) {
	l, err := t.layoutOf(source)
	if err != nil {
		return nil, err
	}
	c := checker{}
	found, adminErr := t.describeSoon(ctx, l.source)
	willCreate := adminErr == nil && t.config.Provision != transport.ProvisionNone
	missing := func(err error) bool { return errors.Is(err, transport.ErrNotFound) }

	switch err := t.mayListen(ctx, l.source); {
	case missing(err) && willCreate && t.config.Provision == transport.ProvisionAll:
		c.add(false, l.source, "it does not exist", "none, if the worker has Manage rights: it creates it")
		return c.findings, nil
	case c.refused(err, true, l.source, rightListen, "the consumer would not start"):
		return c.findings, c.err
	case adminErr != nil:
		c.add(false, l.source, "its delivery limit and TTL cannot be read", "check again with Manage rights, and with the admin port reachable")
	case found != nil:
		c.findings = append(c.findings, found.findings(l.source, plan)...)
	}

	side := func(e entity, required bool, consequence string) {
		err := t.mayListen(ctx, e)
		if missing(err) && willCreate || c.refused(err, required, e, rightListen, consequence) {
			return
		}
		c.refused(t.maySend(ctx, e), false, e, rightSend, consequence)
	}
	const inPlace = "retries would wait in place, and dead letters could not be redriven"
	if l.hasRetryQueue() {
		side(l.retries, l.RetryQueue != "", inPlace)
		if found, _ := t.describeSoon(ctx, l.retries); found != nil {
			c.findings = append(c.findings, found.findings(l.retries, plan)...)
		}
	} else if plan.BrokerRetry && !l.ReceiveAndDelete {
		c.refused(t.maySend(ctx, l.source), false, l.source, rightSend, inPlace)
	}
	if l.ReceiveAndDelete {
		c.add(true, l.source, "with receive-and-delete, a crash or a failed handler loses messages", "turn it off unless that is wanted")
	} else if _, err := t.peek(ctx, l.source, farAhead, 1); !notAllowed(err) { // sessions keep their own marks
		side(l.marks, l.MarkQueue != "", "only MaxDeliveryCount would stop a message that kills the process")
	}
	return c.findings, c.err
}

// mayListen takes an entity's asking for a session as a yes.
func (t *Transport) mayListen(ctx context.Context, e entity) error {
	if _, err := t.peek(ctx, e, farAhead, 1); !notAllowed(err) {
		return err
	}
	_, err := t.peek(ctx, e.deadLetters(), farAhead, 1)
	return err
}

type checker struct {
	findings []transport.Finding
	err      error
}

func (c *checker) add(severe bool, e entity, problem, fix string) {
	c.findings = append(c.findings, transport.Finding{Severe: severe, Entity: e.String(), Problem: problem, Fix: fix})
}

// refused records err, and reports whether there was one.
func (c *checker) refused(err error, severe bool, e entity, needs right, consequence string) bool {
	switch {
	case errors.Is(err, transport.ErrNotFound):
		c.add(severe, e, "it does not exist, so "+consequence, "check the name, or run `settle provision`")
	case errors.Is(err, transport.ErrUnauthorized):
		c.add(severe, e, fmt.Sprintf("the %s right is missing, so %s", needs, consequence), "grant "+string(needs))
	default:
		c.err = errors.Join(c.err, err)
	}
	return err != nil
}

func (s *settings) findings(e entity, plan transport.Plan) []transport.Finding {
	var c checker
	if status := value(s.Status); status == admin.EntityStatusDisabled || status == admin.EntityStatusReceiveDisabled {
		c.add(true, e, "its status is "+string(status), "make it Active")
	}
	if to := value(s.ForwardTo); to != "" {
		c.add(true, e, "it forwards its messages to "+to, "consume that queue instead")
	}
	if to := value(s.ForwardDeadLetteredMessagesTo); to != "" {
		c.add(false, e, "it forwards its dead letters to "+to+", where `settle dlq` does not look", "stop forwarding them")
	}
	if limit := value(s.MaxDeliveryCount); limit > 0 && limit < crashDeliveries {
		c.add(false, e, fmt.Sprintf("MaxDeliveryCount is %d, so crashes and lost locks can dead-letter messages that are not to blame", limit), "raise it to 100 or more")
	}
	if ttl, ok := parseDuration(s.DefaultMessageTimeToLive); ok {
		switch kept := value(s.DeadLetteringOnMessageExpiration); {
		case !kept:
			c.add(ttl <= plan.RetrySpan, e, fmt.Sprintf("a message that waits for %v is deleted", ttl), "turn on dead-lettering on message expiration")
		case ttl <= plan.RetrySpan:
			c.add(false, e, fmt.Sprintf("messages expire after %v, before their retries end at %v", ttl, plan.RetrySpan), "raise DefaultMessageTimeToLive")
		}
	}
	if idle, ok := parseDuration(s.AutoDeleteOnIdle); ok {
		c.add(true, e, fmt.Sprintf("it is deleted, with its dead letters, once idle for %v", idle), "turn off AutoDeleteOnIdle")
	}
	return c.findings
}
