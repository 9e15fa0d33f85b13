package kafka

import (
	"slices"

	"github.com/settle/settle/transport"
)

// A tracker knows which records of one partition are unfinished. It lists only
// those, so gaps from compaction and transactions need no care: any offset that
// was passed and is not on the list is finished.
type tracker struct {
	first, last *entry
	// next is the offset after the last record passed, and epoch that record's leader epoch.
	next  int64
	epoch int32
	// inherited is what an earlier owner stored, less what has been passed.
	inherited checkpoint
}

// An entry is an unfinished record.
type entry struct {
	before, after *entry
	offset        int64
	epoch         int32
	state         entryState
	mark          *transport.Mark
}

type entryState uint8

const (
	held entryState = iota
	released
	finished
)

func newTracker(c checkpoint) tracker { return tracker{next: c.offset, epoch: c.epoch, inherited: c} }

// pass moves over the next record of the log. It reports whether an earlier owner
// finished the record, and otherwise returns the mark that it left.
func (t *tracker) pass(offset int64, epoch int32) (done bool, mark *transport.Mark) {
	t.next, t.epoch = offset+1, epoch
	c := &t.inherited
	if len(c.finished) == 0 && len(c.marks) == 0 {
		return false, nil
	}
	if epoch > c.lastEpoch { // the log was cut and written again, so these are other records
		c.finished, c.marks = nil, nil
		return false, nil
	}
	for len(c.marks) > 0 && c.marks[0].offset <= offset {
		if c.marks[0].offset == offset {
			mark = c.marks[0].mark
		}
		c.marks = c.marks[1:]
	}
	done = c.finished.skip(offset) > offset
	c.finished = c.finished.from(t.next)
	return done, mark
}

// suspects reports whether an earlier owner may have been running the record when it went.
func (t *tracker) suspects(offset int64) bool { return offset < t.inherited.reach }

// hold lists the record that was just passed as unfinished.
func (t *tracker) hold(e *entry, mark *transport.Mark) {
	*e = entry{before: t.last, offset: t.next - 1, epoch: t.epoch, mark: mark}
	if t.last == nil {
		t.first = e
	} else {
		t.last.after = e
	}
	t.last = e
}

func (t *tracker) finish(e *entry) {
	if e.before == nil {
		t.first = e.after
	} else {
		e.before.after = e.after
	}
	if e.after == nil {
		t.last = e.before
	} else {
		e.after.before = e.before
	}
	e.before, e.after, e.mark, e.state = nil, nil, nil, finished
}

// checkpoint describes the partition as if its owner stopped now: the reach covers
// what is held and not released, and what was suspect already.
func (t *tracker) checkpoint() checkpoint {
	c := checkpoint{offset: t.next, epoch: t.epoch, lastEpoch: t.epoch}
	if t.first != nil {
		c.offset, c.epoch = t.first.offset, t.first.epoch
	}
	c.reach = max(c.offset, t.inherited.reach)
	from := c.offset
	for e := t.first; e != nil; e = e.after {
		c.finished, from = c.finished.extend(span{from, e.offset}), e.offset+1
		if e.state == held {
			c.reach = max(c.reach, from)
		}
		if e.mark != nil {
			c.marks = append(c.marks, markAt{e.offset, e.mark})
		}
	}
	c.finished = c.finished.extend(span{from, t.next})
	if rest := t.inherited; len(rest.finished) > 0 || len(rest.marks) > 0 {
		for _, s := range rest.finished {
			c.finished = c.finished.extend(span{max(s.start, t.next), s.end})
		}
		c.marks, c.lastEpoch = slices.Concat(c.marks, rest.marks), rest.lastEpoch
	}
	return c
}
