package transport_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

func TestMarkKeepsItsStoredFormat(t *testing.T) {
	const stored = "1 2 1800000000001 1700000000000 0 7 4294967295"
	mark := transport.Mark{Attempts: 2, Due: time.UnixMilli(1_800_000_000_000).Add(1), FirstFailure: time.UnixMilli(1_700_000_000_000), Runners: []uint32{7, 1<<32 - 1}}
	if text, _ := mark.MarshalText(); string(text) != stored {
		t.Errorf("got %q, want %q", text, stored)
	}
	for _, damaged := range []string{"", "2 0 0 0 0", "1 0 0 0", "1 -1 0 0 0", "1 0 0 0 0 1 2 3 4", "1 0 0 0 0 4294967296"} {
		if new(transport.Mark).UnmarshalText([]byte(damaged)) == nil {
			t.Errorf("%q was accepted", damaged)
		}
	}
}

func FuzzMark(f *testing.F) {
	f.Add("1 2 1800000000001 1700000000000 0 7 9")
	f.Add("1 0 0 0 0")
	f.Fuzz(func(t *testing.T, text string) {
		var first, second transport.Mark
		if first.UnmarshalText([]byte(text)) != nil {
			return
		}
		again, _ := first.MarshalText()
		if err := second.UnmarshalText(again); err != nil || !cmp.Equal(first, second) || len(first.Runners) > transport.MaxRunners {
			t.Errorf("%q read as %+v, and then as %+v, %v", text, first, second, err)
		}
	})
}

func TestPrepare(t *testing.T) {
	given := []handler.Outgoing{{}, {ID: "a", Key: "k", Delay: time.Minute, TTL: time.Hour}}
	got, err := transport.Prepare("orders", given, true)
	if err != nil || got[0].ID == "" || len(got[0].Headers) != 0 || given[0].ID != "" || got[1].ID != "a" {
		t.Fatalf("got %+v, %v", got, err)
	}
	for _, name := range []string{"settle-key", "settle-due", "settle-expires"} {
		if got[1].Headers.Text(name) == "" {
			t.Errorf("%s is missing from %v", name, got[1].Headers)
		}
	}
	for cause, o := range map[string]handler.Outgoing{"negative": {TTL: -1}, "reserved": {Headers: handler.Headers{{Key: "settle-id"}}}} {
		if _, err := transport.Prepare("orders", []handler.Outgoing{o}, false); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%+v gave %v", o, err)
		}
	}
}

func ExampleTierFor() {
	for _, delay := range []time.Duration{0, 50 * time.Second, 59 * time.Second, time.Hour} {
		fmt.Println(delay, transport.TierFor(delay).Name)
	}
	// Output:
	// 0s 1s
	// 50s 10s
	// 59s 1m
	// 1h0m0s 10m
}
