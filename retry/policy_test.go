package retry_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/retry"
)

func TestDelayIsExponentialCappedAndOnlyEverLengthenedByJitter(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		p := retry.Policy{Initial: time.Duration(1+random.IntN(5000)) * time.Millisecond, Multiplier: 1 + 9*random.Float64()}
		p.Max = p.Initial * time.Duration(1+random.IntN(5000))
		attempt := 1 + random.IntN(40)
		want := min(float64(p.Initial)*math.Pow(p.Multiplier, float64(attempt-1)), float64(p.Max))
		if ratio := float64(p.Delay(attempt)) / want; ratio < 0.9999 || ratio > 1.2001 {
			t.Fatalf("%+v after attempt %d waits %.4f times %v", p, attempt, ratio, time.Duration(want))
		}
	}
}

func TestDelayIsJittered(t *testing.T) {
	seen := map[time.Duration]bool{}
	for range 100 {
		seen[retry.Policy{}.Delay(1)] = true
	}
	if len(seen) < 50 {
		t.Errorf("100 delays had %d values", len(seen))
	}
}

func TestOutageDelayFollowsTheSameCurve(t *testing.T) {
	var elapsed time.Duration
	for want := 200 * time.Millisecond; elapsed < time.Hour; want = min(4*want, 10*time.Minute) {
		if got := (retry.Policy{}).OutageDelay(elapsed); got < want || got > want+want/5+1 {
			t.Errorf("after %v it waits %v, want %v", elapsed, got, want)
		}
		elapsed += want
	}
}

func TestValidateNamesTheField(t *testing.T) {
	for field, p := range map[string]retry.Policy{
		"MaxAttempts": {MaxAttempts: -1},
		"Initial":     {Initial: 200},
		"Multiplier":  {Multiplier: math.NaN()},
		"Max":         {Initial: time.Minute, Max: time.Second},
		"MaxOutage":   {MaxOutage: -1},
		"Mode":        {Mode: 9},
	} {
		if err := p.Validate(); err == nil || !strings.Contains(err.Error(), "Retry."+field+" is") {
			t.Errorf("%+v gave %v", p, err)
		}
	}
	for _, p := range []retry.Policy{{}, {Initial: time.Hour}, {Max: 10 * time.Millisecond}} {
		if err := p.Validate(); err != nil {
			t.Errorf("%+v gave %v", p, err)
		}
	}
}

func ExamplePolicy_WithDefaults() {
	p := retry.Policy{MaxAttempts: 5}.WithDefaults()
	fmt.Println(p.MaxAttempts, p.Initial, p.Multiplier, p.Max, p.MaxOutage, p.Mode)
	// Output: 5 200ms 4 10m0s 1h0m0s auto
}
