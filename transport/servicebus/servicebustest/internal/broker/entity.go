package broker

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/filter"
)

// A Kind tells queues, topics and subscriptions apart.
type Kind string

// The kinds of entity, as the admin API spells them.
const (
	KindQueue        Kind = "Queue"
	KindTopic        Kind = "Topic"
	KindSubscription Kind = "Subscription"
)

// The states of an entity, as the admin API spells them.
const (
	statusActive          = "Active"
	statusDisabled        = "Disabled"
	statusSendDisabled    = "SendDisabled"
	statusReceiveDisabled = "ReceiveDisabled"
)

const (
	// Forever is the TTL of a message that does not expire.
	Forever = time.Duration(math.MaxInt64)
	// DefaultRule names the rule that a subscription gets when it asks for none.
	DefaultRule = "$Default"

	maxLockDuration    = 5 * time.Minute
	maxDuplicateWindow = 7 * 24 * time.Hour
	minIdle            = 5 * time.Minute
	maxRuleName        = 50
)

// Settings are the properties of an entity. Zero values mean the service's defaults.
type Settings struct {
	LockDuration           time.Duration
	MaxDeliveryCount       int
	TTL                    time.Duration
	DeadLetterExpired      bool
	DeadLetterFilterErrors bool
	Sessions               bool
	DetectDuplicates       bool
	DuplicateWindow        time.Duration
	Partitioned            bool
	MaxSize                int64
	MaxMessageSize         int
	ForwardTo              string // a path or a URL, like the next
	ForwardDeadLettersTo   string
	Status                 string
	AutoDeleteOnIdle       time.Duration

	// These are kept for the admin API and change nothing.
	Metadata           string
	Unbatched, Ordered bool
}

// A Rule selects messages for a subscription.
type Rule struct {
	Name    string
	Match   filter.Filter
	Created time.Time
	// Description is the filter as the admin API shows it.
	Description []byte
}

// An Entity is a queue, a topic or a subscription.
type Entity struct {
	Settings
	Kind             Kind
	Path             string
	Name             string // of a subscription, the last part of Path
	Created, Updated time.Time
	Accessed         time.Time // zero until it is used
	Rules            []Rule

	ns                       *Namespace
	account                  *Entity // whose quota the messages use: the topic, or e itself
	subscriptions            []*Entity
	main, dead, transferDead *Queue
	bytes                    int64
	sequence                 int64
	seen                     map[identity]struct{}
	idleTimer                *Timer
	duplicates               int
}

// Subscriptions returns the subscriptions of a topic, oldest first.
func (e *Entity) Subscriptions() []*Entity { return slices.Clone(e.subscriptions) }

// Update replaces the settings of e.
func (e *Entity) Update(s Settings) error {
	if s.Sessions != e.Sessions || s.DetectDuplicates != e.DetectDuplicates || s.Partitioned != e.Partitioned {
		return Errorf(BadArgument, "sessions, duplicate detection and partitioning cannot be changed on the existing entity %q", e.Path)
	}
	if err := e.configure(s); err != nil {
		return err
	}
	e.Updated = e.ns.now
	e.ns.Changed(e)
	e.touch()
	e.watchIdle()
	if e.ForwardTo != "" {
		e.main.forwardWaiting(e.ForwardTo)
	}
	if e.ForwardDeadLettersTo != "" {
		e.dead.forwardWaiting(e.ForwardDeadLettersTo)
	}
	return nil
}

func (e *Entity) configure(s Settings) error {
	s.LockDuration = cmp.Or(s.LockDuration, time.Minute)
	s.MaxDeliveryCount = cmp.Or(s.MaxDeliveryCount, 10)
	s.TTL = cmp.Or(s.TTL, Forever)
	s.DuplicateWindow = cmp.Or(s.DuplicateWindow, 10*time.Minute)
	s.MaxSize = cmp.Or(s.MaxSize, 1<<30)
	s.MaxMessageSize = cmp.Or(s.MaxMessageSize, e.ns.MaxMessageSize)
	s.AutoDeleteOnIdle = cmp.Or(s.AutoDeleteOnIdle, Forever)
	s.Status = cmp.Or(s.Status, statusActive)
	switch {
	case s.LockDuration < 0 || s.LockDuration > maxLockDuration:
		return Errorf(BadArgument, "%s: the lock duration is %v; use a positive one of at most %v", e.Path, s.LockDuration, maxLockDuration)
	case s.DuplicateWindow < 0 || s.DuplicateWindow > maxDuplicateWindow:
		return Errorf(BadArgument, "%s: the duplicate detection window is %v; use a positive one of at most 7 days", e.Path, s.DuplicateWindow)
	case s.MaxDeliveryCount < 0 || s.TTL < 0 || s.MaxSize < 0 || s.MaxMessageSize < 0:
		return Errorf(BadArgument, "%s: the maximum delivery count, the TTL and the sizes cannot be negative", e.Path)
	case s.AutoDeleteOnIdle < minIdle:
		return Errorf(BadArgument, "%s: AutoDeleteOnIdle is %v; use at least %v", e.Path, s.AutoDeleteOnIdle, minIdle)
	case s.Sessions && s.ForwardTo != "":
		return Errorf(BadArgument, "%s: an entity with sessions cannot forward its messages", e.Path)
	case !slices.Contains([]string{statusActive, statusDisabled, statusSendDisabled, statusReceiveDisabled}, s.Status):
		return Errorf(BadArgument, "%s: the status cannot be set to %q", e.Path, s.Status)
	}
	for _, target := range []string{s.ForwardTo, s.ForwardDeadLettersTo} {
		if target == "" {
			continue
		}
		if to, err := e.ns.Entity(PathOf(target)); err != nil || to.Kind == KindSubscription || to == e {
			return Errorf(BadArgument, "%s: cannot forward to %q; name another queue or topic that exists", e.Path, target)
		}
	}
	e.Settings = s
	return nil
}

