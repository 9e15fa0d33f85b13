package deadletter

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"reflect"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/settle/settle/internal/inert"
)

// maxLine bounds a line of an export, in bytes.
const maxLine = 256 << 20

// ExportOptions say which letters to export.
type ExportOptions struct {
	Filter Filter
	// Limit stops the export after this many letters. Zero means no limit.
	Limit int
	// Progress, if set, is called with the count after each letter.
	Progress func(int)
}

// Export writes letters to w as JSON Lines and returns how many. They stay in the queue.
func (m *Manager) Export(ctx context.Context, w io.Writer, o ExportOptions) (n int, err error) {
	out := bufio.NewWriterSize(w, 64<<10)
	defer func() { err = cmp.Or(out.Flush(), err) }()
	for l, err := range m.List(ctx, o.Filter) {
		if err == nil {
			err = m.writeLine(out, l, nil)
		}
		if err != nil {
			return n, err
		}
		if n++; o.Progress != nil {
			o.Progress(n)
		}
		if n == o.Limit {
			break
		}
	}
	return n, nil
}

// ImportOptions say how a file is sent.
type ImportOptions struct {
	RedriveOptions
	// Retarget allows a file that was exported for another source or group.
	Retarget bool
}

// ErrOtherConsumer is the fault of a line that needs [ImportOptions.Retarget].
var ErrOtherConsumer = errors.New("the letter was exported for another consumer")

// A LineError is a fault in a file given to [Manager.Import].
type LineError struct {
	// Line counts from 1.
	Line int
	Err  error
}

func (e *LineError) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Err) }

func (e *LineError) Unwrap() error { return e.Err }

// Import sends the letters of an export or a journal to the consumer, by the rules of
// [Manager.Redrive]. It removes nothing from the queue. It reads the whole file first,
// and sends nothing if that gives a [*LineError].
func (m *Manager) Import(ctx context.Context, file io.ReadSeeker, o ImportOptions) (Result, error) {
	if err := m.check(); err != nil {
		return Result{}, err
	}
	if !o.DryRun || o.Limit > 0 || len(o.Filter.Refs) > 0 { // else the sweep itself reads it all
		for _, err := range m.readLines(ctx, file, o.Retarget) {
			if err != nil {
				return Result{}, err
			}
		}
	}
	s, err := m.newSending(ctx, o.RedriveOptions, false)
	if err != nil {
		return Result{}, err
	}
	return s.run(ctx, func(ctx context.Context) pages { return paged(m.readLines(ctx, file, o.Retarget), maxBatch) })
}

func (m *Manager) readLines(ctx context.Context, file io.ReadSeeker, retarget bool) iter.Seq2[*Letter, error] {
	return func(yield func(*Letter, error) bool) {
		if _, err := file.Seek(0, io.SeekStart); err != nil {
			yield(nil, fmt.Errorf("the file must be one that can be read twice: %w", err))
			return
		}
		types := headerTypes(m.Queue)
		lines := bufio.NewScanner(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
		lines.Buffer(make([]byte, 64<<10), maxLine)
		n := 1
		for ; lines.Scan(); n++ {
			// Files that were joined have a byte-order mark where each began.
			data := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\uFEFF")))
			if len(data) == 0 {
				continue
			}
			l, err := m.readLine(data, types, retarget)
			if err != nil {
				err = &LineError{n, err}
			}
			if err = cmp.Or(err, context.Cause(ctx)); !yield(l, err) || err != nil {
				return
			}
		}
		if err := lines.Err(); errors.Is(err, bufio.ErrTooLong) {
			yield(nil, &LineError{n, fmt.Errorf("it is longer than the limit of %d MiB", maxLine>>20)})
		} else if err != nil {
			yield(nil, err)
		}
	}
}

func (m *Manager) readLine(data []byte, types map[string]reflect.Type, retarget bool) (*Letter, error) {
	e, err := parseEntry(data)
	if err != nil {
		return nil, err
	}
	if !retarget && e.Source != "" && (e.Source != m.Source || e.Group != m.Group) {
		return nil, fmt.Errorf("%w: %.100q, not %q", ErrOtherConsumer, consumerName(e.Source, e.Group), m.String())
	}
	return e.letter(types)
}

func (m *Manager) writeLine(w io.Writer, l *Letter, removed *removal) error {
	e := newEntry(l)
	e.Source, e.Group, e.Removed = m.Source, m.Group, removed
	data, err := inert.JSON(e)
	if err == nil && len(data) >= maxLine {
		err = fmt.Errorf("it needs a line of more than %d MiB", maxLine>>20)
	}
	if err != nil {
		return fmt.Errorf("letter %.100q cannot be written: %w", l.Ref, err)
	}
	_, err = w.Write(data)
	return err
}
