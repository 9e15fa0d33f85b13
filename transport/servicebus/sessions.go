package servicebus

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus/internal/tap"
)

// acceptors bounds the connections of a session inlet with the given slots. The SDK takes
// ten round trips to authorise each session, one session at a time on a connection.
func acceptors(slots int) int { return min(slots, max(slots/8, 8), 32) }

// A sessionInlet accepts sessions while it has slots for them.
type sessionInlet struct {
	r      *receiver
	entity entity
	first  *connection
	// probeLink is on the dead-letter queue, which takes a plain receiver.
	probeLink *azservicebus.Receiver

	slots  chan struct{}
	active atomic.Int32 // slots that sessions have, as against acceptors
	// doubts is how many more sessions start with a message that is taken to be redelivered.
	// The broker counts no delivery if a session ends with its link, so a crash may leave no
	// trace. The session to blame is then free at once, and among the first after a restart.
	doubts atomic.Int64
	// delivering counts the goroutines that may still deliver.
	delivering sync.WaitGroup
}

func newSessionInlet(r *receiver, e entity, conn *connection) *sessionInlet {
	slots := cmp.Or(r.MaxSessions, 2*r.plan.Concurrency)
	in := &sessionInlet{r: r, entity: e, first: conn, slots: make(chan struct{}, slots)}
	in.doubts.Store(int64(slots + acceptors(slots)))
	return in
}

func (in *sessionInlet) run(intake context.Context, sink transport.Sink) {
	in.delivering.Go(func() { in.accept(intake, sink, in.first, acceptors(cap(in.slots))-1) })
	in.delivering.Wait()
}

// accept starts half of its spare acceptors with each session that it gets, so a consumer that has had none has one connection.
func (in *sessionInlet) accept(intake context.Context, sink transport.Sink, conn *connection, spare int) {
	for {
		select {
		case in.slots <- struct{}{}:
		case <-intake.Done():
			return
		}
		if _, err := sink.Room(intake); err != nil {
			return
		}
		asked := time.Now()
		link, err := in.next(intake, conn)
		if err != nil {
			<-in.slots
			if intake.Err() != nil {
				return
			}
			if !hasCode(err, azservicebus.CodeTimeout) && !throttled(err) && !sessionTaken(err) {
				in.r.end(explain(conn.blame(err), rightListen, in.entity))
				return
			}
			timing.Sleep(intake, time.Second-time.Since(asked))
			continue
		}

		in.active.Add(1)
		s := newSession(in, conn, link, asked)
		in.delivering.Add(1)
		in.r.sessions.Go(func() { s.serve(intake, sink) })
		if spare > 0 {
			others := (spare - 1) / 2
			if next, err := in.r.t.connect(tap.Hooks{}); err == nil {
				in.r.adopt(next, in.entity)
				spare -= others + 1
				in.delivering.Go(func() { in.accept(intake, sink, next, others) })
			}
		}
	}
}

// next does not cancel its accept when intake ends. One that is left half done can make
// the SDK reset the connection, under the handlers that are still draining.
func (in *sessionInlet) next(intake context.Context, conn *connection) (*azservicebus.SessionReceiver, error) {
	var link *azservicebus.SessionReceiver
	accepted := make(chan error)
	in.r.tasks.Go(func() {
		var err error
		link, err = in.entity.acceptNext(in.r.life, conn.client, in.r.mode())
		select {
		case accepted <- err:
		case <-intake.Done():
			if err == nil {
				_ = link.Close(in.r.life)
			}
		}
	})
	select {
	case err := <-accepted:
		return link, err
	case <-intake.Done():
		return nil, intake.Err()
	}
}

// crowded reports whether other sessions may be waiting for a slot.
func (in *sessionInlet) crowded() bool { return int(in.active.Load()) >= cap(in.slots) }

func (in *sessionInlet) probe(ctx context.Context) error {
	return explain(ping(ctx, in.probeLink), rightListen, in.entity)
}
