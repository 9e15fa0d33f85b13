package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/timing"
	"github.com/settle/settle/transport"
)

// deadLetters is one source's view of a dead-letter queue.
type deadLetters struct {
	transport *Transport
	topology  *topology
	name      string
	args      arguments
	// wornAt is the delivery count at which letters are rewritten to escape the
	// queue's delivery limit, or 0 if it has none.
	wornAt int64
	// unwritable is set once the broker has refused that, since each further read would spend the limit.
	unwritable atomic.Pointer[error]

	life      context.Context
	end       context.CancelFunc
	starting  timing.Turn
	finishing sync.WaitGroup // readers that put letters back after their loop has ended

	mu      sync.Mutex
	readers map[*reader]*reading
}

// A reading is what other calls need to know of a reader.
type reading struct {
	claim    bool
	page     map[string]*receipt // by Ref, while a claim's loop has it
	finished chan struct{}       // set once its loop has ended
}

// DeadLetters opens the queue that the source's dead letters end up in.
func (t *Transport) DeadLetters(ctx context.Context, source transport.Source) (deadletter.Queue, error) {
	o, err := t.topology(source)
	if err != nil {
		return nil, wrap(err)
	}
	if o.DeadLetter.Queue == "" {
		return nil, wrap(fmt.Errorf("the queue behind the dead-letter exchange of %q is %w; name it in DeadLetter.Queue", source, transport.ErrNotFound))
	}
	q, err := inControl(ctx, t, func(s *session) (*deadLetters, error) {
		queue := o.deadQueue(s.conn.major())
		if _, err := (provisioner{session: s}).ensure(queue, false); err != nil {
			return nil, err
		}
		q := t.view(o, queue.name, s.arguments(queue))
		if limit, bites := q.args.deliveryLimit(s.conn.major()); bites {
			q.wornAt = max(limit/2, 1)
			if limit < 1 {
				return nil, fmt.Errorf("%v has a delivery limit of 0, so reading a letter would delete it; set a policy with delivery-limit -1", queue)
			}
		}
		return q, nil
	})
	if err != nil {
		return nil, wrap(err)
	}
	return q, nil
}

func (t *Transport) view(o *topology, queue string, args arguments) *deadLetters {
	q := &deadLetters{transport: t, topology: o, name: queue, args: args, starting: make(timing.Turn, 1), readers: make(map[*reader]*reading)}
	q.life, q.end = context.WithCancel(context.Background())
	return q
}

// HeaderTypes lists the client's own types that a header may hold, for import.
func (*deadLetters) HeaderTypes() []any { return []any{amqp.Decimal{}} }

func (q *deadLetters) Stats(ctx context.Context) (deadletter.Stats, error) {
	if err := q.awaitFinishing(ctx); err != nil {
		return deadletter.Stats{}, err
	}
	// Counting these first can miss a letter in flight, but never counts one twice.
	readers, held := q.active(func(*reading) bool { return true }), 0
	for _, r := range readers {
		held += r.held()
	}
	state, err := inControl(ctx, q.transport, func(s *session) (amqp.Queue, error) { return s.count(q.name) })
	if err != nil {
		return deadletter.Stats{}, wrap(err)
	}
	stats := deadletter.Stats{Name: q.name, Depth: int64(state.Messages + held), Partial: state.Consumers > 0 && len(readers) == 0}
	if stats.Depth == 0 {
		q.forgetOldest()
		return stats, nil
	}
	stats.Oldest, err = q.oldest(ctx, int(stats.Depth), state.Consumers == 0 && len(readers) == 0)
	return stats, err
}

func (q *deadLetters) forgetOldest() {
	q.transport.history(q.topology.source).update(func(h *facts) { h.oldestRead = time.Time{} })
}

// oldest reads the first letter where that is harmless and cheap enough for a
// poller, and otherwise gives what it last read, or zero.
func (q *deadLetters) oldest(ctx context.Context, depth int, idle bool) (time.Time, error) {
	const maxAge, maxQuorumDepth = time.Minute, 50_000
	history := q.transport.history(q.topology.source)
	h := history.load()
	if depth >= h.oldestDepth && time.Since(h.oldestRead) < maxAge {
		return h.oldestLetter, nil
	}
	if !idle || q.wornAt > 0 || depth > maxQuorumDepth && !q.args.classic() {
		return time.Time{}, nil
	}
	for page, err := range q.pages(ctx, 1, false) {
		if err == nil {
			oldest := page[0].Record.DeadAt
			history.update(func(h *facts) { h.oldestLetter, h.oldestRead, h.oldestDepth = oldest, time.Now(), depth })
			return oldest, nil
		}
		if !errors.Is(err, deadletter.ErrPartial) {
			return time.Time{}, err
		}
	}
	return time.Time{}, nil
}

