package redis_test

import (
	"context"
	"strconv"
	"sync"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/redis"
	"github.com/settle/settle/internal/testenv"
)

// The two servers are not a real cluster, so each would take any key: only the
// client's routing keeps a record where the next delivery looks for it.
func TestClusterClientSendsEachKeyToItsOwnNode(t *testing.T) {
	t.Parallel()
	nodes := []*goredis.Client{connect(t, testenv.Private(t, testenv.Redis).URL()), connect(t, testenv.Private(t, testenv.Redis).URL())}
	cluster := goredis.NewClusterClient(&goredis.ClusterOptions{ClusterSlots: func(context.Context) ([]goredis.ClusterSlot, error) {
		return []goredis.ClusterSlot{
			{Start: 0, End: 8191, Nodes: []goredis.ClusterNode{{Addr: nodes[0].Options().Addr}}},
			{Start: 8192, End: 16383, Nodes: []goredis.ClusterNode{{Addr: nodes[1].Options().Addr}}},
		}, nil
	}})
	t.Cleanup(func() { cluster.Close() })
	inbox := newInbox(t, cluster, redis.Config{})
	for _, result := range []error{nil, idempotency.ErrDuplicate} {
		var deliveries sync.WaitGroup
		for i := range 100 {
			deliveries.Go(func() { want(t, inbox, strconv.Itoa(i), result) })
		}
		deliveries.Wait()
	}
	if a, b := nodes[0].DBSize(t.Context()).Val(), nodes[1].DBSize(t.Context()).Val(); a == 0 || b == 0 || a+b != 100 {
		t.Errorf("the nodes hold %d and %d keys, want 100 between them", a, b)
	}
}
