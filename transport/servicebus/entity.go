package servicebus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/transport"
)

// An entity is a queue or a subscription, or the dead-letter queue of one.
type entity struct {
	name, subscription string
	dead               bool
}

func (e entity) deadLetters() entity {
	e.dead = true
	return e
}

// String gives the broker's path.
func (e entity) String() string {
	path := e.name
	if e.subscription != "" {
		path += "/Subscriptions/" + e.subscription
	}
	if e.dead {
		path += "/$DeadLetterQueue"
	}
	return path
}

// attach opens a receiver. The SDK would make links twice if its first calls were
// concurrent, so one is made here.
func (e entity) attach(ctx context.Context, client *azservicebus.Client, mode azservicebus.ReceiveMode) (link *azservicebus.Receiver, err error) {
	options := &azservicebus.ReceiverOptions{ReceiveMode: mode}
	if e.dead {
		options.SubQueue = azservicebus.SubQueueDeadLetter
	}
	if e.subscription == "" {
		link, err = client.NewReceiverForQueue(e.name, options)
	} else {
		link, err = client.NewReceiverForSubscription(e.name, e.subscription, options)
	}
	if err != nil {
		return nil, err
	}
	if err := ping(ctx, link); err != nil {
		_ = link.Close(ctx)
		return nil, err
	}
	return link, nil
}

// accept locks the session with this id, whether or not it has messages.
func (e entity) accept(ctx context.Context, client *azservicebus.Client, id string) (*azservicebus.SessionReceiver, error) {
	if e.subscription == "" {
		return client.AcceptSessionForQueue(ctx, e.name, id, nil)
	}
	return client.AcceptSessionForSubscription(ctx, e.name, e.subscription, id, nil)
}

// acceptNext waits, for as long as the broker likes, for a free session that has messages.
func (e entity) acceptNext(ctx context.Context, client *azservicebus.Client, mode azservicebus.ReceiveMode) (*azservicebus.SessionReceiver, error) {
	options := &azservicebus.SessionReceiverOptions{ReceiveMode: mode}
	if e.subscription == "" {
		return client.AcceptNextSessionForQueue(ctx, e.name, options)
	}
	return client.AcceptNextSessionForSubscription(ctx, e.name, e.subscription, options)
}

// A layout is the entities of one source.
type layout struct {
	SourceConfig
	source entity
	// retries takes copies. For a queue it is the source.
	retries entity
	marks   entity
}

func (l layout) hasRetryQueue() bool { return l.retries != l.source }

func (l layout) mode() azservicebus.ReceiveMode {
	if l.ReceiveAndDelete {
		return azservicebus.ReceiveModeReceiveAndDelete
	}
	return azservicebus.ReceiveModePeekLock
}

func (t *Transport) layoutOf(source transport.Source) (layout, error) {
	l := layout{SourceConfig: t.config.Sources[source.String()].withDefaults()}
	l.source = entity{name: cmp.Or(l.Entity, source.Name), subscription: cmp.Or(l.Subscription, source.Group)}
	prefix := transport.Source{Name: l.source.name, Group: l.source.subscription}.String()
	l.retries, l.marks = l.source, entity{name: cmp.Or(l.MarkQueue, prefix+".marks")}

	err := cmp.Or(checkName("queue or topic", l.source.name, maxEntityName), checkName("MarkQueue", l.marks.name, maxEntityName))
	switch {
	case l.source.subscription != "":
		l.retries = entity{name: cmp.Or(l.RetryQueue, prefix+".retry")}
		err = cmp.Or(err, checkName("subscription", l.source.subscription, maxSubscriptionName), checkName("RetryQueue", l.retries.name, maxEntityName))
		if strings.EqualFold(l.retries.name, l.source.name) {
			err = errors.New("RetryQueue is the topic, so every subscription would get the retries; name a queue")
		}
	case l.RetryQueue != "" || l.Create.SQLFilter != "" || l.Create.CorrelationFilter != nil:
		err = errors.New("RetryQueue and filters are for subscriptions; remove them, or give the consumer a group")
	}
	if err == nil && strings.Contains(strings.ToLower(l.source.name), "/subscriptions/") {
		err = errors.New("it is the path of a subscription; give the topic as the source, and the subscription as the group")
	}
	if err == nil && (strings.EqualFold(l.marks.name, l.source.name) || strings.EqualFold(l.marks.name, l.retries.name)) {
		err = errors.New("MarkQueue also holds messages; name a queue of its own")
	}
	if err != nil {
		return l, fmt.Errorf("servicebus: source %.80q: %w", source, err)
	}
	return l, nil
}

const (
	maxEntityName       = 260
	maxSubscriptionName = 50
)

var namePattern = regexp.MustCompile(`^[\w~-]+([./]?[\w~-]+|\.+[\w~-]+)*$`)

func checkName(kind, name string, limit int) error {
	if len(name) > limit || !namePattern.MatchString(name) {
		return fmt.Errorf("%s name %.80q is not valid; use 1 to %d letters, digits, hyphens and underscores, with dots or slashes between", kind, name, limit)
	}
	return nil
}
