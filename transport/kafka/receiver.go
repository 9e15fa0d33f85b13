package kafka

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

// A receiver consumes a source and its retry topics. The goroutine in Receive fetches
// and delivers (intake.go). Three more do its chores (chores.go).
//
// Lock order: delivering or committing, then mu.
type receiver struct {
	transport *Transport
	layout    *layout
	plan      transport.Plan
	log       *slog.Logger
	traits    transport.Traits
	client    *kgo.Client
	cut       context.CancelFunc // ends the client's requests
	gauge     *gauge
	source    *topic
	// topics holds those consumed, and delays says how long each retry topic holds a record.
	topics map[string]*topic
	delays map[string]time.Duration

	// life ends in Close, and link when the receiver can go on no longer.
	life, link context.Context
	endLife    context.CancelFunc
	endLink    context.CancelCauseFunc
	running    sync.WaitGroup
	// The scout takes up new partitions. It is not the committer, so that a broker
	// that is down holds up no commit for the partitions on others.
	scout, committer chore
	// The lookout watches for transactions that hang, and alone uses barriers.
	lookout   chore
	barriers  barriers
	reporting sync.Mutex // keeps reports in order, and guards the chores' troubles
	// doubted is set when a connection fails, until the cluster answers again.
	doubted atomic.Bool

	// delivering is held from picking records until the sink has them.
	delivering sync.Mutex
	// committing keeps commits in order, and guards the next two.
	committing    timing.Turn
	encoder       encoder
	metadataLimit int

	mu         sync.Mutex
	sink       transport.Sink
	member     *member
	receiving  bool
	closed     bool
	partitions map[place]*partition
	grownTo    int // the source's partitions, if more were added
	held       load
	alarm      alarm
}

// A load is an amount of unsettled work.
type load struct {
	messages, bytes int
	loans           [loanKinds]int
}

func (l *load) add(c *receipt, sign int) {
	l.messages += sign
	l.bytes += sign * c.size
	l.loans[c.loan] += sign
}

func (l *load) subtract(other *load) {
	l.messages -= other.messages
	l.bytes -= other.bytes
	for kind, n := range other.loans {
		l.loans[kind] -= n
	}
}

// Open checks the topics and rights of a source, having created what Provision allows.
// The receiver joins its group in Receive.
func (t *Transport) Open(ctx context.Context, source transport.Source, plan transport.Plan) (transport.Receiver, error) {
	r, err := t.open(ctx, source, plan)
	if err != nil {
		return nil, t.failed("open "+source.String(), err)
	}
	return r, nil
}

func (t *Transport) open(ctx context.Context, source transport.Source, plan transport.Plan) (*receiver, error) {
	if t.isClosed() {
		return nil, errClosed
	}
	l, err := t.layout(source)
	if err != nil {
		return nil, err
	}
	r := &receiver{
		transport: t, layout: l, plan: plan, log: plan.Logger, gauge: new(gauge),
		topics: map[string]*topic{}, delays: map[string]time.Duration{}, partitions: map[place]*partition{},
		scout: newChore(), committer: newChore(), committing: make(timing.Turn, 1), metadataLimit: metadataLimit,
		lookout: newChore(), barriers: barriers{open: map[place]barrier{}},
	}
	if err := r.connect(); err != nil {
		return nil, err
	}
	if err := r.prepare(ctx); err != nil {
		r.disconnect()
		return nil, err
	}
	r.life, r.endLife = context.WithCancel(context.Background())
	r.link, r.endLink = context.WithCancelCause(context.Background())
	return r, nil
}

func (r *receiver) connect() (err error) {
	ctx, cut := context.WithCancel(context.Background())
	defaults := []kgo.Opt{
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.FetchMaxWait(fetchWait),
		kgo.FetchMaxBytes(minFetchBytes), kgo.FetchMaxPartitionBytes(minFetchBytes),
	}
	r.client, err = r.transport.newClient(defaults,
		kgo.WithContext(ctx), kgo.WithHooks(r, r.gauge),
		kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
		kgo.KeepControlRecords(), // so that the commit passes a transaction's marker, and lag reaches zero
	)
	if r.cut = cut; err != nil {
		cut()
	}
	return err
}

func (r *receiver) disconnect() {
	r.cut()
	r.client.Close()
}

func (r *receiver) prepare(ctx context.Context) error {
	s, flaws, err := r.layout.examine(ctx, r.client, r.plan, r.transport.config.Provision, false)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(flaws, func(f flaw) bool { return f.harm == harmFatal }); i >= 0 {
		return fmt.Errorf("%w; %s", flaws[i].problem, flaws[i].fix)
	}
	for _, f := range flaws {
		r.log.WarnContext(ctx, "a Kafka topic needs attention", "topic", f.entity, "problem", f.problem.Error(), "fix", f.fix)
	}
	r.source = s.topics[r.layout.Topic]
	r.topics[r.source.name] = r.source
	r.traits = transport.Traits{Retry: r.plan.BrokerRetry, Marks: true, Settlers: 4}
	for _, tier := range transport.Tiers() {
		t := s.topics[r.layout.tierTopic(tier)]
		if t.need(kadm.OpRead) == nil {
			r.topics[t.name], r.delays[t.name] = t, tier.Delay
		}
		r.traits.Retry = r.traits.Retry && s.need(t.name, kadm.OpRead, kadm.OpWrite) == nil
	}
	return nil
}

