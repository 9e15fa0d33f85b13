package worker

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/middleware"
)

var (
	errAllSkipped = errors.New("the handler skipped every message of the batch, and named no failure")
	errRearranged = errors.New("the handler rearranged the batch, so its failures name no message")
)

// A member is a message of a batch during its run.
type member struct {
	*item
	message handler.Message
	record  idempotency.Key
	result  error
	// twin is an earlier member that is the same message.
	twin *member
}

func (s *scheduler) runBatch(sl *slot, j *job) {
	life, cancel := jointLife(j.items)
	defer cancel()
	all := make([]member, len(j.items))
	members := make([]*member, len(all))
	for i, it := range j.items {
		members[i] = &all[i]
		all[i].item = it
		s.attempt(it, &all[i].message, &all[i].record)
	}

	ctx, span := s.tracer.ProcessBatch(&scope{life, s.values}, messagesOf(members))
	defer span.End()
	if ctx.Err() == nil {
		s.bisect(ctx, sl, s.withoutRepeats(members))
	} else {
		for _, m := range members {
			m.result = context.Cause(ctx)
		}
	}
	for i, m := range members {
		j.verdicts[i] = s.judgeMember(ctx, span, m)
	}
}

// jointLife returns a context that ends when that of any item's tenure does.
func jointLife(items []*item) (context.Context, func()) {
	life, cancel := context.WithCancelCause(context.Background())
	stops := map[*tenure]func() bool{}
	for _, it := range items {
		if t := it.tenure; stops[t] == nil {
			stops[t] = context.AfterFunc(t.ctx, func() { cancel(context.Cause(t.ctx)) })
			if t.lease.Err() != nil || t.ctx.Err() != nil {
				cancel(context.Cause(t.ctx))
			}
		}
	}
	return life, func() {
		for _, stop := range stops {
			stop()
		}
		cancel(nil)
	}
}

func messagesOf(members []*member) []*handler.Message {
	messages := make([]*handler.Message, len(members))
	for i, m := range members {
		messages[i] = &m.message
	}
	return messages
}

// withoutRepeats leaves out members whose id came earlier in the batch, since a store
// takes each key once. One that differs from the first waits for the next batch.
func (s *scheduler) withoutRepeats(members []*member) []*member {
	if s.inbox == nil {
		return members
	}
	firsts := make(map[idempotency.Key]*member, len(members))
	distinct := make([]*member, 0, len(members))
	var held keySet
	for _, m := range members {
		first := firsts[m.record]
		switch {
		case held.has(m.key):
			m.result = handler.ErrSkipped
		case first == nil || m.id == "":
			firsts[m.record], distinct = m, append(distinct, m)
		case first.key == m.key && bytes.Equal(first.message.Body, m.message.Body):
			m.twin = first
		default:
			m.result = handler.ErrSkipped
			held.add(m.key)
		}
	}
	return distinct
}

// bisect gives each member its result. A failure that names no message is narrowed
// down by halves, unless it is an outage.
func (s *scheduler) bisect(ctx context.Context, sl *slot, members []*member) {
	if len(members) == 0 {
		return
	}
	err := s.tryBatch(ctx, sl, members)
	if err == nil {
		return
	}
	if len(members) == 1 || ctx.Err() != nil || handler.OutcomeOf(s.rules.Classify(err)).Kind == handler.KindUnavailable {
		var held keySet
		for _, m := range members {
			if m.result = err; held.has(m.key) {
				m.result = handler.ErrSkipped
			}
			held.add(m.key)
		}
		return
	}

	left, right := members[:len(members)/2], slices.Clone(members[len(members)/2:])
	s.bisect(ctx, sl, left)
	var held keySet
	for _, m := range left {
		if holdsKey(m.result) {
			held.add(m.key)
		}
	}
	s.bisect(ctx, sl, slices.DeleteFunc(right, func(m *member) bool {
		if held.has(m.key) {
			m.result = handler.ErrSkipped
		}
		return m.result != nil
	}))
}

// tryBatch runs the members in one call, and sets their results unless it returns an error.
func (s *scheduler) tryBatch(ctx context.Context, sl *slot, members []*member) error {
	batch, results := messagesOf(members), make([]error, len(members))
	h := s.orderedHandler(sl)
	var err error
	if s.inbox == nil || !slices.ContainsFunc(members, func(m *member) bool { return m.id != "" }) {
		err = idempotency.RunFresh(ctx, batch, h, results, false)
	} else {
		keys := make([]idempotency.Key, len(members))
		for i, m := range members {
			if keys[i] = m.record; m.id == "" {
				keys[i].ID = rand.Text()
			}
		}
		err = s.inbox.DoBatch(ctx, keys, batch, h, results)
	}
	// Running the same batch again would get nowhere. A transaction comes to this when
	// the handler skips only some, since that rolls back the others.
	gotSomewhere := func(result error) bool { return result != handler.ErrSkipped } //nolint:errorlint // as in judgeMember
	if !gotSomewhere(err) || err == nil && !slices.ContainsFunc(results, gotSomewhere) {
		return errAllSkipped
	}
	if err == nil {
		for i, m := range members {
			m.result = results[i]
		}
	}
	return err
}

