package human_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/settle/settle/internal/human"
)

func TestAgeKeepsTwoUnits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for d, want := range map[time.Duration]string{-time.Hour: "0s", time.Minute: "1m 0s", 119 * time.Minute: "1h 59m", 49 * time.Hour: "2d 1h"} {
			if got := human.Age(time.Now().Add(-d)); got != want {
				t.Errorf("%v gives %q, want %q", d, got, want)
			}
		}
	})
}
