package idempotency

import (
	"math/rand/v2"
	"testing"
)

func TestTableAgreesWithAMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var got table
	want := map[fingerprint]uint64{}
	for step := range uint64(100_000) {
		// Few first words, near the end of the table, make long runs that wrap around.
		key := fingerprint{random.Uint64N(20) - 10, 1 + random.Uint64N(10)}
		value, found := got.get(key)
		wanted, present := want[key]
		if found != present || value != wanted || got.count != len(want) {
			t.Fatalf("step %d: got %d, %v of %d; want %d, %v of %d", step, value, found, got.count, wanted, present, len(want))
		}
		switch {
		case step%9973 == 0:
			got.empty()
			clear(want)
		case present:
			got.remove(key)
			delete(want, key)
		default:
			got.add(key, step)
			want[key] = step
		}
	}
}
