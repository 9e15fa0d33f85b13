package servicebus

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

const propertyMark = stamp.Prefix + "mark"

// An entry is a stored mark. It is a line in the mark queue, the state of a shadow
// session, or a property of its message.
type entry struct {
	// subject names the message. A copy or a resubmitted message has another name.
	subject string
	// count is the delivery during which the mark was made.
	count uint32
	mark  transport.Mark
}

func subjectOf(c *receipt) string {
	return strings.ToLower(c.entity.String()) + ":" + position(c.message)
}

func entryFor(c *receipt, mark *transport.Mark) entry {
	return entry{subjectOf(c), c.message.DeliveryCount, *mark}
}

func (e entry) String() string {
	mark, _ := e.mark.MarshalText()
	return e.subject + " " + strconv.FormatUint(uint64(e.count), 10) + " " + string(mark)
}

func parseEntry(line string) (e entry, ok bool) {
	subject, rest, _ := strings.Cut(line, " ")
	count, mark, _ := strings.Cut(rest, " ")
	n, err := strconv.ParseUint(count, 10, 32)
	e = entry{subject: strings.Clone(subject), count: uint32(n)}
	return e, err == nil && e.mark.UnmarshalText([]byte(mark)) == nil
}

// markProperty returns nil for no mark.
func markProperty(c *receipt, mark *transport.Mark) map[string]any {
	if mark == nil {
		return nil
	}
	return map[string]any{propertyMark: entryFor(c, mark).String()}
}

// ownEntry returns the mark that the message was last abandoned with.
func ownEntry(c *receipt) (entry, bool) {
	line, ok := c.message.RawAMQPMessage.ApplicationProperties[propertyMark].(string)
	if !ok {
		return entry{}, false
	}
	e, ok := parseEntry(line)
	return e, ok && e.subject == subjectOf(c)
}

// unexplained counts the deliveries since the message was last given back with a mark.
func unexplained(c *receipt) int {
	n := int(c.message.DeliveryCount) - 1
	if e, ok := ownEntry(c); ok {
		n -= int(e.count)
	}
	return n
}

// A markStore keeps marks beside messages that are held. An abandon could put one on the
// message itself, but would give up its lock and cost it a delivery.
type markStore interface {
	// catchUp lets lookUp see every entry that was stored before the call.
	catchUp(ctx context.Context) error
	lookUp(subject string) (entry, bool)
	// add takes an entry to store soon, unless the message is settled first.
	add(e entry)
	// flush returns once the entries that were added are stored.
	flush(ctx context.Context) error
}

// recallMarks gives each delivery its latest mark. One that cannot be read counts as none.
func (r *receiver) recallMarks(ctx context.Context, store markStore, receipts []*receipt) {
	if store != nil && slices.ContainsFunc(receipts, func(c *receipt) bool { return c.delivery.Redelivered }) {
		defer holdAll(receipts)()
		if err := store.catchUp(ctx); err != nil && ctx.Err() == nil {
			r.plan.Logger.Warn("marks could not be read, so some attempts may be repeated", "error", err)
		}
	}
	for _, c := range receipts {
		e, found := ownEntry(c)
		if store != nil && c.delivery.Redelivered {
			if stored, ok := store.lookUp(subjectOf(c)); ok && (!found || stored.count > e.count) {
				e, found = stored, true
			}
		}
		if found {
			c.delivery.Mark = new(e.mark)
			if time.Until(e.mark.Due) > 0 {
				c.holder.waits(c)
			}
		}
	}
}

// A gate is a lock that a caller can give up waiting for.
type gate chan struct{}

func newGate() gate { return make(gate, 1) }

func (g gate) enter(ctx context.Context) (leave func(), err error) {
	select {
	case g <- struct{}{}:
		return func() { <-g }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
