package servicebustest

import (
	"cmp"
	"encoding/xml"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
)

const (
	maxAdminBody    = 1 << 20
	defaultPageSize = 100
)

// An adminCall is one request to the admin API.
type adminCall struct {
	*Server
	http *http.Request
	path string // as the client spelled it
	body []byte

	status int
	entry  *entryXML
	feed   *feedXML
}

func (s *Server) serveAdmin(k *socket, w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxAdminBody))
	if err != nil {
		http.Error(w, err.Error(), http.StatusRequestEntityTooLarge)
		return
	}
	a := &adminCall{Server: s, http: r, path: strings.Trim(r.URL.Path, "/"), body: body, status: http.StatusOK}
	s.lock()
	err = a.run()
	w.Header().Set("Date", s.ns.Reported(s.ns.Now()).UTC().Format(http.TimeFormat))
	s.unlock()

	switch actionOf(err) {
	case Drop:
		<-r.Context().Done()
		fallthrough
	case Cut:
		k.cut()
	}
	if !timing.Sleep(k.ctx, time.Duration(s.latency.Load())) {
		return
	}
	w.Header().Set("Content-Type", "application/atom+xml; charset=utf-8")
	if err != nil {
		a.status = statusOf(err)
	}
	w.WriteHeader(a.status)
	// Encoding fails only if the client has gone.
	switch out := xml.NewEncoder(w); {
	case err != nil:
		_ = out.Encode(errorXML{Code: a.status, Detail: err.Error()})
	case a.entry != nil:
		_ = out.Encode(a.entry)
	case a.feed != nil:
		_ = out.Encode(a.feed)
	}
}

func (a *adminCall) run() error {
	key := strings.ToLower(a.path)
	g, err := a.verify(a.http.Header.Get("Authorization"), key)
	if err != nil {
		return err
	}
	if !g.allows(Manage) && !a.asksForMissingEntity(key) {
		return missingClaim(Manage, a.path)
	}
	return a.perform(OpAdmin, key, func() error {
		if err := a.admit(adminCost); err != nil {
			return err
		}
		return a.route(key)
	})
}

// asksForMissingEntity reports a call that the service answers whatever the rights:
// for a queue or topic that does not exist.
func (a *adminCall) asksForMissingEntity(key string) bool {
	_, err := a.ns.Entity(key)
	return err != nil && a.http.Method == http.MethodGet && !strings.HasPrefix(key, "$") && !strings.Contains(key, "/subscriptions")
}

func (a *adminCall) route(key string) error {
	if sub, rule, ok := cutRules(a.path); ok {
		return a.serveRules(sub, rule)
	}
	get := a.http.Method == http.MethodGet
	switch topic, listsSubscriptions := strings.CutSuffix(key, "/subscriptions"); {
	case get && key == "$namespaceinfo":
		a.entry = a.describeNamespace()
	case get && key == "$resources/queues":
		a.list(a.ns.List(broker.KindQueue))
	case get && key == "$resources/topics":
		a.list(a.ns.List(broker.KindTopic))
	case get && listsSubscriptions:
		e, err := a.ns.Entity(topic)
		if err != nil {
			return err
		}
		a.list(e.Subscriptions())
	case get:
		return a.get(key)
	case a.http.Method == http.MethodPut:
		return a.put()
	case a.http.Method == http.MethodDelete:
		return a.delete()
	default:
		return a.unknownMethod()
	}
	return nil
}

func (a *adminCall) unknownMethod() error {
	return notModelled(a.http.Method + " on " + a.path)
}

// notModelled is a bad request, which clients do not retry as they would a 501.
func notModelled(what string) error {
	return broker.Errorf(broker.BadArgument, "%s is not modelled by servicebustest", what)
}

func (a *adminCall) updates() bool { return a.http.Header.Get("If-Match") != "" }

func (a *adminCall) list(entities []*broker.Entity) {
	a.page(len(entities), func(i int) *entryXML { return a.describe(entities[i]) })
}

// page answers with those of n entries that $skip and $top select.
func (a *adminCall) page(n int, entry func(i int) *entryXML) {
	query := a.http.URL.Query()
	skip, _ := strconv.Atoi(query.Get("$skip"))
	top, _ := strconv.Atoi(query.Get("$top"))
	a.feed = &feedXML{Title: a.path}
	for i := max(skip, 0); i < n && len(a.feed.Entries) < cmp.Or(top, defaultPageSize); i++ {
		a.feed.Entries = append(a.feed.Entries, entry(i))
	}
}

func (a *adminCall) get(key string) error {
	e, err := a.ns.Entity(key)
	switch {
	case err == nil:
		a.entry = a.describe(e)
	case strings.Contains(key, "/subscriptions/"):
		return err
	default: // the service's way of saying that a queue or topic is missing
		a.feed = &feedXML{Title: "Publicly Listed Services"}
	}
	return nil
}

func (a *adminCall) content() (*contentXML, error) {
	var entry struct {
		Content contentXML `xml:"content"`
	}
	if err := xml.Unmarshal(a.body, &entry); err != nil {
		return nil, broker.Errorf(broker.BadArgument, "the body is not a valid ATOM entry: %v", err)
	}
	return &entry.Content, nil
}

func (a *adminCall) put() error {
	content, err := a.content()
	if err != nil {
		return err
	}
	kind, d := content.entity()
	if d == nil {
		return broker.Errorf(broker.BadArgument, "the entry describes no queue, topic or subscription")
	}
	settings, err := d.settings()
	if err != nil {
		return err
	}
	var e *broker.Entity
	switch {
	case a.updates():
		e, err = a.update(kind, settings)
	case kind == broker.KindSubscription:
		a.status = http.StatusCreated
		e, err = a.createSubscription(a.path, settings, d.DefaultRule)
	default:
		a.status = http.StatusCreated
		if settings.Partitioned {
			settings.MaxSize = cmp.Or(settings.MaxSize, gibibyte) * partitions
		}
		e, err = a.ns.Create(kind, a.path, settings)
	}
	if err == nil {
		a.entry = a.describe(e)
	}
	return err
}

func (a *adminCall) update(kind broker.Kind, settings broker.Settings) (*broker.Entity, error) {
	e, err := a.ns.Entity(a.path)
	if err != nil {
		return nil, err
	}
	if e.Kind != kind {
		return nil, broker.Errorf(broker.BadArgument, "%q is a %s, not a %s", e.Path, e.Kind, kind)
	}
	if err := e.Update(settings); err != nil {
		return nil, err
	}
	return e, nil
}

func (a *adminCall) delete() error {
	e, err := a.ns.Entity(a.path)
	if err != nil {
		return err
	}
	a.ns.Delete(e)
	return nil
}

// detachFrom closes the links to an entity that was updated or deleted.
func (s *Server) detachFrom(e *broker.Entity) {
	for c := range s.conns {
		c.detachIf(func(l *link) error {
			if l.queue.Entity != e {
				return nil
			}
			return broker.Errorf(broker.DetachForced, "the entity %q was updated or deleted", e.Path)
		})
	}
}
