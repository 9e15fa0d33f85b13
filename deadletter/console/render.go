package console

import (
	"bytes"
	"errors"
	"html/template"
	"net/http"
	"reflect"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/settle/settle/internal/human"
	"github.com/settle/settle/internal/inert"
)

// patience is how long a page waits for the broker before it shows what it has.
const patience = 250 * time.Millisecond

// How often a page fetches itself again, in milliseconds.
const (
	pollBusy = 500
	pollIdle = 10_000
)

// A frame is what every page has.
type frame struct {
	Title string
	// System is [Config.Title].
	System                 string
	CanRedrive, CanDiscard bool
	ReadOnly               bool
	// Poll is zero if the page will not change.
	Poll int
}

func (c *Console) frame(title string, busy bool) frame {
	f := frame{
		Title: title, System: c.config.Title, ReadOnly: c.config.ReadOnly,
		CanRedrive: !c.config.ReadOnly, CanDiscard: !c.config.ReadOnly && c.config.JournalDir != "",
	}
	if busy {
		f.Poll = pollBusy
	}
	return f
}

func (c *Console) render(w http.ResponseWriter, status int, page string, data any) {
	var html bytes.Buffer
	if err := c.pages.ExecuteTemplate(&html, page+".html", data); err != nil {
		c.config.Logger.Error("console page failed", "page", page, "error", err)
		http.Error(w, "The page could not be made. The console's log has the cause.", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = html.WriteTo(w) // the browser has gone
}

// A problem is an error with a page of its own.
type problem struct {
	status        int
	title, advice string
}

func (p *problem) Error() string { return p.advice }

func badRequest(advice string) error {
	return &problem{http.StatusBadRequest, "Nothing was done", advice}
}

func notFound(http.ResponseWriter, request) error {
	return &problem{http.StatusNotFound, "No such page", "Check the address."}
}

func (c *Console) fail(w http.ResponseWriter, err error) {
	p, ok := errors.AsType[*problem](err)
	if !ok {
		p = &problem{http.StatusBadGateway, "The queue could not be read", err.Error()}
	}
	c.render(w, p.status, "problem", struct {
		frame
		Advice string
	}{frame{Title: p.title}, p.advice})
}

func templateFuncs() template.FuncMap {
	return template.FuncMap{
		"line":    func(limit int, s string) string { return inert.Line(s, limit) },
		"lines":   func(s string) string { return inert.Block(s, 16<<10) },
		"count":   func(n any) string { return humanize.Comma(reflect.ValueOf(n).Int()) },
		"letters": func(n any) string { return human.Count(reflect.ValueOf(n).Int(), "letter") },
		"bytes":   func(n int) string { return humanize.IBytes(uint64(n)) },
		"age":     human.Age,
		"ago":     func(t time.Time) string { return human.Age(t) + " ago" },
		"utc":     human.Time,
		"kind":    func(v any) string { kind, _ := inert.Value(v); return kind },
		"value":   func(v any) string { _, text := inert.Value(v); return inert.Line(text, 2000) },
	}
}
