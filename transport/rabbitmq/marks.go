package rabbitmq

import (
	"bytes"
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

const (
	// marksType is the type property of a record in the stream, and its version.
	marksType = "settle-marks-1"
	// markDelay is how long a mark that need not be durable waits. Most are cleared by then.
	markDelay = 100 * time.Millisecond
	// markTimeout bounds a write that nobody's context does.
	markTimeout = 5 * time.Second
	// streamIdle is the silence that stands for the end of the stream when none can be written.
	streamIdle      = 500 * time.Millisecond
	argStreamOffset = "x-stream-offset"
)

// marks keeps notes on messages in a stream, under their fingerprints. The stream
// is read only when a message is redelivered.
type marks struct {
	stream    string
	transport *Transport
	publish   func(context.Context, []publication) []error

	storing timing.Turn // keeps writes in order
	changed bell

	mu      sync.Mutex
	pending map[string]change

	// What the stream held before the next offset. Only recall uses them.
	known map[string]*transport.Mark
	next  int64
	asOf  time.Time // it has all that was stored before this
}

// A change sets a message's mark, or with nil clears it.
type change struct {
	mark  *transport.Mark
	owner *receipt
}

func newMarks(stream string, t *Transport, publish func(context.Context, []publication) []error) *marks {
	return &marks{stream: stream, transport: t, publish: publish, storing: make(timing.Turn, 1), changed: newBell(),
		pending: make(map[string]change), known: make(map[string]*transport.Mark)}
}

func (m *marks) set(c *receipt, mark *transport.Mark) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !c.marked.Swap(true) {
		c.markKey = c.fingerprint()
	}
	if mark == nil && !c.markStored {
		delete(m.pending, c.markKey)
		return
	}
	m.pending[c.markKey] = change{mark, c}
	m.changed.ring()
}

// clear costs nothing for a message that never had a mark, and then m may be nil.
func (m *marks) clear(c *receipt) {
	if c.marked.Load() {
		m.set(c, nil)
	}
}

// store returns once every change made before the call is confirmed.
func (m *marks) store(ctx context.Context) error {
	if err := m.storing.Take(ctx); err != nil {
		return err
	}
	defer m.storing.Leave()
	m.mu.Lock()
	changes := m.pending
	m.pending = make(map[string]change)
	var body []byte
	for key, c := range changes {
		c.owner.markStored = true
		body = appendMark(body, key, c.mark)
	}
	m.mu.Unlock()
	if len(changes) == 0 {
		return nil
	}
	err := m.append(ctx, "", body)
	if err != nil {
		m.mu.Lock()
		maps.Copy(changes, m.pending)
		// Marks of settled messages would pile up, and are safe to leave in the stream.
		maps.DeleteFunc(changes, func(_ string, c change) bool { return c.mark == nil })
		m.pending = changes
		m.mu.Unlock()
		m.changed.ring()
	}
	return err
}

func (m *marks) append(ctx context.Context, id string, body []byte) error {
	record := amqp.Publishing{Type: marksType, MessageId: id, Body: body, DeliveryMode: amqp.Persistent}
	return m.publish(ctx, []publication{{route: route{key: m.stream}, Publishing: record}})[0]
}

func (m *marks) keepStoring(ctx context.Context) {
	for pause := markDelay; m.changed.wait(ctx) && timing.Sleep(ctx, pause); {
		if pause = markDelay; m.store(ctx) != nil {
			pause = time.Second
		}
	}
}

func (m *marks) storeBeforeClose(ctx context.Context) error {
	if alarm := m.transport.alarm(); alarm != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		if len(m.pending) == 0 {
			return nil
		}
		return alarm
	}
	ctx, cancel := withinHalf(ctx, markTimeout) // closing the channel in good order matters more
	defer cancel()
	return m.store(ctx)
}

// recall gives redelivered messages the marks that were stored before they came.
func (m *marks) recall(ctx context.Context, receipts []*receipt) error {
	redelivered := func(c *receipt) bool { return c.delivery.Redelivered }
	if slices.ContainsFunc(receipts, func(c *receipt) bool { return redelivered(c) && !c.received.Before(m.asOf) }) {
		m.asOf = time.Now()
		if err := m.catchUp(ctx); err != nil {
			return err
		}
	}
	for _, c := range receipts {
		if !redelivered(c) || len(m.known) == 0 {
			continue
		}
		key := c.fingerprint()
		if mark := m.known[key]; mark != nil {
			c.delivery.Mark = new(*mark)
			c.delivery.Mark.Runners = slices.Clone(mark.Runners)
			c.markKey, c.markStored = key, true
			c.marked.Store(true)
		}
	}
	return nil
}

// catchUp reads the stream to its end, which it finds by writing an empty record there.
func (m *marks) catchUp(ctx context.Context) error {
	end := rand.Text()
	writing, cancel := context.WithTimeout(ctx, markTimeout)
	defer cancel()
	// A broker in alarm takes no record, and may need these very messages consumed to recover.
	idle := markTimeout
	if m.append(writing, end, nil) != nil {
		idle = streamIdle
	}
	for {
		tail, err := inControl(ctx, m.transport, func(s *session) (*streamTail, error) {
			tail := &streamTail{next: m.next, marks: make(map[string]*transport.Mark)}
			return tail, s.do(func(ch *amqp.Channel) error { return tail.read(ctx, ch, m.stream, end, idle) })
		})
		if err != nil {
			return explain(err)
		}
		if !tail.complete && idle == markTimeout && m.next > 0 { // the stream was created again
			m.next = 0
			clear(m.known)
			continue
		}
		m.next = tail.next
		maps.Copy(m.known, tail.marks)
		maps.DeleteFunc(m.known, func(_ string, mark *transport.Mark) bool { return mark == nil })
		return nil
	}
}

// A streamTail is the outcome of some records. A nil mark is one that they cleared.
type streamTail struct {
	next     int64
	marks    map[string]*transport.Mark
	complete bool
}

func (t *streamTail) read(ctx context.Context, ch *amqp.Channel, stream, end string, idle time.Duration) error {
	const prefetch = 256
	if err := ch.Qos(prefetch, 0, false); err != nil {
		return err
	}
	records, err := ch.Consume(stream, "", false, false, false, false, amqp.Table{argStreamOffset: t.next})
	for err == nil && !t.complete {
		select {
		case record, open := <-records:
			if !open {
				return amqp.ErrClosed
			}
			if offset, ok := record.Headers[argStreamOffset].(int64); ok {
				t.next = offset + 1
			}
			if record.Type == marksType {
				readMarks(record.Body, t.marks)
			}
			if t.complete = record.MessageId == end; record.DeliveryTag%(prefetch/2) == 0 {
				err = record.Ack(true)
			}
		case <-time.After(idle):
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return err
}

// appendMark adds a line with the key and the mark, or the key alone to clear it.
func appendMark(body []byte, key string, mark *transport.Mark) []byte {
	body = append(body, key...)
	if mark != nil {
		text, _ := mark.MarshalText() // it never fails
		body = append(append(body, ' '), text...)
	}
	return append(body, '\n')
}

// readMarks takes a damaged mark for a cleared one, so that its message is replayed.
func readMarks(body []byte, into map[string]*transport.Mark) {
	for line := range bytes.Lines(body) {
		key, text, _ := bytes.Cut(bytes.TrimSuffix(line, []byte("\n")), []byte(" "))
		mark := new(transport.Mark)
		if mark.UnmarshalText(text) != nil {
			mark = nil
		}
		into[string(key)] = mark
	}
}
