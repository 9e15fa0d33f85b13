package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"

	"github.com/settle/settle/internal/human"
	"github.com/settle/settle/internal/inert"
)

func (a *app) say(format string, args ...any) { fmt.Fprintf(a.log, format+"\n", args...) }

func (a *app) writeJSON(v any) error {
	line, err := inert.JSON(v)
	if err == nil {
		_, err = a.out.Write(line)
	}
	return err
}

// A table lines up cells, which it makes inert. It writes nothing until it has a row.
type table struct {
	w       *tabwriter.Writer
	heading []string
	rows    int
}

func (a *app) table(heading ...string) *table {
	return &table{w: tabwriter.NewWriter(a.out, 0, 0, 2, ' ', 0), heading: heading}
}

func (t *table) row(cells ...string) {
	if t.rows++; t.rows == 1 && t.heading != nil {
		t.row(t.heading...)
	}
	for i, cell := range cells {
		limit := 80
		if i == len(cells)-1 {
			limit = 400
		}
		if cells[i] = inert.Line(cell, limit); cell == "" {
			cells[i] = "-"
		}
	}
	fmt.Fprintln(t.w, strings.Join(cells, "\t"))
	if t.rows%1000 == 0 {
		_ = t.w.Flush() // bounds memory; a broken output fails the last flush too
	}
}

func (t *table) flush() error { return t.w.Flush() }

func number[N int | int64](n N) string { return humanize.Comma(int64(n)) }

func ago(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return human.Age(t) + " ago"
}

func moment(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return human.Time(t)
}

// jsonTime leaves out a time that JSON cannot hold.
func jsonTime(t time.Time) time.Time {
	if t = t.UTC(); t.Year() < 0 || t.Year() > 9999 {
		return time.Time{}
	}
	return t
}

// A bar shows progress on a terminal, once the work has proved to be long.
type bar struct {
	app   *app
	total int64
	next  time.Time
	drawn *progressbar.ProgressBar
}

// bar takes a total of zero for one that is not known.
func (a *app) bar(total int64) *bar {
	return &bar{app: a, total: total, next: time.Now().Add(300 * time.Millisecond)}
}

func (b *bar) show(position, count int, label string) {
	if !b.app.animate || time.Now().Before(b.next) {
		return
	}
	b.next = time.Now().Add(100 * time.Millisecond)
	if b.drawn == nil {
		if b.total == 0 {
			b.total = -1
		}
		b.drawn = progressbar.NewOptions64(b.total, progressbar.OptionSetWriter(b.app.log), progressbar.OptionSetWidth(30),
			progressbar.OptionClearOnFinish(), progressbar.OptionSetSpinnerChangeInterval(0))
	}
	b.drawn.Describe(number(count) + " " + label)
	_ = b.drawn.Set(position) // fails only past the total, which is an estimate
}

func (b *bar) clear() {
	if b.drawn != nil {
		_ = b.drawn.Clear()
	}
}

// mayAsk fails unless there is a person to answer.
func (a *app) mayAsk() error {
	if !a.canAsk {
		return usagef("there is no terminal to confirm on; pass --yes to go ahead")
	}
	return nil
}

// confirm fails unless the operator agrees.
func (a *app) confirm(ctx context.Context, question string) error {
	if err := a.mayAsk(); err != nil {
		return err
	}
	fmt.Fprintf(a.log, "%s [y/N] ", inert.Line(question, 1000))
	answer, err := await(ctx, func() (string, error) { return bufio.NewReader(a.in).ReadString('\n') })
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if answer = strings.ToLower(strings.TrimSpace(answer)); answer != "y" && answer != "yes" {
		return errors.New("nothing was changed")
	}
	return nil
}

// await lets a signal end the wait for standard input. Such a read cannot be
// cancelled, so it is left to end with the process.
func await[T any](ctx context.Context, read func() (T, error)) (T, error) {
	var value, none T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}
