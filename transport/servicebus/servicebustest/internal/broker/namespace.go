// Package broker models a Service Bus namespace: its entities, messages, locks and
// sessions. It has no network, no goroutine and no clock of its own.
//
// Nothing here is safe for concurrent use. The owner calls [Namespace.Advance], makes
// its changes, then calls [Namespace.Dispatch] to hand messages to receivers.
package broker

import (
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/btree"

	"github.com/settle/settle/internal/minheap"
)

const (
	subscriptionsSegment = "/subscriptions/"
	deadLetterSuffix     = "/$deadletterqueue"
	transferSuffix       = "/$transfer" + deadLetterSuffix
)

var (
	entityName = regexp.MustCompile(`^[A-Za-z0-9]([\w./~-]{0,258}[A-Za-z0-9])?$`)
	childName  = regexp.MustCompile(`^[A-Za-z0-9]([\w.-]{0,48}[A-Za-z0-9])?$`)
)

// A Namespace is a set of entities and the clock that they share.
type Namespace struct {
	// Skew is how far the clock that clients see is ahead of the true one.
	Skew time.Duration
	// MaxMessageSize applies to entities that set none.
	MaxMessageSize int
	// Changed is told of each entity that is updated or deleted. It must close its consumers.
	Changed func(*Entity)

	entities btree.Map[string, *Entity] // by path in lower case
	now      time.Time
	timers   minheap.Heap[*Timer]
	tickets  uint64
	stirred  []*lane
}

// ticket returns a number larger than any before it.
func (ns *Namespace) ticket() uint64 {
	ns.tickets++
	return ns.tickets
}

// Reported converts t to the clock that clients see.
func (ns *Namespace) Reported(t time.Time) time.Time { return t.Add(ns.Skew) }

// PathOf returns the path in an address or a URL, in lower case.
func PathOf(address string) string {
	if _, rest, ok := strings.Cut(address, "://"); ok {
		_, address, _ = strings.Cut(rest, "/")
	}
	address, _, _ = strings.Cut(address, "?")
	return strings.ToLower(strings.Trim(address, "/"))
}

// SubscriptionPath is the path of a topic's subscription.
func SubscriptionPath(topic, name string) string { return topic + "/Subscriptions/" + name }

// Entity finds a queue, topic or subscription by its path, in any case.
func (ns *Namespace) Entity(path string) (*Entity, error) {
	e, ok := ns.entities.Get(strings.ToLower(path))
	if !ok {
		return nil, Errorf(NotFound, "the messaging entity %q could not be found", path)
	}
	return e, nil
}

// Queue finds the messages at path: those of an entity or of one of its dead-letter queues.
func (ns *Namespace) Queue(path string) (*Queue, error) {
	name, transfer := strings.CutSuffix(strings.ToLower(path), transferSuffix)
	name, dead := strings.CutSuffix(name, deadLetterSuffix)
	e, ok := ns.entities.Get(name)
	switch {
	case !ok || transfer && dead:
		return nil, Errorf(NotFound, "the messaging entity %q could not be found", path)
	case transfer:
		return e.transferDead, nil
	case dead:
		return e.dead, nil
	}
	return e.main, nil
}

// List returns the entities of one kind, ordered by path.
func (ns *Namespace) List(kind Kind) []*Entity {
	return slices.DeleteFunc(ns.entities.Values(), func(e *Entity) bool { return e.Kind != kind })
}

// Create adds an entity. A subscription starts with no rules.
func (ns *Namespace) Create(kind Kind, path string, s Settings) (*Entity, error) {
	e := &Entity{Kind: kind, Path: path, Name: path, Created: ns.now, Updated: ns.now, ns: ns}
	e.account = e
	key := strings.ToLower(path)
	if err := e.place(key); err != nil {
		return nil, err
	}
	if _, taken := ns.entities.Get(key); taken {
		return nil, Errorf(AlreadyExists, "the messaging entity %q already exists", path)
	}
	if err := e.configure(s); err != nil {
		return nil, err
	}
	e.main, e.dead, e.transferDead = newQueue(e, key), newQueue(e, key+deadLetterSuffix), newQueue(e, key+transferSuffix)
	ns.entities.Set(key, e)
	e.watchIdle()
	if kind == KindSubscription {
		e.account.subscriptions = append(e.account.subscriptions, e)
	}
	return e, nil
}

// place checks the name of e and ties a subscription to its topic.
func (e *Entity) place(key string) error {
	at := strings.Index(key, subscriptionsSegment)
	if e.Kind != KindSubscription {
		if at >= 0 || !entityName.MatchString(e.Path) {
			return Errorf(BadArgument, "%q is not a valid name: use up to 260 letters, digits and . - _ /, with a letter or digit at each end", e.Path)
		}
		return nil
	}
	if at < 0 || len(key) != len(e.Path) || !childName.MatchString(e.Path[at+len(subscriptionsSegment):]) {
		return Errorf(BadArgument, "%q does not end in a valid subscription name: use up to 50 letters, digits and . - _, with a letter or digit at each end", e.Path)
	}
	topic, err := e.ns.Entity(e.Path[:at])
	if err != nil || topic.Kind != KindTopic {
		return Errorf(NotFound, "the topic %q could not be found", e.Path[:at])
	}
	e.account, e.Name = topic, e.Path[at+len(subscriptionsSegment):]
	return nil
}

// Delete removes e with its messages and subscriptions.
func (ns *Namespace) Delete(e *Entity) {
	for _, sub := range e.Subscriptions() {
		ns.Delete(sub)
	}
	ns.Changed(e)
	ns.Stop(e.idleTimer)
	for _, q := range []*Queue{e.main, e.dead, e.transferDead} {
		for _, m := range q.all.Values() {
			q.remove(m)
		}
	}
	for _, s := range e.main.sessions {
		e.grow(-len(s.state))
	}
	e.account.subscriptions = slices.DeleteFunc(e.account.subscriptions, func(sub *Entity) bool { return sub == e })
	ns.entities.Delete(e.main.Key)
}
