package sqlstore

import (
	"sync"

	"github.com/settle/settle/idempotency/internal/inbox"
)

const (
	// suspectAfter is how many transactions a message loses before it may be the cause.
	suspectAfter = 3
	// maxLosses bounds the count's memory. Forgetting only delays a suspicion.
	maxLosses = 1 << 15
)

// losses counts, for each message, the transactions that opened and then lost their
// connection. In an outage a message loses one, and the next does not open.
type losses struct {
	mu     sync.Mutex
	counts map[[16]byte]int
}

// add counts a loss for the records at places, and returns the highest count among them.
func (l *losses) add(records []inbox.Record, places []int) (most int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.counts == nil || len(l.counts) > maxLosses {
		l.counts = map[[16]byte]int{}
	}
	for _, i := range places {
		l.counts[records[i].ID]++
		most = max(most, l.counts[records[i].ID])
	}
	return most
}
