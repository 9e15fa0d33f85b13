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
		// Few first words, near the end of the table, make long runs that wrap around, and
		// the second words share tags.
		key := fingerprint{random.Uint64N(20) - 10, random.Uint64N(10) << 7}
		value, found := got.get(key)
		wanted, present := want[key]
		if found != present || value != wanted || len(got.entries) != len(want) {
			t.Fatalf("step %d: got %d, %v of %d; want %d, %v of %d", step, value, found, len(got.entries), wanted, present, len(want))
		}
		switch {
		case step%997 == 0:
			got.empty()
			clear(want)
		case !present:
			got.add(key, step)
			want[key] = step
		}
	}
}
