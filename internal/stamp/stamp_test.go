package stamp_test

import (
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

func TestStampKeepsItsStoredFormat(t *testing.T) {
	at := time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC)
	m := &handler.Message{ID: "a", Key: "\x00", Redrives: 1, EnqueuedAt: at, Origin: handler.Origin{Entity: "orders", Partition: 2, Offset: 9}}
	var got []string
	for _, h := range stamp.Write(m, stamp.State{Source: "orders", Group: "billing", Attempts: 2, Due: at}) {
		got = append(got, h.Key+"="+h.Value.(string))
	}
	want := []string{
		"settle-version=1", "settle-source=orders", "settle-group=billing", "settle-id=a", "settle-attempt=3",
		"settle-due=2027-01-02T03:04:05Z", "settle-redrives=1", "settle-enqueued=2027-01-02T03:04:05Z",
		"settle-origin=orders", "settle-origin-position=2:9", `settle-key="\x00"`,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func FuzzStampSurvivesAsPrintableText(f *testing.F) {
	f.Add("id", "key", uint16(1), int64(5))
	f.Add("\"quoted\"", "\xff\x1b[2J", uint16(0), int64(-1))
	f.Fuzz(func(t *testing.T, id, key string, attempts uint16, offset int64) {
		m := handler.Message{ID: id, Key: key, Origin: handler.Origin{Entity: "e" + id, RoutingKey: key, Offset: offset}}
		state := stamp.State{Source: key, Group: id, Attempts: int(attempts), Due: time.UnixMilli(int64(attempts)), Distinct: offset%2 == 0}
		back := handler.Message{Headers: stamp.Write(&m, state)}
		for _, h := range back.Headers {
			if text := h.Value.(string); !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) {
				t.Errorf("%s is %q", h.Key, text)
			}
		}
		read, _ := stamp.Read(back.Headers)
		stamp.Restore(&back)
		back.Headers = nil
		if diff := cmp.Diff(m, back) + cmp.Diff(state, read); diff != "" {
			t.Error(diff)
		}
	})
}

func FuzzDamagedStampReadsAsSomethingSafe(f *testing.F) {
	f.Add("-5")
	f.Add("99999999999999999999")
	f.Add("1:2:3")
	f.Fuzz(func(t *testing.T, value string) {
		m := handler.Message{Headers: handler.Headers{{Key: stamp.Version, Value: "1"}}}
		for _, name := range []string{stamp.Attempt, stamp.Due, stamp.Redrives, stamp.Origin, stamp.Position, stamp.ID} {
			m.Headers = m.Headers.With(name, []byte(value))
		}
		state, _ := stamp.Read(m.Headers)
		if stamp.Restore(&m); state.Attempts < 0 || m.Redrives < 0 {
			t.Errorf("%q read as %+v and %+v", value, state, m)
		}
	})
}
