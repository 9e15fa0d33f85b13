package deadletter

import (
	"context"
	"fmt"
	"iter"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/settle/settle/internal/timing"
)

// Options are the settings that every change to a queue has.
type Options struct {
	// Filter selects the letters. The zero value selects all.
	Filter Filter
	// DryRun counts what would be done and changes nothing.
	DryRun bool
	// Limit stops the work after this many letters. Zero means no limit.
	Limit int
	// Rate caps the letters a second. Zero means no cap.
	Rate float64
	// Progress, if set, is called with the counts so far as the work goes on.
	Progress func(Result)
}

// A Result counts what an operation did.
type Result struct {
	// Scanned counts the letters read, whether they matched or not.
	Scanned int `json:"scanned"`
	// Done counts those redriven, replayed, discarded or imported; in a dry run, those that would be.
	Done int `json:"done"`
	// Distinct counts the conflicts among those chosen, which run although their id was handled before.
	Distinct int `json:"distinct"`
	// Failed counts those that a replay tried in vain.
	Failed int `json:"failed"`
	// Returned counts those seen to be dead-lettered again. It is a lower bound.
	Returned int `json:"returned"`
	// Skipped counts those that matched and were left alone.
	Skipped Skipped `json:"skipped"`
}

// Skipped counts letters by why they were left alone.
type Skipped struct {
	// Foreign letters are another consumer's.
	Foreign int `json:"foreign"`
	// Unsendable letters lack something; see [Letter.Unsendable].
	Unsendable int `json:"unsendable"`
	// Conflicts share an id with another message, and go only when named.
	Conflicts int `json:"conflicts"`
	// Repeated letters have reached [RedriveOptions.MaxRedrives].
	Repeated int `json:"repeated"`
	// Keyed letters need [RedriveOptions.OutOfOrder].
	Keyed int `json:"keyed"`
}

// Total adds them up.
func (s Skipped) Total() int { return s.Foreign + s.Unsendable + s.Conflicts + s.Repeated + s.Keyed }

const (
	maxBatch = 4096
	// stopGrace is how long a batch under way may take after a cancellation.
	stopGrace = 10 * time.Second
)

type pages = iter.Seq2[[]*Letter, error]

// A sweep is one pass over letters that applies an action to the chosen ones.
type sweep struct {
	Options
	sieve  *sieve
	result Result
	// admit, if set, has the last word on a letter of this consumer that matches.
	admit func(*Letter) bool
	// gate, if set, runs before each batch. It may wait, and caps the batch's size.
	gate func(context.Context) (int, error)
	// apply acts on a batch and counts it in result. Its context outlasts the
	// caller's, so that a letter that was sent is also removed.
	apply func(context.Context, []*Letter) error

	chosen   int
	limiter  *rate.Limiter
	applying chan struct{}
}

func (m *Manager) newSweep(o Options) (*sweep, error) {
	if o.Limit < 0 || o.Rate < 0 || math.IsNaN(o.Rate) {
		return nil, fmt.Errorf("deadletter: Limit is %d and Rate is %v; use 0 for no bound, or a positive number", o.Limit, o.Rate)
	}
	s := &sweep{Options: o, sieve: newSieve(o.Filter), limiter: rate.NewLimiter(rate.Inf, maxBatch), applying: make(chan struct{}, 1)}
	if o.Rate > 0 {
		s.limiter = rate.NewLimiter(rate.Limit(o.Rate), int(min(max(o.Rate/10, 1), maxBatch)))
	}
	return s, m.check()
}

// over sweeps a queue.
func (s *sweep) over(ctx context.Context, q Queue) (Result, error) {
	if s.DryRun {
		return s.run(ctx, func(ctx context.Context) pages { return paged(q.Browse(ctx), 100) })
	}
	return s.run(ctx, q.Claim)
}

func (s *sweep) run(ctx context.Context, source func(context.Context) pages) (Result, error) {
	if ctx.Err() != nil {
		return s.result, context.Cause(ctx)
	}
	work, stop := s.outlast(ctx)
	defer stop()
	for page, err := range source(work) {
		if err == nil {
			err = s.page(ctx, work, page)
		}
		if err != nil {
			if ctx.Err() != nil && work.Err() != nil {
				err = context.Cause(ctx)
			}
			return s.result, err
		}
		if s.finished() {
			break
		}
	}
	return s.result, nil
}

// outlast returns a context that ends with ctx, or if a batch is being applied, after it.
func (s *sweep) outlast(ctx context.Context) (work context.Context, stop func()) {
	work, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var watcher sync.WaitGroup
	watcher.Go(func() {
		defer cancel()
		select {
		case <-ctx.Done():
		case <-work.Done():
			return
		}
		select {
		case s.applying <- struct{}{}:
			<-s.applying
		case <-time.After(stopGrace):
		case <-work.Done():
		}
	})
	return work, func() { cancel(); watcher.Wait() }
}

func (s *sweep) finished() bool { return s.Limit > 0 && s.chosen == s.Limit || s.sieve.exhausted() }

func (s *sweep) page(ctx, work context.Context, page []*Letter) error {
	chosen := s.choose(page)
	if s.DryRun {
		s.result.Done, chosen = s.chosen, nil
	}
	s.report()
	for len(chosen) > 0 {
		n := min(len(chosen), s.limiter.Burst())
		if s.gate != nil {
			most, err := s.gate(ctx)
			if err != nil {
				return err
			}
			n = min(n, most)
		}
		if !timing.Sleep(ctx, s.limiter.ReserveN(time.Now(), n).Delay()) {
			return context.Cause(ctx)
		}
		s.applying <- struct{}{}
		err := context.Cause(ctx)
		if err == nil {
			err = s.apply(work, slices.Clip(chosen[:n]))
		}
		<-s.applying
		s.report()
		if err != nil {
			return err
		}
		chosen = chosen[n:]
	}
	return context.Cause(ctx)
}

func (s *sweep) choose(page []*Letter) (chosen []*Letter) {
	for _, l := range page {
		if s.finished() {
			break
		}
		s.result.Scanned++
		switch {
		case !s.sieve.match(l):
		case l.Foreign:
			s.result.Skipped.Foreign++
		case s.admit == nil || s.admit(l):
			chosen = append(chosen, l)
			s.chosen++
		}
	}
	return chosen
}

func (s *sweep) report() {
	if s.Progress != nil {
		s.Progress(s.result)
	}
}

// paged gathers letters into pages of bounded length and size.
func paged(letters iter.Seq2[*Letter, error], length int) pages {
	const maxBytes = 4 << 20
	return func(yield func([]*Letter, error) bool) {
		var page []*Letter
		var size int
		for l, err := range letters {
			if err != nil {
				if yield(page, nil) {
					yield(nil, err)
				}
				return
			}
			page, size = append(page, l), size+l.Message.Size()
			if len(page) == length || size >= maxBytes {
				if !yield(page, nil) {
					return
				}
				page, size = nil, 0
			}
		}
		yield(page, nil)
	}
}
