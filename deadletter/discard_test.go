package deadletter_test

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/deadletter"
)

// A disk keeps only what was synced.
type disk struct {
	bytes.Buffer
	synced string
	full   error
}

func (d *disk) Sync() error {
	d.synced = d.String()
	return d.full
}

func TestLettersAreOnDiskBeforeTheyAreRemoved(t *testing.T) {
	m, q := filled(120, awkward)
	var journal disk
	q.OnRemove = func(_ context.Context, batch letters) error {
		for _, l := range batch {
			if !strings.Contains(journal.synced, `"`+l.Message.ID+`"`) {
				t.Errorf("%s is not in the journal", l.Message.ID)
			}
		}
		return nil
	}
	r, err := m.Discard(t.Context(), deadletter.DiscardOptions{Journal: &journal, By: "on-call", Why: "test orders"})
	if err != nil || r.Done != 119 || r.Skipped.Foreign != 1 || q.Depth() != 1 {
		t.Errorf("got %+v, %v", r, err)
	}
	if !strings.Contains(journal.synced, `"removed":{"action":"discard","by":"on-call","at":"20`) || !strings.Contains(journal.synced, `"why":"test orders"`) {
		t.Errorf("the journal starts %.600s", journal.synced)
	}
}

func TestNothingIsRemovedIfTheJournalFails(t *testing.T) {
	m, q := filled(10)
	journal := disk{full: errors.New("disk full")}
	if _, err := m.Discard(t.Context(), deadletter.DiscardOptions{Journal: &journal, By: "a", Why: "b"}); !errors.Is(err, journal.full) || q.Depth() != 10 {
		t.Errorf("%v, with %d left", err, q.Depth())
	}
}

func TestPurgeTakesOldLettersAndItsJournalSendsThemBack(t *testing.T) {
	m, q := filled(3, func(i int, l *deadletter.Letter) {
		l.Record.DeadAt = []time.Time{time.Now().Add(-48 * time.Hour), time.Now(), {}}[i]
	})
	journal := m.NewJournal(t.TempDir() + "/not/yet")
	r, err := m.Purge(t.Context(), 24*time.Hour, deadletter.DiscardOptions{Journal: journal, By: "a", Why: "b"})
	if err := errors.Join(err, journal.Close()); err != nil || r.Done != 1 || q.Depth() != 2 {
		t.Fatalf("got %+v, %v", r, err)
	}
	file, err := os.Open(journal.Name())
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if info, _ := file.Stat(); info.Mode() != 0o600 {
		t.Errorf("the journal's mode is %v", info.Mode())
	}
	if _, err := m.Import(t.Context(), file, deadletter.ImportOptions{}); err != nil || len(q.Sent()) != 1 || q.Sent()[0].Message.ID != "order-0" {
		t.Errorf("%v, with %d sent", err, len(q.Sent()))
	}
}

func TestJournalIsMadeAtFirstWriteInsideItsFolder(t *testing.T) {
	dir := t.TempDir()
	journal := (&deadletter.Manager{Source: "../a/b"}).NewJournal(dir)
	before, _ := os.ReadDir(dir)
	_, err := journal.Write([]byte("\n"))
	if after, _ := os.ReadDir(dir); errors.Join(err, journal.Close()) != nil || len(before) != 0 || len(after) != 1 {
		t.Errorf("%v; the folder held %v and then %v", err, before, after)
	}
}

func TestBufferedJournalIsFlushedBeforeTheRemoval(t *testing.T) {
	m, q := filled(1)
	var file bytes.Buffer
	q.OnRemove = func(context.Context, letters) error {
		if file.Len() == 0 {
			t.Error("the letter is only in the buffer")
		}
		return nil
	}
	if r, err := m.Discard(t.Context(), deadletter.DiscardOptions{Journal: bufio.NewWriter(&file), By: "a", Why: "b"}); err != nil || r.Done != 1 {
		t.Errorf("got %+v, %v", r, err)
	}
}

func TestEmptyListSelectsNoLetter(t *testing.T) {
	none := []string{}
	for _, f := range []deadletter.Filter{{IDs: none}, {Refs: none}, {Causes: none}, {Reasons: none}, {Types: none}} {
		m, _ := filled(3)
		if ids := listIDs(t, m, f); len(ids) > 0 {
			t.Errorf("%#v selects %v", f, ids)
		}
	}
}
