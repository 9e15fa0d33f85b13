package servicebus

import (
	"sync"
	"time"
)

// Each crash costs every message in the process a delivery. So that the broker's limit
// ends only the one that is to blame, a pump holds suspects one at a time at first, and
// releases the others, which costs nothing.
const (
	// suspectAfter is how many deliveries must have ended in silence for a message to be a suspect.
	suspectAfter = 3
	// suspectPatience is how long a suspect keeps others out.
	suspectPatience = 10 * time.Second
)

// screen reports whether the message may be held now.
func (p *pump) screen(c *receipt) bool {
	if p.losses = p.r.t.survived.suspicion(c); p.losses < suspectAfter {
		return true
	}
	if p.roomForSuspects() <= 0 {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.suspects[c] = time.Now()
	return true
}

// roomForSuspects grows as suspects turn out to be harmless.
func (p *pump) roomForSuspects() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c, since := range p.suspects {
		if time.Since(since) > suspectPatience {
			delete(p.suspects, c)
			p.cleared++
		}
	}
	if p.losses >= 2*suspectAfter { // near the broker's default limit
		return 1 - len(p.suspects)
	}
	return 1 + p.cleared/8 - len(p.suspects)
}

// survivals remembers messages whose locks this process lost and outlived, as in a network
// failure. Those deliveries say nothing against them.
type survivals struct {
	mu     sync.Mutex
	counts map[string]uint32
}

func (s *survivals) add(c *receipt) {
	const remembered = 1 << 14
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.counts == nil || len(s.counts) >= remembered {
		s.counts = map[string]uint32{}
	}
	s.counts[subjectOf(c)] = c.message.DeliveryCount
}

// suspicion counts the deliveries of a message that may have ended in a crash.
func (s *survivals) suspicion(c *receipt) int {
	n := unexplained(c)
	if n < suspectAfter {
		return n
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return min(n, int(c.message.DeliveryCount)-1-int(s.counts[subjectOf(c)]))
}