func (r *receiver) topicNames() []string { return slices.Collect(maps.Keys(r.topics)) }

func (r *receiver) Traits() transport.Traits { return r.traits }

func (r *receiver) Receive(ctx context.Context, sink transport.Sink) error {
	r.mu.Lock()
	unused := !r.closed && r.sink == nil
	if unused {
		r.sink, r.receiving = sink, true
		r.running.Add(1)
	}
	r.mu.Unlock()
	if !unused {
		return errors.New("kafka: the receiver is closed, or Receive was called before")
	}
	defer r.running.Done()

	intakeCtx, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(r.link, stop)()
	m, err := r.transport.groups.join(intakeCtx, r)
	if err == nil {
		r.mu.Lock()
		r.member = m
		r.mu.Unlock()
		r.running.Go(func() { r.repeat(&r.scout, scoutInterval, r.scoutOnce) })
		r.running.Go(func() { r.repeat(&r.committer, r.transport.config.CommitInterval, r.commitOnce) })
		r.running.Go(func() { r.repeat(&r.lookout, r.transport.longTransaction/looksPerLongTransaction, r.lookOutOnce) })
		err = newIntake(r).run(intakeCtx)
	}

	r.mu.Lock()
	r.receiving = false
	r.mu.Unlock()
	if err == nil {
		err = context.Cause(r.link)
	}
	if ctx.Err() != nil || errors.Is(err, errReceiverClosed) {
		return nil
	}
	return r.transport.failed("consume", err)
}

var errReceiverClosed = errors.New("the receiver was closed")

// fail ends intake and every lease. What was finished can still be committed.
func (r *receiver) fail(cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.endLink(cause)
	for _, p := range r.partitions {
		p.draining = true
		if p.lease != nil {
			p.lease.Lose(cause)
		}
	}
}

// OnBrokerConnect implements [kgo.HookBrokerConnect].
func (r *receiver) OnBrokerConnect(_ kgo.BrokerMetadata, _ time.Duration, _ net.Conn, err error) {
	if err != nil {
		r.doubted.Store(true)
	}
}

// Probe counts what the whole group has yet to read of the source. It also ends a
// link whose topics have changed, so that the next one finds them as they are.
func (r *receiver) Probe(ctx context.Context) (int64, error) {
	backlog, err := r.probe(ctx)
	if err != nil {
		return -1, r.transport.failed("probe", err)
	}
	return backlog, nil
}

func (r *receiver) probe(ctx context.Context) (backlog int64, err error) {
	topics, err := describe(ctx, r.client, append([]string{r.source.name}, r.layout.tiers...)...)
	if err != nil {
		return 0, err
	}
	for name, now := range topics {
		if err := changed(r.topics[name], now); err != nil {
			r.fail(err)
			return 0, err
		}
	}
	source := topics[r.source.name]
	r.noteGrowth(len(source.leaders))
	committed, err := commits(ctx, r.client, r.layout.Group, source)
	if err != nil {
		return 0, err
	}
	logs, err := r.reachLeaders(ctx, true, source.name)
	if err != nil { // a new link would find the same, and the other partitions still flow
		r.doubted.Store(true)
		return -1, nil //nolint:nilerr // the scout reports it
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for at, log := range logs {
		from, _, _ := r.layout.position(source, at.partition, committed, log)
		if p := r.partitions[at]; p != nil && p.lease != nil {
			from = checkpoint{offset: p.next, finished: p.inherited.finished}
		}
		backlog += max(log.end-from.offset-from.finished.count(span{from.offset, log.end}), 0)
	}
	return backlog, nil
}

// noteGrowth has new partitions assigned now. The client would look for them only every few minutes.
func (r *receiver) noteGrowth(partitions int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.member != nil && partitions > max(r.grownTo, len(r.source.leaders)) {
		r.grownTo = partitions
		r.member.client.ForceMetadataRefresh()
	}
}

// changed compares a topic with what it was when the link opened, which is nil if it was not to be had.
func changed(was, now *topic) error {
	switch err := now.need(kadm.OpRead); {
	case was == nil && err == nil:
		return fmt.Errorf("topic %q has become available", now.name)
	case was != nil && (isMissing(err) || isDenied(err)):
		return err
	case was != nil && err == nil && was.id != now.id:
		return fmt.Errorf("topic %q was deleted and created again", now.name)
	}
	return nil
}

func (r *receiver) Close(ctx context.Context) error {
	r.mu.Lock()
	again := r.closed
	r.closed = true
	r.mu.Unlock()
	if again {
		return nil
	}
	r.fail(errReceiverClosed) // no partition is added after this
	r.mu.Lock()
	partitions := slices.Collect(maps.Values(r.partitions))
	r.mu.Unlock()
	err := r.giveBack(ctx, partitions)
	r.endLife()
	r.running.Wait()
	if r.member != nil {
		r.transport.groups.leave(ctx, r.member, r)
	}
	r.disconnect()
	if errors.Is(err, errEvicted) || isMissing(err) { // Receive has said so
		return nil
	}
	return r.transport.failed("commit on closing", err)
}
