package chaos

import (
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/internal/testenv"
)

func setting(t *testing.T, name string, fallback int) int {
	text := os.Getenv("SETTLE_CHAOS_" + name)
	if text == "" {
		return fallback
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 {
		t.Fatalf("SETTLE_CHAOS_%s is %q; use a positive number", name, text)
	}
	return n
}

// together runs subtests side by side whatever -parallel says, since they mostly wait.
func together[V any](t *testing.T, cases map[string]V, test func(*testing.T, V)) {
	var running sync.WaitGroup
	for name, value := range cases {
		running.Go(func() { t.Run(name, func(t *testing.T) { test(t, value) }) })
	}
	running.Wait()
}

func TestPromisesHold(t *testing.T) {
	t.Parallel()
	seed := uint64(setting(t, "SEED", 1))
	chaos := scenario{
		workers: 3, faults: setting(t, "FAULTS", len(faults())),
		workload: workload{Seed: seed, Messages: setting(t, "MESSAGES", 4000), Troubled: 15, Work: 50 * time.Millisecond},
	}
	if chaos.Messages > 1000*chaos.faults { // there is work in flight without slow handlers
		chaos.Troubled, chaos.Work, chaos.Killers = 3, 0, chaos.faults/10
	}
	killers := scenario{workers: 3, workload: workload{Seed: seed, Messages: 1000, Killers: 5, Work: 5 * time.Millisecond}}

	together(t, brokers(), func(t *testing.T, start func(*testing.T) server) {
		database := private(t, testenv.Postgres)
		broker := start(t)
		// To save time they share the servers, so the killers meet the restarts too.
		together(t, map[string]scenario{"AmongKillers": killers, "UnderFaults": chaos}, func(t *testing.T, s scenario) {
			if v := play(t, s, broker, database); len(v) > 0 {
				t.Error("a promise was broken")
			}
		})
	})
}

func TestCheckerCatchesBrokenBuilds(t *testing.T) {
	t.Parallel()
	database := server{address: direct(t, testenv.URL(t, testenv.Postgres))}
	small := workload{Seed: 1, Messages: 3 * wave, Troubled: 40}
	t.Run("Sound", func(t *testing.T) {
		if v := play(t, scenario{workers: 1, workload: small}, serviceBus(t), database); len(v) > 0 {
			t.Error("the checker finds fault with a build that is not broken")
		}
	})
	for d, want := range map[defect]breach{
		dropsRetries: lost, forgetsIDs: doubled, reorders: outOfOrder, ignoresDueTimes: early,
		forgetsAttempts: overrun, inventsAttempts: unearned, blamesInnocents: innocent,
	} {
		t.Run(string(d), func(t *testing.T) {
			s := scenario{workers: 1, defect: d, workload: small}
			if want == early {
				s.Backoff = time.Hour // so that no busy machine makes a retry late enough
			}
			// Messages on their way look lost too, so only those that a dropped copy explains may be missing.
			s.enough = func(v verdict) bool { return len(v[want]) > 0 && (want != lost || len(v[lost]) == s.retriedByCopy()) }
			if v := play(t, s, serviceBus(t), database); !s.enough(v) {
				t.Errorf("the checker did not report what was %s", want)
			}
		})
	}
}

func (w workload) retriedByCopy() (n int) {
	for id := range w.Messages {
		if sourceOf(id) == unordered && w.kind(id).fails(1) {
			n++
		}
	}
	return n
}
