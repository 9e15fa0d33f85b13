package rabbitmq

import (
	"sync"
	"time"

	"github.com/settle/settle/transport"
)

// sharing is how a queue treats several consumers.
type sharing int

const (
	sharingUnknown sharing = iota
	competing
	singleActive
)

// facts are what one link to a source leaves for the next.
type facts struct {
	opened          bool      // a link has passed the checks that are made only once
	args            arguments // of the source queue
	sharing         sharing
	prefetch        int
	renewed         bool          // the last link ended with errRenew
	consumerTimeout time.Duration // as the broker reported it

	// The time of the oldest dead letter, when it was read, and the depth then.
	oldestLetter, oldestRead time.Time
	oldestDepth              int
}

type history struct {
	mu    sync.Mutex
	facts facts
}

func (t *Transport) history(source transport.Source) *history {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.histories[source] == nil {
		t.histories[source] = new(history)
	}
	return t.histories[source]
}

func (h *history) load() facts {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.facts
}

func (h *history) update(change func(*facts)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change(&h.facts)
}
