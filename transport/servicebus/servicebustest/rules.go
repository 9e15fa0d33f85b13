package servicebustest

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/filter"
)

// The types of filter and action.
const (
	sqlFilter         = "SqlFilter"
	trueFilter        = "TrueFilter"
	falseFilter       = "FalseFilter"
	correlationFilter = "CorrelationFilter"
	noAction          = "EmptyRuleAction"
)

type ruleXML struct {
	XMLNS     string `xml:"xmlns,attr"`
	Filter    *filterXML
	Stored    []byte `xml:",innerxml"` // in an answer, the filter as it was stored
	Action    actionXML
	CreatedAt string
	Name      string
}

type actionXML struct {
	Type string `xml:"http://www.w3.org/2001/XMLSchema-instance type,attr"`
}

type filterXML struct {
	XMLName    xml.Name   `xml:"Filter"`
	Type       string     `xml:"http://www.w3.org/2001/XMLSchema-instance type,attr"`
	SQL        string     `xml:"SqlExpression,omitempty"`
	Parameters []valueXML `xml:"Parameters>KeyValueOfstringanyType"`

	CorrelationID                   *string `xml:"CorrelationId"`
	MessageID                       *string `xml:"MessageId"`
	SessionID                       *string `xml:"SessionId"`
	ReplyToSessionID                *string `xml:"ReplyToSessionId"`
	To, ReplyTo, Label, ContentType *string
	Properties                      []valueXML `xml:"Properties>KeyValueOfstringanyType"`
}

type valueXML struct {
	Key   string
	Value struct {
		Type string `xml:"http://www.w3.org/2001/XMLSchema-instance type,attr"`
		Text string `xml:",chardata"`
	}
}

func parseValues(list []valueXML) (map[string]any, error) {
	values := map[string]any{}
	for _, v := range list {
		var err error
		switch kind, text := v.Value.Type[strings.IndexByte(v.Value.Type, ':')+1:], v.Value.Text; kind {
		case "string":
			values[v.Key] = text
		case "int", "long":
			values[v.Key], err = strconv.ParseInt(text, 10, 64)
		case "double":
			values[v.Key], err = strconv.ParseFloat(text, 64)
		case "boolean":
			values[v.Key], err = strconv.ParseBool(text)
		case "dateTime":
			values[v.Key], err = time.Parse(time.RFC3339Nano, text)
		default:
			err = notModelled("the type " + kind)
		}
		if err != nil {
			return nil, fmt.Errorf("the value of %q: %w", v.Key, err)
		}
	}
	return values, nil
}

func (f *filterXML) compile() (filter.Filter, error) {
	switch f.Type {
	case trueFilter:
		return filter.SQL("true", nil)
	case falseFilter:
		return filter.SQL("false", nil)
	case sqlFilter:
		parameters, err := parseValues(f.Parameters)
		if err != nil {
			return nil, err
		}
		return filter.SQL(f.SQL, parameters)
	case correlationFilter:
		application, err := parseValues(f.Properties)
		if err != nil {
			return nil, err
		}
		system := map[string]*string{
			"CorrelationId": f.CorrelationID, "MessageId": f.MessageID, "To": f.To, "ReplyTo": f.ReplyTo, "Label": f.Label,
			"SessionId": f.SessionID, "ReplyToSessionId": f.ReplyToSessionID, "ContentType": f.ContentType,
		}
		maps.DeleteFunc(system, func(_ string, want *string) bool { return want == nil })
		return filter.Correlation(system, application)
	}
	return nil, notModelled("the filter type " + f.Type)
}

func (r ruleXML) compile() (broker.Rule, error) {
	if cmp.Or(r.Action.Type, noAction) != noAction {
		return broker.Rule{}, notModelled("a rule action")
	}
	f := cmp.Or(r.Filter, &filterXML{Type: trueFilter, SQL: "1=1"})
	match, err := f.compile()
	if err != nil {
		return broker.Rule{}, broker.Errorf(broker.BadArgument, "rule %q: %v", r.Name, err)
	}
	description, err := xml.Marshal(f)
	return broker.Rule{Name: cmp.Or(r.Name, broker.DefaultRule), Match: match, Description: description}, err
}

// createSubscription adds a subscription with the given rules, or with one that matches everything.
func (s *Server) createSubscription(path string, settings broker.Settings, rules []ruleXML) (*broker.Entity, error) {
	e, err := s.ns.Create(broker.KindSubscription, path, settings)
	if err != nil {
		return nil, err
	}
	if len(rules) == 0 {
		rules = []ruleXML{{}}
	}
	for _, r := range rules {
		rule, err := r.compile()
		if err == nil {
			err = e.AddRule(rule)
		}
		if err != nil {
			s.ns.Delete(e)
			return nil, err
		}
	}
	return e, nil
}

var rulesPath = regexp.MustCompile(`(?i)^(.+/subscriptions/[^/]+)/rules(?:/(.+))?$`)

// cutRules splits the path of a rule, or of the list of rules, for which the name is empty.
func cutRules(path string) (subscription, name string, ok bool) {
	parts := rulesPath.FindStringSubmatch(path)
	if parts == nil {
		return "", "", false
	}
	return parts[1], parts[2], true
}

func (a *adminCall) serveRules(subscription, name string) error {
	e, err := a.ns.Entity(subscription)
	if err != nil {
		return err
	}
	method := a.http.Method
	if method == http.MethodGet && name == "" {
		a.page(len(e.Rules), func(i int) *entryXML { return a.describeRule(e, &e.Rules[i]) })
		return nil
	}
	if method == http.MethodPut {
		if err := a.putRule(e, name); err != nil {
			return err
		}
	}
	switch rule, err := e.Rule(name); {
	case err != nil:
		return err
	case method == http.MethodDelete:
		e.RemoveRule(name)
	case method == http.MethodGet || method == http.MethodPut:
		a.entry = a.describeRule(e, rule)
	default:
		return a.unknownMethod()
	}
	return nil
}

func (a *adminCall) putRule(e *broker.Entity, name string) error {
	content, err := a.content()
	if err != nil {
		return err
	}
	if content.Rule == nil || name == "" {
		return broker.Errorf(broker.BadArgument, "a rule needs a name in the path and a RuleDescription in the entry")
	}
	content.Rule.Name = name
	rule, err := content.Rule.compile()
	if err != nil {
		return err
	}
	if !a.updates() {
		a.status = http.StatusCreated
		return e.AddRule(rule)
	}
	old, err := e.Rule(name)
	if err == nil {
		old.Match, old.Description = rule.Match, rule.Description
	}
	return err
}

func (s *Server) describeRule(e *broker.Entity, r *broker.Rule) *entryXML {
	entry := s.newEntry(e.Path+"/Rules/"+r.Name, r.Name)
	entry.Content.Rule = &ruleXML{
		XMLNS: serviceBusXMLNS, Stored: r.Description, Action: actionXML{noAction}, CreatedAt: s.timestamp(r.Created), Name: r.Name,
	}
	return entry
}
