package kafka

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"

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

// readCommitted is the isolation level as requests give it.
const readCommitted = 1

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

// bounds returns the offsets that each partition of the topics holds. With committed
// set, they end before the first open transaction. If some partitions do not answer,
// it returns the others together with the error.
func bounds(ctx context.Context, client *kgo.Client, committed bool, names ...string) (map[place]span, error) {
	topics, err := describe(ctx, client, names...)
	if err != nil {
		return nil, err
	}
	const logStart, logEnd = -2, -1
	var starts map[place]int64
	var badStart error
	var listing sync.WaitGroup // at once, since a silent broker makes each last until ctx ends
	listing.Go(func() { starts, badStart = listOffsets(ctx, client, topics, logStart, committed) })
	ends, badEnd := listOffsets(ctx, client, topics, logEnd, committed)
	listing.Wait()
	logs := map[place]span{}
	for at, start := range starts {
		if end, ok := ends[at]; ok {
			logs[at] = span{start, max(start, end)}
		}
	}
	return logs, cmp.Or(badStart, badEnd)
}

// listOffsets does not ask for a partition that has no leader, since the client would wait for one.
func listOffsets(ctx context.Context, client *kgo.Client, topics map[string]*topic, timestamp int64, committed bool) (_ map[place]int64, err error) {
	fail := func(topic string, partition int32, cause error) {
		err = cmp.Or(err, named("topic", topic, "DESCRIBE", fmt.Errorf("partition %d: %w", partition, cause)))
	}
	request := kmsg.NewPtrListOffsetsRequest()
	if committed {
		request.IsolationLevel = readCommitted
	}
	for _, t := range topics {
		err = cmp.Or(err, t.need(kadm.OpDescribe))
		wanted := kmsg.ListOffsetsRequestTopic{Topic: t.name}
		for i, leader := range t.leaders {
			p := kmsg.NewListOffsetsRequestTopicPartition()
			if p.Partition, p.Timestamp = int32(i), timestamp; leader < 0 {
				fail(t.name, p.Partition, kerr.LeaderNotAvailable)
			} else {
				wanted.Partitions = append(wanted.Partitions, p)
			}
		}
		if len(wanted.Partitions) > 0 {
			request.Topics = append(request.Topics, wanted)
		}
	}
	offsets := map[place]int64{}
	if len(request.Topics) == 0 {
		return offsets, err
	}
	for _, shard := range client.RequestSharded(ctx, request) {
		response, ok := shard.Resp.(*kmsg.ListOffsetsResponse)
		if err = cmp.Or(err, shard.Err); !ok || response == nil {
			continue
		}
		for _, t := range response.Topics {
			for _, p := range t.Partitions {
				if p.ErrorCode == 0 {
					offsets[place{t.Topic, p.Partition}] = p.Offset
				} else {
					fail(t.Topic, p.Partition, kerr.ErrorForCode(p.ErrorCode))
				}
			}
		}
	}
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
