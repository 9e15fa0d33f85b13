package postgres

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/internal/inbox"
	"github.com/settle/settle/idempotency/internal/sqlstore"
)

const (
	// With two lanes, one group's records go in while the other's statements run.
	lanes    = 2
	maxGroup = 512
	// A group waits for a lock far less than PostgreSQL's deadlock_timeout, so in a
	// deadlock it is the group that gives way, and soon.
	giveWay = ", set_config('lock_timeout', '50', true)"
	// Once a group has had to, the workers that share the table take turns for a while.
	awaitTurn   = ", set_config('lock_timeout', '500', true), pg_advisory_xact_lock(hashtext('settle'), hashtext('%s'))"
	turnsPeriod = time.Minute
	// maxRounds bounds how often a group's statements are sent.
	maxRounds = 4
)

// groups is the runner of queued mode. It runs one group's statements at a time,
// since two that touched the same rows would nearly always deadlock.
//
// No message is failed on the evidence of a group. One that is suspected leaves it
// and tries again in a transaction of its own.
type groups struct {
	core    *sqlstore.Store
	waiting *inbox.Coalescer[*member]

	awaitTurn string

	writing    sync.Mutex
	turnsUntil time.Time
}

type member struct {
	record inbox.Record
	queued []sqlstore.Statement
	result chan error
}

var errAlone = errors.New("the message has to be committed alone")

func newGroups(core *sqlstore.Store, table string) *groups {
	g := &groups{core: core, awaitTurn: fmt.Sprintf(awaitTurn, table)}
	g.waiting = inbox.NewCoalescer(lanes, maxGroup, g.flush)
	return g
}

func (*groups) Transactional() bool { return true }

func (g *groups) Run(ctx context.Context, records []inbox.Record, results []error, work inbox.Work) error {
	if len(records) > 1 {
		// A batch's statements belong to no one message, so duplicates come out first.
		return g.core.Run(ctx, records, results, func(ctx context.Context) (err error) {
			scopeFrom(ctx).queued, err = collect(ctx, work)
			return err
		})
	}
	queued, err := collect(ctx, work)
	if err != nil || results[0] != nil {
		return g.core.UnlessDone(ctx, records[0], results, err)
	}
	m := &member{records[0], queued, make(chan error, 1)}
	if err := g.waiting.Add(m); err != nil {
		return inbox.Outage(err)
	}
	switch err := <-m.result; {
	case errors.Is(err, errAlone):
		return g.core.Run(context.WithoutCancel(ctx), records, results, func(ctx context.Context) error {
			scopeFrom(ctx).queued = queued
			return nil
		})
	case errors.Is(err, idempotency.ErrDuplicate), errors.Is(err, idempotency.ErrConflict):
		results[0] = err
		return nil
	default:
		return err
	}
}

// collect returns the statements that work queues.
func collect(ctx context.Context, work inbox.Work) ([]sqlstore.Statement, error) {
	s := new(scope)
	err := work(s.context(ctx))
	queued, refused := s.close()
	if err != nil {
		return nil, err
	}
	return queued, refused
}

func (g *groups) flush(ctx context.Context, group []*member) {
	for round := 0; round < maxRounds && len(group) > 0; round++ {
		group = g.commit(ctx, group)
	}
	answer(group, errAlone)
}

// commit answers the members that it can, and returns those to try again.
func (g *groups) commit(ctx context.Context, group []*member) []*member {
	records, results := make([]inbox.Record, len(group)), make([]error, len(group))
	for i, m := range group {
		records[i] = m.record
	}
	tx, err := g.core.BeginGroup(ctx, records, results)
	if err != nil {
		answer(group, err)
		return nil
	}
	fresh := make([]*member, 0, len(group))
	queued := make([]sqlstore.Statement, 0, len(group))
	for i, m := range group {
		switch {
		case results[i] == nil:
			fresh, queued = append(fresh, m), append(queued, m.queued...)
		case errors.Is(results[i], idempotency.ErrBusy):
			m.result <- errAlone
		default:
			m.result <- results[i]
		}
	}
	t, open := tx.(*transaction)
	if !open {
		return nil
	}
	if err = g.write(ctx, t, queued); err == nil {
		answer(fresh, nil)
		return nil
	}
	if i := suspect(fresh, t.applied, err); i >= 0 {
		fresh[i].result <- errAlone
		return slices.Delete(fresh, i, i+1)
	}
	answer(fresh, errAlone)
	return nil
}

func (g *groups) write(ctx context.Context, t *transaction, queued []sqlstore.Statement) error {
	g.writing.Lock()
	defer g.writing.Unlock()
	t.scope.queued, t.preamble = queued, giveWay
	if time.Now().Before(g.turnsUntil) {
		t.preamble = g.awaitTurn + giveWay
	}
	err := t.Commit(ctx)
	if sqlstore.Postgres.FaultOf(err) == sqlstore.Contended {
		g.turnsUntil = time.Now().Add(turnsPeriod)
	}
	return err
}

// suspect returns the place of the member whose statement failed, or -1 if the
// failure came before or after the statements ran.
func suspect(group []*member, applied int, err error) int {
	_, unsent := errors.AsType[pgx.ErrPreprocessingBatch](err)
	if unsent || errors.Is(err, sqlstore.ErrLost) {
		return -1
	}
	return slices.IndexFunc(group, func(m *member) bool {
		applied -= len(m.queued)
		return applied < 0
	})
}

func answer(group []*member, result error) {
	for _, m := range group {
		m.result <- result
	}
}
