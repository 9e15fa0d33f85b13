package console

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/inert"
)

const (
	pageLength  = 50
	shownGroups = 50
)

type overviewRow struct {
	Query query
	deadletter.Stats
	Loading bool
	Err     error
}

type overviewPage struct {
	frame
	Rows []overviewRow
	Jobs []jobState
	// Total, Affected and Oldest cover the queues that could be read. Unknown counts the others.
	Total             int64
	Partial           bool
	Affected, Unknown int
	Oldest            time.Time
}

func (c *Console) overview(w http.ResponseWriter, r request) error {
	c.mu.Lock()
	var probes []*task
	for _, d := range c.desks {
		probes = append(probes, c.refresh(d))
	}
	c.mu.Unlock()
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	for _, probe := range probes {
		probe.wait(ctx)
	}

	p := overviewPage{frame: c.frame("Dead letters", false)}
	p.Poll = pollIdle
	c.mu.Lock()
	for _, d := range c.desks {
		row := overviewRow{Query: queryOf(d), Stats: d.stats, Loading: d.statsAt.IsZero(), Err: d.statsErr}
		p.add(row)
		if d.probe.running() || c.runningJob(d) != nil {
			p.Poll = pollBusy
		}
	}
	for _, j := range slices.Backward(c.jobs) {
		p.Jobs = append(p.Jobs, j.snapshot())
	}
	c.mu.Unlock()
	c.render(w, http.StatusOK, "overview", p)
	return nil
}

func (p *overviewPage) add(row overviewRow) {
	p.Rows = append(p.Rows, row)
	switch {
	case row.Loading || row.Err != nil:
		p.Unknown++
	case row.Depth > 0:
		p.Total, p.Partial = p.Total+row.Depth, p.Partial || row.Partial
		p.Affected++
		if !row.Oldest.IsZero() && (p.Oldest.IsZero() || row.Oldest.Before(p.Oldest)) {
			p.Oldest = row.Oldest
		}
	}
}

// A selection is the letters that a query stands for, as far as a scan has seen them.
type selection struct {
	reading
	Query query
	// Group is set if the query has a cause that some letter has.
	Group   *deadletter.Group
	Groups  []deadletter.Group
	Count   int
	Letters []*kept
}

// choose answers a query. A cause is picked out of the scan of all causes where that can be done.
func (c *Console) choose(ctx context.Context, q query) selection {
	s := selection{Query: q, reading: c.look(ctx, q.AnyCause())}
	cause := q.Get("cause")
	if cause == "" {
		s.Groups, s.Count = s.Summary.Groups, s.Summary.Total
		s.Letters = slices.DeleteFunc(slices.Clone(s.letters), func(k *kept) bool { return !k.first })
		return s
	}
	s.narrow(cause)
	unsure := s.Group == nil && s.Summary.Other > 0 || s.Group != nil && (s.Group.AtLeast || len(s.Letters) == 0)
	if unsure && !s.Running && s.Err == nil {
		s = selection{Query: q, reading: c.look(ctx, q)}
		s.narrow(cause)
	}
	return s
}

func (s *selection) narrow(cause string) {
	s.Letters = slices.DeleteFunc(slices.Clone(s.letters), func(k *kept) bool { return k.Cause.ID != cause })
	if i := slices.IndexFunc(s.Summary.Groups, func(g deadletter.Group) bool { return g.ID == cause }); i >= 0 {
		s.Group, s.Groups = &s.Summary.Groups[i], s.Summary.Groups[i:i+1]
		s.Count = s.Group.Count
	}
}

type queuePage struct {
	frame
	selection
	Chart *chart
	Rows  []groupRow
	// Unlisted counts the letters in groups that have no row.
	Unlisted int
	// Page holds letters From to To, counting from 1.
	Page           []*kept
	From, To       int
	Previous, Next string
	Job            *jobState
}

type groupRow struct {
	deadletter.Group
	Series  int
	Percent int
}

func (c *Console) queue(w http.ResponseWriter, r request) error {
	q, err := c.parseQuery(r.Form)
	if err != nil {
		return err
	}
	s := c.choose(r.Context(), q)
	p := queuePage{frame: c.frame(q.Name(), s.Running), selection: s, Chart: newChart(s), Unlisted: s.Count}
	for i, g := range s.Groups[:min(len(s.Groups), shownGroups)] {
		p.Rows = append(p.Rows, groupRow{g, min(i, otherSeries), (200*g.Count/s.Count + 1) / 2})
		p.Unlisted -= g.Count
	}

	page, _ := strconv.Atoi(r.Form.Get("page"))
	page = max(min(page, (len(s.Letters)+pageLength-1)/pageLength), 1)
	p.From, p.To = (page-1)*pageLength+1, min(page*pageLength, len(s.Letters))
	p.Page = s.Letters[p.From-1 : p.To]
	if page > 1 {
		p.Previous = q.Link("queue", "page", strconv.Itoa(page-1)) + "#letters"
	}
	if p.To < len(s.Letters) {
		p.Next = q.Link("queue", "page", strconv.Itoa(page+1)) + "#letters"
	}

	c.mu.Lock()
	if j := c.runningJob(q.desk); j != nil {
		p.Job, p.Poll = new(j.snapshot()), pollBusy
	}
	c.mu.Unlock()
	c.render(w, http.StatusOK, "queue", p)
	return nil
}

func (c *Console) rescan(w http.ResponseWriter, r request) error {
	q, err := c.parseQuery(r.Form)
	if err != nil {
		return err
	}
	c.mu.Lock()
	c.forget(func(s *scan) bool { return s.desk == q.desk })
	c.mu.Unlock()
	redirect(w, q.Link("queue"))
	return nil
}

type letterPage struct {
	frame
	Query query
	// Letter is nil while it is being looked for.
	Letter   *kept
	ShowBody bool
	Body     string
	// Cut is set if Body lacks its end, and NoBody if the message has none.
	Cut, NoBody bool
}

func (c *Console) letter(w http.ResponseWriter, r request) error {
	q, err := c.parseQuery(r.Form)
	if err != nil {
		return err
	}
	if len(q.filter.Refs) != 1 {
		return notFound(w, r)
	}
	p := letterPage{Query: q, Letter: c.recall(q.desk, q.filter.Refs[0]), ShowBody: r.Form.Has("body")}
	if k := p.Letter; k == nil || p.ShowBody && len(k.Message.Body) < min(k.BodySize, shownBody) {
		switch found := c.look(r.Context(), q); {
		case len(found.letters) > 0:
			p.Letter = found.letters[0]
		case found.Running:
			p.Letter = nil
		case found.Err != nil:
			return found.Err
		case found.Partial:
			return deadletter.ErrPartial
		default:
			return &problem{http.StatusNotFound, "This letter is not in the queue", "It may have been redriven or discarded."}
		}
	}
	p.frame = c.frame("Letter in "+q.Name(), p.Letter == nil)
	p.NoBody = p.Letter != nil && p.Letter.Message.Body == nil
	if k := p.Letter; k != nil && p.ShowBody {
		body := k.Message.Body
		if p.Cut = len(body) < k.BodySize; p.Cut {
			body = inert.WholeRunes(body)
		}
		p.Body = inert.Body(body, shownBody)
	}
	c.render(w, http.StatusOK, "letter", p)
	return nil
}
