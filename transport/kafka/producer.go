package kafka

import (
	"context"
	"fmt"
	"iter"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/internal/timing"
)

const (
	// usualBatchBytes suits a topic whose limit is unknown, and is the most that records share a batch up to.
	usualBatchBytes = 1_000_012
	// maxBatchBytes is the largest batch that is written or read, uncompressed.
	maxBatchBytes = 64 << 20
	// sendTimeout bounds the wait for one round of records.
	sendTimeout  = 30 * time.Second
	roundRecords = 4096
	roundBytes   = 16 << 20
)

var errUnconfirmed = fmt.Errorf("the broker confirmed nothing for %v: %w", sendTimeout, context.DeadlineExceeded)

// A producer writes records and waits for the broker to confirm them.
type producer struct {
	transport *Transport

	mu      sync.Mutex
	current *outlet
}

// An outlet is a producer's clients. It is replaced when a topic vanishes or a write
// hangs. Purging a topic from a client instead would restart its sequence numbers,
// and the broker might then confirm new records as duplicates without storing them.
type outlet struct {
	batching *kgo.Client
	// single sends one record at a time, of any size. The broker refuses whole batches,
	// and measures them compressed, while the client measures before it compresses.
	single     *kgo.Client
	singleTurn timing.Turn
	limits     sync.Map // topic name to its largest batch, as an int32
	users      int      // under producer.mu; being current counts as one
}

func (p *producer) acquire() (*outlet, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.transport.isClosed() {
		return nil, errClosed
	}
	if p.current == nil {
		o := &outlet{singleTurn: make(timing.Turn, 1), users: 1}
		defaults := []kgo.Opt{
			kgo.ProducerLinger(0), kgo.RecordDeliveryTimeout(sendTimeout), kgo.MaxBufferedRecords(1 << 20), kgo.MaxBufferedBytes(512 << 20),
		}
		acks := kgo.RequiredAcks(kgo.AllISRAcks())
		var err error
		if o.batching, err = p.transport.newClient(defaults, acks, kgo.ProducerBatchMaxBytesFn(o.limit)); err != nil {
			return nil, err
		}
		defaults = append(defaults, kgo.ProducerBatchCompression(kgo.ZstdCompression(), kgo.GzipCompression()))
		if o.single, err = p.transport.newClient(defaults, acks, kgo.ProducerBatchMaxBytesFn(func(string) int32 { return maxBatchBytes })); err != nil {
			o.batching.Close()
			return nil, err
		}
		p.current = o
	}
	p.current.users++
	return p.current, nil
}

// release ends one use of o. With retire set, later sends get new clients.
func (p *producer) release(o *outlet, retire bool) {
	p.mu.Lock()
	if retire && p.current == o {
		p.current = nil
		o.users--
	}
	o.users--
	unused := o.users == 0
	p.mu.Unlock()
	if unused {
		o.close()
	}
}

func (p *producer) close() {
	p.mu.Lock()
	o := p.current
	p.current = nil
	p.mu.Unlock()
	if o != nil {
		p.release(o, false)
	}
}

func (o *outlet) close() {
	o.batching.Close()
	o.single.Close()
}

// sendAll stops at the first failure, so that no later round overtakes it.
func (p *producer) sendAll(ctx context.Context, topic string, records []*kgo.Record) error {
	for i, err := range p.send(ctx, topic, records) {
		if isTooLarge(err) {
			return fmt.Errorf("message %d: %w", i, err)
		}
		return err
	}
	return nil
}

// send writes records in order, and yields the index and error of each that fails.
func (p *producer) send(ctx context.Context, topic string, records []*kgo.Record) iter.Seq2[int, error] {
	return func(yield func(int, error) bool) {
		for start := 0; start < len(records); {
			errs := p.round(ctx, topic, records[start:])
			if allMissing(errs) { // a topic that was created anew needs new clients
				errs = p.round(ctx, topic, records[start:])
			}
			for i, err := range errs {
				if isTooLarge(err) {
					err = fmt.Errorf("a record of %d bytes is too large; raise %s: %w", contentSize(records[start+i]), settingMaxBytes, err)
				}
				if err != nil && !yield(start+i, err) {
					return
				}
			}
			start += len(errs)
		}
	}
}

