package kafka

import (
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/settle/settle/transport"
)

// A balancer is cooperative-sticky, run once for sources and once for retry topics.
// Run once for both, it evens out only the total, and may leave a worker with
// nothing but idle retry partitions.
type balancer struct{ kgo.GroupBalancer }

func (b balancer) MemberBalancer(members []kmsg.JoinGroupResponseMember) (kgo.GroupMemberBalancer, map[string]struct{}, error) {
	group, err := kgo.NewConsumerBalancer(b, members)
	if err != nil {
		return nil, nil, err
	}
	return group, group.MemberTopics(), nil
}

func (b balancer) Balance(group *kgo.ConsumerBalancer, topics map[string]int32) kgo.IntoSyncAssignment {
	sources, retries := map[string]int32{}, map[string]int32{}
	for name, partitions := range topics {
		if isRetryTopic(name) {
			retries[name] = partitions
		} else {
			sources[name] = partitions
		}
	}
	sticky, plan := b.GroupBalancer.(kgo.ConsumerBalancerBalance), group.NewPlan()
	for _, class := range []map[string]int32{sources, retries} {
		shares := sticky.Balance(group, class).(*kgo.BalancePlan).AsMemberIDMap()
		group.EachMember(func(member *kmsg.JoinGroupResponseMember, _ *kmsg.ConsumerMemberMetadata) {
			for name, partitions := range shares[member.MemberID] {
				plan.AddPartitions(member, name, partitions)
			}
		})
	}
	return plan
}

// isRetryTopic goes by the name, since the topic may be another member's. A wrong guess is harmless.
func isRetryTopic(name string) bool {
	for _, tier := range transport.Tiers() {
		if strings.HasSuffix(name, "."+tier.Name) {
			return true
		}
	}
	return false
}
