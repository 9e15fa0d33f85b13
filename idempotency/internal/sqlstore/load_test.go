package sqlstore_test

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/sqldb"
	"github.com/settle/settle/internal/testenv"
)

// A load delivers new messages as a worker would, and expects no failures but outages.
type load struct {
	*site
	started, outages atomic.Int64
	stopped          atomic.Bool
	workers          sync.WaitGroup
}

func startLoad(s *site, mode idempotency.Mode, write func(context.Context) error) *load {
	l, inbox := &load{site: s}, s.inbox(mode, sqldb.Config{MaxConns: 4})
	slowly := func(ctx context.Context) error {
		time.Sleep(2 * time.Millisecond)
		return write(ctx)
	}
	for range 8 {
		l.workers.Go(func() {
			for !l.stopped.Load() {
				l.deliver(inbox, strconv.FormatInt(l.started.Add(1), 10), slowly)
			}
		})
	}
	s.t.Cleanup(l.stop)
	return l
}

func (l *load) deliver(inbox idempotency.Inbox, id string, fn func(context.Context) error) {
	for l.t.Context().Err() == nil {
		switch err := do(l.t.Context(), inbox, id, fn); {
		case err == nil || errors.Is(err, idempotency.ErrDuplicate):
			return
		case handler.OutcomeOf(err).Kind == handler.KindUnavailable:
			l.outages.Add(1)
		case !errors.Is(err, idempotency.ErrBusy):
			l.t.Errorf("%s: a message was blamed for %v", l.backend, err)
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func (l *load) awaitProgress() {
	goal := l.started.Load() + 40
	testenv.Eventually(l.t, "messages to be handled", func() bool { return l.started.Load() > goal })
}

func (l *load) stop() {
	l.stopped.Store(true)
	l.workers.Wait()
}

func (l *load) finish() {
	l.stop()
	if l.outages.Load() == 0 {
		l.t.Errorf("%s saw no outage", l.backend)
	}
	testenv.Eventually(l.t, "a fresh connection", func() bool { return l.admin.PingContext(l.t.Context()) == nil })
	l.wantRows(int(l.started.Load()), int(l.started.Load()))
}