func (q *deadLetters) Browse(ctx context.Context) iter.Seq2[*deadletter.Letter, error] {
	const firstPage = 64
	return func(yield func(*deadletter.Letter, error) bool) {
		// A claim that is under way has read ahead, and that includes letters that came back.
		var refs refs
		for _, r := range q.claims() {
			for _, e := range r.inbox.peek() {
				if !yield(q.topology.letter(refs.next(&e), e), nil) {
					return
				}
			}
		}
		for page, err := range q.pages(ctx, firstPage, false) {
			if err != nil {
				yield(nil, err)
				return
			}
			for _, l := range page {
				if !yield(l, nil) {
					return
				}
			}
		}
	}
}

func (q *deadLetters) Claim(ctx context.Context) iter.Seq2[[]*deadletter.Letter, error] {
	return q.pages(ctx, handLetters, true)
}

func (q *deadLetters) pages(ctx context.Context, firstHand int, claim bool) iter.Seq2[[]*deadletter.Letter, error] {
	return func(yield func([]*deadletter.Letter, error) bool) {
		err := q.read(ctx, firstHand, claim, q.wornAt, yield)
		if errors.Is(err, errRewritten) {
			err = q.read(ctx, firstHand, claim, 0, yield)
		}
		if err != nil {
			yield(nil, wrap(fmt.Errorf("reading queue %q: %w", q.name, explain(err))))
		}
	}
}

var errRewritten = errors.New("the letters were rewritten")

// read gives yield no error, and returns none once yield has said stop.
func (q *deadLetters) read(ctx context.Context, firstHand int, claim bool, wornAt int64, yield func([]*deadletter.Letter, error) bool) error {
	if err := q.unwritable.Load(); err != nil {
		return *err
	}
	r, shared, err := q.startReader(ctx, firstHand, claim)
	if err != nil {
		return err
	}
	defer q.endReader(ctx, r)
	var refs refs
	for first := true; ; first = false {
		page, err := r.page(ctx)
		switch {
		case err != nil:
			return err
		case len(page) == 0 && shared:
			return fmt.Errorf("%w: another consumer holds some of them", deadletter.ErrPartial)
		case len(page) == 0:
			return nil
		case first && wornAt > 0 && slices.ContainsFunc(page, func(c *receipt) bool { return c.deliveries() >= wornAt }):
			return cmp.Or(q.rewrite(ctx, r, page), errRewritten)
		}
		letters, byRef := make([]*deadletter.Letter, len(page)), make(map[string]*receipt, len(page))
		refs.startPage()
		for i, c := range page {
			letters[i] = q.topology.letter(refs.next(&c.envelope), c.envelope)
			byRef[letters[i].Ref] = c
		}
		release(page)
		q.update(r, func(state *reading) { state.page = byRef })
		more := yield(letters, nil)
		q.update(r, func(state *reading) { state.page = nil })
		if !more {
			return nil
		}
	}
}

// rewrite moves every letter to the back of the queue, in order, which resets its delivery count.
func (q *deadLetters) rewrite(ctx context.Context, r *reader, page []*receipt) (err error) {
	for len(page) > 0 && err == nil {
		batch := make([]publication, len(page))
		for i, c := range page {
			p := c.Publishing
			p.Headers = amqp.Table{}
			maps.Copy(p.Headers, c.Headers)
			maps.DeleteFunc(p.Headers, func(key string, _ any) bool { return isCounter(key) })
			disarm(&p, isRouting)
			batch[i] = publication{route: route{key: q.name}, Publishing: p}
		}
		if err := q.transport.sendAll(ctx, batch); err != nil {
			err = fmt.Errorf("a delivery limit may delete letters that are read again, and they could not be rewritten to reset it; mend that before "+
				"you start again, or if the queue was declared with no limit, let this user configure it so that Settle can see that: %w", err)
			if errors.Is(err, transport.ErrUnauthorized) || errors.Is(err, errRefused) {
				q.unwritable.Store(&err)
			}
			return err
		}
		if err = r.remove(ctx, page); err == nil {
			page, err = r.page(ctx)
		}
	}
	return err
}

