package deadletter

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

// DiscardOptions say how letters are removed for good. Except in a dry run,
// Journal, By and Why are required.
type DiscardOptions struct {
	Options
	// Journal gets each letter before it is removed, in the format that
	// [Manager.Import] reads. If it has a Flush method, or a Sync method as a file
	// and a [Journal] do, that is called before the removal too.
	Journal io.Writer
	// By and Why go into the journal: who removes the letters, and for what reason.
	By, Why string
}

// Discard writes letters to the journal and then removes them.
func (m *Manager) Discard(ctx context.Context, o DiscardOptions) (Result, error) {
	return m.discard(ctx, "discard", o)
}

// Purge is [Manager.Discard] for the letters that died more than age ago.
func (m *Manager) Purge(ctx context.Context, age time.Duration, o DiscardOptions) (Result, error) {
	if age <= 0 {
		return Result{}, fmt.Errorf("deadletter: the age to purge is %v; give a positive one, or discard letters of any age", age)
	}
	if cutoff := time.Now().Add(-age); o.Filter.Before.IsZero() || cutoff.Before(o.Filter.Before) {
		o.Filter.Before = cutoff
	}
	return m.discard(ctx, "purge", o)
}

func (m *Manager) discard(ctx context.Context, action string, o DiscardOptions) (Result, error) {
	if !o.DryRun && (o.Journal == nil || strings.TrimSpace(o.By) == "" || strings.TrimSpace(o.Why) == "") {
		return Result{}, errors.New("deadletter: removing letters needs a Journal, and By and Why to write in it")
	}
	s, err := m.newSweep(o.Options)
	if err != nil {
		return Result{}, err
	}
	var lines bytes.Buffer
	s.apply = func(ctx context.Context, batch []*Letter) error {
		lines.Reset()
		note := &removal{Action: action, By: o.By, At: instant(time.Now()), Why: o.Why}
		for _, l := range batch {
			if err := m.writeLine(&lines, l, note); err != nil {
				return err
			}
		}
		if err := writeDurably(o.Journal, lines.Bytes()); err != nil {
			return fmt.Errorf("write the journal: %w", err)
		}
		if err := m.remove(ctx, batch, "written to the journal"); err != nil {
			return err
		}
		s.result.Done += len(batch)
		return nil
	}
	return s.over(ctx, m.Queue)
}

func writeDurably(w io.Writer, p []byte) error {
	if _, err := w.Write(p); err != nil {
		return err
	}
	if buffer, ok := w.(interface{ Flush() error }); ok {
		if err := buffer.Flush(); err != nil {
			return err
		}
	}
	if file, ok := w.(interface{ Sync() error }); ok {
		return file.Sync()
	}
	return nil
}
