package console

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/deadletter"
)

const maxJobs = 20

// A job is a redrive or a discard. It goes on if its page is closed.
type job struct {
	*task
	status jobState
}

type jobState struct {
	ID    string
	Query query
	// Verb is "redrive" or "discard".
	Verb    string
	DryRun  bool
	By      string
	Started time.Time
	// Goal is how many letters it is expected to move, or zero if that is not known.
	Goal    int
	Journal string
	deadletter.Result

	Running, Stopped, Returning, Partial bool
	Err                                  error
}

// snapshot returns the job's state. The caller holds c.mu.
func (j *job) snapshot() jobState {
	s := j.status
	s.Running, s.Err = j.state()
	s.Stopped, s.Partial = errors.Is(s.Err, context.Canceled), errors.Is(s.Err, deadletter.ErrPartial)
	s.Returning = errors.Is(s.Err, deadletter.ErrReturning)
	if s.Stopped || s.Partial || s.Returning {
		s.Err = nil
	}
	return s
}

func (c *Console) runningJob(d *desk) *job {
	for _, j := range c.jobs {
		if j.status.Query.desk == d && j.running() {
			return j
		}
	}
	return nil
}

// parseChange reads what a form asks to do, and to which letters.
func (c *Console) parseChange(r request) (verb string, q query, err error) {
	verb = r.Form.Get("do")
	switch f := c.frame("", false); {
	case verb != "redrive" && verb != "discard":
		return "", q, badRequest("Choose redrive or discard.")
	case f.ReadOnly:
		return "", q, &problem{http.StatusForbidden, "This console is read-only", "It cannot redrive or discard."}
	case verb == "discard" && !f.CanDiscard:
		return "", q, &problem{http.StatusForbidden, "Discard is turned off", "This console has no folder for its journal."}
	case r.Form.Has("selected") && !r.Form.Has("ref"): // which would otherwise select all
		return "", q, badRequest("No letter is selected.")
	}
	q, err = c.parseQuery(r.Form)
	return verb, q, err
}

type confirmPage struct {
	frame
	selection
	Verb, User string
	// Own counts the letters that are this consumer's, less any conflicts that will be skipped.
	Own, Keyed, Foreign, Conflicts int
	// Named is set if the letters were picked one by one, and Exact if all have been counted.
	Named, Exact bool
	// Newest is the latest time of death among those counted.
	Newest string
}

func (c *Console) confirm(w http.ResponseWriter, r request) error {
	verb, q, err := c.parseChange(r)
	if err != nil {
		return err
	}
	s, ok := c.recallAll(q)
	if !ok {
		s = c.choose(r.Context(), q)
	}
	if s.Err != nil {
		return s.Err
	}
	p := confirmPage{
		frame: c.frame("Confirm "+verb, s.Running), selection: s, Verb: verb, User: r.user,
		Named: len(q.filter.Refs)+len(q.filter.IDs) > 0, Exact: !s.Running && !s.Partial,
	}
	if newest, err := s.newest.UTC().MarshalText(); err == nil && !ok {
		p.Newest = string(newest)
	}
	p.Own = s.Count
	for _, g := range s.Groups {
		p.Keyed, p.Foreign, p.Own = p.Keyed+g.Keyed, p.Foreign+g.Foreign, p.Own-g.Foreign
		if g.Reason == deadletter.ReasonConflict && verb == "redrive" {
			p.Conflicts += g.Count - g.Foreign
		}
	}
	if !p.Named {
		p.Own -= p.Conflicts
	}
	c.render(w, http.StatusOK, "confirm", p)
	return nil
}

// recallAll makes a selection of letters that were picked on a page, without reading the queue.
func (c *Console) recallAll(q query) (s selection, ok bool) {
	var tally deadletter.Tally
	for _, ref := range q.filter.Refs {
		k := c.recall(q.desk, ref)
		if k == nil {
			return s, false
		}
		tally.Add(k.Letter)
	}
	summary := tally.Summary()
	return selection{Query: q, Groups: summary.Groups, Count: summary.Total}, summary.Total > 0
}

// An order is the confirmation form, filled in.
type order struct {
	deadletter.RedriveOptions
	by, why string
}

