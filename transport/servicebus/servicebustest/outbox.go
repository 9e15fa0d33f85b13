package servicebustest

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/settle/settle/internal/timing"
)

// An outbox carries bytes to a client, each run at its due time, without making the sender wait.
type outbox struct {
	mu      sync.Mutex
	parcels []parcel
	wake    chan struct{}
}

type parcel struct {
	data []byte
	due  time.Time
	last bool
}

func (o *outbox) put(p parcel) {
	o.mu.Lock()
	o.parcels = append(o.parcels, p)
	o.mu.Unlock()
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

// drain writes parcels until the last one, a failure or the end of ctx.
func (o *outbox) drain(ctx context.Context, w io.Writer) {
	var parcels []parcel
	for {
		select {
		case <-ctx.Done():
			return
		case <-o.wake:
		}
		o.mu.Lock()
		parcels, o.parcels = o.parcels, parcels[:0]
		o.mu.Unlock()
		for rest := parcels; len(rest) > 0; {
			if !timing.Sleep(ctx, time.Until(rest[0].due)) {
				return
			}
			p, now := rest[0], time.Now()
			for rest = rest[1:]; len(rest) > 0 && !rest[0].due.After(now); rest = rest[1:] {
				p.data, p.last = append(p.data, rest[0].data...), p.last || rest[0].last
			}
			if _, err := w.Write(p.data); err != nil || p.last {
				return
			}
		}
		clear(parcels)
	}
}
