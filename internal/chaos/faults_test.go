package chaos

import (
	"math/rand/v2"
	"strings"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/testenv"
)

// A fault does its harm, and undoes it before it returns.
type fault struct {
	name   string
	strike func(r *run, victim *seat, dice *rand.Rand)
}

// pastLease is long enough for every broker to give a quiet worker's messages to another.
const pastLease = 7 * lease / 4

func faults() []fault {
	return []fault{
		{"SIGKILL", func(_ *run, victim *seat, _ *rand.Rand) { victim.child.Kill() }},
		{"SIGSTOP past the lease", func(r *run, victim *seat, _ *rand.Rand) {
			frozen := victim.child
			frozen.Pause()
			r.sleep(pastLease)
			frozen.Resume()
		}},
		{"rolling restart", func(r *run, _ *seat, _ *rand.Rand) {
			for _, s := range r.seats {
				r.awaitStarted(s)
				_ = s.child.Stop() // a killer may get there first
			}
		}},
		{"cut connections", func(_ *run, victim *seat, dice *rand.Rand) {
			if victim.toBroker.Cut(); dice.IntN(2) == 0 {
				victim.toDatabase.Cut()
			}
		}},
		{"half-open broker connections", func(r *run, victim *seat, dice *rand.Rand) { r.partition(victim.toBroker, dice) }},
		{"half-open database connections", func(r *run, victim *seat, dice *rand.Rand) { r.partition(victim.toDatabase, dice) }},
		{"broker restart", func(r *run, _ *seat, dice *rand.Rand) { r.restart(r.broker, dice) }},
		{"database restart", func(r *run, _ *seat, dice *rand.Rand) { r.restart(r.database, dice) }},
		{"redrive whose operator is killed", func(r *run, _ *seat, _ *rand.Rand) {
			operator := testenv.Spawn(r.t, "operator", r.variable())
			r.await("the redrive to begin", func() bool { return operator.Exited() || strings.Contains(operator.Output(), "redriving") })
			operator.Kill()
		}},
		{"redrive", func(r *run, _ *seat, _ *rand.Rand) { r.redriveNow(deadletter.Options{}) }},
	}
}

// partition ends with the old connections either dead, or delivering late what they held.
func (r *run) partition(p *testenv.TCPProxy, dice *rand.Rand) {
	p.Freeze()
	r.sleep(pastLease)
	if dice.IntN(2) == 0 {
		p.Cut()
	}
	p.Thaw()
}

func (r *run) restart(s server, dice *rand.Rand) {
	r.must(s.stop(r.t.Context(), dice.IntN(3) > 0))
	r.sleep(time.Second)
	r.must(s.start(r.t.Context()))
}

// schedule returns n faults, in shuffled rounds that each have one of every kind.
func schedule(n int, dice *rand.Rand) (all []fault) {
	for len(all) < n {
		round := faults()
		dice.Shuffle(len(round), func(i, j int) { round[i], round[j] = round[j], round[i] })
		all = append(all, round...)
	}
	return all[:n]
}
