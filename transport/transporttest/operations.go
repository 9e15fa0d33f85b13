package transporttest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

func consenting(o deadletter.Options) deadletter.RedriveOptions {
	return deadletter.RedriveOptions{Options: o, OutOfOrder: true, Trial: -1}
}

func (s *suite) redrive(m *deadletter.Manager, o deadletter.Options) deadletter.Result {
	s.Helper()
	result, err := m.Redrive(s.ctx(), consenting(o))
	s.must(err)
	return result
}

// untilRedriven rejects a message for a reason that its id starts with, until it is redriven.
func untilRedriven(_ context.Context, m *handler.Message) error {
	if m.Redrives > 0 {
		return nil
	}
	reason, number, _ := strings.Cut(m.ID, "-")
	return handler.Permanent(reason, fmt.Errorf("order %s was refused", number))
}

// bury starts a worker that dead-letters the messages, and returns once they are in the queue.
func (s *suite) bury(h handler.Func, messages ...handler.Outgoing) (*process, *deadletter.Manager, []string) {
	s.Helper()
	s.setup()
	p := s.start(plain(), h)
	ids := s.publish(messages...)
	s.awaitSettled(p, transport.DeadLetter, ids...)
	m := s.dlq()
	s.awaitDepth(m, len(ids))
	return p, m, ids
}

func (s *suite) awaitDepth(m *deadletter.Manager, want int) (stats deadletter.Stats) {
	s.Helper()
	if !s.poll(func() bool {
		var err error
		stats, err = m.Queue.Stats(s.ctx())
		s.must(err)
		return stats.Depth == int64(want) || stats.Partial && stats.Depth < int64(want)
	}) {
		s.Fatalf("the dead-letter queue has %+v, want a depth of %d", stats, want)
	}
	return stats
}

func browsingHarmsNothing(s *suite) {
	// RabbitMQ 4 deletes a message on its 21st delivery unless told otherwise.
	const browses = 24
	began := time.Now().Add(-2 * time.Second)
	messages := slices.Concat(numbered("Late", 4, 0), numbered("Unpaid", 4, 0))
	messages[5].Type, messages[6].Body = "Refund", []byte("a needle")
	messages[7].Headers = handler.Headers{{Key: "tenant", Value: "north"}}
	_, m, ids := s.bury(untilRedriven, messages...)

	refs := func(letters []*deadletter.Letter) (refs []string) {
		for _, l := range letters {
			refs = append(refs, l.Ref)
		}
		return refs
	}
	first := s.list(m, deadletter.Filter{})
	if len(distinct(refs(first))) != len(ids) {
		s.Fatalf("%d letters have the refs %q", len(ids), refs(first))
	}
	for range browses {
		for _, err := range m.List(s.ctx(), deadletter.Filter{}) {
			s.must(err)
			break
		}
	}
	if last := s.list(s.deadLetters(s.connect(), s.Source), deadletter.Filter{}); !slices.Equal(refs(last), refs(first)) {
		s.Errorf("browsing changed the queue from %q to %q", refs(first), refs(last))
	}
	if stats := s.awaitDepth(m, len(ids)); stats.Name == "" || stats.Oldest.Before(began) || stats.Oldest.After(time.Now()) {
		s.Errorf("the stats are %+v for letters that died since %v", stats, began)
	}

	for _, tt := range []struct {
		filter deadletter.Filter
		want   []string
	}{
		{deadletter.Filter{Reasons: []string{"Late"}, Since: began}, ids[:4]},
		{deadletter.Filter{Before: began}, nil},
		{deadletter.Filter{IDs: ids[4:5]}, ids[4:5]},
		{deadletter.Filter{Types: []string{"Refund"}}, ids[5:6]},
		{deadletter.Filter{Text: "NEEDLE"}, ids[6:7]},
		{deadletter.Filter{Headers: map[string]string{"tenant": "north"}}, ids[7:]},
	} {
		if got := distinct(idsOf(s.list(m, tt.filter))); !slices.Equal(got, tt.want) {
			s.Errorf("%+v selects %q, want %q", tt.filter, got, tt.want)
		}
	}

	chosen := first[len(first)/2]
	if r := s.redrive(s.deadLetters(s.connect(), s.Source), deadletter.Options{Filter: deadletter.Filter{Refs: []string{chosen.Ref}}}); r.Done != 1 {
		s.Fatalf("a redrive of one ref, by another client, gave %+v", r)
	}
	s.awaitHandled(chosen.Message.ID)
}

