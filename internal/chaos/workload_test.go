package chaos

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
)

// A kind is how a message's handler behaves.
type kind int

const (
	good    kind = iota
	flaky        // fails its first attempt
	flakier      // fails its first two
	fixable      // is rejected until it is redriven
	doomed       // always fails
	killer       // ends the process
)

const reasonFixable = "Fixable"

// reason returns the only one for which a message of this kind may be dead-lettered.
func (k kind) reason() string {
	return map[kind]string{fixable: reasonFixable, doomed: deadletter.ReasonExhausted, killer: deadletter.ReasonCrashed}[k]
}

func (k kind) succeeds() bool { return k != doomed && k != killer }

// fails reports whether the given attempt ends in an error that spends it.
func (k kind) fails(attempt int) bool {
	return k == doomed || k == flaky && attempt == 1 || k == flakier && attempt <= 2
}

// The two sources of a run. The first keeps keys in order across workers and retries in
// place. The second has no keys, competing consumers, and retries through the broker.
const (
	ordered = iota
	unordered
	sources
)

const keys = 96

// A workload is the messages numbered from 0. Each process derives all about them from the seed.
type workload struct {
	Seed     uint64
	Messages int
	// Killers is how many messages end the process.
	Killers int
	// Troubled is about how many messages in 1,000 are of each of the other bad kinds, and how many are sent twice.
	Troubled int
	// Work is how long a handler takes.
	Work time.Duration
	// Backoff is the wait after a first failure. Zero means 100 ms.
	Backoff time.Duration
}

func (w workload) policy() retry.Policy {
	return retry.Policy{MaxAttempts: 3, Initial: cmp.Or(w.Backoff, 100*time.Millisecond), Multiplier: 3}
}

func (w workload) draw(id, purpose, n int) int {
	return int(rand.NewPCG(w.Seed, uint64(id)*0x9e3779b97f4a7c15+uint64(purpose)).Uint64() % uint64(n))
}

func (w workload) kind(id int) kind {
	if w.Killers > 0 {
		stretch := w.Messages / w.Killers
		if n := id / stretch; n < w.Killers && id%stretch == w.draw(n, 0, stretch) {
			return killer
		}
	}
	if n := w.draw(id, 1, 1000); n < int(doomed)*w.Troubled {
		return flaky + kind(n/w.Troubled)
	}
	return good
}

func (w workload) sentTwice(id int) bool {
	return w.draw(id, 2, 1000) < w.Troubled && w.kind(id) != killer
}

// A wave is so many consecutive messages, among which no key occurs twice.
const wave = keys + keys/3

func sourceOf(id int) int {
	if id%wave < keys {
		return ordered
	}
	return unordered
}

func keyOf(id int) string {
	if sourceOf(id) == unordered {
		return ""
	}
	return fmt.Sprint("key-", id%wave)
}

func message(id int) handler.Outgoing {
	return handler.Outgoing{ID: strconv.Itoa(id), Key: keyOf(id), Body: fmt.Appendf(nil, `{"payment":%d}`, id)}
}