// orderedHandler returns the user's handler, contained, and with its failures checked
// before the store records anything.
func (s *scheduler) orderedHandler(sl *slot) handler.BatchHandler {
	return handler.BatchFunc(func(ctx context.Context, batch []*handler.Message) error {
		keys := make([]string, len(batch))
		if s.Ordering == ByKey {
			for i, m := range batch {
				keys[i] = m.Key
			}
		}
		return sl.guarded(handler.Func(func(ctx context.Context, _ *handler.Message) error {
			given := slices.Clone(batch)
			err := inOrder(keys, s.batch.HandleBatch(ctx, given))
			if _, named := namedFailures(err); named && len(batch) > 1 && !slices.Equal(given, batch) {
				return errRearranged
			}
			return err
		})).Handle(ctx, nil)
	})
}

// inOrder returns err as it is if it fails the whole batch. Otherwise it returns nil, or
// bare [handler.Failures] in which no message succeeds after another of its key failed.
func inOrder(keys []string, err error) error {
	named, ok := namedFailures(err)
	if !ok {
		return err
	}
	for i := range named {
		if i < 0 || i >= len(keys) {
			return fmt.Errorf("the handler named a failure at index %d of a batch of %d", i, len(keys))
		}
	}

	failures := handler.Failures{}
	var failed, held keySet
	causes := 0
	for i, key := range keys {
		err := named[i]
		switch {
		case failed.has(key) || err == nil && held.has(key) || errors.Is(err, handler.ErrSkipped):
			failures[i] = handler.ErrSkipped
			held.add(key)
		case err != nil:
			_ = err.Error() // a nil pointer panics here, where that is recovered
			failures[i] = err
			if causes++; holdsKey(err) {
				failed.add(key)
			}
		}
	}
	switch {
	case len(failures) == 0:
		return nil
	case causes == 0 && len(failures) == len(keys):
		return errAllSkipped
	}
	return failures
}

// namedFailures sees through plain wrapping, but not through an outcome or a join,
// which say something about the whole batch.
func namedFailures(err error) (handler.Failures, bool) {
	if handler.OutcomeOf(err) != (handler.Outcome{Kind: handler.KindFailure}) {
		return nil, false
	}
	for ; err != nil; err = errors.Unwrap(err) {
		if failures, ok := err.(handler.Failures); ok { //nolint:errorlint // this is the unwrapping
			return failures, true
		}
	}
	return nil, false
}

// holdsKey reports whether a result leaves its message unfinished.
func holdsKey(result error) bool {
	return result != nil && result != idempotency.ErrDuplicate && handler.OutcomeOf(result).Kind != handler.KindDiscard //nolint:errorlint // the store's answer is never wrapped
}

func (s *scheduler) judgeMember(ctx context.Context, span trace.Span, m *member) *middleware.Verdict {
	if m.twin != nil {
		if m.result = handler.ErrSkipped; m.twin.result == nil || !holdsKey(m.twin.result) {
			m.result = idempotency.ErrDuplicate
		}
	}
	if lost := m.tenure.lease.Err(); lost != nil {
		return &middleware.Verdict{Decision: middleware.Interrupted, Err: lost}
	}
	switch m.result {
	case nil:
		return nil
	case handler.ErrSkipped: //nolint:errorlint // wrapped, it is a handler's own error
		return &middleware.Verdict{Decision: middleware.Interrupted, Err: m.result}
	}

	v := s.rules.Judge(ctx, &m.message, m.Mark, m.result)
	if v.TraceID = s.tracer.Producer(&m.message).TraceID(); !v.TraceID.IsValid() {
		v.TraceID = span.SpanContext().TraceID()
	}
	if errorType := v.ErrorType(); errorType != "" {
		telemetry.Fail(span, errorType, v)
	}
	return v
}

// batchOfOne lets a message that cannot share a batch take the way of a single one.
func batchOfOne(h handler.BatchHandler) handler.Handler {
	return handler.Func(func(ctx context.Context, m *handler.Message) error {
		err := inOrder([]string{""}, h.HandleBatch(ctx, []*handler.Message{m}))
		if failures, ok := namedFailures(err); ok {
			return failures[0]
		}
		return err
	})
}

// A keySet holds ordering keys. The empty key orders nothing, so it is never in one.
type keySet map[string]struct{}

func (k *keySet) add(key string) {
	if *k == nil {
		*k = keySet{}
	}
	if key != "" {
		(*k)[key] = struct{}{}
	}
}

func (k *keySet) has(key string) bool {
	_, ok := (*k)[key]
	return ok
}
