package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/settle/settle/transport"
)

// A layout is a source's configuration with every name filled in.
type layout struct {
	SourceConfig
	source transport.Source
	// tiers names the retry topics, shortest first. The first also takes redrives.
	tiers []string
	// ownsDeadLetters is set unless the user named the topic, which others may then read.
	ownsDeadLetters bool
}

func (t *Transport) layout(source transport.Source) (*layout, error) {
	l := &layout{SourceConfig: t.config.Sources[source.String()], source: source}
	l.ownsDeadLetters = l.DeadLetterTopic == ""
	l.Topic = cmp.Or(l.Topic, source.Name)
	// Defaults follow the names on the broker, so that two stages of one service share nothing.
	actual := transport.Source{Name: l.Topic, Group: cmp.Or(l.Group, source.Group)}
	l.Group = cmp.Or(actual.Group, actual.Name)
	l.RetryPrefix = cmp.Or(l.RetryPrefix, actual.String()+".retry")
	l.DeadLetterTopic = cmp.Or(l.DeadLetterTopic, actual.String()+".dlq")
	l.StateTopic = cmp.Or(l.StateTopic, l.DeadLetterTopic+".state")
	for _, tier := range transport.Tiers() {
		l.tiers = append(l.tiers, l.tierTopic(tier))
	}
	names := l.topics()
	for i, name := range names {
		if err := checkTopicName(name); err != nil {
			return nil, fmt.Errorf("%w; rename the source, or name its topics in Config.Sources[%q]", err, source)
		}
		if slices.Contains(names[:i], name) {
			return nil, fmt.Errorf("Config.Sources[%q] gives topic %q two jobs; name another for one of them", source, name)
		}
	}
	return l, nil
}

func checkTopicName(name string) error {
	const legal = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	if name == "" || name == "." || name == ".." || len(name) > 249 || strings.Trim(name, legal) != "" {
		return fmt.Errorf("%.260q is no topic name, which has 1 to 249 letters, digits, dots, hyphens and underscores", name)
	}
	return nil
}

func (l *layout) tierTopic(tier transport.Tier) string { return l.RetryPrefix + "." + tier.Name }

func (l *layout) topics() []string {
	return slices.Concat([]string{l.Topic, l.DeadLetterTopic, l.StateTopic}, l.tiers)
}

// neededTiers names the retry topics that a plan uses.
func (l *layout) neededTiers(plan transport.Plan) []string {
	if plan.BrokerRetry {
		return l.tiers
	}
	return l.tiers[:1]
}

// A blueprint says how to create a topic. Zero counts mean the broker's defaults.
type blueprint struct {
	name                 string
	partitions, replicas int
	settings             map[string]string
}

const (
	// headroom is how much larger than its original a copy may be.
	headroom        = 64 << 10
	retryRetention  = 30 * 24 * time.Hour
	retryPartitions = 4
)

// sideTopics plans the topics that go with a source, which need not have been found.
// They take records of at least room bytes: the source's own limit may be unknown or be
// raised later, and it measures records as their producer compressed them.
func (l *layout) sideTopics(source *topic, plan transport.Plan, room int64) []blueprint {
	if n, ok := source.number(settingMaxBytes); ok {
		room = max(room, min(n+headroom, 1<<31-1))
	}
	side := func(name string, partitions int, cleanup string, retention int64) blueprint {
		b := blueprint{name, partitions, source.replicas, map[string]string{
			settingCleanup: cleanup, settingRetention: strconv.FormatInt(retention, 10), settingRetentionBytes: "-1",
		}}
		if room > 0 {
			b.settings[settingMaxBytes] = strconv.FormatInt(room, 10)
		}
		if n, ok := source.number(settingMinInSync); ok {
			b.settings[settingMinInSync] = strconv.FormatInt(n, 10)
		}
		return b
	}
	topics := []blueprint{side(l.DeadLetterTopic, 1, "delete", -1), side(l.StateTopic, 1, "compact", -1)}
	retention := retryRetention.Milliseconds()
	if n, ok := source.number(settingRetention); ok && (n < 0 || n > retention) {
		retention = n
	}
	for _, name := range l.neededTiers(plan) {
		topics = append(topics, side(name, cmp.Or(l.RetryPartitions, min(len(source.leaders), retryPartitions)), "delete", retention))
	}
	return topics
}

