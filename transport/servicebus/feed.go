package servicebus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/transport/servicebus/internal/tap"
)

var errLinkLost = errors.New("the link was lost")

// An arrival is a message of a feed.
type arrival struct {
	message  *azservicebus.ReceivedMessage
	delivery tap.Delivery
}

// A feed makes a stream of the SDK's batch receive, so that credit can be added at
// any time and a message is passed on as it arrives.
//
// Between receives the SDK releases whatever comes in, which stalls the link for a
// round trip and lets later messages overtake. So the feed stops that after each
// call, and the tap holds messages back until the feed is ready for exactly that many.
type feed struct {
	conn *connection
	link *azservicebus.Receiver // the only one on conn

	arriving chan []tap.Delivery
	wanted   chan struct{}
	revoked  chan struct{}
	done     chan struct{}
	// ready is nudged when there is something to drain.
	ready chan struct{}

	mu       sync.Mutex
	queue    []arrival
	taken    int64 // messages that ever arrived
	allowed  int64 // what taken may reach
	granted  int64 // what the broker was told
	revoking bool
}

func newFeed() *feed {
	signal := func() chan struct{} { return make(chan struct{}, 1) }
	return &feed{arriving: make(chan []tap.Delivery), wanted: signal(), revoked: signal(), ready: signal(), done: make(chan struct{})}
}

func (f *feed) hooks() tap.Hooks {
	return tap.Hooks{
		Arriving: func(deliveries []tap.Delivery) {
			select {
			case f.arriving <- deliveries:
			case <-f.done:
			}
		},
		Revoked: func() { nudge(f.revoked) },
	}
}

// attach opens the link, on a connection that has the feed's hooks. Run must follow if it succeeds.
func (f *feed) attach(ctx context.Context, conn *connection, e entity, mode azservicebus.ReceiveMode) error {
	f.conn = conn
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
		case deliveries := <-f.arriving:
			err = f.take(ctx, deliveries)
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

func (f *feed) take(ctx context.Context, deliveries []tap.Delivery) error {
	if len(deliveries) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	got, err := f.receive(ctx, len(deliveries), deliveries)
	if err == nil && got < len(deliveries) {
		return errLinkLost
	}
	return err
}

func (f *feed) grant(ended context.Context) error {
	f.mu.Lock()
	f.granted = max(f.granted, min(f.allowed, f.taken+tap.MaxCredit))
	credit := int(f.granted - f.taken)
	if f.revoking {
		credit, f.revoking, f.allowed, f.granted = tap.NoCredit, false, 0, 0
	}
	f.mu.Unlock()
	if credit <= 0 {
		return nil
	}
	switch got, err := f.receive(ended, credit, nil); {
	case errors.Is(err, context.Canceled):
		return nil
	case err == nil && got == 0:
		return errLinkLost
	default:
		return err
	}
}

// receive asks the SDK for n messages, and queues them if they are those that the tap announced.
func (f *feed) receive(ctx context.Context, n int, announced []tap.Delivery) (int, error) {
	messages, err := guarded(func() ([]*azservicebus.ReceivedMessage, error) {
		return f.link.ReceiveMessages(ctx, n, &azservicebus.ReceiveMessagesOptions{TimeAfterFirstMessage: callTimeout})
	})
	// The SDK stops releasing before it finds the count invalid.
	_, _ = f.link.ReceiveMessages(ctx, 0, nil)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.queue = slices.Grow(f.queue, len(messages))
	for i, m := range messages {
		var tag [16]byte
		if copy(tag[:], m.RawAMQPMessage.DeliveryTag); i >= len(announced) || tag != announced[i].Tag {
			return i, fmt.Errorf("%w (it handed over other messages than the broker sent)", tap.ErrUnknownSDK)
		}
		f.queue = append(f.queue, arrival{m, announced[i]})
		f.taken++
	}
	if len(messages) > 0 {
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
func (f *feed) drain() []arrival {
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
	case f.arriving <- nil:
	case <-f.done:
	}
}

// A grip is all that it takes to settle a message of a feed.
type grip struct {
	delivery tap.Delivery
	token    [16]byte
}

func (a arrival) grip() grip { return grip{a.delivery, a.message.LockToken} }

// settle gives nil for each message whose outcome the broker confirms. Those that the link
// leaves in doubt, or refuses for any cause but a lost lock, go again by lock token.
func (f *feed) settle(ctx, life context.Context, outcome tap.Outcome, grips []grip) []error {
	errs := f.settleOnLink(ctx, outcome, grips)
	if !slices.ContainsFunc(errs, inDoubt) {
		return errs
	}

	d := complete
	if outcome == tap.Released {
		d = abandon(nil)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var again errgroup.Group
	again.SetLimit(maxOverlap)
	for i, err := range errs {
		if inDoubt(err) {
			again.Go(func() error {
				if errs[i] = cmp.Or(context.Cause(f.conn.life), context.Cause(life), ctx.Err()); errs[i] == nil {
					errs[i] = disposeByToken(ctx, life, f.link, grips[i].token, d)
				}
				return nil
			})
		}
	}
	_ = again.Wait()
	return errs
}

func (f *feed) settleOnLink(ctx context.Context, outcome tap.Outcome, grips []grip) []error {
	deliveries := make([]tap.Delivery, len(grips))
	for i, g := range grips {
		deliveries[i] = g.delivery
	}
	return f.conn.socket.Load().Settle(ctx, outcome, deliveries, settleTimeout)
}
