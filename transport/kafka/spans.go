package kafka

import (
	"cmp"
	"slices"
	"sort"
)

// A span is the offsets from start up to, but not including, end.
type span struct{ start, end int64 }

// spans is a set of offsets. Its spans are sorted, not empty, and do not touch.
type spans []span

// from returns the spans that end after offset. The first may start before it.
func (s spans) from(offset int64) spans {
	return s[sort.Search(len(s), func(i int) bool { return s[i].end > offset }):]
}

// skip returns the first offset, from this one on, that is not in the set.
func (s spans) skip(offset int64) int64 {
	if rest := s.from(offset); len(rest) > 0 && rest[0].start <= offset {
		return rest[0].end
	}
	return offset
}

// count says how many offsets of a span are in the set.
func (s spans) count(within span) (n int64) {
	for _, e := range s.from(within.start) {
		if e.start >= within.end {
			break
		}
		n += min(e.end, within.end) - max(e.start, within.start)
	}
	return n
}

// extend adds a span that starts no earlier than the last one does.
func (s spans) extend(e span) spans {
	switch last := len(s) - 1; {
	case e.end <= e.start:
	case last >= 0 && e.start <= s[last].end:
		s[last].end = max(s[last].end, e.end)
	default:
		return append(s, e)
	}
	return s
}

// union adds other in place, and takes time only for the part of s that other reaches into.
func (s spans) union(other spans) spans {
	if len(other) == 0 {
		return s
	}
	first := len(s) - len(s.from(other[0].start-1))
	end := sort.Search(len(s), func(i int) bool { return s[i].start > other[len(other)-1].end })
	return slices.Replace(s, first, end, spansOf(slices.Concat(s[first:end], other))...)
}

// spansOf makes a set of any spans, in place.
func spansOf(all []span) spans {
	slices.SortFunc(all, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	set := spans(all[:0])
	for _, e := range all {
		set = set.extend(e)
	}
	return set
}