func parseOrder(r request, verb string, q query) (order, error) {
	number := func(name string) float64 {
		n, err := strconv.ParseFloat(cmp.Or(strings.TrimSpace(r.Form.Get(name)), "0"), 64)
		if err != nil || !(n >= 0 && n <= math.MaxInt32) {
			return -1
		}
		return n
	}
	o := order{by: cmp.Or(r.user, strings.TrimSpace(r.Form.Get("by"))), why: strings.TrimSpace(r.Form.Get("why"))}
	o.Filter, o.DryRun, o.OutOfOrder = q.filter, r.Form.Has("dry"), r.Form.Has("unordered")
	o.Rate, o.Limit = number("rate"), int(number("limit"))
	if o.Rate < 0 || o.Limit < 1 && r.Form.Get("limit") != "" {
		return o, badRequest("The rate and the limit must be positive numbers, or empty.")
	}
	// No more are moved than the operator was shown, whatever has arrived since.
	if shown := int(number("shown")); shown > 0 {
		o.Limit = min(cmp.Or(o.Limit, shown), shown)
	} else if !o.DryRun {
		return o, badRequest("No letter is selected.")
	}
	if r.Form.Has("newest") {
		newest, err := time.Parse(time.RFC3339Nano, r.Form.Get("newest"))
		if err != nil {
			return o, badRequest("The form is damaged.")
		}
		o.Filter.Match = func(l *deadletter.Letter) bool { return !l.Record.DeadAt.After(newest) }
	}
	if verb == "discard" && !o.DryRun && (o.by == "" || o.why == "") {
		return o, badRequest("The journal needs your name and a reason.")
	}
	return o, nil
}

func (c *Console) start(w http.ResponseWriter, r request) error {
	verb, q, err := c.parseChange(r)
	if err != nil {
		return err
	}
	o, err := parseOrder(r, verb, q)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.runningJob(q.desk) != nil {
		return &problem{http.StatusConflict, "This queue is busy", "A redrive or discard is running on it. Wait for that, or stop it from the overview."}
	}
	c.forget(func(s *scan) bool { return s.desk == q.desk && s.running() })
	j := &job{status: jobState{ID: rand.Text(), Query: q, Verb: verb, DryRun: o.DryRun, By: o.by, Started: time.Now(), Goal: o.Limit}}
	j.task = c.spawn(func(ctx context.Context) error { return c.runJob(ctx, j, verb, q.desk, o) })
	if i := slices.IndexFunc(c.jobs, func(j *job) bool { return !j.running() }); i >= 0 && len(c.jobs) >= maxJobs {
		c.jobs = slices.Delete(c.jobs, i, i+1)
	}
	c.jobs = append(c.jobs, j)
	redirect(w, "job?id="+j.status.ID)
	return nil
}

func (c *Console) runJob(ctx context.Context, j *job, verb string, d *desk, o order) error {
	o.Progress = func(r deadletter.Result) {
		c.mu.Lock()
		defer c.mu.Unlock()
		j.status.Result = r
	}
	var result deadletter.Result
	var journal string
	err := c.read(ctx, d, func(m *deadletter.Manager, _ deadletter.Stats) (err error) {
		if verb == "redrive" {
			result, err = m.Redrive(ctx, o.RedriveOptions)
			return err
		}
		file := m.NewJournal(c.config.JournalDir)
		result, err = m.Discard(ctx, deadletter.DiscardOptions{Options: o.Options, Journal: file, By: o.by, Why: o.why})
		journal = file.Name()
		return errors.Join(err, file.Close())
	})
	c.mu.Lock()
	j.status.Result, j.status.Journal = result, journal
	if !o.DryRun {
		c.forget(func(s *scan) bool { return s.desk == d && !s.running() })
		d.stale = true
	}
	c.mu.Unlock()
	if !o.DryRun {
		c.config.Logger.Info("console changed dead letters", "action", verb, "consumer", d.String(), "by", o.by,
			"done", result.Done, "skipped", result.Skipped.Total(), "journal", journal, "error", err)
	}
	return err
}

func (c *Console) findJob(r request) (*job, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, j := range c.jobs {
		if j.status.ID == r.Form.Get("id") {
			return j, nil
		}
	}
	return nil, &problem{http.StatusNotFound, "No such run", "The console remembers only its latest runs, and none from before it was started."}
}

func (c *Console) showJob(w http.ResponseWriter, r request) error {
	j, err := c.findJob(r)
	if err != nil {
		return err
	}
	c.mu.Lock()
	state := j.snapshot()
	c.mu.Unlock()
	c.render(w, http.StatusOK, "job", struct {
		frame
		Job jobState
	}{c.frame(state.Verb+" of "+state.Query.Name(), state.Running), state})
	return nil
}

func (c *Console) stop(w http.ResponseWriter, r request) error {
	j, err := c.findJob(r)
	if err != nil {
		return err
	}
	j.cancel()
	redirect(w, "job?id="+r.Form.Get("id"))
	return nil
}
