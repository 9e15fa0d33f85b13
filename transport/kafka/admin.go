package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/transport"
)

// Entities lists the topics and the group that a source needs.
func (t *Transport) Entities(source transport.Source, plan transport.Plan) ([]transport.Entity, error) {
	l, err := t.layout(source)
	if err != nil {
		return nil, t.failed("plan", err)
	}
	entities := []transport.Entity{
		{Kind: "topic", Name: l.Topic, Purpose: "source", Rights: []string{"READ"}},
		{Kind: "group", Name: l.Group, Purpose: "assignments and offsets", Rights: []string{"READ"}},
	}
	if l.Partitions > 0 {
		entities[0].Settings = []string{fmt.Sprintf("partitions=%d", l.Partitions)}
	}
	for _, b := range l.sideTopics(&topic{}, plan, 0) {
		e := transport.Entity{Kind: "topic", Name: b.name, Purpose: "retries", Rights: []string{"READ", "WRITE"}}
		switch b.name {
		case l.DeadLetterTopic:
			e.Purpose, e.Rights = "dead letters", []string{"WRITE"}
		case l.StateTopic:
			e.Purpose, e.Rights = "removed dead letters, for operators", nil
		case l.tiers[0]:
			e.Purpose = "retries and redrives"
		}
		partitions := fmt.Sprintf("the source's, up to %d", retryPartitions)
		if b.partitions > 0 {
			partitions = fmt.Sprint(b.partitions)
		}
		e.Settings = []string{"partitions=" + partitions, "replication.factor=the source's"}
		b.settings[settingMinInSync] = "the source's"
		b.settings[settingMaxBytes] = fmt.Sprintf("%d, or at least the source's + %d", maxBatchBytes, headroom)
		for _, name := range slices.Sorted(maps.Keys(b.settings)) {
			e.Settings = append(e.Settings, name+"="+b.settings[name])
		}
		entities = append(entities, e)
	}
	return entities, nil
}

// Provision creates the missing topics of a source, the source included.
func (t *Transport) Provision(ctx context.Context, source transport.Source, plan transport.Plan) error {
	l, client, err := t.locate(source)
	if err != nil {
		return t.failed("provision", err)
	}
	s, err := l.survey(ctx, client, plan, transport.ProvisionAll, false)
	if err != nil {
		return t.failed("provision", err)
	}
	if s.topics[l.Topic].err != nil {
		return t.failed("provision", s.need(l.Topic, kadm.OpCreate))
	}
	var errs []error
	for _, b := range l.sideTopics(s.topics[l.Topic], plan, 0) {
		if s.topics[b.name].err != nil {
			errs = append(errs, s.need(b.name, kadm.OpCreate))
		}
	}
	if _, _, tight := s.topics[l.DeadLetterTopic].takesLessThan(s.topics[l.Topic]); tight {
		_, err := l.ensureOverflow(ctx, client, transport.ProvisionSide)
		errs = append(errs, err)
	}
	return t.failed("provision", errors.Join(errs...))
}

// Check reports missing topics and rights, and topic settings that would lose or stall messages.
func (t *Transport) Check(ctx context.Context, source transport.Source, plan transport.Plan) ([]transport.Finding, error) {
	l, client, err := t.locate(source)
	if err != nil {
		return nil, t.failed("check", err)
	}
	_, flaws, err := l.examine(ctx, client, plan, t.config.Provision, true)
	var findings []transport.Finding
	for _, f := range flaws {
		findings = append(findings, transport.Finding{Severe: f.harm != harmMinor, Entity: f.entity, Problem: f.problem.Error(), Fix: f.fix})
	}
	return findings, t.failed("check", err)
}

func (t *Transport) locate(source transport.Source) (*layout, *kgo.Client, error) {
	l, err := t.layout(source)
	if err != nil {
		return nil, nil, err
	}
	client, err := t.admin()
	return l, client, err
}

type harm int

const (
	harmMinor harm = iota
	harmLoss       // the broker may delete messages, but it is not for a consumer to refuse its source
	harmFatal      // the consumer does not start
)

// A flaw is a [transport.Finding] that keeps its error.
type flaw struct {
	harm    harm
	entity  string
	problem error
	fix     string
}

