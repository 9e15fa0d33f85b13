package servicebus

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/internal/text"
	"github.com/settle/settle/transport"
)

// maxCounted is how far Stats counts by peeking, which the Standard tier meters.
const maxCounted = 2500

// deadLetters joins the dead-letter queues of a source and of its retry queue.
type deadLetters struct {
	layout
	t      *Transport
	of     transport.Source
	queues []entity
	// countable is cleared once the admin endpoint has refused to count.
	countable atomic.Bool

	mu      sync.Mutex
	claimed map[string]*claimed // by Ref
}

// DeadLetters needs Listen, and to send letters back, Send on the queue or retry queue.
func (t *Transport) DeadLetters(ctx context.Context, source transport.Source) (deadletter.Queue, error) {
	l, err := t.layoutOf(source)
	if err != nil {
		return nil, err
	}
	q := &deadLetters{layout: l, t: t, of: source, queues: []entity{l.source.deadLetters()}, claimed: map[string]*claimed{}}
	var group errgroup.Group
	group.Go(func() error { return t.mayListen(ctx, l.source.deadLetters()) })
	group.Go(func() error {
		_, err := t.describeSoon(ctx, l.source) // this also sets the clock
		q.countable.Store(err == nil)
		return nil
	})
	if l.hasRetryQueue() {
		group.Go(func() error {
			err := t.mayListen(ctx, l.retries.deadLetters())
			if err == nil {
				q.queues = append(q.queues, l.retries.deadLetters())
			} else if unusable(err) && l.RetryQueue == "" {
				return nil
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *deadLetters) Stats(ctx context.Context) (deadletter.Stats, error) {
	stats := deadletter.Stats{Name: q.queues[0].String()}
	for _, e := range q.queues {
		first, err := q.t.peek(ctx, e, 0, 1)
		if err != nil {
			return stats, err
		}
		if len(first) == 0 {
			continue
		}
		if died := q.letter(e, first[0]).Record.DeadAt; stats.Oldest.IsZero() || died.Before(stats.Oldest) {
			stats.Oldest = died
		}
		depth, partial, err := q.depth(ctx, e)
		if err != nil {
			return stats, err
		}
		stats.Depth, stats.Partial = stats.Depth+depth, stats.Partial || partial
	}
	return stats, nil
}

func (q *deadLetters) depth(ctx context.Context, e entity) (n int64, partial bool, err error) {
	if q.countable.Load() {
		c, err := q.t.count(ctx, e)
		if !errors.Is(err, transport.ErrUnauthorized) {
			return c.dead, false, err
		}
		q.countable.Store(false)
	}
	for _, err := range q.t.pagerOf(e).between(ctx, 0, endOfEntity-1) {
		if err != nil || n == maxCounted {
			return n, true, err
		}
		n++
	}
	return n, false, nil
}

// lasts returns the highest sequence number in each queue.
func (q *deadLetters) lasts(ctx context.Context) ([]int64, error) {
	lasts := make([]int64, len(q.queues))
	var group errgroup.Group
	for i, e := range q.queues {
		group.Go(func() (err error) {
			lasts[i], err = q.t.pagerOf(e).last(ctx)
			return err
		})
	}
	return lasts, group.Wait()
}

// Browse merges the queues by time of death.
func (q *deadLetters) Browse(ctx context.Context) iter.Seq2[*deadletter.Letter, error] {
	return func(yield func(*deadletter.Letter, error) bool) {
		var err error
		heads := make([]*deadletter.Letter, len(q.queues))
		advance := make([]func() error, len(q.queues))
		for i := 0; err == nil && i < len(q.queues); i++ {
			next, stop := iter.Pull2(q.t.pagerOf(q.queues[i]).listing(ctx))
			defer stop()
			advance[i] = func() error {
				m, err, _ := next()
				if heads[i] = nil; m != nil {
					heads[i] = q.letter(q.queues[i], m)
				}
				return err
			}
			err = advance[i]()
		}
		for err == nil {
			oldest := 0
			for i, head := range heads {
				if head != nil && (heads[oldest] == nil || head.Record.DeadAt.Before(heads[oldest].Record.DeadAt)) {
					oldest = i
				}
			}
			if heads[oldest] == nil || !yield(heads[oldest], nil) {
				return
			}
			err = advance[oldest]()
		}
		yield(nil, err)
	}
}

// The names in a letter's Properties.
const (
	propertyTo           = "to"
	propertyReplyTo      = "reply-to"
	propertyReplySession = "reply-to-session-id"
	propertyEncoding     = "content-encoding"
	propertyPartitionKey = "partition-key"
	propertyBody         = "body" // "text" or "bytes", if the body is an AMQP value
)

func (q *deadLetters) letter(e entity, from *azservicebus.ReceivedMessage) *deadletter.Letter {
	m, _ := q.t.read(e, from)
	m.Headers = m.Headers.Without(propertyReason).Without(propertyDescription)
	l := deadletter.Parse(e.String()+"@"+strconv.FormatInt(value(from.SequenceNumber), 10), m)

	// Another reason than the record's is the broker's or another framework's. Any record is then from an earlier death.
	if reason := value(from.DeadLetterReason); l.Record.Reason == "" || reason != "" && reason != l.Record.Reason {
		earlier := l.Record
		l.Record = deadletter.NewRecord(cmp.Or(reason, "Unknown"), nil)
		l.Record.Error = text.Clean(value(from.DeadLetterErrorDescription), maxDescription)
		if earlier.Reason == "" {
			l.Record.Attempts, l.Record.FirstFailure = earlier.Attempts, earlier.FirstFailure
		}
	}
	r := &l.Record
	r.Error = cmp.Or(r.Error, text.Clean(value(from.DeadLetterErrorDescription), maxDescription))
	if r.Source == "" {
		r.Source, r.Group = q.of.Name, q.of.Group
	}
	if r.DeadAt.IsZero() {
		r.DeadAt = value(from.EnqueuedTime) // the broker records no later time
	}

	raw := from.RawAMQPMessage
	p := value(raw.Properties)
	keep := func(name, v string) {
		if v == "" {
			return
		}
		if l.Properties == nil {
			l.Properties = map[string]string{}
		}
		l.Properties[name] = v
	}
	keep(propertyTo, value(p.To))
	keep(propertyReplyTo, value(p.ReplyTo))
	keep(propertyReplySession, value(p.ReplyToGroupID))
	keep(propertyEncoding, value(p.ContentEncoding))
	keep(propertyPartitionKey, value(from.PartitionKey))
	switch raw.Body.Value.(type) {
	case string:
		keep(propertyBody, "text")
	case []byte:
		keep(propertyBody, "bytes")
	}
	if _, err := bodyOf(raw.Body); err != nil {
		l.Unsendable = err.Error()
	}
	if from.State == azservicebus.MessageStateDeferred {
		l.Unsendable = "another tool has deferred it"
	}
	return l
}

// Send gives each letter a new broker id, so that duplicate detection lets it in. Its own id travels in a header.
func (q *deadLetters) Send(ctx context.Context, letters []*deadletter.Letter) error {
	messages := make([]*outgoing, len(letters))
	for i, l := range letters {
		m := &l.Message
		headers := m.Headers
		if _, ok := headers.Get(stamp.ID); !ok {
			b := stamp.Builder{Headers: headers[:len(headers):len(headers)]}
			b.Text(stamp.ID, m.ID)
			headers = b.Headers
		}
		out, err := compose(handler.Outgoing{
			ID: "redrive-" + rand.Text(), Type: m.Type, Key: m.Key, CorrelationID: m.CorrelationID, ContentType: m.ContentType, Body: m.Body, Headers: headers,
		})
		if err != nil {
			return fmt.Errorf("servicebus: dead letter %.80q cannot be sent: %w", m.ID, err)
		}
		restore(out, l)
		messages[i] = out
	}
	// After a failure all of them are sent again, so those that the broker may refuse go first.
	doubtful, rest := nearLimit(letters, messages)
	err := q.sendApart(ctx, doubtful)
	if err == nil {
		err = q.sendApart(ctx, rest)
	}
	if q.hasRetryQueue() && errors.Is(err, transport.ErrNotFound) {
		return fmt.Errorf("%w; only a retry queue can reach one subscription, so create it and restart the workers, or use the worker's Replay", err)
	}
	return err
}

// nearLimit picks the copies of letters that may be too large, and the others with their keys.
func nearLimit(letters []*deadletter.Letter, copies []*outgoing) (near, rest []*outgoing) {
	const margin = maxHeaderBytes / 2 // also the most that one property may have
	large := func(m *handler.Message) bool { return m.Size() > standardMaxBytes-margin || m.Headers.Size() > margin }
	keys := map[string]bool{}
	for _, l := range letters {
		if m := &l.Message; m.Key != "" && large(m) {
			keys[m.Key] = true
		}
	}
	rest = make([]*outgoing, 0, len(copies))
	for i, l := range letters {
		if m := &l.Message; keys[m.Key] || large(m) {
			near = append(near, copies[i])
		} else {
			rest = append(rest, copies[i])
		}
	}
	return near, rest
}

func (q *deadLetters) sendApart(ctx context.Context, messages []*outgoing) error {
	var group errgroup.Group
	for _, part := range apart(messages) {
		group.Go(func() error { return q.t.send(ctx, q.retries, part...) })
	}
	return group.Wait()
}

// apart splits many messages into a few parts that can be sent at once. Those of a key stay together, in order.
func apart(messages []*outgoing) [][]*outgoing {
	const least, most = 256, 16
	parts, byKey := make([][]*outgoing, min((len(messages)+least-1)/least, most)), map[string]int{}
	for i, m := range messages {
		key := value(m.Properties.GroupID)
		part, seen := byKey[key]
		if !seen {
			part = i * len(parts) / len(messages)
		}
		if key != "" {
			byKey[key] = part
		}
		parts[part] = append(parts[part], m)
	}
	return parts
}

func restore(m *outgoing, l *deadletter.Letter) {
	p := m.Properties
	p.To, p.ReplyTo = optional(l.Properties[propertyTo]), optional(l.Properties[propertyReplyTo])
	p.ReplyToGroupID, p.ContentEncoding = optional(l.Properties[propertyReplySession]), optional(l.Properties[propertyEncoding])
	// The broker refuses a partition key that is not the session's id.
	if key := l.Properties[propertyPartitionKey]; key != "" && p.GroupID == nil {
		m.MessageAnnotations[annotationPartitionKey] = key
	}
	switch l.Properties[propertyBody] {
	case "text":
		m.Body = azservicebus.AMQPAnnotatedMessageBody{Value: string(l.Message.Body)}
	case "bytes":
		m.Body = azservicebus.AMQPAnnotatedMessageBody{Value: l.Message.Body}
	}
}

// HeaderTypes lets an import restore the one type of property that is the SDK's own.
func (*deadLetters) HeaderTypes() []any { return []any{amqp.UUID{}} }

// Close has nothing to do. A claim closes its own connection.
func (*deadLetters) Close() error { return nil }