// A survey is the state of a layout's topics.
type survey struct {
	topics map[string]*topic
	// refused says why a missing topic could not be created, and holds nil for one that a dry run could create.
	refused map[string]error
}

// survey describes the topics, having created those that provision allows.
func (l *layout) survey(ctx context.Context, client *kgo.Client, plan transport.Plan, provision transport.Provision, dryRun bool) (*survey, error) {
	topics, err := describe(ctx, client, l.topics()...)
	if err != nil {
		return nil, err
	}
	s := &survey{topics: topics, refused: map[string]error{}}
	if provision == transport.ProvisionAll {
		if err := s.create(ctx, client, dryRun, blueprint{name: l.Topic, partitions: l.Partitions}); err != nil {
			return nil, err
		}
	}
	if source := s.topics[l.Topic]; provision != transport.ProvisionNone && (source.err == nil || dryRun) {
		if err := loadSettings(ctx, client, source); err != nil {
			return nil, err
		}
		// The second round is for a cluster that caps max.message.bytes, as hosted ones do.
		for _, room := range []int64{maxBatchBytes, 0} {
			if err := s.create(ctx, client, dryRun, l.sideTopics(source, plan, room)...); err != nil {
				return nil, err
			}
		}
	}
	return s, loadSettings(ctx, client, slices.Collect(maps.Values(s.topics))...)
}

// create makes those topics that are missing, and waits until they can be used.
func (s *survey) create(ctx context.Context, client *kgo.Client, dryRun bool, blueprints ...blueprint) error {
	request := kmsg.NewPtrCreateTopicsRequest()
	request.ValidateOnly = dryRun
	for _, b := range blueprints {
		if !isMissing(s.topics[b.name].err) {
			continue
		}
		t := kmsg.CreateTopicsRequestTopic{Topic: b.name, NumPartitions: int32(cmp.Or(b.partitions, -1)), ReplicationFactor: int16(cmp.Or(b.replicas, -1))}
		for name, value := range b.settings {
			t.Configs = append(t.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: name, Value: &value})
		}
		request.Topics = append(request.Topics, t)
	}
	if len(request.Topics) == 0 {
		return nil
	}
	response, err := request.RequestWith(ctx, client)
	if err != nil {
		return err
	}
	var created []string
	for _, r := range response.Topics {
		switch err := kerr.ErrorForCode(r.ErrorCode); {
		case err != nil && !errors.Is(err, kerr.TopicAlreadyExists):
			if r.ErrorMessage != nil {
				err = fmt.Errorf("%w (%s)", err, *r.ErrorMessage)
			}
			s.refused[r.Topic] = named("topic", r.Topic, "CREATE", err)
		case dryRun:
			s.refused[r.Topic] = nil
		default:
			delete(s.refused, r.Topic)
			created = append(created, r.Topic)
		}
	}
	if len(created) == 0 {
		return nil
	}
	return s.await(ctx, client, created)
}

// await waits until new topics are known and each partition's leader answers.
func (s *survey) await(ctx context.Context, client *kgo.Client, names []string) error {
	ctx, cancel := context.WithTimeout(ctx, 3*requestTimeout)
	defer cancel()
	return persist(ctx, kerr.IsRetriable, func() error {
		if _, err := bounds(ctx, client, false, names...); err != nil {
			return err
		}
		topics, err := describe(ctx, client, names...)
		for _, t := range topics {
			s.topics[t.name], err = t, cmp.Or(err, t.need(kadm.OpDescribe))
		}
		return err
	})
}

// createSource creates a topic that is published to before anyone consumes it.
func (t *Transport) createSource(ctx context.Context, name string) error {
	client, err := t.admin()
	if err != nil {
		return err
	}
	b := blueprint{name: name}
	for key, c := range t.config.Sources {
		if c.Topic == name || c.Topic == "" && (key == name || strings.HasPrefix(key, name+".")) {
			b.partitions = max(b.partitions, c.Partitions)
		}
	}
	s := &survey{topics: map[string]*topic{name: {err: kerr.UnknownTopicOrPartition}}, refused: map[string]error{}}
	return cmp.Or(s.create(ctx, client, false, b), s.refused[name])
}