// startReader waits a while for other readers, since each sees only what the
// others do not hold. It reports whether one was still there.
func (q *deadLetters) startReader(ctx context.Context, firstHand int, claim bool) (_ *reader, shared bool, err error) {
	const patience = 10 * time.Second
	if err := cmp.Or(q.life.Err(), q.awaitFinishing(ctx)); err != nil {
		return nil, false, err
	}
	if err := q.starting.Take(ctx); err != nil {
		return nil, false, err
	}
	defer q.starting.Leave()
	r := &reader{transport: q.transport, queue: q.name, classic: q.args.classic(), handSize: firstHand}
	if r.conn, err = q.transport.connect(ctx, "reading "+q.name); err != nil {
		return nil, false, err
	}
	r.inbox = newInbox(r.conn.socket, handBytes)
	r.broken, r.fail = context.WithCancelCause(context.Background())

	nested := !claim && len(q.claims()) > 0
	var state amqp.Queue
	shared = !poll(ctx, patience, func() bool {
		state, err = r.count(ctx)
		return err != nil || state.Consumers == 0 || nested
	})
	if r.left = state.Messages; cmp.Or(err, ctx.Err()) == nil && r.left > 0 {
		err = r.addHand(ctx, r.left)
	}
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		r.inbox.discard()
		q.transport.hangUp(ctx, r.conn)
		return nil, false, err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.readers[r] = &reading{claim: claim}
	return r, shared, nil
}

// endReader waits for the letters to be put back, unless that means reading on
// through a deep queue, or ctx has ended.
func (q *deadLetters) endReader(ctx context.Context, r *reader) {
	finished := make(chan struct{})
	q.update(r, func(state *reading) { state.claim, state.finished = false, finished })
	long := r.left > 4*handLetters && r.returned && len(q.claims()) == 0
	q.finishing.Go(func() {
		defer close(finished)
		r.finish(q.life)
		q.mu.Lock()
		defer q.mu.Unlock()
		delete(q.readers, r)
	})
	if !long {
		bell(finished).wait(ctx)
	}
}

func (q *deadLetters) awaitFinishing(ctx context.Context) error {
	var pending []chan struct{}
	q.active(func(r *reading) bool {
		if r.finished != nil {
			pending = append(pending, r.finished)
		}
		return false
	})
	for _, finished := range pending {
		select {
		case <-finished:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

func (q *deadLetters) active(match func(*reading) bool) (readers []*reader) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for r, state := range q.readers {
		if match(state) {
			readers = append(readers, r)
		}
	}
	return readers
}

func (q *deadLetters) claims() []*reader {
	return q.active(func(r *reading) bool { return r.claim })
}

func (q *deadLetters) update(r *reader, change func(*reading)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	change(q.readers[r])
}

func (q *deadLetters) Remove(ctx context.Context, letters []*deadletter.Letter) error {
	if len(letters) == 0 {
		return nil
	}
	var receipts []*receipt
	owners := q.active(func(r *reading) bool {
		if !r.claim || receipts != nil || slices.ContainsFunc(letters, func(l *deadletter.Letter) bool { return r.page[l.Ref] == nil }) {
			return false
		}
		for _, l := range letters {
			if c := r.page[l.Ref]; c != nil {
				receipts = append(receipts, c)
				delete(r.page, l.Ref)
			}
		}
		return true
	})
	if len(owners) == 0 {
		return wrap(errors.New("a letter to remove is not in the page being claimed"))
	}
	q.forgetOldest()
	return wrap(owners[0].remove(ctx, receipts))
}

func (q *deadLetters) Send(ctx context.Context, letters []*deadletter.Letter) (err error) {
	batch := make([]publication, len(letters))
	for i, l := range letters {
		if batch[i], err = q.topology.redriven(l); err != nil {
			return wrap(err)
		}
	}
	return wrap(q.transport.sendAll(ctx, batch))
}

// Close waits for letters that are being put back.
func (q *deadLetters) Close() error {
	q.finishing.Wait()
	q.end()
	return nil
}

// refs names letters by their fingerprints, and numbers those that are alike.
type refs struct{ seen map[string]int }

// startPage bounds memory. Letters that are alike but far apart may share a name.
func (r *refs) startPage() {
	if len(r.seen) > 16*pageLetters {
		clear(r.seen)
	}
}

func (r *refs) next(e *envelope) string {
	if r.seen == nil {
		r.seen = make(map[string]int)
	}
	ref := e.fingerprint()
	if r.seen[ref]++; r.seen[ref] > 1 {
		return ref + "-" + strconv.Itoa(r.seen[ref])
	}
	return ref
}
