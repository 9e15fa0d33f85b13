package kafka

import (
	"context"
	"fmt"
	"time"
)

// longTransaction is the most that a broker allows by default, so an older one hangs. A
// tenth of it, which is past the clients' default timeouts, is only worth a warning.
const longTransaction = 15 * time.Minute

const looksPerLongTransaction = 60

// A barrier is the start of a partition's oldest open transaction. Nothing from there
// on is delivered until that ends, and Kafka does not count it as backlog.
type barrier struct {
	offset int64
	since  time.Time // when it was first seen
	warned bool
}

// barriers holds those that were there at the last look.
type barriers struct {
	open   map[place]barrier
	looked time.Time
}

// lookForBarriers keeps what it knew if the brokers do not answer, which others report.
func (r *receiver) lookForBarriers(ctx context.Context) {
	b := &r.barriers
	if time.Since(b.looked) < r.transport.longTransaction/looksPerLongTransaction {
		return
	}
	b.looked = time.Now()
	// In this order, a stable end that is the lower one was so at one moment.
	written, _ := r.reachLeaders(ctx, false, r.topicNames()...)
	stable, _ := r.reachLeaders(ctx, true, r.topicNames()...)
	for at, log := range stable {
		all, answered := written[at]
		switch was, known := b.open[at]; {
		case !answered:
		case log.end >= all.end:
			delete(b.open, at)
		case !known || was.offset != log.end:
			b.open[at] = barrier{offset: log.end, since: b.looked}
		}
	}
}

// lookOutOnce names a partition of this receiver that a transaction has held up for long.
func (r *receiver) lookOutOnce(ctx context.Context) error {
	r.lookForBarriers(ctx)
	for at, b := range r.barriers.open {
		r.mu.Lock()
		mine := r.partitions[at] != nil
		r.mu.Unlock()
		switch age, long := r.barriers.looked.Sub(b.since), r.transport.longTransaction; {
		case !mine:
		case age >= long/10 && !b.warned:
			b.warned = true
			r.barriers.open[at] = b
			r.log.Warn("a producer's open transaction holds up a partition", "topic", at.topic, "partition", at.partition, "offset", b.offset)
		case age >= long:
			return fmt.Errorf("topic %q, partition %d, is held up at offset %d by a transaction that has been open for over %v; "+
				"have its producer end it, or use kafka-transactions.sh find-hanging and abort", at.topic, at.partition, b.offset, long)
		}
	}
	return nil
}
