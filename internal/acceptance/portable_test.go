package acceptance_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/config"
	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

func TestOneBinaryGivesTheSameOutcomesOnEveryBroker(t *testing.T) {
	t.Parallel()
	name := testenv.Name(t)
	want := []string{
		"discard: [attempt 1]",
		"flaky: [attempt 1 attempt 2 attempt 3 done]",
		"good: [attempt 1 done dead IdempotencyConflict after 1]",
		"hopeless: [attempt 1 attempt 2 attempt 3 dead RetriesExhausted after 3]",
		"invalid: [attempt 1 dead Invalid after 1]",
		"malformed: [dead MalformedBody after 1]",
		"outage: [attempt 1 attempt 1 done]",
		"panic: [attempt 1 attempt 2 attempt 3 dead RetriesExhausted after 3]",
	}
	onEachBroker(t, transport.Source{Name: name, Group: name}, func(t *testing.T, url string) {
		child := testenv.Spawn(t, "outcomes", "SETTLE_BROKER="+url, "SETTLE_CONFIG=testdata/portable.yaml", "SOURCE="+name)
		check(t, child.Wait())
		got := regexp.MustCompile(`(?m)^\w+: \[.*\]$`).FindAllString(child.Output(), -1)
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("outcomes (-want +got):\n%s", diff)
		}
	})
}

// A history is what became of each message.
type history struct {
	mu     sync.Mutex
	events map[string][]string
	ended  int
}

func (h *history) handle(ctx context.Context, job string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	m := handler.MessageFrom(ctx)
	h.events[m.ID] = append(h.events[m.ID], fmt.Sprint("attempt ", m.Attempt))
	switch {
	case m.Type != "Job" || m.CorrelationID != "batch-7" || m.Headers.Text("tenant") != "acme":
		return handler.Permanent("EnvelopeChanged", fmt.Errorf("%+v", m))
	case job == "invalid":
		return handler.Permanent("Invalid", nil)
	case job == "discard":
		h.ended++
		return handler.Discard("Unwanted")
	case job == "panic":
		panic("on purpose")
	case job == "hopeless", job == "flaky" && m.Attempt < 3:
		return errors.New("failed on purpose")
	case job == "outage" && len(h.events[m.ID]) == 1:
		return handler.Unavailable(errors.New("down on purpose"))
	}
	h.ended++
	h.events[m.ID] = append(h.events[m.ID], "done")
	return nil
}

func (h *history) endedJobs() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.ended
}

// reportOutcomes is a program that knows nothing of its broker.
func reportOutcomes(ctx context.Context) error {
	w, err := config.Open(ctx, config.Options{})
	if err != nil {
		return err
	}
	h := &history{events: map[string][]string{}}
	w.Handle(worker.Consumer{Source: "jobs"}, handler.JSON(h.handle))
	drain, err := startWorker(ctx, w)
	if err != nil {
		return err
	}

	job := func(id, key, body string) handler.Outgoing {
		return handler.Outgoing{ID: id, Key: key, Type: "Job", CorrelationID: "batch-7", Body: []byte(body), Headers: handler.Headers{{Key: "tenant", Value: "acme"}}}
	}
	jobs := []handler.Outgoing{job("good", "k", `"good"`), job("good", "k", `"good"`), job("good", "k", `"other"`), job("malformed", "", "{")}
	for _, id := range []string{"flaky", "hopeless", "invalid", "discard", "panic", "outage"} {
		jobs = append(jobs, job(id, "", strconv.Quote(id)))
	}
	if err := w.Publish(ctx, os.Getenv("SOURCE"), jobs...); err != nil {
		return err
	}

	dead := must(w.DeadLetters(ctx, "jobs"))
	var letters []*deadletter.Letter
	for deadline := time.Now().Add(testenv.Patience * 2 / 3); len(letters)+h.endedJobs() < len(jobs)-1 && time.Now().Before(deadline); {
		time.Sleep(250 * time.Millisecond)
		letters = listLetters(ctx, dead)
	}
	if err := errors.Join(dead.Queue.Close(), drain()); err != nil {
		return err
	}
	for _, l := range letters {
		h.events[l.Message.ID] = append(h.events[l.Message.ID], fmt.Sprintf("dead %s after %d", l.Record.Reason, l.Record.Attempts))
	}
	for _, id := range slices.Sorted(maps.Keys(h.events)) {
		fmt.Printf("%s: %v\n", id, h.events[id])
	}
	return nil
}

func listLetters(ctx context.Context, dead *deadletter.Manager) (letters []*deadletter.Letter) {
	for letter, err := range dead.List(ctx, deadletter.Filter{}) {
		letters = append(letters, must(letter, err))
	}
	return letters
}
