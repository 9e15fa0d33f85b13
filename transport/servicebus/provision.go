package servicebus

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"

	"github.com/settle/settle/transport"
)

// Entities lists the source, a subscription's topic and retry queue, and the mark queue.
func (t *Transport) Entities(source transport.Source, plan transport.Plan) ([]transport.Entity, error) {
	l, err := t.layoutOf(source)
	if err != nil {
		return nil, err
	}
	listen, both := []string{string(rightListen)}, []string{string(rightListen), string(rightSend)}
	own := transport.Entity{Kind: "queue", Name: l.source.String(), Purpose: "messages and dead letters", Rights: listen, Settings: l.Create.receiving()}
	var entities []transport.Entity
	if l.hasRetryQueue() {
		own.Kind = "subscription"
		entities = []transport.Entity{
			{Kind: "topic", Name: l.source.name, Purpose: "where messages are published", Settings: l.Create.sending()},
			own,
			{Kind: "queue", Name: l.retries.name, Purpose: "retries and redrives; without it, retries wait in place", Rights: both, Settings: l.retryQueue(l.Create.Sessions).receiving()},
		}
	} else {
		if plan.BrokerRetry && !l.ReceiveAndDelete {
			own.Purpose, own.Rights = "messages, retries and dead letters; without Send, retries wait in place", both
		}
		own.Settings = append(own.Settings, l.Create.sending()...)
		entities = []transport.Entity{own}
	}
	if !l.ReceiveAndDelete && !l.Create.Sessions {
		entities = append(entities, transport.Entity{Kind: "queue", Name: l.marks.name, Purpose: "marks, to find a message that kills the process; not used with sessions", Rights: both, Settings: markQueue().receiving()})
	}
	return entities, nil
}

// receiving lists the settings of a queue or subscription.
func (c EntityConfig) receiving() (list []string) {
	list = appendSetting(list, "LockDuration", c.LockDuration)
	list = appendSetting(list, "MaxDeliveryCount", c.MaxDeliveryCount)
	list = appendSetting(list, "DefaultMessageTimeToLive", c.TTL)
	list = appendSetting(list, "DeadLetteringOnMessageExpiration", !c.DropExpired)
	list = appendSetting(list, "RequiresSession", c.Sessions)
	list = appendSetting(list, "SqlFilter", c.SQLFilter)
	if c.CorrelationFilter != nil {
		list = append(list, fmt.Sprintf("CorrelationFilter=%+v", *c.CorrelationFilter))
	}
	return list
}

// sending lists the settings of a queue or topic.
func (c EntityConfig) sending() (list []string) {
	list = appendSetting(list, "DuplicateDetectionHistoryTimeWindow", c.DuplicateWindow)
	list = appendSetting(list, "EnablePartitioning", c.Partitioned)
	return appendSetting(list, "MaxSizeInMegabytes", c.MaxSizeMB)
}

func appendSetting[T comparable](list []string, name string, v T) []string {
	if optional(v) == nil {
		return list
	}
	return append(list, fmt.Sprintf("%s=%v", name, v))
}

// retryQueue has sessions if the source has, so that a handler always has its session's lock and state.
func (l layout) retryQueue(sessions bool) EntityConfig {
	return EntityConfig{LockDuration: l.Create.LockDuration, MaxDeliveryCount: math.MaxInt32, Sessions: sessions}
}

func markQueue() EntityConfig {
	return EntityConfig{MaxDeliveryCount: math.MaxInt32, TTL: markRetention, DropExpired: true}
}

// Provision creates what [Transport.Entities] lists and is missing. It needs Manage rights.
func (t *Transport) Provision(ctx context.Context, source transport.Source, _ transport.Plan) error {
	l, err := t.layoutOf(source)
	if err != nil {
		return err
	}
	found, err := t.describe(ctx, l.source)
	if err == nil && found == nil {
		found, err = t.createSource(ctx, l)
	}
	if err != nil {
		return err
	}
	return t.createSides(ctx, l, found)
}

