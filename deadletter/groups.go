package deadletter

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/internal/text"
)

// A Summary sorts letters into failure groups.
type Summary struct {
	// Total counts the letters, and Other those in groups too small and many to keep.
	Total, Other int
	// Groups holds at most 2,000, the largest first.
	Groups []Group
	// Start and Step give the time axis of each [Group.Arrivals].
	Start time.Time
	Step  time.Duration
}

// A Group is the letters that share a cause.
type Group struct {
	Cause
	// Count is their number. Keyed and Foreign say how many of them have a key, and
	// how many are another consumer's.
	Count, Keyed, Foreign int
	// AtLeast is set if some of its letters may be counted in [Summary.Other].
	AtLeast bool
	// Example is the error of the first one.
	Example string
	// First and Last are the earliest and latest times of death, if any is known.
	First, Last time.Time
	// Arrivals counts those that died in each step of time.
	Arrivals []int
}

const (
	maxGroups = 2000
	maxSteps  = 72
)

// Groups reads the letters that match f and sorts them by cause, in bounded memory.
// If progress is not nil, it is called now and then with the summary so far.
func (m *Manager) Groups(ctx context.Context, f Filter, progress func(Summary)) (Summary, error) {
	var t Tally
	var reported time.Time
	for l, err := range m.List(ctx, f) {
		if err != nil {
			return t.Summary(), err
		}
		t.Add(l)
		if progress != nil && t.total%256 == 0 && time.Since(reported) > 250*time.Millisecond {
			progress(t.Summary())
			reported = time.Now()
		}
	}
	return t.Summary(), nil
}

// A Tally makes a [Summary] of letters from any source. The zero value is ready to use.
type Tally struct {
	groups       map[string]*counter
	total, other int
	// first, last and step are in seconds.
	first, last, step int64
}

type counter struct {
	Group
	// arrivals is keyed by Unix time over the tally's step.
	arrivals map[int64]int
}

// Add counts a letter and returns its cause.
func (t *Tally) Add(l *Letter) Cause {
	if t.groups == nil {
		t.groups, t.step = map[string]*counter{}, 1
	}
	cause := l.Cause()
	c := t.groups[cause.ID]
	if c == nil {
		if len(t.groups) == maxGroups {
			t.dropSmallest()
		}
		// The clones let go of the letter's own, perhaps huge, strings.
		cause.Reason = strings.Clone(cause.Reason)
		example := strings.Clone(text.Clean(l.Record.Error, maxCause))
		c = &counter{Group{Cause: cause, AtLeast: t.other > 0, Example: example}, map[int64]int{}}
		t.groups[cause.ID] = c
	}
	t.total++
	c.Count++
	if l.Message.Key != "" {
		c.Keyed++
	}
	if l.Foreign {
		c.Foreign++
	}
	// One time from a broken clock would flatten the whole chart.
	if at := l.Record.DeadAt; at.Year() >= 2000 && at.Year() < 2200 {
		if c.First.IsZero() || at.Before(c.First) {
			c.First = at
		}
		if at.After(c.Last) {
			c.Last = at
		}
		t.widen(at.Unix())
		c.arrivals[at.Unix()/t.step]++
	}
	return c.Cause
}

// dropSmallest makes room, so that a large group is found even if it starts late.
func (t *Tally) dropSmallest() {
	for _, c := range t.largestFirst()[maxGroups/2:] {
		t.other += c.Count
		delete(t.groups, c.ID)
	}
}

func (t *Tally) largestFirst() []*counter {
	return slices.SortedFunc(maps.Values(t.groups), func(a, b *counter) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.ID, b.ID))
	})
}

// widen stretches the time axis to take in at, merging steps until they are few enough.
func (t *Tally) widen(at int64) {
	t.first, t.last = min(cmp.Or(t.first, at), at), max(t.last, at)
	for t.last/t.step-t.first/t.step >= maxSteps {
		factor := stepFactor(t.step)
		t.step *= factor
		for _, c := range t.groups {
			merged := make(map[int64]int, len(c.arrivals))
			for i, n := range c.arrivals {
				merged[i/factor] += n
			}
			c.arrivals = merged
		}
	}
}

// stepFactor leads through 1, 5, 15 and 30 seconds, the same in minutes, 1, 3, 6
// and 12 hours, and then doubles.
func stepFactor(step int64) int64 {
	switch step {
	case 1, 60:
		return 5
	case 5, 300, 3600:
		return 3
	}
	return 2
}

// Summary describes the letters added so far.
func (t *Tally) Summary() Summary {
	s := Summary{Total: t.total, Other: t.other}
	var steps int64
	if t.last > 0 {
		s.Start, s.Step = time.Unix(t.first/t.step*t.step, 0).UTC(), time.Duration(t.step)*time.Second
		steps = t.last/t.step - t.first/t.step + 1
	}
	for _, c := range t.largestFirst() {
		g := c.Group
		g.Arrivals = make([]int, steps)
		for i, n := range c.arrivals {
			g.Arrivals[i-t.first/t.step] = n
		}
		s.Groups = append(s.Groups, g)
	}
	return s
}
