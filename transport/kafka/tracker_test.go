package kafka

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/settle/settle/transport"
)

// A model is a partition as plain sets, beside the tracker of its current owner.
type model struct {
	log      []int64 // with gaps
	finished map[int64]bool
	marks    map[int64]*transport.Mark
	// started holds the records that were held, and not released, when an owner went.
	started map[int64]bool

	tracker tracker
	held    map[int64]*entry
	encoder encoder
}

func (m *model) fetch(t *rapid.T) {
	i, _ := slices.BinarySearch(m.log, m.tracker.next)
	if i == len(m.log) {
		t.Skip("at the end of the log")
	}
	offset := m.log[i]
	done, mark := m.tracker.pass(offset, 0)
	if done != m.finished[offset] {
		t.Fatalf("offset %d: the tracker says finished=%t", offset, done)
	}
	if done {
		return
	}
	if !cmp.Equal(mark, m.marks[offset]) {
		t.Fatalf("offset %d has mark %v, want %v", offset, mark, m.marks[offset])
	}
	if m.started[offset] && !m.tracker.suspects(offset) {
		t.Fatalf("offset %d was never given back, and is not suspect", offset)
	}
	m.held[offset] = new(entry)
	m.tracker.hold(m.held[offset], mark)
}

func (m *model) anyHeld(t *rapid.T) *entry {
	if len(m.held) == 0 {
		t.Skip("nothing is held")
	}
	return m.held[rapid.SampledFrom(slices.Sorted(maps.Keys(m.held))).Draw(t, "offset")]
}

// handOver moves the partition to a new owner, through metadata of at most limit bytes.
func (m *model) handOver(t *rapid.T, limit int) {
	before := m.tracker.checkpoint()
	metadata, _ := m.encoder.encode(before, [16]byte{1}, limit)
	after, err := commit{offset: before.offset, metadata: metadata}.decode([16]byte{1})
	if err != nil || len(metadata) > limit {
		t.Fatalf("%d bytes of metadata, with a limit of %d, decode with %v", len(metadata), limit, err)
	}
	for offset := range m.held {
		m.started[offset] = true
	}
	if limit < metadataLimit { // it may forget, but only the highest offsets, and it invents nothing
		forgot := false
		for _, offset := range m.log {
			kept := offset < after.offset || after.finished.skip(offset) > offset
			if kept && (forgot || !m.finished[offset]) {
				t.Fatalf("offset %d counts as finished in %+v", offset, after)
			}
			forgot, m.finished[offset] = forgot || m.finished[offset] && !kept, kept
		}
		maps.DeleteFunc(m.marks, func(offset int64, _ *transport.Mark) bool {
			return !slices.ContainsFunc(after.marks, func(e markAt) bool { return e.offset == offset })
		})
		if metadata == "" {
			clear(m.started)
		}
	}
	m.tracker, m.held = newTracker(after), map[int64]*entry{}
}

func TestTrackerAgreesWithASimpleModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &model{finished: map[int64]bool{}, marks: map[int64]*transport.Mark{}, started: map[int64]bool{}, held: map[int64]*entry{}}
		var offset int64
		for _, gap := range rapid.SliceOfN(rapid.SampledFrom([]int64{0, 0, 0, 1, 2, 1000}), 20, 80).Draw(t, "gaps") {
			m.log, offset = append(m.log, offset+gap), offset+gap+1
		}
		t.Repeat(map[string]func(*rapid.T){
			"fetch": func(t *rapid.T) {
				for range rapid.IntRange(1, 8).Draw(t, "records") {
					if m.fetch(t); m.tracker.next == offset {
						break
					}
				}
			},
			"finish": func(t *rapid.T) {
				e := m.anyHeld(t)
				m.tracker.finish(e)
				m.finished[e.offset] = true
				delete(m.held, e.offset)
				delete(m.marks, e.offset)
			},
			"note": func(t *rapid.T) {
				e := m.anyHeld(t)
				e.mark = &transport.Mark{Attempts: rapid.IntRange(0, 9).Draw(t, "attempts"), Runners: make([]uint32, rapid.IntRange(1, 3).Draw(t, "runners"))}
				m.marks[e.offset] = e.mark
			},
			"release": func(t *rapid.T) {
				e := m.anyHeld(t)
				e.state = released
				delete(m.held, e.offset)
			},
			"hand over":         func(t *rapid.T) { m.handOver(t, metadataLimit) },
			"hand over cramped": func(t *rapid.T) { m.handOver(t, rapid.IntRange(10, 50).Draw(t, "limit")) },
			"": func(t *rapid.T) {
				want := m.tracker.next
				if i := slices.IndexFunc(m.log, func(o int64) bool { return !m.finished[o] }); i >= 0 {
					want = min(want, m.log[i])
				}
				if got := m.tracker.checkpoint().offset; got != want {
					t.Fatalf("the commit is at %d, want %d", got, want)
				}
			},
		})
	})
}

func TestSpansAgreeWithASet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = 40
		var got spans
		var want [size + 1]bool
		for _, batch := range rapid.SliceOf(rapid.SliceOf(rapid.Int64Range(0, size-1))).Draw(t, "batches") {
			var added []span
			for _, n := range batch {
				added, want[n] = append(added, span{n, n + 1}), true
			}
			got = got.union(spansOf(added))
		}
		var above int64
		for n := int64(size); n >= 0; n-- {
			if want[n] {
				above++
			}
			if got.skip(n) != n+int64(slices.Index(want[n:], false)) || got.count(span{n, size}) != above {
				t.Fatalf("%v is wrong at %d", got, n)
			}
		}
	})
}

