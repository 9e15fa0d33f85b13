package servicebus

import (
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

const (
	propertyMark = stamp.Prefix + "mark"
	// markRetention outlasts a crash loop's back-off, and the default retry delays.
	markRetention = 2 * time.Hour
	// maxMarks bounds those kept in memory, and maxMarksPerMessage keeps a message small.
	maxMarks           = 50_000
	maxMarksPerMessage = 500
)

// An entry is a stored mark. It is a line in the mark queue, or a property of its message.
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
	return map[string]any{propertyMark: entry{subjectOf(c), c.message.DeliveryCount, *mark}.String()}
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
// A mark with a runner was made before a run, so it explains nothing.
func unexplained(c *receipt) int {
	n := int(c.message.DeliveryCount) - 1
	if e, ok := ownEntry(c); ok && len(e.mark.Runners) == 0 {
		n -= int(e.count)
	}
	return n
}

// recallMarks gives each delivery its latest mark. One that cannot be read counts as none.
func (r *receiver) recallMarks(ctx context.Context, receipts []*receipt) {
	if r.log != nil && slices.ContainsFunc(receipts, func(c *receipt) bool { return c.delivery.Redelivered }) {
		defer holdAll(receipts)()
		ctx, cancel := context.WithTimeout(ctx, closeTimeout)
		defer cancel()
		if err := r.log.catchUp(ctx); err != nil && r.closing.Err() == nil {
			r.plan.Logger.Warn("marks could not be read, so some attempts may be repeated", "error", err)
		}
	}
	for _, c := range receipts {
		e, found := ownEntry(c)
		if r.log != nil && c.delivery.Redelivered {
			if logged, ok := r.log.lookUp(subjectOf(c)); ok && (!found || logged.count > e.count) {
				e, found = logged, true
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

// A markLog keeps marks in a queue that all workers append to and peek at. Unlike an
// abandon, that keeps the message's lock, and costs it no delivery.
type markLog struct {
	t     *Transport
	queue entity

	writing, reading chan struct{} // locks that a context can give up on
	next             int64         // guarded by reading
	caughtUp         time.Time     // guarded by reading

	mu            sync.Mutex
	unwritten     map[*receipt]entry
	recent, older map[string]entry
}

func (t *Transport) openMarkLog(ctx context.Context, queue entity) (*markLog, error) {
	l := &markLog{t: t, queue: queue, writing: make(chan struct{}, 1), reading: make(chan struct{}, 1), unwritten: map[*receipt]entry{}, recent: map[string]entry{}}
	if err := t.maySend(ctx, queue); err != nil {
		return nil, err
	}
	if _, err := t.peek(ctx, queue, 0, 1); err != nil {
		return nil, err
	}
	return l, nil
}

func acquire(ctx context.Context, lock chan struct{}) (release func(), err error) {
	select {
	case lock <- struct{}{}:
		return func() { <-lock }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *markLog) add(c *receipt, mark *transport.Mark) {
	e := entry{subjectOf(c), c.message.DeliveryCount, *mark}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unwritten[c] = e
}

// forget spares the log a mark that no longer matters. The log may be nil.
func (l *markLog) forget(c *receipt) {
	if l == nil || c.noted.Load() == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.unwritten, c)
}

// flush returns once every mark added before the call is stored. Callers share a write.
func (l *markLog) flush(ctx context.Context) error {
	release, err := acquire(ctx, l.writing)
	if err != nil {
		return err
	}
	defer release()
	l.mu.Lock()
	batch := l.unwritten
	l.unwritten = map[*receipt]entry{}
	l.mu.Unlock()

	var messages []*outgoing
	for chunk := range slices.Chunk(slices.Collect(maps.Values(batch)), maxMarksPerMessage) {
		var body []byte
		for _, e := range chunk {
			body = append(append(body, e.String()...), '\n')
		}
		m, _ := compose(handler.Outgoing{ID: rand.Text(), ContentType: "text/plain", Body: body})
		m.Header = &azservicebus.AMQPAnnotatedMessageHeader{TTL: markRetention}
		messages = append(messages, m)
	}
	if err = l.t.send(ctx, l.queue, messages...); err != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		maps.Copy(batch, l.unwritten)
		l.unwritten = batch
	}
	return err
}

// catchUp reads every mark that was stored before the call. Callers share a read.
func (l *markLog) catchUp(ctx context.Context) error {
	called := time.Now()
	release, err := acquire(ctx, l.reading)
	if err != nil {
		return err
	}
	defer release()
	for l.caughtUp.Before(called) {
		asked := time.Now()
		page, err := l.t.peek(ctx, l.queue, l.next, maxPeek)
		if err != nil {
			return err
		}
		if len(page) == 0 {
			l.caughtUp = asked
		}
		for _, m := range page {
			l.remember(m)
			l.next = value(m.SequenceNumber) + 1
		}
	}
	return nil
}

func (l *markLog) remember(m *azservicebus.ReceivedMessage) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for line := range strings.Lines(string(m.Body)) {
		e, ok := parseEntry(strings.TrimSpace(line))
		// A worker that has lost the message may still write about it.
		if known, found := l.find(e.subject); !ok || found && known.count > e.count {
			continue
		}
		if len(l.recent) >= maxMarks/2 {
			l.older, l.recent = l.recent, map[string]entry{}
		}
		l.recent[e.subject] = e
	}
}

func (l *markLog) find(subject string) (entry, bool) {
	e, ok := l.recent[subject]
	if !ok {
		e, ok = l.older[subject]
	}
	return e, ok
}

func (l *markLog) lookUp(subject string) (entry, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.find(subject)
}

// maintain stores the marks that nobody waits for, and keeps the log short and read.
func (l *markLog) maintain(ctx context.Context, logger *slog.Logger) {
	const tidyEvery = 5 * time.Minute
	var tidied time.Time
	for failing := false; sleep(ctx, time.Second); {
		err := l.flush(ctx)
		if time.Since(tidied) > tidyEvery && err == nil {
			tidied, err = time.Now(), l.tidy(ctx)
		}
		if err != nil && !failing && ctx.Err() == nil {
			logger.Warn("the mark queue cannot be used, so a crash may repeat some attempts", "error", err)
		}
		failing = err != nil
	}
}

// tidy receives from the queue if its oldest message has expired, since the broker
// may not remove those until someone does. The lock on a live one does no harm.
func (l *markLog) tidy(ctx context.Context) error {
	oldest, err := l.t.peek(ctx, l.queue, 0, 1)
	if err != nil || len(oldest) == 0 {
		return err
	}
	if l.t.clock.now().Sub(value(oldest[0].EnqueuedTime)) > markRetention {
		_ = l.t.readers.use(ctx, l.queue, func(ctx context.Context, link *azservicebus.Receiver) error {
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			_, _ = guarded(func() ([]*azservicebus.ReceivedMessage, error) { return link.ReceiveMessages(ctx, 1, nil) })
			return nil
		})
	}
	return l.catchUp(ctx)
}
