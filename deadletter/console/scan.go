package console

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/settle/settle/deadletter"
)

// What a scan keeps, so that memory is bounded whatever the queue's depth.
const (
	maxScans     = 6
	keptFirst    = 500
	keptPerCause = 200
	keptBytes    = 16 << 20
	keptBody     = 8 << 10
	// shownBody is how much of a body a page shows.
	shownBody = 256 << 10
)

// A scan is one reading of a queue, in the background. Pages are made from what it has
// found so far, so none waits for the queue's end.
type scan struct {
	*task
	desk *desk
	key  string
	// watched is when a page last showed it.
	watched time.Time
	found   findings
}

// Findings are a scan's results. Those that it has published never change.
type findings struct {
	Stats   deadletter.Stats
	Summary deadletter.Summary
	// Started is zero while the scan waits for its turn, and Ended until it is over.
	Started, Ended time.Time
	// newest is the latest time of death among the letters.
	newest  time.Time
	letters []*kept
}

// A kept letter has only the start of a long body.
type kept struct {
	*deadletter.Letter
	Cause    deadletter.Cause
	BodySize int
	// first is set on the letters at the head of the queue, which have no gaps between them.
	first bool
}

// A reading is a scan at one moment.
type reading struct {
	findings
	Running, Partial bool
	Err              error
}

// look returns the state of the scan for q, which it starts if there is no fresh one.
// It waits a moment, so that a short queue is shown whole.
func (c *Console) look(ctx context.Context, q query) reading {
	c.mu.Lock()
	s, fresh := c.scanFor(q)
	c.mu.Unlock()
	if fresh {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		s.wait(ctx)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	r := reading{findings: s.found}
	if r.Running, r.Err = s.state(); errors.Is(r.Err, deadletter.ErrPartial) {
		r.Partial, r.Err = true, nil
	}
	if r.Err != nil { // it has been shown, and the next visit tries again
		c.forget(func(other *scan) bool { return other == s })
	}
	return r
}

func (c *Console) scanFor(q query) (s *scan, fresh bool) {
	key, now := q.values.Encode(), time.Now()
	c.forget(func(s *scan) bool {
		if s.running() { // one that nobody watches gives up its turn
			return s.desk == q.desk && s.key != key && now.Sub(s.watched) > 2*time.Second
		}
		// The longer a scan took, the longer it is used.
		return now.Sub(s.found.Ended) > max(30*time.Second, 30*s.found.Ended.Sub(s.found.Started)) && c.runningJob(s.desk) == nil
	})
	if i := slices.IndexFunc(c.scans, func(s *scan) bool { return s.key == key }); i >= 0 {
		s = c.scans[i]
		c.scans = slices.Delete(c.scans, i, i+1)
	} else {
		if len(c.scans) == maxScans {
			oldest := c.scans[0]
			c.forget(func(s *scan) bool { return s == oldest })
		}
		s, fresh = &scan{desk: q.desk, key: key}, true
		s.task = c.spawn(func(ctx context.Context) error { return c.runScan(ctx, s, q.filter) })
	}
	s.watched, c.scans = now, append(c.scans, s)
	return s, fresh
}

// forget stops and drops scans. The caller holds c.mu.
func (c *Console) forget(unwanted func(*scan) bool) {
	c.scans = slices.DeleteFunc(c.scans, func(s *scan) bool {
		drop := unwanted(s)
		if drop {
			s.cancel()
		}
		return drop
	})
}

func (c *Console) runScan(ctx context.Context, s *scan, f deadletter.Filter) error {
	var found findings
	var tally deadletter.Tally
	var published time.Time
	publish := func() {
		found.Summary, published = tally.Summary(), time.Now()
		c.mu.Lock()
		defer c.mu.Unlock()
		s.found = found
	}
	defer func() { found.Ended = time.Now(); publish() }()

	return c.read(ctx, s.desk, func(m *deadletter.Manager, stats deadletter.Stats) error {
		found.Stats, found.Started = stats, time.Now()
		publish()
		sample := sampler{perCause: map[string]int{}, bodyLimit: keptBody}
		if len(f.Refs) == 1 {
			sample.bodyLimit = shownBody
		}
		for l, err := range m.List(ctx, f) {
			if err != nil {
				return err
			}
			if l.Record.DeadAt.After(found.newest) {
				found.newest = l.Record.DeadAt
			}
			if k := sample.keep(l, tally.Add(l)); k != nil {
				found.letters = append(found.letters, k)
			}
			if time.Since(published) > patience/2 {
				publish()
			}
		}
		return nil
	})
}

// A sampler picks the first letters of the queue and of each cause.
type sampler struct {
	bodyLimit   int
	seen, bytes int
	perCause    map[string]int
}

func (s *sampler) keep(l *deadletter.Letter, cause deadletter.Cause) *kept {
	s.seen++
	if s.bytes > keptBytes || s.seen > keptFirst && s.perCause[cause.ID] >= keptPerCause {
		return nil
	}
	s.perCause[cause.ID]++
	// Copies let go of the buffers in which the broker's client fetched them.
	own := *l
	m, r := &own.Message, &own.Record
	m.Body, m.Headers = bytes.Clone(m.Body[:min(len(m.Body), s.bodyLimit)]), slices.Clone(m.Headers)
	for i, h := range m.Headers {
		if b, ok := h.Value.([]byte); ok {
			m.Headers[i].Value = bytes.Clone(b)
		}
	}
	const overhead = 1 << 10
	s.bytes += overhead + m.Size() + 2*len(r.Error) + len(r.Stack)
	return &kept{Letter: &own, Cause: cause, BodySize: len(l.Message.Body), first: s.seen <= keptFirst}
}

// recall finds a letter that a scan has kept.
func (c *Console) recall(d *desk, ref string) *kept {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range slices.Backward(c.scans) {
		if i := slices.IndexFunc(s.found.letters, func(k *kept) bool { return k.Ref == ref }); i >= 0 && s.desk == d {
			return s.found.letters[i]
		}
	}
	return nil
}
