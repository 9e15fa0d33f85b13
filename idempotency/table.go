package idempotency

// A fingerprint stands for a key in constant space and without pointers. Its second
// word is never zero.
type fingerprint [2]uint64

// A table maps fingerprints to numbers by linear probing. Every message goes through
// three of them, and a Go map, which would hash each hash again and take two cache
// misses for each look-up, made that a fifth of the worker's time.
type table struct {
	slots []tableSlot // a power of two of them, at most half in use
	count int
}

type tableSlot struct {
	key   fingerprint
	value uint64
}

func (s *tableSlot) free() bool { return s.key[1] == 0 }

// find returns the slot that has key, or else the free one where it belongs.
func (t *table) find(key fingerprint) uint64 {
	mask := uint64(len(t.slots) - 1)
	i := key[0] & mask
	for !t.slots[i].free() && t.slots[i].key != key {
		i = (i + 1) & mask
	}
	return i
}

func (t *table) get(key fingerprint) (uint64, bool) {
	if t.count == 0 {
		return 0, false
	}
	slot := &t.slots[t.find(key)]
	return slot.value, !slot.free()
}

// add takes a key that is not in the table.
func (t *table) add(key fingerprint, value uint64) {
	if t.count++; 2*t.count > len(t.slots) {
		old := t.slots
		t.slots = make([]tableSlot, max(2*len(old), 64))
		for _, slot := range old {
			if !slot.free() {
				t.slots[t.find(slot.key)] = slot
			}
		}
	}
	t.slots[t.find(key)] = tableSlot{key, value}
}

// remove takes a key that is in the table, and puts back those that had probed past it.
func (t *table) remove(key fingerprint) {
	t.count--
	mask := uint64(len(t.slots) - 1)
	i := t.find(key)
	t.slots[i] = tableSlot{}
	for i = (i + 1) & mask; !t.slots[i].free(); i = (i + 1) & mask {
		slot := t.slots[i]
		t.slots[i] = tableSlot{}
		t.slots[t.find(slot.key)] = slot
	}
}

func (t *table) empty() {
	clear(t.slots)
	t.count = 0
}