func (t *Transport) createSource(ctx context.Context, l layout) (*settings, error) {
	var err error
	if l.source.subscription == "" {
		err = t.createQueue(ctx, l.source, l.Create)
	} else if err = t.createTopic(ctx, l.source.name, l.Create); err == nil {
		err = t.createSubscription(ctx, l.source, l.Create)
	}
	if err != nil {
		return nil, err
	}
	found, err := t.describe(ctx, l.source)
	if err == nil && found == nil {
		err = fmt.Errorf("servicebus: %s: %w after it was created; an entity of another kind may have its name", l.source, transport.ErrNotFound)
	}
	return found, err
}

func (t *Transport) createSides(ctx context.Context, l layout, source *settings) error {
	ensure := func(e entity, c EntityConfig) error {
		if found, err := t.describe(ctx, e); err != nil || found != nil {
			return err
		}
		return t.createQueue(ctx, e, c)
	}
	var retries, marks error
	if l.hasRetryQueue() {
		c := l.retryQueue(value(source.RequiresSession))
		if lock, ok := parseDuration(source.LockDuration); ok {
			c.LockDuration = lock
		}
		retries = ensure(l.retries, c)
	}
	if !l.ReceiveAndDelete && !value(source.RequiresSession) {
		marks = ensure(l.marks, markQueue())
	}
	return errors.Join(retries, marks)
}

// created takes a conflict for success, since workers start side by side.
func created(err error, e entity) error {
	if hasStatus(err, http.StatusConflict) {
		return nil
	}
	return explain(err, rightManage, e)
}

func (t *Transport) createQueue(ctx context.Context, e entity, c EntityConfig) error {
	_, err := t.admin(ctx).CreateQueue(ctx, e.name, &admin.CreateQueueOptions{Properties: &admin.QueueProperties{
		LockDuration:                        formatDuration(c.LockDuration),
		MaxDeliveryCount:                    optional(int32(c.MaxDeliveryCount)),
		DefaultMessageTimeToLive:            formatDuration(c.TTL),
		DeadLetteringOnMessageExpiration:    new(!c.DropExpired),
		RequiresSession:                     optional(c.Sessions),
		RequiresDuplicateDetection:          optional(c.DuplicateWindow > 0),
		DuplicateDetectionHistoryTimeWindow: formatDuration(c.DuplicateWindow),
		EnablePartitioning:                  optional(c.Partitioned),
		MaxSizeInMegabytes:                  optional(int32(c.MaxSizeMB)),
	}})
	return created(err, e)
}

func (t *Transport) createTopic(ctx context.Context, name string, c EntityConfig) error {
	_, err := t.admin(ctx).CreateTopic(ctx, name, &admin.CreateTopicOptions{Properties: &admin.TopicProperties{
		RequiresDuplicateDetection:          optional(c.DuplicateWindow > 0),
		DuplicateDetectionHistoryTimeWindow: formatDuration(c.DuplicateWindow),
		EnablePartitioning:                  optional(c.Partitioned),
		MaxSizeInMegabytes:                  optional(int32(c.MaxSizeMB)),
	}})
	return created(err, entity{name: name})
}

// createSubscription sets the filter in the same call, so that no other message gets in first.
func (t *Transport) createSubscription(ctx context.Context, e entity, c EntityConfig) error {
	properties := &admin.SubscriptionProperties{
		LockDuration:                     formatDuration(c.LockDuration),
		MaxDeliveryCount:                 optional(int32(c.MaxDeliveryCount)),
		DefaultMessageTimeToLive:         formatDuration(c.TTL),
		DeadLetteringOnMessageExpiration: new(!c.DropExpired),
		RequiresSession:                  optional(c.Sessions),
	}
	if c.SQLFilter != "" {
		properties.DefaultRule = &admin.RuleProperties{Filter: &admin.SQLFilter{Expression: c.SQLFilter}}
	}
	if f := c.CorrelationFilter; f != nil {
		headers := map[string]any{}
		for key, v := range f.Headers {
			headers[key] = v
		}
		properties.DefaultRule = &admin.RuleProperties{Filter: &admin.CorrelationFilter{
			Subject: optional(f.Type), SessionID: optional(f.Key), CorrelationID: optional(f.CorrelationID), ContentType: optional(f.ContentType), ApplicationProperties: headers,
		}}
	}
	_, err := t.admin(ctx).CreateSubscription(ctx, e.name, e.subscription, &admin.CreateSubscriptionOptions{Properties: properties})
	return created(err, e)
}
