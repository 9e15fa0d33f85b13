package kafka

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// A topic is what the cluster said about one, at one moment.
type topic struct {
	name string
	id   [16]byte
	// identity is the id as Kafka's tools print it, or the name on a broker that has no ids.
	identity string
	// err says why the topic cannot be used. The fields below are then empty.
	err      error
	leaders  []int32 // by partition
	replicas int
	rights   []kadm.ACLOperation // empty if the broker does not tell
	settings map[string]string   // empty until loadSettings, and if they may not be read
}

// Names of topic settings.
const (
	settingCleanup        = "cleanup.policy"
	settingMaxBytes       = "max.message.bytes"
	settingMinInSync      = "min.insync.replicas"
	settingRetention      = "retention.ms"
	settingRetentionBytes = "retention.bytes"
)

func (t *topic) hasID() bool { return t.id != [16]byte{} }

// need returns an error unless the topic exists and the client has the right on it.
func (t *topic) need(right kadm.ACLOperation) error {
	err := t.err
	if err == nil && len(t.rights) > 0 && !slices.Contains(t.rights, right) && !slices.Contains(t.rights, kadm.OpAll) {
		err = kerr.TopicAuthorizationFailed
	}
	return named("topic", t.name, right.String(), err)
}

func (t *topic) number(setting string) (int64, bool) {
	n, err := strconv.ParseInt(t.settings[setting], 10, 64)
	return n, err == nil
}

// describe returns an entry for every name, and an error only if the cluster did not answer.
func describe(ctx context.Context, client *kgo.Client, names ...string) (map[string]*topic, error) {
	request := kmsg.NewPtrMetadataRequest()
	request.IncludeTopicAuthorizedOperations = true
	topics := make(map[string]*topic, len(names))
	for _, name := range names {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &name})
		topics[name] = &topic{name: name, identity: name, err: kerr.UnknownTopicOrPartition}
	}
	response, err := request.RequestWith(ctx, client)
	if err != nil {
		return nil, err
	}
	for _, r := range response.Topics {
		if r.Topic == nil || topics[*r.Topic] == nil {
			continue
		}
		t := topics[*r.Topic]
		if t.err = kerr.ErrorForCode(r.ErrorCode); t.err != nil {
			continue
		}
		if t.id = r.TopicID; t.hasID() {
			t.identity = base64.RawURLEncoding.EncodeToString(t.id[:])
		}
		t.rights = kadm.DecodeACLOperations(r.AuthorizedOperations)
		t.leaders = make([]int32, len(r.Partitions))
		for _, p := range r.Partitions {
			if p.Partition >= 0 && int(p.Partition) < len(t.leaders) {
				t.leaders[p.Partition], t.replicas = p.Leader, len(p.Replicas)
			}
		}
	}
	return topics, nil
}

// describeOne fails unless the topic exists and the client has the right on it.
func describeOne(ctx context.Context, client *kgo.Client, name string, right kadm.ACLOperation) (*topic, error) {
	topics, err := describe(ctx, client, name)
	if err != nil {
		return nil, err
	}
	return topics[name], topics[name].need(right)
}

// loadSettings reads those that the client may read.
func loadSettings(ctx context.Context, client *kgo.Client, topics ...*topic) error {
	request := kmsg.NewPtrDescribeConfigsRequest()
	byName := map[string]*topic{}
	for _, t := range topics {
		if t.settings == nil && t.need(kadm.OpDescribeConfigs) == nil {
			byName[t.name] = t
			request.Resources = append(request.Resources, kmsg.DescribeConfigsRequestResource{
				ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: t.name,
				ConfigNames: []string{settingCleanup, settingMaxBytes, settingMinInSync, settingRetention, settingRetentionBytes},
			})
		}
	}
	if len(byName) == 0 {
		return nil
	}
	settings, err := readSettings(ctx, client, request)
	for name, t := range byName {
		t.settings = settings[name]
	}
	return err
}

// readSettings leaves out what the broker will not tell, and fails only if ctx ends.
func readSettings(ctx context.Context, client *kgo.Client, request *kmsg.DescribeConfigsRequest) (map[string]map[string]string, error) {
	response, err := request.RequestWith(ctx, client)
	if err != nil {
		return nil, ctx.Err()
	}
	settings := map[string]map[string]string{}
	for _, r := range response.Resources {
		settings[r.ResourceName] = map[string]string{}
		for _, c := range r.Configs {
			if c.Value != nil {
				settings[r.ResourceName][c.Name] = *c.Value
			}
		}
	}
	return settings, nil
}

