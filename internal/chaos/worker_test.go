package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"testing"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

func TestMain(m *testing.M) {
	testenv.RunRole(testenv.Roles{"worker": asRole(runWorker), "operator": asRole(runOperator)})
	m.Run()
}

const briefVariable = "SETTLE_CHAOS_BRIEF"

// A brief is all that a child process is told.
type brief struct {
	workload
	Broker address
	// Alone is set if there is one worker, which keeps keys in order without sessions.
	Alone bool
	// Name starts the names of the run's sources and tables.
	Name     string
	Database string
	// Queued chooses between the store's two transactional modes.
	Queued bool
	Defect defect
	// Dir takes the process's log and its record of runs.
	Dir string
}

func (b brief) source(i int) transport.Source {
	return transport.Source{Name: b.Name + [sources]string{"_ordered", "_unordered"}[i]}
}

func (b brief) variable() string {
	text, _ := json.Marshal(b) // it has only plain fields
	return briefVariable + "=" + string(text)
}

func asRole(role func(context.Context, brief) error) func(context.Context) error {
	return func(ctx context.Context) error {
		var b brief
		if err := json.Unmarshal([]byte(os.Getenv(briefVariable)), &b); err != nil {
			return err
		}
		return role(ctx, b)
	}
}

func (b brief) create(extension string) (*os.File, error) {
	return os.OpenFile(filepath.Join(b.Dir, fmt.Sprint(os.Getpid(), extension)), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

func runWorker(ctx context.Context, b brief) error {
	debug.SetMaxStack(4 << 20)
	log, badLog := b.create(".log")
	runs, badRuns := b.create(".runs")
	if err := errors.Join(badLog, badRuns); err != nil {
		return err
	}
	logger := slog.New(slog.NewTextHandler(log, nil))
	client, err := b.connect(b.Broker)
	if err != nil {
		return err
	}
	defer client.Close()
	store, err := postgres.Open(ctx, b.Database, postgres.Config{Table: b.Name + "_inbox", Logger: logger})
	if err != nil {
		return err
	}
	defer store.Close()

	w := worker.New(defective{client, b.Defect}, worker.Config{Store: b.Defect.store(store), Logger: logger, Grace: 10 * time.Second})
	for i := range sources {
		c := worker.Consumer{Source: b.source(i).Name, Retry: b.policy(), Idempotency: idempotency.Transaction}
		if b.Queued {
			c.Idempotency = idempotency.Queued
		}
		if i == unordered {
			c.Retry.Mode = retry.Broker
		}
		w.Handle(c, payments{b, runs})
	}
	go func() {
		<-w.Started()
		fmt.Println("started")
	}()
	return w.Run(ctx)
}

// payments is the handler. Its effect is a row that nothing but the store keeps from being written twice.
type payments struct {
	brief
	runs *os.File
}

const runFormat = "%d %d %d %d\n"

func (p payments) Handle(ctx context.Context, m *handler.Message) error {
	id, err := strconv.Atoi(m.ID)
	if err != nil {
		return handler.Permanent("Unknown", err)
	}
	k := p.kind(id)
	if k != good || m.Attempt > 1 {
		// One unbuffered write, so that no kill loses it.
		if _, err := fmt.Fprintf(p.runs, runFormat, id, m.Attempt, m.Redrives, time.Now().UnixNano()); err != nil {
			return err
		}
	}

	// The write comes before the failure, which has to undo it.
	insert := "insert into " + p.Name + "_effects (id) values ($1)"
	if p.Queued {
		err = postgres.Queue(ctx, insert, id)
	} else if tx, none := postgres.Tx(ctx); none != nil {
		err = none
	} else {
		_, err = tx.Exec(ctx, insert, id)
	}
	time.Sleep(p.Work)

	switch {
	case k == killer && id%2 == 0:
		os.Exit(3)
	case k == killer:
		_ = os.Stderr.Close() // a trace there would pass for a fault in the worker
		os.Exit(overflow(id))
	case k == fixable && m.Redrives == 0:
		return handler.Permanent(reasonFixable, nil)
	case k.fails(m.Attempt):
		return errors.New("the payment was declined")
	}
	return err
}

func overflow(depth int) int {
	if depth < 0 {
		return 0
	}
	return overflow(depth+1) + 1
}

// runOperator redrives slowly enough to be killed in the middle.
func runOperator(ctx context.Context, b brief) error {
	client, err := b.connect(b.Broker)
	if err != nil {
		return err
	}
	defer client.Close()
	return b.redrive(ctx, client, deadletter.Options{Rate: 50, Progress: func(r deadletter.Result) {
		if r.Done > 0 {
			fmt.Println("redriving")
		}
	}})
}

func (b brief) eachDeadLetterQueue(ctx context.Context, client transport.Transport, f func(*deadletter.Manager) error) error {
	for i := range sources {
		queue, err := client.DeadLetters(ctx, b.source(i))
		if err != nil {
			return err
		}
		if err := errors.Join(f(&deadletter.Manager{Queue: queue, Source: b.source(i).Name}), queue.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (b brief) redrive(ctx context.Context, client transport.Transport, o deadletter.Options) error {
	o.Filter.Reasons = []string{reasonFixable}
	return b.eachDeadLetterQueue(ctx, client, func(m *deadletter.Manager) error {
		_, err := m.Redrive(ctx, deadletter.RedriveOptions{Options: o, OutOfOrder: true, KeepGoing: true})
		return err
	})
}
