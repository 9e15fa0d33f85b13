package kafka

import (
	"context"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/transport"
)

// An alarm wakes the intake. It is under receiver.mu.
type alarm struct {
	news      news
	interrupt context.CancelFunc // set while the intake waits
	// onSettle is set if a partition has its full share of the window.
	onSettle bool
}

type news uint8

const (
	stirred    news = 1 << iota // something may have become deliverable
	reassigned                  // partitions have come or gone
)

func (a *alarm) ring(n news) {
	a.news |= n
	if a.interrupt != nil {
		a.interrupt()
		a.interrupt = nil
	}
}

// An intake moves records from the partitions' feeds to the sink, taking turns
// between them. It all runs on the goroutine of Receive.
type intake struct {
	*receiver
	fetcher *fetcher
	lender  lender
	turn    int
	picked  []*kgo.Record // the records of the deliveries being made
}

// A receipt is a delivery and all that is kept about it, in one piece of a slab.
type receipt struct {
	delivery transport.Delivery
	entry
	original
	partition *partition
	size      int
	loan      loan
}

func (r *receipt) Lease() *transport.Lease { return r.partition.lease }

// Receipts and their content are allocated a few at a time. That is cheap, and
// one that waits for long keeps little else alive.
const (
	slabRecords = 16
	slabBytes   = 8 << 10
	// handoverRecords bounds one call of Deliver, so that handlers start early.
	handoverRecords = 512
)

func newIntake(r *receiver) *intake { return &intake{receiver: r, fetcher: newFetcher(r)} }

func (in *intake) run(ctx context.Context) error {
	for {
		room, err := in.sink.Room(ctx)
		if err != nil || ctx.Err() != nil {
			return nil //nolint:nilerr // Room fails only when ctx ends
		}
		now := time.Now()
		moved, due := in.deliver(room, now)
		hungry, review := in.fetcher.pace(now)
		var fetches kgo.Fetches
		switch {
		case !moved:
			fetches = in.wait(ctx, hungry, earliest(due, review))
		case hungry:
			fetches = in.client.PollFetches(nil) //nolint:staticcheck // nil asks the client not to wait
		}
		if err := in.fetcher.absorb(fetches); err != nil {
			return err
		}
	}
}

// wait returns on the alarm, at the given time if that is not zero, or with records if they are wanted.
func (in *intake) wait(ctx context.Context, poll bool, until time.Time) kgo.Fetches {
	if !until.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, until)
		defer cancel()
	}
	ctx, interrupt := context.WithCancel(ctx)
	defer interrupt()
	in.mu.Lock()
	rung := in.alarm.news != 0
	in.alarm.interrupt = interrupt
	in.mu.Unlock()
	switch {
	case rung && poll:
		return in.client.PollFetches(nil) //nolint:staticcheck // nil asks the client not to wait
	case poll:
		return in.client.PollFetches(ctx)
	case !rung:
		<-ctx.Done()
	}
	return nil
}

// deliver reports whether any record moved, and when the next retry is due.
func (in *intake) deliver(room transport.Room, now time.Time) (moved bool, due time.Time) {
	in.delivering.Lock()
	defer in.delivering.Unlock()
	in.mu.Lock()
	for in.alarm.news&reassigned != 0 {
		in.alarm.news = 0
		var live []*partition
		for _, p := range in.partitions {
			if p.lease != nil && !p.draining {
				live = append(live, p)
			}
		}
		in.mu.Unlock()
		in.fetcher.follow(live)
		in.mu.Lock()
	}
	in.alarm = alarm{}

	var slabs [][]receipt
	room.Messages = min(room.Messages, handoverRecords)
	feeds := in.fetcher.feeds
	for idle := 0; idle < len(feeds) && room.Messages > 0 && room.Bytes > 0; idle++ {
		in.turn = (in.turn + 1) % len(feeds)
		f := feeds[in.turn]
		before := len(f.records)
		if before == 0 || f.partition.draining {
			continue
		}
		if receipts := in.pick(f, &room, now); len(receipts) > 0 {
			slabs = append(slabs, receipts)
		}
		if len(f.records) < before {
			moved, idle = true, -1
		}
		if f.due.After(now) { // one that is overdue waits for room or a commit, and those ring
			due = earliest(due, f.due)
		}
	}
	in.mu.Unlock()

	if len(slabs) > 0 {
		in.sink.Deliver(in.unpack(slabs)...)
	}
	return moved, due
}

