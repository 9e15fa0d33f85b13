package idempotency_test

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
)

func ExampleMemory() {
	inbox, _ := new(idempotency.Memory).Inbox(idempotency.Auto)
	key := idempotency.Key{Consumer: "orders", ID: "42"}
	ship := handler.Func(func(_ context.Context, m *handler.Message) error {
		fmt.Printf("shipping %s\n", m.Body)
		return nil
	})
	for _, body := range []string{"a book", "a book", "a lamp"} {
		if err := inbox.Do(context.Background(), key, &handler.Message{Body: []byte(body)}, ship); err != nil {
			fmt.Println(err)
		}
	}
	// Output:
	// shipping a book
	// the message is done already
	// a message with the same id and a different body is done already
}

// Databases and other services hold these values. They come from sha256sum.
func TestStoredHashesNeverChange(t *testing.T) {
	key := idempotency.Key{Consumer: "orders", Type: "Placed", ID: "42"}
	sum, digest := key.Sum(), idempotency.Digest([]byte("abc"))
	got := []string{hex.EncodeToString(sum[:]), key.Token(), hex.EncodeToString(digest[:])}
	if want := []string{"ab898813cf13e6b0c596ac30a33b2903", "ab898813-cf13-86b0-8596-ac30a33b2903", "ba7816bf8f01cfea414140de5dae2223"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestKeysAreEqualExactlyWhenTheirSumsAndTokensAre(t *testing.T) {
	uuid := regexp.MustCompile(`^[0-9a-f]{8}-[0-9a-f]{4}-8[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$`)
	rapid.Check(t, func(t *rapid.T) {
		// Both keys are cuts of one text, which is where careless joining collides.
		text := rapid.StringOfN(rapid.RuneFrom([]rune("a\x00\x01")), 0, 6, -1).Draw(t, "text")
		cut := func() idempotency.Key {
			at := rapid.SliceOfN(rapid.IntRange(0, len(text)), 3, 3).Draw(t, "cuts")
			slices.Sort(at)
			return idempotency.Key{Consumer: text[:at[0]], Type: text[at[0]:at[1]], ID: text[at[1]:at[2]], Variant: text[at[2]:]}
		}
		a, b := cut(), cut()
		if (a == b) != (a.Sum() == b.Sum()) || a.ID != "" && (a == b) != (a.Token() == b.Token()) {
			t.Fatalf("%q and %q have sums %x and %x", a, b, a.Sum(), b.Sum())
		}
		if token := a.Token(); a.ID == "" && token != "" || a.ID != "" && !uuid.MatchString(token) {
			t.Fatalf("%q has token %q", a, token)
		}
	})
}

func TestKeyFromIsZeroOutsideAWorker(t *testing.T) {
	if key := idempotency.KeyFrom(t.Context()); key != (idempotency.Key{}) {
		t.Errorf("got %q", key)
	}
}

func TestModeReadsItsOwnName(t *testing.T) {
	for want := idempotency.Auto; want <= idempotency.Off; want++ {
		var got idempotency.Mode
		if err := got.UnmarshalText([]byte(" " + strings.ToUpper(want.String()) + "\r\n")); err != nil || got != want {
			t.Errorf("%v came back as %v, %v", want, got, err)
		}
	}
	if err := new(idempotency.Mode).UnmarshalText([]byte("once")); err == nil || !strings.Contains(err.Error(), "transaction") {
		t.Errorf("got %v, want an error that lists the modes", err)
	}
}

func TestMemoryKeepsItsCapacityAndAtMostTwiceThat(t *testing.T) {
	if _, err := (&idempotency.Memory{Capacity: -1}).Inbox(idempotency.Auto); err == nil {
		t.Error("a negative capacity was accepted")
	}
	rapid.Check(t, func(t *rapid.T) {
		capacity, n := rapid.IntRange(1, 20).Draw(t, "capacity"), rapid.IntRange(0, 100).Draw(t, "messages")
		inbox, _ := (&idempotency.Memory{Capacity: capacity}).Inbox(idempotency.Auto)
		deliver := func(i int, result error) error {
			return inbox.Do(t.Context(), idempotency.Key{ID: strconv.Itoa(i)}, &handler.Message{},
				handler.Func(func(context.Context, *handler.Message) error { return result }))
		}
		for i := range n {
			if err := deliver(i, nil); err != nil {
				t.Fatal(err)
			}
		}
		for age := range n {
			known := errors.Is(deliver(n-1-age, errors.ErrUnsupported), idempotency.ErrDuplicate)
			if age < capacity && !known || age >= 2*capacity && known {
				t.Fatalf("the message of age %d is known: %t", age, known)
			}
		}
	})
}

func TestRunFresh(t *testing.T) {
	bad, dup, busy, skipped := errors.New("bad"), idempotency.ErrDuplicate, idempotency.ErrBusy, handler.ErrSkipped
	for name, c := range map[string]struct {
		before  []error
		returns error
		atomic  bool
		seen    string
		after   []error
		err     error
	}{
		"success":           {before: []error{nil, dup, nil}, seen: "02", after: []error{nil, dup, nil}},
		"all duplicates":    {before: []error{dup, dup}, after: []error{dup, dup}},
		"held":              {before: []error{nil, busy, dup}, after: []error{skipped, busy, dup}},
		"unnamed failure":   {before: []error{nil}, returns: bad, seen: "0", after: []error{nil}, err: bad},
		"named failure":     {before: []error{dup, nil, nil}, returns: handler.Failures{1: bad}, seen: "12", after: []error{dup, nil, bad}},
		"atomic failure":    {before: []error{dup, nil, nil}, returns: handler.Failures{1: bad}, atomic: true, seen: "12", after: []error{dup, skipped, bad}},
		"joined failures":   {before: []error{nil, nil}, returns: errors.Join(bad, handler.Failures{0: bad}), seen: "01", after: []error{nil, nil}, err: bad},
		"no failures named": {before: []error{nil}, returns: handler.Failures{}, atomic: true, seen: "0", after: []error{nil}},
	} {
		batch, seen := make([]*handler.Message, len(c.before)), ""
		for i := range batch {
			batch[i] = &handler.Message{ID: strconv.Itoa(i)}
		}
		err := idempotency.RunFresh(t.Context(), batch, handler.BatchFunc(func(_ context.Context, fresh []*handler.Message) error {
			for _, m := range fresh {
				seen += m.ID
			}
			return c.returns
		}), c.before, c.atomic)
		if !errors.Is(err, c.err) || seen != c.seen || !slices.Equal(c.before, c.after) {
			t.Errorf("%s: the handler saw %q, and the results are %v and %v", name, seen, c.before, err)
		}
	}
}
