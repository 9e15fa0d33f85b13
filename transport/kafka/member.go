package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

// A member is one seat in a consumer group. It only learns which partitions are its
// own. Each receiver fetches with a client of its own, so a slow one holds up no other.
//
// A member that may have been evicted is broken for good: its receivers end, and
// the worker's next links join as a new member.
//
// Lock order: groups.mu, member.mu, receiver.mu.
type member struct {
	group      string
	instanceID *string
	client     *kgo.Client
	cut        context.CancelFunc
	// classic is set once the client is seen to use that protocol, which it may fall back to.
	classic atomic.Bool

	confirming  timing.Turn // guards the next two
	confirmedAt time.Time
	term        time.Duration

	mu        sync.Mutex
	id        string
	broken    error
	receivers map[string]*receiver // by topic
	assigned  map[place]bool
}

// A place is a partition of a topic.
type place struct {
	topic     string
	partition int32
}

var errEvicted = fmt.Errorf("%w: the group has given this member's partitions to others", transport.ErrLeaseLost)

func newMember(t *Transport, first *receiver) (*member, error) {
	ctx, cut := context.WithCancel(context.Background())
	m := &member{
		group: first.layout.Group, cut: cut, confirming: make(timing.Turn, 1),
		receivers: map[string]*receiver{}, assigned: map[place]bool{},
	}
	session := t.config.SessionTimeout
	defaults := []kgo.Opt{
		kgo.SessionTimeout(session),
		kgo.HeartbeatInterval(min(session/10, time.Second)),
		kgo.Balancers(balancer{kgo.CooperativeStickyBalancer()}),
	}
	if t.config.Protocol == ProtocolConsumer { // of the broker's assignors, only range evens out each topic
		defaults = append(defaults, kgo.ServerSideBalancer(), kgo.Balancers(kgo.RangeBalancer()))
	}
	if t.config.InstanceID != "" {
		defaults = append(defaults, kgo.InstanceID(t.config.InstanceID))
	}
	fixed := []kgo.Opt{
		kgo.WithContext(ctx), kgo.WithHooks(m), kgo.ConsumerGroup(m.group), kgo.DisableAutoCommit(),
		kgo.RebalanceTimeout(session + maxDrain + 2*requestTimeout), // no lease outlasts it
		kgo.OnPartitionsAssigned(m.onAssigned), kgo.OnPartitionsRevoked(m.onRevoked), kgo.OnPartitionsLost(m.onLost),
		kgo.AdjustFetchOffsetsFn(func(context.Context, map[string]map[int32]kgo.Offset) (map[string]map[int32]kgo.Offset, error) {
			return nil, nil // fetch nothing
		}),
	}
	if !first.source.hasID() { // later versions name topics only by id
		versions := kversion.Stable()
		versions.SetMaxKeyVersion(kmsg.OffsetCommit.Int16(), 9)
		versions.SetMaxKeyVersion(kmsg.OffsetFetch.Int16(), 9)
		defaults = append(defaults, kgo.MaxVersions(versions))
	}
	var err error
	if m.client, err = t.newClient(defaults, fixed...); err != nil {
		cut()
		return nil, err
	}
	if values := m.client.OptValues(kgo.InstanceID); len(values) == 2 && values[1] == true {
		m.instanceID = new(values[0].(string))
	}
	return m, nil
}

func (m *member) admits(r *receiver) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.broken == nil && !slices.ContainsFunc(r.topicNames(), func(name string) bool { return m.receivers[name] != nil })
}

// clash returns an error if the member reads l's retry topics, in l's group, for another source.
func (m *member) clash(l *layout) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.receivers {
		if other := r.layout; other.Group == l.Group && other.RetryPrefix == l.RetryPrefix && other.Topic != l.Topic {
			return l.sharingError(other.Topic)
		}
	}
	return nil
}

func (m *member) add(r *receiver) {
	m.mu.Lock()
	if m.broken != nil {
		r.fail(m.broken)
	}
	for _, name := range r.topicNames() {
		m.receivers[name] = r
	}
	for at := range m.assigned { // an earlier receiver's, which the group has not taken back yet
		if m.receivers[at.topic] == r {
			r.assign(at)
		}
	}
	m.mu.Unlock()
	m.client.AddConsumeTopics(r.topicNames()...)
}

// remove reports whether r was the last receiver.
func (m *member) remove(r *receiver) (last bool) {
	m.mu.Lock()
	maps.DeleteFunc(m.receivers, func(_ string, other *receiver) bool { return other == r })
	last, broken := len(m.receivers) == 0, m.broken != nil
	m.mu.Unlock()
	if !last && !broken {
		m.client.PurgeTopicsFromClient(r.topicNames()...)
	}
	return last
}

// close reports whether the group was told.
func (m *member) close(ctx context.Context) (left bool) {
	if ctx.Err() == nil {
		err := m.client.LeaveGroupContext(ctx)
		left = err == nil || isEvicted(err)
	}
	m.cut()
	m.client.Close()
	return left
}

func (m *member) onAssigned(_ context.Context, client *kgo.Client, partitions map[string][]int32) {
	id, _ := client.GroupMetadata()
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.id != "" && m.id != id { // the classic protocol can rejoin under a new id without a word
		m.breakLocked(errEvicted)
	}
	if m.broken != nil {
		return
	}
	m.id = id
	for name, indexes := range partitions {
		for _, index := range indexes {
			at := place{name, index}
			m.assigned[at] = true
			if r := m.receivers[name]; r != nil {
				r.assign(at)
			}
		}
	}
}

