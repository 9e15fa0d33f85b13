package memory

import (
	"cmp"
	"container/list"
	"errors"
	"slices"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/minheap"
	"github.com/settle/settle/transport"
)

// An entry is a stored message. The message itself never changes once added.
type entry struct {
	message     handler.Message
	due         time.Time
	mark        *transport.Mark
	redelivered bool
}

func compareEntries(a, b *entry) int {
	return cmp.Or(a.due.Compare(b.due), cmp.Compare(a.message.Origin.Offset, b.message.Origin.Offset))
}

func (e *entry) Before(other *entry) bool { return compareEntries(e, other) < 0 }
func (*entry) PlaceAt(int)                {}

// A lane holds the waiting messages of one key, or all those without a key.
type lane struct {
	key      string
	returned minheap.Heap[*entry] // these go first
	fresh    []*entry
	session  *lock // set while a receiver owns the key

	in    *minheap.Heap[*lane] // where it is on offer, if anywhere
	index int
}

func (l *lane) head() *entry {
	switch {
	case len(l.returned) > 0:
		return l.returned[0]
	case len(l.fresh) > 0:
		return l.fresh[0]
	}
	return nil
}

func (l *lane) pop() *entry {
	e := l.head()
	if len(l.returned) > 0 {
		l.returned.Remove(0)
	} else {
		l.fresh[0], l.fresh = nil, l.fresh[1:]
	}
	return e
}

func (l *lane) Before(other *lane) bool { return l.head().Before(other.head()) }
func (l *lane) PlaceAt(index int)       { l.index = index }

func (l *lane) withdraw() {
	if l.in != nil {
		l.in.Remove(l.index)
		l.in = nil
	}
}

// A lock is a receiver's hold on one message, or on a key and the messages taken from it.
type lock struct {
	owner     *receiver
	lease     *transport.Lease
	lane      *lane    // nil for one message
	held      *receipt // a list, with the released ones
	unsettled int
	releasing bool // no more may be taken under it

	expiry time.Time     // zero for never
	place  *list.Element // nil once it has ended
}

// A queue is one source's messages. Time acts on it only through advance.
type queue struct {
	source    transport.Source
	offset    int64 // the next to give out
	waiting   int64 // in lanes
	lanes     map[string]*lane
	free      minheap.Heap[*lane] // lanes that have messages and no owner
	scheduled minheap.Heap[*entry]
	locks     list.List // soonest to expire first
	changed   signal
	dead      morgue
}

var errExpired = errors.New("memory: the lock expired")

func newQueue(source transport.Source) *queue {
	return &queue{source: source, lanes: map[string]*lane{}}
}

func (q *queue) add(e *entry, now time.Time) {
	q.advance(now)
	e.message.Origin = handler.Origin{Entity: q.source.Name, Offset: q.offset}
	q.offset++
	if e.due.After(now) {
		q.scheduled.Add(e)
		q.changed.raise()
		return
	}
	q.enqueue(e)
}

func (q *queue) enqueue(e *entry) {
	l := q.lane(e.message.Key)
	l.fresh = append(l.fresh, e)
	q.waiting++
	q.offer(l)
}

func (q *queue) lane(key string) *lane {
	l := q.lanes[key]
	if l == nil {
		l = &lane{key: key}
		q.lanes[key] = l
	}
	return l
}

// offer puts a lane where those who may take from it will look, or forgets an idle one.
func (q *queue) offer(l *lane) {
	switch {
	case l.in != nil:
		return
	case l.head() == nil:
		if l.session == nil {
			delete(q.lanes, l.key)
		}
		return
	case l.session == nil:
		l.in = &q.free
	case l.session.releasing:
		return
	default:
		l.in = &l.session.owner.owned
	}
	l.in.Add(l)
	q.changed.raise()
}

// advance lets due messages in and ends expired locks. It returns when it next
// has something to do, or the zero time.
func (q *queue) advance(now time.Time) (next time.Time) {
	for q.locks.Len() > 0 {
		k, _ := q.locks.Front().Value.(*lock)
		if next = k.expiry; next.IsZero() || next.After(now) {
			break
		}
		next = time.Time{}
		q.revoke(k, errExpired)
	}
	for len(q.scheduled) > 0 {
		e := q.scheduled[0]
		if e.due.After(now) {
			if next.IsZero() || e.due.Before(next) {
				next = e.due
			}
			break
		}
		q.scheduled.Remove(0)
		q.enqueue(e)
	}
	return next
}

func (q *queue) revoke(k *lock, cause error) {
	k.lease.Lose(cause)
	q.unlock(k)
}

// unlock ends a lock, and puts what it still holds back in its old place.
func (q *queue) unlock(k *lock) {
	q.locks.Remove(k.place)
	k.place = nil
	for r := k.held; r != nil; r = r.next {
		r.entry.redelivered = r.entry.redelivered || !r.settled
		l := q.lane(r.entry.message.Key)
		l.withdraw()
		l.returned.Add(r.entry)
		q.waiting++
		q.offer(l)
	}
	if l := k.lane; l != nil {
		l.withdraw()
		l.session = nil
		q.offer(l)
	}
}

func (q *queue) snapshot() []*entry {
	q.advance(time.Now())
	all := slices.Clone([]*entry(q.scheduled))
	for _, l := range q.lanes {
		all = append(append(all, l.returned...), l.fresh...)
	}
	slices.SortFunc(all, compareEntries)
	return all
}