func causesAreGroupedAndOneIsRedriven(s *suite) {
	total, rate := 300, 200.0
	if fullSize() {
		total, rate, s.patience = 40_000, 2000, 15*time.Minute
	}
	var messages []handler.Outgoing
	var chosen, others []string
	for i := range total {
		id := fmt.Sprintf("%s-%05d", [...]string{"Late", "Unpaid", "Late", "Unknown", "Late", "Unpaid"}[i%6], i)
		if messages = append(messages, named("", id)...); strings.HasPrefix(id, "Unpaid") {
			chosen = append(chosen, id)
		} else {
			others = append(others, id)
		}
	}
	_, m, _ := s.bury(untilRedriven, messages...)

	began := time.Now()
	summary, err := m.Groups(s.ctx(), deadletter.Filter{}, nil)
	s.must(err)
	grouping := time.Since(began)
	if g := summary.Groups; len(g) != 3 || summary.Total != total || g[1].Reason != "Unpaid" || g[1].Count != len(chosen) {
		s.Fatalf("%d letters with three causes make %d groups of %d in all", total, len(g), summary.Total)
	}

	o := deadletter.Options{Filter: deadletter.Filter{Causes: []string{summary.Groups[1].ID}}, DryRun: true}
	if r := s.redrive(m, o); r.Done != len(chosen) || len(s.calls()) > total {
		s.Errorf("a dry run gave %+v, and %d messages ran again", r, len(s.calls())-total)
	}
	o.DryRun, o.Rate, began = false, rate, time.Now()
	r := s.redrive(m, o)
	took := time.Since(began)
	if r.Done != len(chosen) || took.Seconds() < float64(len(chosen))/rate/2 {
		s.Errorf("a redrive of %d at %v a second gave %+v in %v", len(chosen), rate, r, took)
	}
	s.awaitHandled(chosen...)
	s.awaitLetters(m, others...)
	s.awaitDepth(m, len(others))
	if fullSize() {
		s.Logf("grouped %d letters in %v, and redrove %d in %v", total, grouping, r.Done, took)
	}
}

func redriveStopsWhenLettersReturn(s *suite) {
	p, m, ids := s.bury(byKind, numbered("invalid", 60, 0)...)
	// The operator is slow enough for each letter to come back before the next is sent.
	o := deadletter.Options{Rate: 40, Progress: func(r deadletter.Result) {
		s.poll(func() bool { return p.client.total(transport.DeadLetter) >= len(ids)+r.Done })
	}}
	r, err := m.Redrive(s.ctx(), deadletter.RedriveOptions{Options: o, OutOfOrder: true})
	if !errors.Is(err, deadletter.ErrReturning) || r.Done >= len(ids) {
		s.Errorf("the redrive gave %+v and %v, want an early stop with ErrReturning", r, err)
	}
	s.await("the letters to be back", func() bool { return p.client.total(transport.DeadLetter) >= len(ids)+r.Done })
	s.awaitLetters(m, ids...)
}

// A dyingQueue is an operator's, who gets as far as sending letters once but never removes them.
type dyingQueue struct{ deadletter.Queue }

func (dyingQueue) Remove(context.Context, []*deadletter.Letter) error { return errCrashed }

func interruptedRedriveLosesNothing(s *suite) {
	_, m, ids := s.bury(untilRedriven, numbered("Late", 40, 0)...)
	if r := s.redrive(m, deadletter.Options{Limit: 5}); r.Done != 5 {
		s.Errorf("a redrive with a limit of 5 gave %+v", r)
	}
	s.awaitDepth(m, len(ids)-5)

	client := s.connect()
	dying := s.deadLetters(client, s.Source)
	dying.Queue = dyingQueue{dying.Queue}
	if _, err := dying.Redrive(s.ctx(), consenting(deadletter.Options{Limit: 5})); !errors.Is(err, errCrashed) {
		s.Fatalf("the interrupted redrive returned %v", err)
	}
	s.must(errors.Join(dying.Queue.Close(), client.Close()))
	s.awaitDepth(m, len(ids)-5)

	s.redriveAll(m)
	s.awaitHandled(ids...)
}

