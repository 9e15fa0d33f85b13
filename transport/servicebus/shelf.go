package servicebus

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/transport"
)

const (
	firstPage    = 32
	maxPage      = 4096
	maxPageBytes = 16 << 20
	// pageTime is how long the caller should take over a page. A slow one gets small
	// pages, so that few locks need renewing and other operators get their share.
	pageTime = time.Second
	// shelfCredit bounds the letters on their way, whose sizes are not yet known.
	shelfCredit = 1024
)

// A claimed letter is on a shelf, or in a page that the caller has.
type claimed struct {
	arrival
	shelf    *shelf
	letter   *deadletter.Letter
	sequence int64
	lockTime time.Duration
	lease    *transport.Lease
	settling atomic.Bool
	removed  atomic.Bool
}

// putDown stops renewing the letter's lock, and returns it.
func (h *claimed) putDown() lock {
	h.lease.Release()
	return lock{h.grip(), value(h.message.LockedUntil).Unix()}
}

// A shelf receives a claim's next page while the caller has the last, and keeps it locked.
type shelf struct {
	q       *deadLetters
	entity  entity
	feed    *feed
	life    context.Context // the link's
	stocked chan struct{}

	mu      sync.Mutex
	letters []*claimed
	bytes   int
	size    int // of the next page
	largest int // a recent letter's bytes
}

// run stocks the shelf until ctx ends.
func (s *shelf) run(ctx context.Context) {
	for {
		s.stock()
		select {
		case <-s.feed.ready:
		case <-ctx.Done():
			return
		}
	}
}

// stock takes in what has arrived, and asks for the rest of the page.
func (s *shelf) stock() {
	s.mu.Lock()
	defer s.mu.Unlock()
	arrivals := s.feed.drain()
	for _, a := range arrivals {
		h := s.hold(a)
		size := h.letter.Message.Size()
		s.letters, s.bytes, s.largest = append(s.letters, h), s.bytes+size, max(s.largest, size)
	}
	s.feed.want(min(s.room(), shelfCredit))
	if len(arrivals) > 0 {
		nudge(s.stocked)
	}
}

func (s *shelf) room() int {
	largest := max(s.largest, 1)
	return min(s.size-len(s.letters), (maxPageBytes-s.bytes+largest-1)/largest)
}

func (s *shelf) hold(a arrival) *claimed {
	t, m := s.q.t, a.message
	h := &claimed{arrival: a, shelf: s, letter: s.q.letter(s.entity, m), sequence: value(m.SequenceNumber), lockTime: t.clock.left(value(m.LockedUntil))}
	h.lease = transport.NewExpiringLease(h.lockTime, func(ctx context.Context) (time.Duration, error) {
		ttl, err := t.renew(ctx, s.feed.link, m)
		return ttl, explain(err, rightListen, s.entity)
	})
	h.lease.Hold()
	return h
}

// await returns once the page is full or has the letter numbered last, or letters stop coming.
func (s *shelf) await(ctx context.Context, last int64, patience time.Duration) (found bool) {
	late := time.After(patience + pageTime)
	for {
		s.mu.Lock()
		found = len(s.letters) > 0
		done := found && (s.room() <= 0 || s.letters[len(s.letters)-1].sequence == last)
		s.mu.Unlock()
		if done {
			return true
		}
		if found {
			patience = claimIdle / 20
		}
		select {
		case <-s.stocked:
			continue
		case <-time.After(patience):
		case <-late:
		case <-s.life.Done():
		case <-ctx.Done():
		}
		return found
	}
}

func (s *shelf) holds(such func(*claimed) bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.letters, such)
}

// take empties the shelf, and starts on a page of the given size.
func (s *shelf) take(next int) (letters []*claimed, full bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	letters, full = s.letters, s.room() <= 0
	s.letters, s.bytes, s.size, s.largest = nil, 0, next, s.largest-s.largest/8
	nudge(s.feed.ready)
	return letters, full
}

// nextSize is the size of a page for a caller that took so long over n letters.
func nextSize(n int, took time.Duration) int {
	return int(min(max(time.Duration(n)*pageTime/max(took, 1), firstPage), maxPage))
}
