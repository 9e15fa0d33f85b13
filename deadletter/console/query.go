package console

import (
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/deadletter"
)

// A query is a consumer and a filter, as an address or a form gives them.
type query struct {
	desk   *desk
	filter deadletter.Filter
	// values holds the parameters that say all this, and no others.
	values url.Values
}

func searchFields() []string {
	return []string{"text", "reason", "type", "id", "header", "since", "before"}
}

func (c *Console) parseQuery(form url.Values) (query, error) {
	d := c.deskOf(Consumer{form.Get("source"), form.Get("group")})
	if d == nil {
		return query{}, &problem{http.StatusNotFound, "No such consumer", "This console was not set up to show it."}
	}
	q := queryOf(d)
	for _, name := range append(searchFields(), "cause") {
		if value := strings.TrimSpace(form.Get(name)); value != "" {
			q.values.Set(name, value)
		}
	}
	if form.Has("ref") {
		q.values["ref"] = form["ref"]
	}
	v := q.values
	q.filter = deadletter.Filter{
		Text: v.Get("text"), Reasons: v["reason"], Types: v["type"], IDs: v["id"], Causes: v["cause"], Refs: v["ref"],
	}
	if v.Has("header") {
		name, value, hasValue := strings.Cut(v.Get("header"), "=")
		if hasValue && value == "" { // which would otherwise match any value
			return query{}, badRequest("Give the header as name, or as name=value.")
		}
		q.filter.Headers = map[string]string{name: value}
	}
	for name, t := range map[string]*time.Time{"since": &q.filter.Since, "before": &q.filter.Before} {
		var err error
		if *t, err = time.Parse("2006-01-02T15:04", v.Get(name)); err != nil && v.Has(name) {
			return query{}, badRequest("The time in “" + name + "” must look like 2026-03-01T14:30.")
		}
	}
	return q, nil
}

func queryOf(d *desk) query {
	q := query{desk: d, values: url.Values{"source": {d.Source}}}
	if d.Group != "" {
		q.values.Set("group", d.Group)
	}
	return q
}

// AnyCause widens the query to all causes.
func (q query) AnyCause() query {
	q.values, q.filter.Causes = maps.Clone(q.values), nil
	q.values.Del("cause")
	return q
}

// Whole widens the query to the whole queue.
func (q query) Whole() query { return queryOf(q.desk) }

// Name is the consumer's.
func (q query) Name() string { return q.desk.String() }

// Values returns the parameters, for a form's hidden fields.
func (q query) Values() url.Values { return q.values }

// Get returns one parameter.
func (q query) Get(name string) string { return q.values.Get(name) }

// Search returns the search fields that are set.
func (q query) Search() map[string]string {
	set := map[string]string{}
	for _, name := range slices.DeleteFunc(searchFields(), func(name string) bool { return !q.values.Has(name) }) {
		set[name] = q.values.Get(name)
	}
	return set
}

// Link returns the address of a page for this query, with further names and values.
func (q query) Link(page string, pairs ...string) string {
	values := maps.Clone(q.values)
	for pair := range slices.Chunk(pairs, 2) {
		values.Set(pair[0], pair[1])
	}
	return pageAddress(page, values)
}
