package main

import (
	"context"
	"errors"
	"maps"
	"strings"
	"sync"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/transport/servicebus/servicebustest"
)

// A serviceBusBroker starts a test server for each trial, in this process.
type serviceBusBroker struct {
	config servicebustest.Config
	server *servicebustest.Server
}

func newServiceBusBroker(s shape) (broker, error) {
	b := &serviceBusBroker{config: servicebustest.Config{Latency: s.RoundTrip, MaxMessageSize: max(2*s.Bytes, 256<<10)}}
	return b, b.start()
}

func (b *serviceBusBroker) start() (err error) {
	b.server, err = servicebustest.Start(b.config)
	return err
}

func (b *serviceBusBroker) url() string { return b.server.ConnectionString() }

func (b *serviceBusBroker) close() { b.server.Close() }

func (b *serviceBusBroker) create(_ context.Context, queues []string, s shape) (err error) {
	for _, name := range queues {
		err = errors.Join(err, b.server.CreateQueue(servicebustest.Queue{Name: name, Sessions: s.Keys > 0}))
	}
	return err
}

func (b *serviceBusBroker) clean(context.Context, trial) error {
	b.close()
	return b.start()
}

type serviceBusProducer struct {
	client *azservicebus.Client

	mu      sync.Mutex
	senders map[string]*azservicebus.Sender
}

func newServiceBusProducer(url string) (producer, error) {
	client, err := azservicebus.NewClientFromConnectionString(url, nil)
	return &serviceBusProducer{client: client, senders: map[string]*azservicebus.Sender{}}, err
}

func (p *serviceBusProducer) close() { _ = p.client.Close(context.Background()) }

func (p *serviceBusProducer) sender(queue string) (_ *azservicebus.Sender, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.senders[queue] == nil {
		p.senders[queue], err = p.client.NewSender(queue, nil)
	}
	return p.senders[queue], err
}

func (p *serviceBusProducer) send(ctx context.Context, queue string, messages []message) error {
	sender, err := p.sender(queue)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for len(messages) > 0 && err == nil {
		var batch *azservicebus.MessageBatch
		if batch, err = sender.NewMessageBatch(ctx, nil); err != nil {
			break
		}
		for ; len(messages) > 0; messages = messages[1:] {
			m := messages[0]
			message := &azservicebus.Message{MessageID: &m.id, Body: m.body, ApplicationProperties: map[string]any{"tenant": "acme"}}
			for _, h := range m.headers {
				message.ApplicationProperties[h[0]] = h[1]
			}
			if m.key != "" {
				message.SessionID = &m.key
			}
			if err = batch.AddMessage(message, nil); err != nil {
				break
			}
		}
		if errors.Is(err, azservicebus.ErrMessageTooLarge) && batch.NumMessages() > 0 {
			err = nil
		}
		group.Go(func() error { return sender.SendMessageBatch(ctx, batch, nil) })
	}
	return errors.Join(err, group.Wait())
}

// rawServiceBus receives a batch, handles and completes its messages concurrently, and starts again.
func rawServiceBus(ctx context.Context, t trial, m *meter) error {
	client, err := azservicebus.NewClientFromConnectionString(t.URL, nil)
	if err != nil {
		return err
	}
	defer client.Close(context.WithoutCancel(ctx))
	receiver, err := client.NewReceiverForQueue(t.Sources[0], nil)
	for err == nil {
		var batch []*azservicebus.ReceivedMessage
		batch, err = receiver.ReceiveMessages(ctx, t.InFlight, nil)
		var group errgroup.Group
		for _, message := range batch {
			group.Go(func() error { return errors.Join(m.handle(message.Body), receiver.CompleteMessage(ctx, message, nil)) })
		}
		err = errors.Join(err, group.Wait())
	}
	return err
}

// moveServiceBus has several receivers, so that their round trips overlap.
func moveServiceBus(ctx context.Context, t trial, m *meter) error {
	const receivers, page = 8, 300
	p, err := newServiceBusProducer(t.URL)
	if err != nil {
		return err
	}
	defer p.close()
	client := p.(*serviceBusProducer).client
	sender, err := p.(*serviceBusProducer).sender(t.Sources[0])
	if err == nil {
		_, err = sender.NewMessageBatch(ctx, nil) // attaches the link before it is shared
	}
	if err != nil {
		return err
	}
	return repeat(ctx, receivers, func(ctx context.Context) error {
		receiver, err := client.NewReceiverForQueue(t.Sources[0], &azservicebus.ReceiverOptions{SubQueue: azservicebus.SubQueueDeadLetter})
		for err == nil {
			var letters []*azservicebus.ReceivedMessage
			if letters, err = receiver.ReceiveMessages(ctx, page, nil); len(letters) > 0 {
				err = m.countUnless(moveLetters(ctx, receiver, sender, letters), len(letters))
			}
		}
		return err
	})
}

func moveLetters(ctx context.Context, from *azservicebus.Receiver, to *azservicebus.Sender, letters []*azservicebus.ReceivedMessage) error {
	batch, err := to.NewMessageBatch(ctx, nil)
	for i := 0; err == nil && i < len(letters); i++ {
		message := letters[i].Message()
		maps.DeleteFunc(message.ApplicationProperties, func(key string, _ any) bool { return tellsOfFailure(key) || strings.HasPrefix(key, "DeadLetter") })
		err = batch.AddMessage(message, nil)
	}
	if err == nil {
		err = to.SendMessageBatch(ctx, batch, nil)
	}
	if err != nil {
		return err
	}
	var group errgroup.Group
	for _, letter := range letters {
		group.Go(func() error { return from.CompleteMessage(ctx, letter, nil) })
	}
	return group.Wait()
}
