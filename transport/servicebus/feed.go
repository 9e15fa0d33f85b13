package servicebus

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/transport/servicebus/internal/tap"
)

// maxCredit stays clear of [tap.NoCredit].
const maxCredit = 4096

var errLinkLost = errors.New("the link was lost")

// A feed makes a stream of the SDK's batch receive, so that credit can be added at
// any time and a message is passed on as it arrives.
//
// Between receives the SDK releases whatever comes in, which stalls the link for a
// round trip and lets later messages overtake. So the feed stops that after each
// call, and the tap holds messages back until the feed is ready for exactly that many.
type feed struct {
	link *azservicebus.Receiver // the only one on its connection

	arriving chan int
	wanted   chan struct{}
	revoked  chan struct{}
	done     chan struct{}
	// ready is nudged when there is something to drain.
	ready chan struct{}

	mu       sync.Mutex
	queue    []*azservicebus.ReceivedMessage
	taken    int64 // messages that ever arrived
	allowed  int64 // what taken may reach
	granted  int64 // what the broker was told
	revoking bool
}

func newFeed() *feed {
	signal := func() chan struct{} { return make(chan struct{}, 1) }
	return &feed{arriving: make(chan int), wanted: signal(), revoked: signal(), ready: signal(), done: make(chan struct{})}
}

func (f *feed) hooks() tap.Hooks {
	return tap.Hooks{
		Arriving: func(n int) {
			select {
			case f.arriving <- n:
			case <-f.done:
			}
		},
		Revoked: func() { nudge(f.revoked) },
	}
}

// attach opens the link, on a connection that has the feed's hooks. Run must follow if it succeeds.
func (f *feed) attach(ctx context.Context, conn *connection, e entity, mode azservicebus.ReceiveMode) error {
	defer conn.within(ctx)()
	err := persist(ctx, throttled, func() (err error) {
		f.link, err = e.attach(ctx, conn.client, mode)
		return err
	})
	if err != nil {
		close(f.done)
	}
	return conn.blame(err)
}

func (f *feed) run(ctx context.Context) error {
	defer close(f.done)
	// A receive with a context that has ended gives credit and does not wait.
	ended, cancel := context.WithCancel(ctx)
	cancel()
	// Nothing else would notice a link that the broker ends without an error.
	check := time.NewTicker(2 * time.Second)
	defer check.Stop()

	var err error
	for err == nil {
		select {
		case n := <-f.arriving:
			err = f.take(ctx, n)
		case <-f.wanted:
			err = f.grant(ended)
		case <-check.C:
			err = f.grant(ended)
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

func (f *feed) take(ctx context.Context, n int) error {
	if n == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	got, err := f.receive(ctx, n)
	if err == nil && got < n {
		return errLinkLost
	}
	return err
}

func (f *feed) grant(ended context.Context) error {
	f.mu.Lock()
	f.granted = max(f.granted, min(f.allowed, f.taken+maxCredit))
	credit := int(f.granted - f.taken)
	if f.revoking {
		credit, f.revoking, f.allowed, f.granted = tap.NoCredit, false, 0, 0
	}
	f.mu.Unlock()
	if credit <= 0 {
		return nil
	}
	switch got, err := f.receive(ended, credit); {
	case errors.Is(err, context.Canceled):
		return nil
	case err == nil && got == 0:
		return errLinkLost
	default:
		return err
	}
}

func (f *feed) receive(ctx context.Context, n int) (int, error) {
	messages, err := guarded(func() ([]*azservicebus.ReceivedMessage, error) {
		return f.link.ReceiveMessages(ctx, n, &azservicebus.ReceiveMessagesOptions{TimeAfterFirstMessage: callTimeout})
	})
	// The SDK stops releasing before it finds the count invalid.
	_, _ = f.link.ReceiveMessages(ctx, 0, nil)
	if len(messages) > 0 {
		f.mu.Lock()
		f.queue = append(f.queue, messages...)
		f.taken += int64(len(messages))
		f.mu.Unlock()
		nudge(f.ready)
	}
	return len(messages), err
}

// want asks for up to n messages beyond those drained. Credit is never taken back.
func (f *feed) want(n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	// Each grant is a frame, so one that adds little to what is out can wait.
	total := f.taken - int64(len(f.queue)) + int64(n)
	if total-f.allowed > max(f.allowed-f.taken, 0)/8 {
		f.allowed = total
		nudge(f.wanted)
	}
}

// drain returns what has arrived, in order.
func (f *feed) drain() []*azservicebus.ReceivedMessage {
	f.mu.Lock()
	defer f.mu.Unlock()
	messages := f.queue
	f.queue = nil
	return messages
}

// revoke takes back all credit for good, and returns once all that the broker sent can be drained.
func (f *feed) revoke(ctx context.Context) {
	f.mu.Lock()
	out := max(f.allowed, f.granted) > f.taken
	f.revoking = out
	f.mu.Unlock()
	if !out {
		return
	}
	nudge(f.wanted)
	select {
	case <-f.revoked:
	case <-f.done:
		return
	case <-ctx.Done():
		return
	}
	f.catchUp(ctx)
}

// catchUp returns once what the broker sent before the call can be drained.
func (f *feed) catchUp(ctx context.Context) {
	_ = ping(ctx, f.link)
	// The answer came after the last messages, but the feed may still be taking them.
	select {
	case f.arriving <- 0:
	case <-f.done:
	}
}