// pick takes one slab of records from a feed and lists them as held.
func (in *intake) pick(f *feed, room *transport.Room, now time.Time) []receipt {
	p := f.partition
	if p.approach(f.records[0].Offset, now) {
		in.committer.nudge()
	}
	most := min(slabRecords, room.Messages, len(f.records), in.allowance(p))
	if most <= 0 {
		in.alarm.onSettle = true
		return nil
	}
	var receipts []receipt
	var taken load
	for len(f.records) > 0 && taken.messages < most && taken.bytes < room.Bytes {
		r := f.records[0]
		size := contentSize(r)
		if r.Offset >= p.reach || taken.messages > 0 && taken.bytes+size > slabBytes {
			break
		}
		wanted := !r.Attrs.IsControl()
		if wanted && p.delay > 0 {
			if wanted = in.claims(f, now); !f.due.IsZero() {
				break
			}
		}
		f.pop(size)
		loan := in.lender.pass(size, len(r.Value), &in.held)
		p.version++
		done, mark := p.pass(r.Offset, r.LeaderEpoch)
		if done || !wanted {
			continue
		}
		if receipts == nil {
			most = min(most, slabBytes/max(size, 1)+1)
			receipts = make([]receipt, most)
		}
		c := &receipts[taken.messages]
		p.hold(&c.entry, mark)
		c.partition, c.size, c.loan = p, size, loan
		in.charge(c, +1)
		c.delivery.Receipt, c.delivery.Mark, c.delivery.Redelivered = c, mark, p.suspects(r.Offset)
		if p.delay > 0 {
			c.delivery.Unreadable = in.layout.misplaced(r)
		}
		in.picked = append(in.picked, r)
		taken.messages++
		taken.bytes += size
	}
	room.Messages -= taken.messages
	room.Bytes -= taken.bytes
	return receipts[:taken.messages]
}

func (r *receiver) charge(c *receipt, sign int) {
	c.partition.held.add(c, sign)
	r.held.add(c, sign)
}

// allowance says how many more records a partition may hold: never more in all than
// the window has free. One that is stuck behind a key so takes half of the window, the
// next half of the rest, and other partitions go on.
func (in *intake) allowance(p *partition) int {
	sources, plan := in.fetcher.sources, &in.plan
	if plan.Window <= 0 || sources == 1 && p.delay == 0 {
		return slabRecords
	}
	// Whatever the window, the partitions together must be able to fill the handlers.
	n := (plan.Concurrency+sources)/max(sources, 1) - p.held.messages
	if plan.WindowBytes <= 0 || p.held.bytes < plan.WindowBytes-in.held.bytes {
		n = max(n, (plan.Window-in.held.messages-p.held.messages+1)/2)
	}
	return n
}

// claims reports whether the first record of a retry topic's feed is this consumer's,
// and sets the feed's due time if it is too soon for it.
//
// A record waits for its tier's delay at most, so those behind it are hardly late.
// The worker sends one that is still early round again.
func (in *intake) claims(f *feed, now time.Time) bool {
	if now.Before(f.due) {
		return true
	}
	r, waited := f.records[0], !f.due.IsZero()
	f.due = time.Time{}
	state := stampOf(r)
	if in.layout.leaves(r, state) {
		if !f.shared {
			in.log.Warn("skipping another consumer's records in a retry topic", "topic", r.Topic, "source", state.Source, "group", state.Group)
		}
		f.shared = true
		return false
	}
	delay := f.partition.delay
	due := earliest(r.Timestamp, now).Add(delay)
	if state.Due.Before(due.Add(delay / 10)) {
		due = state.Due
	}
	if !waited && due.After(now) {
		f.due = due
	}
	return true
}

// unpack fills in the messages of the picked records.
func (in *intake) unpack(slabs [][]receipt) []*transport.Delivery {
	deliveries := make([]*transport.Delivery, 0, len(in.picked))
	var content slab
	for _, receipts := range slabs {
		records := in.picked[len(deliveries):][:len(receipts)]
		var lent []byte
		if receipts[0].loan != copied { // so large that it has the slab to itself
			lent, records[0].Value = slices.Clip(records[0].Value), nil
		}
		content.reserve(records...)
		for i, r := range records {
			c := &receipts[i]
			content.fill(&c.delivery.Message, c.partition.source, r)
			if c.loan != copied {
				r.Value, c.delivery.Message.Body = lent, lent
			}
			c.original = original{key: c.delivery.Message.Key, keyed: r.Key != nil, value: r.Value, headers: r.Headers}
			deliveries = append(deliveries, &c.delivery)
		}
	}
	in.picked = slices.Delete(in.picked, 0, len(in.picked))
	return deliveries
}
