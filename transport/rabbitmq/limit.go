package rabbitmq

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

const (
	reasonDeliveryLimit = "DeliveryLimitExceeded"
	rescueTimeout       = 5 * time.Second
)

// rescue stores a dead letter for each message that the queue's delivery limit is
// about to delete. The original is returned all the same: a policy, which cannot
// be seen, may have raised the limit, and then it must keep its place.
func (r *receiver) rescue(ctx context.Context) {
	doomed := r.acks.takeLast()
	if len(doomed) == 0 {
		return
	}
	source := r.topology.source
	record := &deadletter.Record{Reason: reasonDeliveryLimit, Source: source.Name, Group: source.Group, DeadAt: time.Now(),
		Error: fmt.Sprintf("workers stopped or reconnected %d times while holding it, at which the broker may delete it; "+
			"if the queue allows more deliveries, this letter is a duplicate", r.fatalReturn+1)}
	batch := make([]publication, len(doomed))
	for i, e := range doomed {
		m := e.message()
		stamp.Restore(&m)
		batch[i] = publication{route: r.dead, Publishing: r.topology.deadCopy(e, &m, &transport.Copy{Record: record}, r.conn.headerRoom())}
	}
	ctx, cancel := withinHalf(ctx, rescueTimeout)
	defer cancel()
	if err := cmp.Or(r.publish(ctx, batch)...); err != nil {
		r.plan.Logger.Error("messages at the queue's delivery limit could not be copied, and the broker may delete them", "messages", len(batch), "error", err)
		return
	}
	r.plan.Logger.Warn("messages at the queue's delivery limit were copied to the dead letters", "messages", len(batch))
}
