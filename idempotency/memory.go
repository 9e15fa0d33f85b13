package idempotency

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"sync"

	"github.com/settle/settle/handler"
)

// Memory is a [Store] that remembers the most recent messages of one process.
// It forgets them on restart, and other processes do not see them. The zero
// value is ready to use.
type Memory struct {
	// Capacity is how many done messages it remembers at least; it may keep up to
	// twice as many, in about 40 bytes each. Zero means 100,000.
	Capacity int

	once  sync.Once
	seeds [2]maphash.Seed

	mu sync.Mutex
	// running has half of each fingerprint, since a collision only makes a message wait.
	running map[uint64]struct{}
	// Done messages, with a hash of each body. When recent fills up it replaces older.
	recent, older table
}

type memoryClaim struct {
	key  fingerprint
	body uint64
}

// Inbox accepts [Auto] and [Claim].
func (s *Memory) Inbox(mode Mode) (Inbox, error) {
	if s.Capacity < 0 {
		return nil, fmt.Errorf("idempotency: Memory.Capacity is %d; use 0 for the default or a positive number", s.Capacity)
	}
	if mode != Auto && mode != Claim {
		return nil, fmt.Errorf("idempotency: the in-memory store has no %v mode; use a SQL store", mode)
	}
	s.once.Do(func() {
		s.seeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}
		s.running = map[uint64]struct{}{}
	})
	return memoryInbox{s}, nil
}

type memoryInbox struct{ *Memory }

func (memoryInbox) Transactional() bool { return false }

func (s memoryInbox) Do(ctx context.Context, key Key, m *handler.Message, h handler.Handler) error {
	c, err := s.claim(key, m.Body)
	if err != nil {
		return err
	}
	done := false
	defer func() { s.finish(c, done) }()
	err = h.Handle(ctx, m)
	done = err == nil
	return err
}

func (s memoryInbox) DoBatch(ctx context.Context, keys []Key, batch []*handler.Message, h handler.BatchHandler, results []error) error {
	claims := make(map[int]memoryClaim, len(keys))
	for i, key := range keys {
		var c memoryClaim
		if c, results[i] = s.claim(key, batch[i].Body); results[i] == nil {
			claims[i] = c
		}
	}
	ran := false
	defer func() {
		for i, c := range claims {
			s.finish(c, ran && results[i] == nil)
		}
	}()
	err := RunFresh(ctx, batch, h, results, false)
	ran = err == nil
	return err
}

func (s *Memory) claim(key Key, body []byte) (memoryClaim, error) {
	fields := key.appendTo(make([]byte, 0, 128))
	c := memoryClaim{
		key:  fingerprint{maphash.Bytes(s.seeds[0], fields), maphash.Bytes(s.seeds[1], fields)},
		body: maphash.Bytes(s.seeds[0], body),
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	seen, done := s.recent.get(c.key)
	if !done {
		seen, done = s.older.get(c.key)
	}
	if done && seen == c.body {
		return c, ErrDuplicate
	}
	if done {
		return c, ErrConflict
	}
	if _, busy := s.running[c.key[0]]; busy {
		return c, ErrBusy
	}
	s.running[c.key[0]] = struct{}{}
	return c, nil
}

func (s *Memory) finish(c memoryClaim, done bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.running, c.key[0])
	if !done {
		return
	}
	if len(s.recent.entries) >= cmp.Or(s.Capacity, 100_000) {
		s.older.empty()
		s.recent, s.older = s.older, s.recent
	}
	s.recent.add(c.key, c.body)
}
