package deadletter_test

import (
	"fmt"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/deadletter/internal/fake"
	"github.com/settle/settle/handler"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var noon = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)

// letter makes the i-th of a series with three causes.
func letter(i int) *deadletter.Letter {
	l := &deadletter.Letter{
		Message: handler.Message{
			ID: fmt.Sprint("order-", i), Type: "OrderPlaced", Body: fmt.Appendf(nil, `{"order":%d}`, i),
			Headers: handler.Headers{{Key: "tenant", Value: "north"}, {Key: "shard", Value: int32(i % 4)}},
			Origin:  handler.Origin{Entity: "orders", Offset: int64(i)},
		},
		Record: deadletter.Record{Reason: deadletter.ReasonExhausted, Attempts: 8, DeadAt: noon.Add(time.Duration(i) * time.Minute)},
	}
	switch i % 3 {
	case 0:
		l.Record.Error = fmt.Sprintf("charge order-%d: gateway answered %d", i, 500+i%4)
	case 1:
		l.Record.Reason, l.Record.Error = "ValidationFailed", fmt.Sprintf("quantity %d is negative", -i)
	case 2:
		l.Record.Error = fmt.Sprintf("no customer %q", fmt.Sprint("c", i))
	}
	return l
}

func filled(n int, change ...func(int, *deadletter.Letter)) (*deadletter.Manager, *fake.Queue) {
	q := &fake.Queue{}
	for i := range n {
		l := letter(i)
		for _, c := range change {
			c(i, l)
		}
		q.Add(l)
	}
	return &deadletter.Manager{Queue: q, Source: "orders", Group: "billing"}, q
}

func listIDs(t *testing.T, m *deadletter.Manager, f deadletter.Filter) (ids []string) {
	t.Helper()
	for l, err := range m.List(t.Context(), f) {
		if err != nil {
			t.Fatal(err)
		}
		ids = append(ids, l.Message.ID)
	}
	return ids
}

func selecting(f deadletter.Filter) deadletter.RedriveOptions {
	return deadletter.RedriveOptions{Options: deadletter.Options{Filter: f}, Trial: -1}
}
