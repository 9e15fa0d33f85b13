package servicebus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

// Publish sends messages to a queue or topic. ID is the broker's message id, Type
// its subject, and Key its session id.
func (t *Transport) Publish(ctx context.Context, destination string, messages ...handler.Outgoing) error {
	messages, err := transport.Prepare(destination, messages, false)
	if err != nil {
		return err
	}
	to := entity{name: destination}
	if renamed := t.config.Sources[destination].Entity; renamed != "" {
		to.name = renamed
	}
	if err := checkName("queue or topic", to.name, maxEntityName); err != nil {
		return fmt.Errorf("servicebus: publish: %w", err)
	}
	now := time.Now()
	composed := make([]*outgoing, len(messages))
	for i, o := range messages {
		if composed[i], err = compose(o); err != nil {
			return fmt.Errorf("servicebus: publish: message %d: %w", i, err)
		}
		t.schedule(composed[i], now.Add(o.Delay))
	}
	return t.send(ctx, to, composed...)
}

func attachSender(ctx context.Context, client *azservicebus.Client, e entity) (*azservicebus.Sender, error) {
	sender, err := client.NewSender(e.name, nil)
	if err != nil {
		return nil, err
	}
	// This attaches the link, and so also shows whether we may send.
	if _, err := sender.NewMessageBatch(ctx, nil); err != nil {
		_ = sender.Close(ctx)
		return nil, err
	}
	return sender, nil
}

func (t *Transport) maySend(ctx context.Context, to entity) error {
	return t.senders.use(ctx, to, func(context.Context, *azservicebus.Sender) error { return nil })
}

// send returns once the broker has stored the messages, each key's in order.
func (t *Transport) send(ctx context.Context, to entity, messages ...*outgoing) error {
	for len(messages) > 0 {
		n, err := t.sendFirst(ctx, to, messages)
		if notAllowed(err) && n > 1 {
			// A partitioned entity takes a batch only if all of it has one key.
			err = t.sendSingly(ctx, to, messages[:n])
		}
		switch {
		case tooLarge(err):
			if n == 1 {
				err = fmt.Errorf("message %.140q: %w", idOf(messages[0]), err)
			}
			return fmt.Errorf("%w; the limit is 256 KB below the Premium tier, of which 64 KB may be headers", err)
		case notAllowed(err) && messages[0].Properties.GroupID == nil:
			return fmt.Errorf("%w; if the entity has sessions, give each message a Key", err)
		case err != nil:
			return err
		}
		messages = messages[n:]
	}
	return nil
}

// idOf returns the id that a handler would see.
func idOf(m *outgoing) string {
	first, _ := m.ApplicationProperties[stamp.ID].(string)
	own, _ := m.Properties.MessageID.(string)
	return cmp.Or(first, own)
}

// sendFirst sends as many as fit in one transfer, and says how many that is.
func (t *Transport) sendFirst(ctx context.Context, to entity, messages []*outgoing) (n int, err error) {
	// The broker takes no more in one batch.
	const maxBatch = 4500
	err = t.senders.use(ctx, to, func(ctx context.Context, sender *azservicebus.Sender) error {
		if len(messages) > 1 {
			batch, err := sender.NewMessageBatch(ctx, nil)
			for i := 0; err == nil && i < min(len(messages), maxBatch); i++ {
				err = batch.AddAMQPAnnotatedMessage(messages[i], nil)
			}
			if err != nil && !errors.Is(err, azservicebus.ErrMessageTooLarge) {
				return err
			}
			if n = int(batch.NumMessages()); n > 1 {
				return sender.SendMessageBatch(ctx, batch, nil)
			}
		}
		// Alone, a message may be larger than any batch.
		n = 1
		return sender.SendAMQPAnnotatedMessage(ctx, messages[0], nil)
	})
	return n, err
}

func (t *Transport) sendSingly(ctx context.Context, to entity, messages []*outgoing) error {
	var group errgroup.Group
	group.SetLimit(maxOverlap)
	for _, chain := range chains(len(messages), func(i int) string { return value(messages[i].Properties.GroupID) }) {
		group.Go(func() (err error) {
			for i := 0; err == nil && i < len(chain); i++ {
				_, err = t.sendFirst(ctx, to, messages[chain[i]:][:1])
			}
			return err
		})
	}
	return group.Wait()
}

// maxOverlap bounds the calls of a bulk operation that wait for the broker at once.
const maxOverlap = 256

// chains groups the indexes below n by key, in order. Each index without a key is a chain of its own.
func chains(n int, key func(int) string) [][]int {
	all, indexes, byKey := make([][]int, 0, n), make([]int, n), map[string]int{}
	for i := range n {
		k := key(i)
		if at, ok := byKey[k]; ok {
			all[at] = append(all[at], i)
			continue
		}
		if k != "" {
			byKey[k] = len(all)
		}
		indexes[i] = i
		all = append(all, indexes[i:i+1:i+1])
	}
	return all
}
