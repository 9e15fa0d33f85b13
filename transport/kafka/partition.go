package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/settle/settle/transport"
)

// A partition is one assignment of a partition to a receiver. Its fields are under receiver.mu.
type partition struct {
	place
	source *topic
	// delay is how long a retry topic holds a record, and zero for the source.
	delay time.Duration

	// lease is nil until the scout has taken the partition up, and then never changes.
	lease *transport.Lease
	tracker
	held load
	// rewindTo is the highest offset to start from, if the broker cut the log short.
	rewindTo *int64
	// stoppage says why no more of it can be read.
	stoppage error

	// draining stops deliveries, and leaving makes the next commit the last.
	draining, leaving bool
	// version counts changes, and stored is the last one that was committed.
	version, stored uint64
	// unstored is set if the last commit had no room for the mark of a watched run.
	unstored bool

	// reach is the one that was committed, and so the offset that deliveries stop at.
	reach, wantedReach int64
	stride             int64
	strodeAt           time.Time
}

// The reach runs ahead of deliveries by a stride, which follows their speed. A long one
// makes more records suspect after a crash; a short one makes deliveries wait for commits.
const minStride, maxStride = 256, 1 << 16

// approach reports whether a commit is needed soon for deliveries to go on past offset.
func (p *partition) approach(offset int64, now time.Time) bool {
	if offset < p.wantedReach-p.stride/2 {
		return false
	}
	switch since := now.Sub(p.strodeAt); {
	case since < 250*time.Millisecond:
		p.stride = min(p.stride*4, maxStride)
	case since > 2*time.Second:
		p.stride = max(p.stride/4, minStride)
	}
	p.wantedReach, p.strodeAt = max(p.wantedReach, offset+p.stride), now
	p.version++
	return true
}

// assign notes a partition for the scout to take up.
func (r *receiver) assign(at place) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.partitions[at] == nil && r.link.Err() == nil {
		r.partitions[at] = r.newPartition(at)
		r.scout.nudge()
	}
}

func (r *receiver) newPartition(at place) *partition {
	return &partition{place: at, source: r.topics[at.topic], delay: r.delays[at.topic], stride: minStride}
}

