package servicebustest_test

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport/servicebus"
	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

// node runs a scenario of testdata/node/client.js and decodes what it prints.
func node[T any](r *rig, scenario string) (seen T) {
	r.t.Helper()
	_, noModules := os.Stat("testdata/node/node_modules")
	if err := errors.Join(noModules, errOf(exec.LookPath("node"))); err != nil {
		stop := r.t.Skipf
		if os.Getenv("CI") != "" {
			stop = r.t.Fatalf
		}
		stop("install Node.js and run npm ci in testdata/node: %v", err)
	}
	cmd := exec.CommandContext(r.ctx, "node", "testdata/node/client.js", scenario)
	cmd.Env = append(os.Environ(), "CONNECTION_STRING="+r.ConnectionString())
	cmd.Stderr = r.t.Output()
	r.ok(json.Unmarshal(must(cmd.Output())(r), &seen))
	return seen
}

func TestTheJavaScriptSDKSendsToAWorkerAndReadsItsDeadLetters(t *testing.T) {
	r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "orders"}}})
	broker := must(servicebus.New(servicebus.Config{URL: r.ConnectionString()}))(r)
	defer broker.Close()

	w := worker.New(broker, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	policy := retry.Policy{MaxAttempts: 3, Initial: 10 * time.Millisecond}
	w.Handle(worker.Consumer{Source: "orders", Retry: policy}, handler.JSON(func(_ context.Context, order struct{ Total int }) error {
		switch order.Total {
		case -1:
			return handler.Permanent("NegativeTotal", errors.New("the total is below zero"))
		case 13:
			return errors.New("the card was declined")
		}
		return nil
	}))
	ctx, stop := context.WithCancel(r.ctx)
	stopped := make(chan error, 1)
	go func() { stopped <- w.Run(ctx) }()
	defer func() {
		stop()
		r.ok(<-stopped)
	}()

	type letter struct {
		Description, Subject, Tenant string
		Total, Priority, Attempts    int
	}
	equal(r, "dead letters", node[map[string]letter](r, "deadLetters"), map[string]letter{
		"NegativeTotal":            {"the total is below zero", "OrderPlaced", "acme", -1, 7, 1},
		deadletter.ReasonExhausted: {"the card was declined", "OrderPlaced", "acme", 13, 7, 3},
	})
	r.await(func() bool { return r.counts("orders").Active == 0 })
	left := r.counts("orders")
	equal(r, "messages left", left.Active+left.Scheduled+left.DeadLetter, 0)
}

func TestTheJavaScriptSDKUsesLocksSchedulesDeferralAndSessions(t *testing.T) {
	r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "plain"}, {Name: "sessions", Sessions: true}}})
	equal(r, "seen", node[[]string](r, "tour"), []string{
		"peeked later, scheduled", "peeked now, active", "count 1, again, lives 600000", "MessageLockLost", "session x, ordered, step 1",
	})
	r.wantCounts("plain", sbt.Counts{DeadLetter: 1})
	r.awaitCounts("sessions", sbt.Counts{Completed: 1})
}