// onRevoked holds up the rebalance until the partitions are drained and committed.
func (m *member) onRevoked(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
	revoked := map[*receiver][]place{}
	m.mu.Lock()
	for name, indexes := range partitions {
		for _, index := range indexes {
			at := place{name, index}
			delete(m.assigned, at)
			if r := m.receivers[name]; r != nil {
				revoked[r] = append(revoked[r], at)
			}
		}
	}
	m.mu.Unlock()
	var draining sync.WaitGroup
	for r, places := range revoked {
		draining.Go(func() { r.revoke(places) })
	}
	draining.Wait()
}

// onLost is also called when a join fails, and OnGroupManageError then has the cause.
func (m *member) onLost(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
	if len(partitions) > 0 {
		m.breakWith(errEvicted)
	}
}

// OnGroupManageError implements [kgo.HookGroupManageError].
func (m *member) OnGroupManageError(err error) {
	switch {
	case errors.Is(err, kerr.InvalidSessionTimeout):
		err = fmt.Errorf("Config.SessionTimeout is outside the broker's group.min.session.timeout.ms and group.max.session.timeout.ms: %w", err)
	case errors.Is(err, kerr.InconsistentGroupProtocol):
		err = fmt.Errorf("its members do not use the cooperative-sticky assignor; stop them first, or add theirs with kgo.Balancers: %w", err)
	}
	m.breakWith(named("group", m.group, "READ", err))
}

// OnBrokerWrite implements [kgo.HookBrokerWrite].
func (m *member) OnBrokerWrite(_ kgo.BrokerMetadata, key int16, _ int, _, _ time.Duration, _ error) {
	if key == kmsg.JoinGroup.Int16() {
		m.classic.Store(true)
	}
}

func (m *member) breakWith(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.breakLocked(cause)
}

func (m *member) breakLocked(cause error) {
	if m.broken == nil {
		m.broken = cause
		for _, r := range m.receivers {
			r.fail(cause)
		}
	}
}

// identity returns what to put in a request. Any partition that is still held after
// this returns was the member's own in that generation.
func (m *member) identity() (id string, generation int32, err error) {
	id, generation = m.client.GroupMetadata()
	m.mu.Lock()
	defer m.mu.Unlock()
	if id != m.id {
		m.breakLocked(errEvicted)
	}
	if m.broken != nil {
		return "", 0, errEvicted
	}
	return id, generation, nil
}

// confirm is the [transport.RenewFunc] of every partition's lease. It asks the
// coordinator whether the member still belongs, since the client's own heartbeats
// cannot be seen, and would learn of an eviction too late after a suspension.
func (m *member) confirm(ctx context.Context) (time.Duration, error) {
	called := time.Now()
	if err := m.confirming.Take(ctx); err != nil {
		return 0, err
	}
	defer m.confirming.Leave()
	if m.term == 0 {
		term, err := m.findTerm(ctx)
		if err != nil {
			return 0, err
		}
		m.term = term
	}
	if time.Since(m.confirmedAt) > m.term/4 {
		err := persist(ctx, isRebalancing, func() error {
			asked := time.Now()
			err := m.ask(ctx)
			if err == nil {
				m.confirmedAt = asked
			}
			return err
		})
		if isEvicted(err) {
			m.breakWith(errEvicted)
			return 0, errEvicted
		} else if err != nil {
			return 0, err
		}
	}
	return m.confirmedAt.Add(m.term).Sub(called), nil
}

// findTerm says for how long after a confirmation the coordinator will evict no one.
func (m *member) findTerm(ctx context.Context) (time.Duration, error) {
	session, _ := m.client.OptValue(kgo.SessionTimeout).(time.Duration)
	if m.classic.Load() {
		return session * 9 / 10, nil
	}
	// Here a confirmation is no heartbeat, so the session runs from the last of those.
	const sessionSetting, heartbeatSetting = "consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"
	settings, err := readSettings(ctx, m.client, &kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: m.group, ConfigNames: []string{sessionSetting, heartbeatSetting},
	}}})
	sessionMillis, _ := strconv.Atoi(settings[m.group][sessionSetting])
	heartbeatMillis, _ := strconv.Atoi(settings[m.group][heartbeatSetting])
	if heartbeatMillis > 0 && sessionMillis > heartbeatMillis {
		return time.Duration(sessionMillis-heartbeatMillis) * time.Millisecond * 9 / 10, nil
	}
	return session * 3 / 4, err
}

func (m *member) ask(ctx context.Context) error {
	id, generation, err := m.identity()
	if err != nil {
		return err
	}
	if !m.classic.Load() {
		_, err := fetchOffsets(ctx, m.client, kmsg.OffsetFetchRequestGroup{
			Group: m.group, MemberID: &id, MemberEpoch: generation, Topics: []kmsg.OffsetFetchRequestGroupTopic{},
		})
		return err
	}
	request := kmsg.HeartbeatRequest{Group: m.group, MemberID: id, Generation: generation, InstanceID: m.instanceID}
	response, err := request.RequestWith(ctx, m.client)
	if err != nil || response.ErrorCode == kerr.RebalanceInProgress.Code { // only a member is told of a rebalance
		return err
	}
	return kerr.ErrorForCode(response.ErrorCode)
}
