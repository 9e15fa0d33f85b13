package transport

import "time"

// A Tier is one step of the fixed ladder of delays, for brokers that can only
// delay a whole queue or topic. The ladder does not depend on any policy, so
// changing a policy strands no message.
type Tier struct {
	// Name ends the name of the tier's entity, as in "orders.retry.1m".
	Name  string
	Delay time.Duration
}

// Tiers returns the ladder, shortest first.
func Tiers() [4]Tier {
	return [...]Tier{{"1s", time.Second}, {"10s", 10 * time.Second}, {"1m", time.Minute}, {"10m", 10 * time.Minute}}
}

// TierFor returns the longest tier that is not noticeably longer than delay, or
// else the shortest.
func TierFor(delay time.Duration) Tier {
	tiers := Tiers()
	best := tiers[0]
	for _, t := range tiers {
		if t.Delay-t.Delay/20 <= delay {
			best = t
		}
	}
	return best
}
