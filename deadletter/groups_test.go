package deadletter_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/settle/settle/deadletter"
)

func TestFilterSelects(t *testing.T) {
	m, _ := filled(6, func(i int, l *deadletter.Letter) {
		if i == 5 {
			l.Message.Type, l.Record.DeadAt = "Refund", time.Time{}
			l.Message.Headers = l.Message.Headers.With("raw", []byte("ÉCLAIR"))
		}
	})
	for want, f := range map[string]deadletter.Filter{
		"0 1 2 3 4 5": {},
		"1 4":         {Reasons: []string{"ValidationFailed", "Other"}},
		"5":           {Types: []string{"Refund"}, Text: "éclair", Headers: map[string]string{"raw": ""}},
		"0 3":         {Causes: []string{letter(300).Cause().ID}},
		"2 3":         {Since: noon.Add(2 * time.Minute), Before: noon.Add(4 * time.Minute)},
		"0":           {Before: noon.Add(time.Second)},
		"1 5":         {Headers: map[string]string{"tenant": "north", "shard": "1"}},
		"2 5":         {Text: "NO CUSTOMER"},
		"4":           {Text: `{"order":4`},
		"3":           {IDs: []string{"order-3", "order-4"}, Refs: []string{"2", "3"}},
		"":            {Text: "\xff(", Headers: map[string]string{"tenant": "north"}},
	} {
		if got := strings.ReplaceAll(strings.Join(listIDs(t, m, f), " "), "order-", ""); got != want {
			t.Errorf("%+v selects %q, want %q", f, got, want)
		}
	}
}

func causeOf(err, stack string) deadletter.Cause {
	return (&deadletter.Letter{Record: deadletter.Record{Reason: "R", Error: err, Stack: stack}}).Cause()
}

func TestCauseMasksWhatVaries(t *testing.T) {
	for err, want := range map[string]string{
		"order 4711: quantity -3 is negative":                 "order #: quantity # is negative",
		"no row for 6f1c0e0a-9c0b-4b0e-8d57-0c6f6f1d2a11.":    "no row for #.",
		"dial tcp 10.0.0.7:5432: connect: connection refused": "dial tcp #: connect: connection refused",
		"expired at 2026-03-01T12:00:00.5+01:00 after 1.5s":   "expired at # after #",
		`Get "https://pay.example/v1/a?b=c": EOF`:             `Get "#": EOF`,
		"can't find user 'o\\'neil', it's gone":               "can't find user '#', it's gone",
		"mail to ann.lee@example.org bounced":                 "mail to # bounced",
		"items [1, 2, 3] missing\n\tECONNREFUSED":             "items [#] missing ECONNREFUSED",
		"java.lang.NullPointerException: INSUFFICIENT_FUNDS":  "java.lang.NullPointerException: INSUFFICIENT_FUNDS",
		`an "open quote`: `an "open quote`,
	} {
		if got := causeOf(err, "").Pattern; got != want {
			t.Errorf("%q is masked as %q, want %q", err, got, want)
		}
	}
}

func TestRandomIDsWithoutDigitsMakeNoGroupsOfTheirOwn(t *testing.T) {
	const upper, lower, digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz", "0123456789"
	random := rand.New(rand.NewPCG(1, 2))
	for _, kind := range []struct {
		prefix, alphabet string
		length           int
	}{{"", digits + "abcdef", 8}, {"", upper + "234567", 26}, {"cus_", upper + lower + digits, 14}} {
		for range 3000 {
			id := []byte(kind.prefix)
			for range kind.length {
				id = append(id, kind.alphabet[random.IntN(len(kind.alphabet))])
			}
			if got := causeOf("no "+string(id)+" here", "").Pattern; got != "no # here" {
				t.Fatalf("got %q", got)
			}
		}
	}
}

func stackOf(f func()) (stack string) {
	defer func() { _, stack = recover(), string(debug.Stack()) }()
	f()
	return ""
}

//go:noinline
func writeNilMap() { map[int]int(nil)[0]++ } //nolint:staticcheck // the panic is the point

