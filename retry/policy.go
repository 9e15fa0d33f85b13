// Package retry describes how often, how soon and where a failed message is
// tried again.
package retry

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/settle/settle/internal/enum"
)

// A Policy bounds retries. The zero value gives 8 attempts over about a quarter
// of an hour: 200 ms apart at first, growing fourfold up to 10 minutes.
type Policy struct {
	// MaxAttempts counts the first run, so 1 means no retry. Zero means 8.
	MaxAttempts int
	// Initial is the delay after the first failure. Zero means 200 ms, or Max if that is less.
	Initial time.Duration
	// Multiplier grows each delay into the next. Zero means 4.
	Multiplier float64
	// Max caps a delay before jitter. Zero means 10 minutes, or Initial if that is more.
	Max time.Duration
	// MaxOutage is how long after a message first meets an outage its outages
	// still cost no attempt. Zero means 1 hour.
	MaxOutage time.Duration
	// Mode says where a message waits.
	Mode Mode
	// Classify sees every handler error and may wrap it in another outcome, such as
	// handler.Unavailable for a driver's own errors. Returning nil changes nothing.
	Classify func(error) error
}

// longest keeps the jitter and due-time arithmetic far from overflow.
const longest = 365 * 24 * time.Hour

// WithDefaults returns p with every zero field set to its default.
func (p Policy) WithDefaults() Policy {
	p.MaxAttempts = cmp.Or(p.MaxAttempts, 8)
	p.Max = cmp.Or(p.Max, max(10*time.Minute, p.Initial))
	p.Initial = cmp.Or(p.Initial, min(200*time.Millisecond, p.Max))
	p.Multiplier = cmp.Or(p.Multiplier, 4)
	p.MaxOutage = cmp.Or(p.MaxOutage, time.Hour)
	return p
}

// Validate names each field that cannot be used.
func (p Policy) Validate() error {
	p = p.WithDefaults()
	errs := []error{enum.Check("Retry.Mode", p.Mode, modeNames())}
	refuse := func(bad bool, field, value, fix string) {
		if bad {
			errs = append(errs, fmt.Errorf("%s is %s; %s", "Retry."+field, value, fix))
		}
	}
	refuse(p.MaxAttempts < 0, "MaxAttempts", fmt.Sprint(p.MaxAttempts), "use 1 for no retry, or more")
	refuse(p.Initial < time.Millisecond, "Initial", p.Initial.String(), "use at least time.Millisecond")
	refuse(!(p.Multiplier >= 1) || math.IsInf(p.Multiplier, 0), "Multiplier", fmt.Sprint(p.Multiplier), "use 1 for a constant delay, or more")
	refuse(p.Max < p.Initial || p.Max > longest, "Max", p.Max.String(), "use at least Initial and at most a year")
	refuse(p.MaxOutage < 0, "MaxOutage", p.MaxOutage.String(), "use a positive duration")
	return errors.Join(errs...)
}

// Delay returns the wait after the given attempt has failed. Jitter adds up to a
// fifth and never takes away.
func (p Policy) Delay(attempt int) time.Duration {
	p = p.WithDefaults()
	b := backoff.ExponentialBackOff{InitialInterval: p.Initial, Multiplier: p.Multiplier, MaxInterval: p.Max, Clock: backoff.SystemClock}
	b.Reset()
	d := b.NextBackOff()
	for n := 1; n < attempt && d < p.Max && p.Multiplier > 1; n++ {
		d = b.NextBackOff()
	}
	return jitter(d)
}

// OutageDelay returns the wait for a message whose outage began the given time
// ago. No attempts are counted then, so it follows the same curve by time.
func (p Policy) OutageDelay(elapsed time.Duration) time.Duration {
	p = p.WithDefaults()
	d := float64(p.Initial) + float64(max(elapsed, 0))*(p.Multiplier-1)
	return jitter(time.Duration(min(d, float64(p.Max))))
}

// jitter centres the library's symmetric spread a tenth above d.
func jitter(d time.Duration) time.Duration {
	b := backoff.ExponentialBackOff{InitialInterval: d + d/10, RandomizationFactor: 1.0 / 11, Clock: backoff.SystemClock}
	b.Reset()
	return max(d, b.NextBackOff())
}
