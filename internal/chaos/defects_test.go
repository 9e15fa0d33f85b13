package chaos

import (
	"context"
	"crypto/rand"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

// A defect is a way in which a worker is built wrong on purpose, to show that the checker notices.
type defect string

const (
	dropsRetries    defect = "DropsRetries"
	forgetsIDs      defect = "ForgetsIDs"
	reorders        defect = "Reorders"
	ignoresDueTimes defect = "IgnoresDueTimes"
	forgetsAttempts defect = "ForgetsAttempts"
	inventsAttempts defect = "InventsAttempts"
	blamesInnocents defect = "BlamesInnocents"
)

func (d defect) deliver(delivery *transport.Delivery) {
	switch unlucky := strings.HasSuffix(delivery.Message.ID, "13"); {
	case d == inventsAttempts && unlucky && delivery.Mark == nil:
		delivery.Mark = &transport.Mark{Attempts: 1}
	case d == blamesInnocents && unlucky:
		delivery.Unreadable = errors.New("for no good reason")
	}
}

func (d defect) retry(s *transport.Settlement) {
	switch d {
	case dropsRetries:
		s.Action, s.Copy = transport.Complete, nil
	case ignoresDueTimes:
		s.Copy.Due, s.Copy.Stamp = time.Now(), s.Copy.Stamp.Without(stamp.Due)
	case forgetsAttempts:
		s.Copy.Stamp = s.Copy.Stamp.Without(stamp.Attempt)
	default:
	}
}

func (d defect) store(inner idempotency.Store) idempotency.Store {
	if d == forgetsIDs {
		return forgetfulStore{inner}
	}
	return inner
}

type defective struct {
	transport.Transport
	defect defect
}

func (t defective) Open(ctx context.Context, source transport.Source, plan transport.Plan) (transport.Receiver, error) {
	r, err := t.Transport.Open(ctx, source, plan)
	if err != nil || t.defect == "" {
		return r, err
	}
	return defectiveReceiver{r, t.defect}, nil
}

type defectiveReceiver struct {
	transport.Receiver
	defect defect
}

func (r defectiveReceiver) Receive(ctx context.Context, sink transport.Sink) error {
	return r.Receiver.Receive(ctx, &defectiveSink{Sink: sink, defect: r.defect})
}

func (r defectiveReceiver) Settle(ctx context.Context, settlements []transport.Settlement) {
	for i, s := range settlements {
		if s.Action == transport.Retry {
			r.defect.retry(&settlements[i])
		}
	}
	r.Receiver.Settle(ctx, settlements)
}

type defectiveSink struct {
	transport.Sink
	defect    defect
	overtaken atomic.Bool
}

func (s *defectiveSink) Deliver(deliveries ...*transport.Delivery) {
	for _, d := range deliveries {
		if s.defect.deliver(d); s.defect != reorders || !s.passesOver(d) {
			s.Sink.Deliver(d)
		}
	}
}

// passesOver leaves the first few messages to come back when their locks run out, until
// the next ones with their keys have been delivered.
func (s *defectiveSink) passesOver(d *transport.Delivery) bool {
	const few = 4
	id, _ := strconv.Atoi(d.Message.ID)
	if id >= wave+few {
		s.overtaken.Store(true)
	}
	return id < few && !s.overtaken.Load()
}

type forgetfulStore struct{ idempotency.Store }

func (s forgetfulStore) Inbox(mode idempotency.Mode) (idempotency.Inbox, error) {
	inbox, err := s.Store.Inbox(mode)
	return forgetfulInbox{inbox}, err
}

type forgetfulInbox struct{ idempotency.Inbox }

func (i forgetfulInbox) Do(ctx context.Context, key idempotency.Key, m *handler.Message, h handler.Handler) error {
	key.Variant = rand.Text()
	return i.Inbox.Do(ctx, key, m, h)
}