func TestPanicsAreGroupedByPlace(t *testing.T) {
	stack := stackOf(writeNilMap)
	a, b, c := causeOf("one thing", stack), causeOf("another", stack), causeOf("one thing", stackOf(func() { panic("x") }))
	if a != b || a.ID == c.ID || !strings.HasPrefix(a.Pattern, "panic in deadletter_test.writeNilMap at groups_test.go:") {
		t.Errorf("got %v, %v and %v", a, b, c)
	}
	if got := causeOf("bad 7", "java.io.IOException: bad 7\n\tat a.B.c(B.java:12)\n").Pattern; got != "bad #" {
		t.Errorf("a Java stack gives %q", got)
	}
}

func FuzzCause(f *testing.F) {
	f.Add(`a "b\" 1.2, c'd`, "panic()\n\t/a.go:1 +0x1\nf(1)\n\tb.go:2")
	f.Fuzz(func(t *testing.T, err, stack string) {
		if p := causeOf(err, stack).Pattern; len(p) > 240 || !utf8.ValidString(p) {
			t.Errorf("got %q", p)
		}
	})
}

func TestThreeCausesShowAsThreeGroups(t *testing.T) {
	m, _ := filled(3001)
	s, err := m.Groups(t.Context(), deadletter.Filter{}, nil)
	if err != nil || len(s.Groups) != 3 || s.Total != 3001 || s.Step != time.Hour || !s.Start.Equal(noon) {
		t.Fatalf("got %d groups of %d in steps of %v from %v, %v", len(s.Groups), s.Total, s.Step, s.Start, err)
	}
	g := s.Groups[0]
	want := append(slices.Repeat([]int{20}, 50), 1)
	if g.Count != 1001 || g.Pattern != "charge #: gateway answered #" || !g.First.Equal(noon) || !g.Last.Equal(noon.Add(50*time.Hour)) || !slices.Equal(g.Arrivals, want) {
		t.Errorf("the largest group is %+v", g)
	}
}

func TestGroupsOfCappedQueueAreSaidToBePartial(t *testing.T) {
	m, q := filled(30)
	q.Cap = 10
	if s, err := m.Groups(t.Context(), deadletter.Filter{}, nil); !errors.Is(err, deadletter.ErrPartial) || s.Total != 10 {
		t.Errorf("got %d, %v", s.Total, err)
	}
}

// A stream is a queue whose letters are made as they are read.
type stream struct {
	deadletter.Queue
	length int
	make   func(int) *deadletter.Letter
}

func (s stream) Browse(context.Context) iter.Seq2[*deadletter.Letter, error] {
	return func(yield func(*deadletter.Letter, error) bool) {
		for i := 0; i < s.length && yield(s.make(i), nil); i++ {
		}
	}
}

func liveHeap() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestDistinctErrorsNeitherFillMemoryNorHideLateGroup(t *testing.T) {
	n := 50_000
	if os.Getenv("SETTLE_TEST_FULL") != "" {
		n = 1_000_000
	}
	before, grown := liveHeap(), 0
	m := deadletter.Manager{Source: "orders", Queue: stream{length: n, make: func(i int) *deadletter.Letter {
		if i == n-1 {
			grown = liveHeap() - before
		}
		word := strings.Map(func(r rune) rune { return r - '0' + 'g' }, fmt.Sprint(i))
		if i > n/2 && i%10 == 0 {
			word = "late"
		}
		return &deadletter.Letter{Record: deadletter.Record{Error: "unknown " + word, DeadAt: noon.Add(time.Duration(i) * time.Second)}}
	}}}
	s, err := m.Groups(t.Context(), deadletter.Filter{}, nil)
	counted := s.Other
	for _, g := range s.Groups {
		counted += g.Count
	}
	if g := s.Groups[0]; err != nil || counted != n || grown > 4<<20 || g.Pattern != "unknown late" || g.Count != n/20-1 || !g.AtLeast {
		t.Errorf("counted %d in %d bytes, %v; the largest group is %v with %d", counted, grown, err, g.Cause, g.Count)
	}
}

func BenchmarkGroups(b *testing.B) {
	letters := []*deadletter.Letter{letter(0), letter(1), letter(2)}
	m := deadletter.Manager{Source: "orders", Queue: stream{length: b.N, make: func(i int) *deadletter.Letter { return letters[i%3] }}}
	if _, err := m.Groups(b.Context(), deadletter.Filter{}, nil); err != nil {
		b.Fatal(err)
	}
}