// redriveAll runs a redrive again until the queue is empty, since another operator's claims may linger.
func (s *suite) redriveAll(m *deadletter.Manager) {
	s.Helper()
	s.await("the queue to empty", func() bool {
		s.redrive(m, deadletter.Options{})
		return len(s.list(m, deadletter.Filter{})) == 0
	})
}

func twoOperatorsLoseNothing(s *suite) {
	_, m, ids := s.bury(untilRedriven, slices.Concat(numbered("Late", 50, 0), numbered("Unpaid", 10, 0))...)
	var operators sync.WaitGroup
	late := deadletter.Options{Filter: deadletter.Filter{Reasons: []string{"Late"}}, Rate: 200}
	for _, operator := range []*deadletter.Manager{m, s.deadLetters(s.connect(), s.Source)} {
		operators.Go(func() {
			if _, err := operator.Redrive(s.ctx(), consenting(late)); err != nil && !errors.Is(err, deadletter.ErrPartial) {
				s.Error(err)
			}
		})
	}
	operators.Wait()
	s.redrive(m, late)
	s.awaitHandled(ids[:50]...)
	s.awaitLetters(m, ids[50:]...)
}

func discardedLettersCanBeSentBack(s *suite) {
	_, m, ids := s.bury(untilRedriven, slices.Concat(numbered("Late", 3, 0), numbered("Unpaid", 3, 0))...)
	var journal bytes.Buffer
	o := deadletter.DiscardOptions{Journal: &journal, By: "the suite", Why: "a test"}
	removes := func(r deadletter.Result, err error) int {
		s.Helper()
		s.must(err)
		return r.Done
	}
	if n := removes(m.Purge(s.ctx(), time.Hour, o)); n != 0 {
		s.Errorf("a purge of old letters removed %d new ones", n)
	}
	o.Filter.Reasons = []string{"Unpaid"}
	if n := removes(m.Discard(s.ctx(), o)); n != 3 {
		s.Errorf("a discard of 3 letters removed %d", n)
	}
	s.awaitLetters(m, ids[:3]...)
	o.Filter = deadletter.Filter{}
	time.Sleep(2 * time.Millisecond)
	if n := removes(m.Purge(s.ctx(), time.Millisecond, o)); n != 3 {
		s.Errorf("a purge of 3 letters removed %d", n)
	}
	if stats := s.awaitDepth(m, 0); !stats.Oldest.IsZero() || len(s.calls()) != len(ids) {
		s.Errorf("the emptied queue has %+v, and there were %d runs", stats, len(s.calls()))
	}

	_, err := m.Import(s.ctx(), bytes.NewReader(journal.Bytes()), deadletter.ImportOptions{RedriveOptions: consenting(deadletter.Options{})})
	s.must(err)
	s.awaitHandled(ids...)
}

func exportCanBeCorrectedAndImported(s *suite) {
	_, m, ids := s.bury(untilRedriven, s.rich(), handler.Outgoing{ID: "typo", Body: []byte("quantity: mnay")})
	var file strings.Builder
	if n, err := m.Export(s.ctx(), &file, deadletter.ExportOptions{}); n != len(ids) || err != nil {
		s.Fatalf("exported %d of %d letters: %v", n, len(ids), err)
	}
	corrected := strings.NewReader(strings.ReplaceAll(file.String(), "mnay", "many"))
	_, err := m.Import(s.ctx(), corrected, deadletter.ImportOptions{RedriveOptions: consenting(deadletter.Options{})})
	s.must(err)

	s.awaitHandled(ids...)
	s.wantContent("the imported message", s.callsOf("rich")[1].Message, s.rich())
	if body := s.callsOf("typo")[1].Body; string(body) != "quantity: many" {
		s.Errorf("the corrected body arrived as %q", body)
	}
	s.awaitLetters(m, ids...)
}
