package servicebus

import (
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/timing"
)

const (
	// markRetention outlasts a crash loop's back-off, and the default retry delays.
	markRetention = 2 * time.Hour
	// maxMarks bounds those kept in memory, and maxMarksPerMessage keeps a message small.
	maxMarks           = 50_000
	maxMarksPerMessage = 500
)

// A markLog keeps marks in a queue that all workers append to and peek at.
type markLog struct {
	t     *Transport
	queue entity

	writing, reading gate
	next             int64     // guarded by reading
	caughtUp         time.Time // guarded by reading

	mu            sync.Mutex
	unwritten     map[string]entry
	recent, older map[string]entry
}

func (t *Transport) openMarkLog(ctx context.Context, queue entity) (*markLog, error) {
	l := &markLog{t: t, queue: queue, writing: newGate(), reading: newGate(), unwritten: map[string]entry{}, recent: map[string]entry{}}
	if err := t.maySend(ctx, queue); err != nil {
		return nil, err
	}
	if _, err := t.peek(ctx, queue, 0, 1); err != nil {
		return nil, err
	}
	return l, nil
}

func (l *markLog) add(e entry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unwritten[e.subject] = e
}

// forget spares the log a mark that no longer matters.
func (l *markLog) forget(subject string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.unwritten, subject)
}

// flush lets callers share a write.
func (l *markLog) flush(ctx context.Context) error {
	leave, err := l.writing.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	l.mu.Lock()
	batch := l.unwritten
	l.unwritten = map[string]entry{}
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

// catchUp lets callers share a read. If it runs out of time, the next call carries on.
func (l *markLog) catchUp(ctx context.Context) error {
	called := time.Now()
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	leave, err := l.reading.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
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
	for failing := false; timing.Sleep(ctx, time.Second); {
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
