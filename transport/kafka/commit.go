package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// isPassing reports whether a commit may work if it is just tried again.
func isPassing(err error) bool {
	return isRebalancing(err) || errors.Is(err, kerr.OffsetMetadataTooLarge) || kerr.IsRetriable(err) && !isMissing(err)
}

// store returns once the partitions are committed as they are now. Callers that
// wait together share one commit.
func (r *receiver) store(ctx context.Context, partitions []*partition) error {
	if len(partitions) == 0 {
		return nil
	}
	wanted := make(map[*partition]uint64, len(partitions))
	r.mu.Lock()
	for _, p := range partitions {
		wanted[p] = p.version
	}
	r.mu.Unlock()
	return persist(ctx, isPassing, func() error { return r.commit(ctx, wanted) })
}

// A pending is a commit on its way.
type pending struct {
	*partition
	state      checkpoint
	atVersion  uint64
	marksWhole bool
}

// commit stores every partition that has changed, unless the wanted versions are stored already.
//
// It sends the request itself. The client's own commit waits for a whole rebalance,
// and deliveries on the partitions that stay would wait with it.
func (r *receiver) commit(ctx context.Context, wanted map[*partition]uint64) error {
	if err := r.committing.Take(ctx); err != nil {
		return err
	}
	defer r.committing.Leave()
	if !r.behind(wanted) {
		return nil
	}
	// The generation is read first, so that it is one in which all that follows was still held.
	id, generation, err := r.member.identity()
	if err != nil {
		return err
	}
	changes := r.changes()
	switch {
	case len(changes) == 0 && wanted == nil:
		return nil
	case len(changes) == 0:
		return errRevoked
	}
	request := r.commitRequest(changes)
	request.MemberID, request.Generation = id, generation
	response, err := request.RequestWith(ctx, r.member.client)
	if err == nil {
		err = r.committed(changes, response)
	}
	switch {
	case isEvicted(err):
		r.member.breakWith(errEvicted)
		return errEvicted
	case errors.Is(err, kerr.OffsetMetadataTooLarge):
		r.metadataLimit /= 2
		r.log.WarnContext(ctx, "the broker's offset.metadata.max.bytes is low, so rebalances may repeat finished records", "trying", r.metadataLimit)
	}
	if wanted != nil {
		if !r.behind(wanted) {
			return nil
		}
		err = cmp.Or(err, errRevoked)
	}
	return named("group", r.layout.Group, "READ", err)
}

// behind reports whether a wanted version, or with none given any version, is yet to be stored.
func (r *receiver) behind(wanted map[*partition]uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for p, version := range wanted {
		if p.stored < version {
			return true
		}
	}
	if wanted == nil {
		for _, p := range r.partitions {
			if p.stored < p.version {
				return true
			}
		}
	}
	return false
}

func (r *receiver) changes() map[place]*pending {
	r.mu.Lock()
	defer r.mu.Unlock()
	changes := map[place]*pending{}
	for at, p := range r.partitions {
		if p.stored < p.version {
			state := p.checkpoint()
			if !p.leaving {
				state.reach = max(state.reach, p.wantedReach)
			}
			changes[at] = &pending{partition: p, state: state, atVersion: p.version}
		}
	}
	return changes
}

func (r *receiver) commitRequest(changes map[place]*pending) *kmsg.OffsetCommitRequest {
	request := kmsg.NewPtrOffsetCommitRequest()
	request.Group, request.InstanceID = r.layout.Group, r.member.instanceID
	for _, c := range changes {
		i := slices.IndexFunc(request.Topics, func(t kmsg.OffsetCommitRequestTopic) bool { return t.Topic == c.topic })
		if i < 0 {
			i, request.Topics = len(request.Topics), append(request.Topics, kmsg.OffsetCommitRequestTopic{Topic: c.topic, TopicID: c.source.id})
		}
		p := kmsg.NewOffsetCommitRequestTopicPartition()
		p.Partition, p.Offset, p.LeaderEpoch, p.Metadata = c.place.partition, c.state.offset, c.state.epoch, new(string)
		*p.Metadata, c.marksWhole = r.encoder.encode(c.state, c.source.id, r.metadataLimit)
		request.Topics[i].Partitions = append(request.Topics[i].Partitions, p)
	}
	return request
}

// committed notes what the broker stored, and returns the first error for the rest.
func (r *receiver) committed(changes map[place]*pending, response *kmsg.OffsetCommitResponse) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, answer := range response.Topics {
		for name, t := range r.topics {
			if !t.is(answer.Topic, answer.TopicID) {
				continue
			}
			for _, p := range answer.Partitions {
				at := place{name, p.Partition}
				if c := changes[at]; c != nil && p.ErrorCode == 0 {
					if c.state.reach > c.reach {
						r.alarm.ring(stirred)
					}
					c.stored, c.reach, c.unstored = c.atVersion, c.state.reach, !c.marksWhole
					delete(changes, at)
				} else if err == nil && p.ErrorCode != 0 {
					err = fmt.Errorf("commit of topic %q: %w", name, kerr.ErrorForCode(p.ErrorCode))
				}
			}
		}
	}
	if err == nil && len(changes) > 0 {
		return errors.New("the broker did not answer for every partition of a commit")
	}
	return err
}
