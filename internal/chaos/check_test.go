package chaos

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

// A history is what a run left behind.
type history struct {
	// effects has a message's id for each row that handlers committed, in the order written.
	effects []int
	letters []letter
	// runs has every run of a message that is not good, and every later attempt of one that is.
	runs []attempt
	// upsets counts faults and deaths, each of which may have a message run again.
	upsets int
}

type letter struct {
	id            int
	reason, error string
}

type attempt struct {
	id, number, redrives int
	at                   int64 // Unix nanoseconds
}

// A breach is a way to break a promise.
type breach string

const (
	lost       breach = "lost"
	doubled    breach = "doubled effects"
	outOfOrder breach = "out of order"
	early      breach = "early retries"
	overrun    breach = "over the attempt limit"
	unearned   breach = "attempts spent without a fault"
	innocent   breach = "innocent dead letters"
)

// A verdict describes each case of each breach.
type verdict map[breach][]string

func (v verdict) add(b breach, id int, format string, args ...any) {
	v[b] = append(v[b], fmt.Sprintf("message %d (key %q) ", id, keyOf(id))+fmt.Sprintf(format, args...))
}

func (v verdict) String() string {
	var counts, examples []string
	for _, b := range []breach{lost, doubled, outOfOrder, early, overrun, unearned, innocent} {
		counts = append(counts, fmt.Sprintf("%d %s", len(v[b]), b))
		examples = append(examples, v[b][:min(len(v[b]), 8)]...)
	}
	return strings.Join(append([]string{strings.Join(counts, ", ")}, examples...), "\n")
}

func check(w workload, h history) verdict {
	v := verdict{}
	v.checkFates(w, h)
	v.checkOrder(w, h.effects)
	v.checkAttempts(w, h)
	return v
}

func (v verdict) checkFates(w workload, h history) {
	effects, buried, wronged := make([]int, w.Messages), map[int]bool{}, map[int]bool{}
	for _, id := range h.effects {
		effects[id]++
	}
	for _, l := range h.letters {
		if buried[l.id] = true; l.reason == "" || l.reason != w.kind(l.id).reason() {
			wronged[l.id] = true
			v.add(innocent, l.id, "was dead-lettered as %s: %s", l.reason, l.error)
		}
	}
	for id, n := range effects {
		switch succeeds := w.kind(id).succeeds(); {
		case n > 1 || n > 0 && !succeeds:
			v.add(doubled, id, "has %d effects", n)
		case succeeds && n == 0 && !wronged[id]:
			v.add(lost, id, "has no effect; it has a dead letter: %v", buried[id])
		case !succeeds && !buried[id]:
			v.add(lost, id, "has no dead letter")
		}
	}
}

// checkOrder leaves out redriven messages, since a dead letter leaves its key's order.
func (v verdict) checkOrder(w workload, effects []int) {
	latest, seen := map[string]int{}, make([]bool, w.Messages)
	for _, id := range effects {
		key := keyOf(id)
		if key == "" || seen[id] || w.kind(id) == fixable {
			continue
		}
		if seen[id] = true; id < latest[key] {
			v.add(outOfOrder, id, "took effect after message %d", latest[key])
		}
		latest[key] = max(latest[key], id)
	}
}

// checkAttempts allows an attempt to be repeated, as it is after a crash. So each is
// measured from the first run of the attempt before it.
func (v verdict) checkAttempts(w workload, h history) {
	type step struct{ id, number, redrives int }
	p, first, repeats := w.policy(), map[step]int64{}, map[step]int{}
	for _, r := range slices.SortedFunc(slices.Values(h.runs), func(a, b attempt) int { return cmp.Compare(a.at, b.at) }) {
		this := step{r.id, r.number, r.redrives}
		if repeats[this]++; repeats[this] == 1 {
			first[this] = r.at
		}
		const copies = 4 // sent twice, and a lock may run out on a busy machine
		if r.number > p.MaxAttempts || repeats[this] == copies+h.upsets+1 {
			v.add(overrun, r.id, "ran %d times as attempt %d", repeats[this], r.number)
		}
		if r.number == 1 {
			continue
		}
		failedAt, ran := first[step{r.id, r.number - 1, r.redrives}]
		least := time.Duration(float64(p.Initial) * math.Pow(p.Multiplier, float64(r.number-2)))
		if waited := time.Duration(r.at - failedAt); !ran || !w.kind(r.id).fails(r.number-1) {
			v.add(unearned, r.id, "ran as attempt %d at %s", r.number, time.Unix(0, r.at).Format(time.StampMilli))
		} else if waited < least {
			v.add(early, r.id, "ran as attempt %d after %v, not %v", r.number, waited, least)
		}
	}
}