func allMissing(errs []error) bool {
	for _, err := range errs {
		if !isMissing(err) {
			return false
		}
	}
	return true
}

// round writes the first records, and returns a result for each of those.
func (p *producer) round(ctx context.Context, topic string, records []*kgo.Record) (errs []error) {
	o, err := p.acquire()
	if err != nil {
		return repeat(err, len(records))
	}
	ctx, cancel := context.WithTimeoutCause(ctx, sendTimeout, errUnconfirmed)
	defer cancel()
	if err := o.learn(ctx, topic); err != nil {
		p.release(o, false)
		return repeat(err, len(records))
	}

	if n := o.fitting(topic, records); n > 0 {
		errs = produce(ctx, o.batching, topic, records[:n])
	} else {
		errs = []error{o.alone(ctx, topic, records[0])}
		records = nil
	}
	stale := false
	for i, err := range errs {
		if isTooLarge(err) && records != nil { // the limit is lower than was thought, and its neighbours share the blame
			err, stale = o.alone(ctx, topic, records[i]), true
		}
		stale = stale || isMissing(err) || isAny(err, errUnconfirmed, kgo.ErrRecordTimeout)
		errs[i] = named("topic", topic, "WRITE", err)
	}
	p.release(o, stale)
	return errs
}

// learn finds a topic's limit on first use, and so fails at once if there is no such topic.
func (o *outlet) learn(ctx context.Context, name string) error {
	if _, ok := o.limits.Load(name); ok {
		return nil
	}
	if err := checkTopicName(name); err != nil {
		return err
	}
	t, err := describeOne(ctx, o.batching, name, kadm.OpWrite)
	if err != nil {
		return err
	}
	if err := loadSettings(ctx, o.batching, t); err != nil {
		return err
	}
	limit := int64(usualBatchBytes)
	if n, ok := t.number(settingMaxBytes); ok {
		limit = max(min(n, limit), 512) // the client takes no less
	}
	o.limits.Store(name, int32(limit))
	return nil
}

func (o *outlet) limit(topic string) int32 {
	if limit, ok := o.limits.Load(topic); ok {
		return limit.(int32)
	}
	return usualBatchBytes
}

// fitting counts the first records that can share batches in one round.
func (o *outlet) fitting(topic string, records []*kgo.Record) int {
	const batchFraming, headerFraming = 128, 10
	limit, total := int(o.limit(topic)), 0
	for i, r := range records {
		size := contentSize(r) + batchFraming + headerFraming*len(r.Headers)
		if total += size; size > limit || i == roundRecords || total > roundBytes {
			return i
		}
	}
	return len(records)
}

func (o *outlet) alone(ctx context.Context, topic string, r *kgo.Record) error {
	if err := o.singleTurn.Take(ctx); err != nil {
		return err
	}
	defer o.singleTurn.Leave()
	return produce(ctx, o.single, topic, []*kgo.Record{r})[0]
}

// produce gives up waiting when ctx ends, but leaves the records to the client: it
// cannot recall one that is in flight, and cancelling one fails those of other callers.
func produce(ctx context.Context, client *kgo.Client, topic string, records []*kgo.Record) []error {
	if ctx.Err() != nil {
		return repeat(context.Cause(ctx), len(records))
	}
	errs, done := make([]error, len(records)), make(chan struct{})
	var finished atomic.Int64
	lasting := context.WithoutCancel(ctx)
	for i, r := range records {
		r.Topic = topic
		client.TryProduce(lasting, r, func(_ *kgo.Record, err error) {
			errs[i] = err
			if finished.Add(1) == int64(len(errs)) {
				close(done)
			}
		})
	}
	select {
	case <-done:
		return errs
	case <-ctx.Done():
		return repeat(context.Cause(ctx), len(records))
	}
}

func repeat(err error, n int) []error {
	errs := make([]error, n)
	for i := range errs {
		errs[i] = err
	}
	return errs
}
