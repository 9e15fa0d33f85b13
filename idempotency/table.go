package idempotency

// A fingerprint stands for a key in constant space and without pointers.
type fingerprint [2]uint64

// A table maps fingerprints to numbers, and never forgets just one. Every message
// looks in two, nearly always in vain, so the part that is probed is kept small enough
// for a processor's cache. With Go maps that was a fifth of the worker's time.
type table struct {
	entries []tableEntry
	// A slot is free if its tag is zero. Otherwise the tag is a byte of the key of the
	// entry at its place. There are a power of two of them, at most half in use.
	tags   []uint8
	places []uint32
}

type tableEntry struct {
	key   fingerprint
	value uint64
}

func (f fingerprint) tag() uint8 { return max(uint8(f[1]), 1) }

func (t *table) get(key fingerprint) (uint64, bool) {
	if len(t.entries) == 0 {
		return 0, false
	}
	mask := uint64(len(t.tags) - 1)
	for i := key[0] & mask; t.tags[i] != 0; i = (i + 1) & mask {
		if t.tags[i] == key.tag() && t.entries[t.places[i]].key == key {
			return t.entries[t.places[i]].value, true
		}
	}
	return 0, false
}

// add takes a key that is not in the table.
func (t *table) add(key fingerprint, value uint64) {
	from := len(t.entries)
	if t.entries = append(t.entries, tableEntry{key, value}); 2*len(t.entries) > len(t.tags) {
		size := max(2*len(t.tags), 64)
		from, t.tags, t.places = 0, make([]uint8, size), make([]uint32, size)
	}
	mask := uint64(len(t.tags) - 1)
	for place := from; place < len(t.entries); place++ {
		key := t.entries[place].key
		i := key[0] & mask
		for t.tags[i] != 0 {
			i = (i + 1) & mask
		}
		t.tags[i], t.places[i] = key.tag(), uint32(place)
	}
}

func (t *table) empty() {
	clear(t.tags)
	t.entries = t.entries[:0]
}