// takeUp gives each new partition its lease and its starting point.
func (r *receiver) takeUp(ctx context.Context) error {
	var fresh []*partition
	topics := map[string]*topic{}
	r.mu.Lock()
	for _, p := range r.partitions {
		if r.receiving && p.lease == nil && !p.draining {
			fresh = append(fresh, p)
			known := *cmp.Or(topics[p.topic], p.source)
			if more := int(p.partition) + 1 - len(known.leaders); more > 0 { // added since the link opened
				known.leaders = make([]int32, p.partition+1)
			}
			topics[p.topic] = &known
		}
	}
	r.mu.Unlock()
	if len(fresh) == 0 {
		return nil
	}

	committed, err := commits(ctx, r.member.client, r.layout.Group, slices.Collect(maps.Values(topics))...)
	if err != nil {
		return err
	}
	logs, offline := r.reachLeaders(ctx, false, slices.Collect(maps.Keys(topics))...)
	if len(logs) == 0 {
		return offline
	}
	asked := time.Now()
	term, err := r.member.confirm(ctx)
	if err != nil {
		return err
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	var waiting error
	for _, p := range fresh {
		log, found := logs[p.place]
		if !found {
			waiting = offline
		}
		if p.draining || !found {
			continue
		}
		from, skipped, err := r.layout.position(p.source, p.partition, committed, log)
		if err != nil {
			r.log.WarnContext(ctx, "replaying from the committed offset", "topic", p.topic, "partition", p.partition, "offset", from.offset, "error", err)
		}
		if p.rewindTo != nil {
			offset := max(min(from.offset, *p.rewindTo), log.start)
			from = checkpoint{offset: offset, epoch: -1, reach: offset}
		}
		r.reportSkipped(p.place, skipped, from.offset)
		p.tracker, p.wantedReach = newTracker(from), max(from.reach, from.offset+p.stride)
		p.version++
		p.lease = transport.NewExpiringLease(term-time.Since(asked), r.member.confirm)
		p.lease.Hold()
		context.AfterFunc(p.lease.Context(), func() { r.leaseEnded(p) })
	}
	r.alarm.ring(reassigned)
	r.committer.nudge()
	return waiting
}

// position says where the group goes on in a partition. The error is only a warning.
func (l *layout) position(t *topic, partition int32, committed map[string]map[int32]commit, log span) (_ checkpoint, skipped int64, err error) {
	var last *checkpoint
	if c, ok := committed[t.name][partition]; ok {
		last = new(checkpoint)
		*last, err = c.decode(t.id)
	}
	start := StartEarliest
	if t.name == l.Topic && int(partition) < len(t.leaders) { // one that was added since holds nothing old
		start = l.Start
	}
	from, skipped := resume(last, log, start)
	return from, skipped, err
}

func (r *receiver) reportSkipped(at place, count, resumed int64) {
	if count > 0 {
		r.log.Error("Kafka deleted records before they were handled; raise the topic's retention or add workers",
			"topic", at.topic, "partition", at.partition, "skipped", count, "resumed_at", resumed)
	}
}

// leaseEnded ends the link if a lease ran out under a partition that was in use.
func (r *receiver) leaseEnded(p *partition) {
	r.mu.Lock()
	expected := p.draining
	r.mu.Unlock()
	if !expected {
		r.fail(p.lease.Err())
	}
}

// maxDrain is the longest that a revocation waits for handlers.
const maxDrain = 45 * time.Second

var errRevoked = fmt.Errorf("%w: the partition went to another member", transport.ErrLeaseLost)

// revoke lets running handlers finish, and commits.
func (r *receiver) revoke(places []place) {
	var partitions []*partition
	var leases []*transport.Lease
	r.delivering.Lock()
	r.mu.Lock()
	for _, at := range places {
		if p := r.partitions[at]; p != nil {
			if p.held.messages > 0 && p.lease.Err() == nil {
				leases = append(leases, p.lease)
			}
			p.draining, partitions = true, append(partitions, p)
		}
	}
	r.alarm.ring(reassigned)
	r.mu.Unlock()
	r.delivering.Unlock()

	ctx, cancel := context.WithTimeout(r.life, min(cmp.Or(r.plan.Grace, maxDrain), maxDrain))
	defer cancel()
	var drains sync.WaitGroup
	for _, lease := range leases {
		drains.Go(func() { r.sink.Drain(ctx, lease) })
	}
	drains.Wait()
	if err := r.giveBack(r.life, partitions); err != nil && r.link.Err() == nil {
		r.log.Warn("could not commit before giving up partitions, so their next owner repeats some records", "error", err)
	}
}

// giveBack ends the leases of draining partitions, commits them for the last time and forgets them.
func (r *receiver) giveBack(ctx context.Context, partitions []*partition) error {
	var taken []*partition
	r.mu.Lock()
	for _, p := range partitions {
		p.draining = true
		if p.lease != nil && r.partitions[p.place] == p {
			p.lease.Lose(errRevoked)
			p.leaving, taken = true, append(taken, p)
			p.version++
		}
	}
	r.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := r.store(ctx, taken)
	for _, p := range partitions {
		r.forget(p, nil)
	}
	return err
}

// forget drops a draining partition, and puts successor in its place if there is one.
func (r *receiver) forget(p, successor *partition) {
	r.mu.Lock()
	current := r.partitions[p.place] == p
	if current {
		delete(r.partitions, p.place)
		if successor != nil && r.link.Err() == nil {
			r.partitions[p.place] = successor
		}
		r.held.subtract(&p.held)
		r.alarm.ring(reassigned)
	}
	r.mu.Unlock()
	if current && p.lease != nil {
		p.lease.Release()
	}
}

var errTruncated = errors.New("the broker cut the partition's log short")

// rewind starts a partition again after the broker lost its end. The offsets from
// there on will name other records, so all that is known of them must go.
func (r *receiver) rewind(p *partition, offset int64) {
	r.log.Error("Kafka lost the end of a partition; replaying from there", "topic", p.topic, "partition", p.partition, "offset", offset)
	r.delivering.Lock() // keeps a revocation from starting meanwhile
	defer r.delivering.Unlock()
	r.mu.Lock()
	draining := p.draining
	p.draining = true
	p.lease.Lose(errTruncated)
	r.mu.Unlock()
	if !draining {
		successor := r.newPartition(p.place)
		successor.rewindTo = &offset
		r.forget(p, successor)
		r.scout.nudge()
	}
}