// need is [topic.need] for a topic that may have been due to be created.
func (s *survey) need(name string, rights ...kadm.ACLOperation) error {
	refusal, tried := s.refused[name]
	if tried && refusal == nil {
		return nil
	}
	for _, right := range rights {
		if err := s.topics[name].need(right); err != nil && tried {
			return fmt.Errorf("%w; creating it failed: %w", err, refusal)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// examine surveys the topics and says what is wrong with them.
func (l *layout) examine(ctx context.Context, client *kgo.Client, plan transport.Plan, provision transport.Provision, dryRun bool) (*survey, []flaw, error) {
	s, err := l.survey(ctx, client, plan, provision, dryRun)
	if err != nil {
		return nil, nil, err
	}
	var flaws []flaw
	add := func(h harm, entity string, problem error, fix string) {
		if problem != nil {
			flaws = append(flaws, flaw{h, entity, problem, fix})
		}
	}
	source, dead := s.topics[l.Topic], s.topics[l.DeadLetterTopic]

	add(harmFatal, l.Topic, s.need(l.Topic, kadm.OpRead), "check its name and rights, or create it by hand or with provision set to all")
	if source.err == nil {
		if _, err := commits(ctx, client, l.Group, source); isDenied(err) {
			add(harmFatal, l.Group, err, "grant the right, or name another group")
		}
	}
	add(harmLoss, l.Topic, source.outlasts(plan.RetrySpan, "the retry policy takes"), "raise retention.ms, or retry for less long")

	add(harmFatal, dead.name, s.need(dead.name, kadm.OpWrite), "dead letters need a place: create the topic and grant WRITE, or name another as DeadLetterTopic")
	add(harmFatal, dead.name, dead.keepsEveryRecord(), "set cleanup.policy=delete, or name another DeadLetterTopic")
	if ms, ok := dead.number(settingRetention); ok && ms >= 0 {
		add(harmMinor, dead.name, fmt.Errorf("topic %q deletes dead letters after %v", dead.name, time.Duration(ms)*time.Millisecond), "set retention.ms=-1")
	}
	if limit, most, tight := dead.takesLessThan(source); tight {
		add(harmMinor, dead.name, fmt.Errorf("topic %q takes %d bytes and the source %d, so large dead letters need topic %q", dead.name, limit, most, l.overflowTopic()),
			fmt.Sprintf("set max.message.bytes=%d", most+headroom))
	}

	var unusable error
	for _, name := range l.neededTiers(plan) {
		if err := s.need(name, kadm.OpRead, kadm.OpWrite); unusable == nil {
			unusable = err
		}
		add(harmFatal, name, s.topics[name].keepsEveryRecord(), "set cleanup.policy=delete, or name another RetryPrefix")
		add(harmLoss, name, s.topics[name].outlasts(time.Hour, "a retry may wait, after a pause"), "raise retention.ms")
	}
	add(harmMinor, l.RetryPrefix+".*", unusable, "create the retry topics and grant READ and WRITE; until then retries wait in place and redrives may not arrive")
	if dryRun { // a worker does not use it
		add(harmMinor, l.StateTopic, s.need(l.StateTopic, kadm.OpDescribe), "create it with cleanup.policy=compact; until then dead letters cannot be redriven or discarded")
		if policy := s.topics[l.StateTopic].settings[settingCleanup]; policy != "" && policy != "compact" {
			add(harmMinor, l.StateTopic, fmt.Errorf("topic %q has cleanup.policy=%s, so removed dead letters may come back", l.StateTopic, policy), "set cleanup.policy=compact")
		}
	}
	return s, flaws, nil
}

// takesLessThan compares the largest records of two topics, if both are known.
func (t *topic) takesLessThan(other *topic) (own, others int64, less bool) {
	own, known := t.number(settingMaxBytes)
	others, _ = other.number(settingMaxBytes)
	return own, others, known && own < others
}

func (t *topic) keepsEveryRecord() error {
	if strings.Contains(t.settings[settingCleanup], "compact") {
		return fmt.Errorf("topic %q is compacted, so it would lose all but the last message of each key", t.name)
	}
	return nil
}

func (t *topic) outlasts(d time.Duration, what string) error {
	ms, ok := t.number(settingRetention)
	if !ok || ms < 0 || ms >= d.Milliseconds() || t.settings[settingCleanup] == "compact" {
		return nil
	}
	return fmt.Errorf("topic %q deletes records after %v, less than the %v that %s", t.name, time.Duration(ms)*time.Millisecond, d, what)
}