// bounds returns the offsets that each partition of a topic holds. With committed
// set, they end before the first open transaction.
func bounds(ctx context.Context, client *kgo.Client, committed bool, names ...string) (map[string]map[int32]span, error) {
	admin := kadm.NewClient(client)
	ctx = kadm.WithAuthorizedOps(ctx) // bypasses the client's cache of topics
	listEnds := admin.ListEndOffsets
	if committed {
		listEnds = admin.ListCommittedOffsets
	}
	starts, err := listed(admin.ListStartOffsets(ctx, names...))
	if err != nil {
		return nil, err
	}
	ends, err := listed(listEnds(ctx, names...))
	if err != nil {
		return nil, err
	}
	all := map[string]map[int32]span{}
	for name, partitions := range starts {
		all[name] = map[int32]span{}
		for p, start := range partitions {
			all[name][p] = span{start.Offset, max(start.Offset, ends[name][p].Offset)}
		}
	}
	return all, nil
}

func listed(offsets kadm.ListedOffsets, err error) (kadm.ListedOffsets, error) {
	if shards, ok := errors.AsType[*kadm.ShardErrors](err); ok && len(shards.Errs) > 0 {
		err = shards.Errs[0].Err
	}
	offsets.Each(func(o kadm.ListedOffset) {
		if err == nil && o.Err != nil {
			err = named("topic", o.Topic, "DESCRIBE", fmt.Errorf("partition %d: %w", o.Partition, o.Err))
		}
	})
	return offsets, err
}

// commits returns what a group has committed on the topics.
func commits(ctx context.Context, client *kgo.Client, group string, topics ...*topic) (map[string]map[int32]commit, error) {
	wanted := kmsg.NewOffsetFetchRequestGroup()
	wanted.Group = group
	all := map[string]map[int32]commit{}
	for _, t := range topics {
		partitions := make([]int32, len(t.leaders))
		for i := range partitions {
			partitions[i] = int32(i)
		}
		wanted.Topics = append(wanted.Topics, kmsg.OffsetFetchRequestGroupTopic{Topic: t.name, TopicID: t.id, Partitions: partitions})
		all[t.name] = map[int32]commit{}
	}
	answer, err := fetchOffsets(ctx, client, wanted)
	if errors.Is(err, kerr.GroupIDNotFound) {
		return all, nil
	} else if err != nil {
		return nil, err
	}
	for _, r := range answer.Topics {
		i := slices.IndexFunc(topics, func(t *topic) bool { return t.is(r.Topic, r.TopicID) })
		if i < 0 {
			continue
		}
		for _, p := range r.Partitions {
			if err := kerr.ErrorForCode(p.ErrorCode); err != nil {
				return nil, named("topic", topics[i].name, "READ", err)
			}
			if p.Offset < 0 {
				continue
			}
			c := commit{offset: p.Offset, epoch: p.LeaderEpoch}
			if p.Metadata != nil {
				c.metadata = *p.Metadata
			}
			all[topics[i].name][p.Partition] = c
		}
	}
	return all, nil
}

// is reports whether a response means this topic. Newer ones give only the id.
func (t *topic) is(name string, id [16]byte) bool { return name == t.name || t.hasID() && id == t.id }

func fetchOffsets(ctx context.Context, client *kgo.Client, group kmsg.OffsetFetchRequestGroup) (*kmsg.OffsetFetchResponseGroup, error) {
	request := kmsg.NewPtrOffsetFetchRequest()
	request.RequireStable = true
	request.Groups = append(request.Groups, group)
	response, err := request.RequestWith(ctx, client)
	switch {
	case err != nil:
	case len(response.Groups) != 1:
		err = errors.New("the broker gave no offsets")
	case response.Groups[0].ErrorCode == 0:
		return &response.Groups[0], nil
	default:
		err = kerr.ErrorForCode(response.Groups[0].ErrorCode)
	}
	return nil, named("group", group.Group, "READ", err)
}