// touch records a use of e, which is also a use of its topic.
func (e *Entity) touch() { e.Accessed, e.account.Accessed = e.ns.now, e.ns.now }

// watchIdle deletes e once it has gone unused for long enough.
func (e *Entity) watchIdle() {
	e.ns.Stop(e.idleTimer)
	if e.AutoDeleteOnIdle == Forever {
		return
	}
	e.idleTimer = e.ns.At(e.idleSince().Add(e.AutoDeleteOnIdle), func() {
		if e.inUse() {
			e.touch()
		}
		if e.ns.now.Sub(e.idleSince()) < e.AutoDeleteOnIdle {
			e.watchIdle()
		} else {
			e.ns.Delete(e)
		}
	})
}

func (e *Entity) idleSince() time.Time {
	if e.Accessed.IsZero() {
		return e.Created
	}
	return e.Accessed
}

func (e *Entity) inUse() bool {
	q := e.main
	return q.inState[scheduled] > 0 || q.lane.waiting.Len() > 0 || len(q.held) > 0 ||
		slices.ContainsFunc(e.subscriptions, (*Entity).inUse)
}

// Rule finds a rule of a subscription by name, in any case.
func (e *Entity) Rule(name string) (*Rule, error) {
	for i := range e.Rules {
		if strings.EqualFold(e.Rules[i].Name, name) {
			return &e.Rules[i], nil
		}
	}
	return nil, Errorf(NotFound, "%s has no rule %q", e.Path, name)
}

// AddRule adds a rule to a subscription.
func (e *Entity) AddRule(r Rule) error {
	if r.Name == "" || len(r.Name) > maxRuleName || strings.ContainsAny(r.Name, `/\@?#*`) {
		return Errorf(BadArgument, `%q is not a valid rule name: use 1 to %d characters other than / \ @ ? # *`, r.Name, maxRuleName)
	}
	if _, err := e.Rule(r.Name); err == nil {
		return Errorf(AlreadyExists, "%s already has a rule %q", e.Path, r.Name)
	}
	r.Created = e.ns.now
	e.touch()
	e.Rules = append(e.Rules, r)
	return nil
}

// RemoveRule removes the named rule, if there is one.
func (e *Entity) RemoveRule(name string) {
	e.Rules = slices.DeleteFunc(e.Rules, func(r Rule) bool { return strings.EqualFold(r.Name, name) })
}

// FilterCount is how many filters a message sent to e is tried against, at most.
func (e *Entity) FilterCount() (n int) {
	for _, sub := range e.subscriptions {
		n += len(sub.Rules)
	}
	return n
}

func (e *Entity) grow(bytes int) { e.account.bytes += int64(bytes) }

func (e *Entity) checkRoom(bytes int) error {
	if a := e.account; a.bytes+int64(bytes) > a.MaxSize {
		return Errorf(QuotaExceeded, "%q has reached its maximum size of %d bytes", a.Path, a.MaxSize)
	}
	return nil
}

// Counts is a snapshot of an entity. The public type of the same name documents it.
type Counts struct {
	Active, Locked, Deferred, Scheduled int
	DeadLetter, TransferDeadLetter      int
	LockedSessions                      int
	Completed, Duplicates               int
	Bytes                               int64
}

// Counts returns the counts of q, with those of its entity's dead-letter queues.
func (q *Queue) Counts() Counts {
	return Counts{
		Active:             q.all.Len() - q.inState[scheduled],
		Locked:             len(q.locks),
		Deferred:           q.inState[deferred],
		Scheduled:          q.inState[scheduled],
		DeadLetter:         q.Entity.dead.all.Len(),
		TransferDeadLetter: q.Entity.transferDead.all.Len(),
		LockedSessions:     len(q.held),
		Completed:          q.completed,
		Duplicates:         q.Entity.duplicates,
		Bytes:              q.Entity.account.bytes,
	}
}

// Counts returns the counts of e.
func (e *Entity) Counts() Counts { return e.main.Counts() }
