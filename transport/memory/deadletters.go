package memory

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
)

const pageSize = 256

// A morgue stores dead letters by number. Removed ones leave a gap until gaps are the majority.
type morgue struct {
	slots []slot // the first is never a gap
	next  int64
	depth int
}

type slot struct {
	number  int64
	message *handler.Message // nil in a gap
	claimed bool
}

func (m *morgue) add(message handler.Message) {
	m.slots = append(m.slots, slot{number: m.next, message: &message})
	m.next++
	m.depth++
}

// find returns the index of the first slot with at least this number, and whether that letter is there.
func (m *morgue) find(number int64) (int, bool) {
	i, ok := slices.BinarySearchFunc(m.slots, number, func(s slot, n int64) int { return cmp.Compare(s.number, n) })
	return i, ok && m.slots[i].message != nil
}

func (m *morgue) remove(index int) {
	m.slots[index].message = nil
	m.depth--
	for len(m.slots) > 0 && m.slots[0].message == nil {
		m.slots = m.slots[1:]
	}
	if len(m.slots) > 2*m.depth {
		m.slots = slices.DeleteFunc(m.slots, func(s slot) bool { return s.message == nil })
	}
}

// page returns the first letters numbered in [from, end). Claiming skips those that another has claimed.
func (m *morgue) page(from, end int64, claim bool) []slot {
	var page []slot
	for i, _ := m.find(from); i < len(m.slots) && m.slots[i].number < end && len(page) < pageSize; i++ {
		if s := &m.slots[i]; s.message != nil && (!claim || !s.claimed) {
			s.claimed = s.claimed || claim
			page = append(page, *s)
		}
	}
	return page
}

type deadLetters struct {
	broker *Transport
	queue  *queue
}

// call runs fn on the broker, if it can be reached.
func (d *deadLetters) call(ctx context.Context, fn func(*morgue) error) error {
	d.broker.mu.Lock()
	defer d.broker.mu.Unlock()
	if err := d.broker.reach(ctx); err != nil {
		return err
	}
	return fn(&d.queue.dead)
}

func (d *deadLetters) Stats(ctx context.Context) (deadletter.Stats, error) {
	stats := deadletter.Stats{Name: d.queue.source.String() + ".dlq"}
	err := d.call(ctx, func(m *morgue) error {
		if stats.Depth = int64(m.depth); m.depth > 0 {
			stats.Oldest = m.slots[0].message.EnqueuedAt
		}
		return nil
	})
	return stats, err
}

func (d *deadLetters) Browse(ctx context.Context) iter.Seq2[*deadletter.Letter, error] {
	return func(yield func(*deadletter.Letter, error) bool) {
		for page, err := range d.pages(ctx, false) {
			if err != nil {
				yield(nil, err)
			}
			for _, letter := range page {
				if !yield(letter, nil) {
					return
				}
			}
		}
	}
}

func (d *deadLetters) Claim(ctx context.Context) iter.Seq2[[]*deadletter.Letter, error] {
	return d.pages(ctx, true)
}

func (d *deadLetters) pages(ctx context.Context, claim bool) iter.Seq2[[]*deadletter.Letter, error] {
	return func(yield func([]*deadletter.Letter, error) bool) {
		for from, end := int64(0), int64(-1); ; {
			var page []slot
			err := d.call(ctx, func(m *morgue) error {
				if end < 0 {
					end = m.next
				}
				page = m.page(from, end, claim)
				return nil
			})
			if err != nil {
				yield(nil, err)
			}
			if len(page) == 0 || !d.show(page, claim, yield) {
				return
			}
			from = page[len(page)-1].number + 1
		}
	}
}

func (d *deadLetters) show(page []slot, claimed bool, yield func([]*deadletter.Letter, error) bool) bool {
	if claimed {
		defer d.unclaim(page)
	}
	letters := make([]*deadletter.Letter, len(page))
	for i, s := range page {
		letters[i] = deadletter.Parse(strconv.FormatInt(s.number, 10), detach(*s.message))
	}
	return yield(letters, nil)
}

func (d *deadLetters) unclaim(page []slot) {
	d.broker.mu.Lock()
	defer d.broker.mu.Unlock()
	for _, s := range page {
		if i, ok := d.queue.dead.find(s.number); ok {
			d.queue.dead.slots[i].claimed = false
		}
	}
}

func (d *deadLetters) Remove(ctx context.Context, letters []*deadletter.Letter) error {
	return d.call(ctx, func(m *morgue) error {
		for _, letter := range letters {
			number, err := strconv.ParseInt(letter.Ref, 10, 64)
			i, ok := m.find(number)
			if err != nil || !ok || !m.slots[i].claimed {
				return fmt.Errorf("memory: dead letter %.40q is not in a page that is being claimed", letter.Ref)
			}
			m.remove(i)
		}
		return nil
	})
}

func (d *deadLetters) Send(ctx context.Context, letters []*deadletter.Letter) error {
	return d.call(ctx, func(*morgue) error {
		now := time.Now()
		for _, letter := range letters {
			m := &letter.Message
			d.queue.add(&entry{due: now, message: detach(handler.Message{
				ID: cmp.Or(m.ID, rand.Text()), Type: m.Type, Key: m.Key, CorrelationID: m.CorrelationID, ContentType: m.ContentType,
				Body: m.Body, Headers: m.Headers, EnqueuedAt: now,
			})}, now)
		}
		return nil
	})
}

func (*deadLetters) Close() error { return nil }
