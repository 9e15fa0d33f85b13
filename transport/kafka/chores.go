package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
)

// A chore is work that a receiver repeats for as long as its link lasts.
type chore struct {
	nudges  chan struct{}
	trouble error // of the last time
}

const (
	scoutInterval = time.Second
	// troubleInterval is how soon a chore that failed is tried again.
	troubleInterval = 250 * time.Millisecond
)

func newChore() chore { return chore{nudges: make(chan struct{}, 1)} }

// nudge has the chore done now.
func (c *chore) nudge() {
	select {
	case c.nudges <- struct{}{}:
	default:
	}
}

func (r *receiver) repeat(c *chore, interval time.Duration, once func(context.Context) error) {
	timer := time.NewTimer(interval)
	defer timer.Stop()
	for {
		select {
		case <-r.link.Done():
			return
		case <-c.nudges:
		case <-timer.C:
		}
		ctx, cancel := context.WithTimeout(r.life, requestTimeout)
		err := once(ctx)
		cancel()
		if isDenied(err) || errors.Is(err, kerr.UnknownTopicID) {
			r.fail(err)
		}
		r.report(c, err)
		if timer.Reset(interval); err != nil {
			timer.Reset(troubleInterval)
		}
	}
}

// report tells the sink what stands in the way, or that nothing does any more.
func (r *receiver) report(c *chore, trouble error) {
	r.reporting.Lock()
	defer r.reporting.Unlock()
	if r.link.Err() == nil && (trouble != nil || c.trouble != nil) {
		c.trouble = trouble
		r.sink.Report(r.transport.failed("consume", cmp.Or(r.scout.trouble, r.committer.trouble, r.lookout.trouble)))
	}
}

func (r *receiver) commitOnce(ctx context.Context) error {
	return persist(ctx, isPassing, func() error { return r.commit(ctx, nil) })
}

func (r *receiver) scoutOnce(ctx context.Context) error {
	err := persist(ctx, isRebalancing, func() error { return r.takeUp(ctx) })
	if err == nil && r.doubted.Swap(false) {
		if _, err = r.reachLeaders(ctx, false, r.source.name); err != nil {
			r.doubted.Store(true)
			return fmt.Errorf("a broker is unreachable: %w", err)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.partitions {
		err = cmp.Or(err, p.stoppage)
	}
	return err
}

// reachLeaders makes a round trip to every broker that the topics are fetched from.
// It leaves the caller time to go on without one that is down.
func (r *receiver) reachLeaders(ctx context.Context, committed bool, topics ...string) (map[place]span, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout/2)
	defer cancel()
	return bounds(ctx, r.client, committed, topics...)
}