func TestRecordsOfALaterLeaderAreNotTakenForFinishedOnes(t *testing.T) {
	tr := newTracker(checkpoint{offset: 1, finished: spans{{2, 9}}, lastEpoch: 4})
	if done, _ := tr.pass(2, 4); !done {
		t.Error("a record of the same leader is not finished")
	}
	if done, _ := tr.pass(3, 5); done || len(tr.checkpoint().finished) > 0 {
		t.Error("a record that was written over a finished one counts as finished")
	}
}

func TestResumeNeverSkipsWhatTheLogHolds(t *testing.T) {
	stored := checkpoint{offset: 10, epoch: 2, reach: 500, finished: spans{{12, 20}}}
	for name, c := range map[string]struct {
		log     span
		want    checkpoint
		skipped int64
	}{
		"intact":            {span{0, 30}, checkpoint{offset: 10, epoch: 2, reach: 30, finished: spans{{12, 20}}}, 0},
		"cut below the map": {span{0, 15}, checkpoint{offset: 10, epoch: 2, reach: 15}, 0},
		"cut below it all":  {span{3, 8}, checkpoint{offset: 3, epoch: -1, reach: 3}, 0},
		"start deleted":     {span{25, 30}, checkpoint{offset: 25, epoch: -1, reach: 30}, 7},
	} {
		got, skipped := resume(&stored, c.log, StartLatest)
		if diff := diffCheckpoints(c.want, got); diff != "" || skipped != c.skipped {
			t.Errorf("%s: skipped %d, want %d\n%s", name, skipped, c.skipped, diff)
		}
	}
}

func diffCheckpoints(want, got checkpoint) string {
	return cmp.Diff(want, got, cmp.AllowUnexported(checkpoint{}, span{}, markAt{}), cmpopts.EquateEmpty())
}

func TestWatchedMarksAreTheLastToGo(t *testing.T) {
	var c checkpoint
	for i := range int64(2000) {
		c.marks = append(c.marks, markAt{i, &transport.Mark{Attempts: 1, Due: time.UnixMilli(1e12 + i*i*7919)}})
	}
	for i := range int64(1024) {
		c.marks = append(c.marks, markAt{2000 + i, &transport.Mark{Runners: []uint32{4_000_000_000}}})
	}
	metadata, kept := new(encoder).encode(c, [16]byte{}, metadataLimit)
	got, err := commit{metadata: metadata}.decode([16]byte{})
	if n := len(got.marks); err != nil || !kept || n <= 1024 || n == len(c.marks) || !got.marks[n-1024].watched() {
		t.Errorf("kept %d marks (%t, %v), want every watched one and some others", n, kept, err)
	}
	if _, kept := new(encoder).encode(c, [16]byte{}, 40); kept {
		t.Error("40 bytes are said to hold 1,024 marks")
	}
}

// This is the example in docs/kafka.md, which every later version must read.
func TestVersionOneMetadataStillReads(t *testing.T) {
	want := checkpoint{offset: 100, reach: 356, finished: spans{{101, 105}, {106, 110}}, marks: []markAt{{105, &transport.Mark{Attempts: 2}}}}
	const stored = "settle1:gAIBAgEEAQQFCTEgMiAwIDAgMJtvPas"
	got, err := commit{offset: 100, metadata: stored}.decode([16]byte{})
	if diff := diffCheckpoints(want, got); diff != "" || err != nil {
		now, _ := new(encoder).encode(want, [16]byte{}, metadataLimit)
		t.Errorf("%v; it is now written as %s\n%s", err, now, diff)
	}
	if _, err := (commit{offset: 100, metadata: stored}).decode([16]byte{1}); err == nil {
		t.Error("it also reads for another topic")
	}
}

// FuzzMetadata gives its input a good checksum, or it would hardly get past that.
func FuzzMetadata(f *testing.F) {
	seed := checkpoint{offset: 5, reach: 9, finished: spans{{6, 8}}, marks: []markAt{{5, &transport.Mark{Attempts: 1, Runners: []uint32{3}}}}}
	f.Add(seed.payload(), int64(5), false)
	f.Add(new(encoder).deflate(seed.payload()), int64(5), true)
	f.Add(new(encoder).deflate(make([]byte, 2*payloadLimit)), int64(0), true)
	f.Add(bytes.Repeat([]byte{0xff}, 30), int64(1<<62), false)
	var e encoder
	f.Fuzz(func(t *testing.T, payload []byte, offset int64, deflated bool) {
		prefix := map[bool]string{false: plainPrefix, true: deflatedPrefix}[deflated]
		sealed := binary.BigEndian.AppendUint32(slices.Clone(payload), checksum([16]byte{}, offset, payload))
		for _, metadata := range []string{prefix + string(payload), prefix + base64.RawURLEncoding.EncodeToString(sealed)} {
			c, err := commit{offset: offset, metadata: metadata}.decode([16]byte{})
			if c.offset != offset || c.reach < offset || err != nil && len(c.finished)+len(c.marks) > 0 {
				t.Fatalf("%+v is not safe to start from at %d (%v)", c, offset, err)
			}
			if err != nil {
				continue
			}
			written, _ := e.encode(c, [16]byte{}, 4*payloadLimit)
			again, err := commit{offset: offset, metadata: written}.decode([16]byte{})
			if diff := diffCheckpoints(c, again); diff != "" || err != nil {
				t.Fatalf("it does not survive being written: %v\n%s", err, diff)
			}
		}
	})
}
