package workertest_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/worker"
	"github.com/settle/settle/worker/workertest"
)

func obey(ctx context.Context, command string) error {
	switch command {
	case "flaky":
		if handler.MessageFrom(ctx).Attempt < 3 {
			return errors.New("not yet")
		}
	case "fail":
		return errors.New("never")
	case "panic":
		panic("boom")
	case "invalid":
		return handler.Permanent("Invalid", nil)
	case "drop":
		return handler.Discard("Spam")
	case "down":
		return handler.Unavailable(nil)
	}
	return nil
}

func summary(results ...workertest.Result) (lines []string) {
	for _, r := range results {
		lines = append(lines, fmt.Sprintf("%s %s %d", r.Fate, r.Reason, r.Attempts))
	}
	return lines
}

func TestDeliverReportsEachFate(t *testing.T) {
	for command, want := range map[string]string{
		"ok":      "handled  1",
		"flaky":   "handled  3",
		"fail":    "dead-lettered RetriesExhausted 8",
		"panic":   "dead-lettered RetriesExhausted 8",
		"invalid": "dead-lettered Invalid 1",
		"drop":    "discarded Spam 1",
	} {
		if got := summary(workertest.Deliver(t, handler.JSON(obey), workertest.JSON(t, "", command)))[0]; got != want {
			t.Errorf("%s: got %q, want %q", command, got, want)
		}
	}
}

func TestAnHourOfOutagePassesAtOnce(t *testing.T) {
	result := workertest.Deliver(t, handler.JSON(obey), workertest.JSON(t, "a", "down"))
	second := slices.IndexFunc(result.Runs, func(c workertest.Call) bool { return c.Attempt == 2 })
	if result.Record == nil || result.Record.Attempts != 8 || second < 0 || result.Runs[second].At < time.Hour {
		t.Errorf("got %+v, want a dead letter, and no attempt spent in the first hour", result)
	}
}

func TestKitRunsAWholeConsumer(t *testing.T) {
	workertest.Run(t, func(t *testing.T, kit *workertest.Kit) {
		var w *worker.Worker
		w = kit.Handle(worker.Consumer{Source: "orders", Group: "billing", Retry: retry.Policy{Mode: retry.Broker}}, handler.JSON(func(ctx context.Context, command string) error {
			if err := obey(ctx, command); err != nil {
				return err
			}
			return w.Publish(ctx, "receipts", handler.Outgoing{ID: "for-" + handler.MessageFrom(ctx).ID})
		}))
		results := kit.Deliver(workertest.JSON(t, "a", "flaky"))
		results = append(results, kit.Deliver(workertest.JSON(t, "a", "flaky"), workertest.JSON(t, "a", "other"))...)
		if got, want := summary(results...), []string{"handled  3", "duplicate  0", "dead-lettered IdempotencyConflict 0"}; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
		if sent := kit.Published("receipts"); len(sent) != 1 || sent[0].ID != "for-a" {
			t.Errorf("published %v, want one receipt", sent)
		}
	})
}

func TestKitRunsBatchesAndStopsAtAHalt(t *testing.T) {
	workertest.Run(t, func(t *testing.T, kit *workertest.Kit) {
		kit.HandleBatch(worker.Consumer{OnExhausted: worker.Halt}, handler.JSONBatch(func(ctx context.Context, items []handler.Item[string]) error {
			failures := handler.Failures{}
			for i, item := range items {
				failures[i] = obey(ctx, item.Value)
			}
			return failures
		}))
		results := kit.Deliver(workertest.JSON(t, "a", "ok"), workertest.JSON(t, "b", "fail"))
		if got, want := summary(results...), []string{"handled  1", "halted  8"}; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func ExampleDeliver() {
	_ = func(t *testing.T) { // the body of a test
		result := workertest.Deliver(t, handler.JSON(obey), workertest.JSON(t, "order-1", "invalid"))
		if result.Fate != workertest.DeadLettered || result.Reason != "Invalid" {
			t.Errorf("got %+v", result)
		}
	}
}
