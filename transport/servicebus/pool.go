package servicebus

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/transport/servicebus/internal/tap"
)

// callTimeout is how long a pooled connection may leave a call unanswered before it is replaced.
const callTimeout = 30 * time.Second

var errSilent = errors.New("the broker did not answer")

type closer interface{ Close(context.Context) error }

// A pool shares one link per entity among callers that hold no locks on it, and
// replaces links and their connection as they break.
type pool[L closer] struct {
	transport *Transport
	needs     right
	attach    func(context.Context, *azservicebus.Client, entity) (L, error)

	mu        sync.Mutex
	conn      *connection
	links     map[entity]*pooled[L]
	attaching sync.WaitGroup
}

type pooled[L closer] struct {
	conn     *connection
	attached chan struct{}
	link     L
	err      error
	refused  atomic.Bool
	// These are guarded by the pool's mu.
	users   int
	retired bool
}

// use calls fn, and again while the broker throttles it, and twice more if the link breaks.
func (p *pool[L]) use(ctx context.Context, e entity, fn func(context.Context, L) error) error {
	breaks := 0
	again := func(err error) bool {
		if broken(err) {
			breaks++
			return breaks <= 2
		}
		return throttled(err)
	}
	return explain(persist(ctx, again, func() error { return p.try(ctx, e, fn) }), p.needs, e)
}

func (p *pool[L]) try(ctx context.Context, e entity, fn func(context.Context, L) error) error {
	l, err := p.find(e)
	if err != nil {
		return err
	}
	defer time.AfterFunc(callTimeout, func() { l.conn.cut(errSilent) }).Stop()
	// Closing a link under another call would leave that in doubt, and it would be made twice.
	defer func() {
		if p.leave(l) {
			_ = l.link.Close(ctx)
		}
	}()
	select {
	case <-l.attached:
	case <-ctx.Done():
		return ctx.Err()
	}
	if l.err != nil {
		return l.err
	}

	err = l.conn.blame(fn(ctx, l.link))
	switch {
	case err == nil:
	case ctx.Err() != nil:
		return ctx.Err()
	case !throttled(err) && !tooLarge(err) && !lockLost(err):
		p.retire(e, l)
	}
	return err
}

// find returns the link to e, which may still be attaching. That does not depend on any one caller.
// A call to leave must follow.
func (p *pool[L]) find(e entity) (*pooled[L], error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn != nil && p.conn.life.Err() != nil {
		p.drop()
	}
	if p.conn == nil {
		conn, err := p.transport.connect(tap.Hooks{})
		if err != nil {
			return nil, err
		}
		p.conn, p.links = conn, map[entity]*pooled[L]{}
	}
	if l := p.links[e]; l != nil && !l.refused.Load() {
		l.users++
		return l, nil
	}
	l := &pooled[L]{conn: p.conn, attached: make(chan struct{}), users: 1}
	p.links[e] = l
	p.attaching.Go(func() {
		defer close(l.attached)
		defer time.AfterFunc(callTimeout, func() { l.conn.cut(errSilent) }).Stop()
		l.link, l.err = p.attach(l.conn.life, l.conn.client, e)
		l.err = l.conn.blame(l.err)
		l.refused.Store(l.err != nil)
	})
	return l, nil
}

// retire has later calls attach another link.
func (p *pool[L]) retire(e entity, l *pooled[L]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.links[e] == l {
		delete(p.links, e)
		l.retired = true
	}
}

// leave reports whether the caller was the last user of a retired link.
func (p *pool[L]) leave(l *pooled[L]) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	l.users--
	return l.retired && l.users == 0
}

// drop needs no goodbyes, since the links hold nothing.
func (p *pool[L]) drop() {
	if p.conn != nil {
		p.conn.cut(net.ErrClosed)
		p.attaching.Wait()
		p.conn.close(context.Background())
		p.conn, p.links = nil, nil
	}
}

// reset cuts the connection. The next call makes another.
func (p *pool[L]) reset() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drop()
}
