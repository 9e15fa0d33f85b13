package kafka_test

import (
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/internal/testenv"
)

func TestHangingTransactionIsReportedUntilItEnds(t *testing.T) {
	t.Parallel()
	c := realCluster(t)
	source := c.source(t, 1)
	c.fill(t, source.Name, 0, 1)
	producer, err := kgo.NewClient(kgo.SeedBrokers(c.host()), kgo.TransactionalID(source.Name), kgo.TransactionTimeout(5*time.Minute))
	check(t, err)
	defer producer.Close()
	check(t, producer.BeginTransaction())
	check(t, producer.ProduceSync(t.Context(), &kgo.Record{Topic: source.Name}).FirstErr())
	c.fill(t, source.Name, 0, 1)

	k := c.connect(t)
	k.SetLongTransaction(time.Second)
	l := receive(t, k, source)
	l.complete(l.take(1)...)
	testenv.Eventually(t, "a report of the transaction", func() bool {
		err := l.report()
		return err != nil && strings.Contains(err.Error(), "partition 0, is held up at offset 1 by a transaction")
	})
	if n := strings.Count(l.log.String(), "open transaction holds up a partition"); n != 1 {
		t.Errorf("it was warned of %d times, want once", n)
	}

	check(t, producer.EndTransaction(t.Context(), kgo.TryAbort))
	same(t, "offsets", offsets(l.take(1)), []int64{2})
	testenv.Eventually(t, "the report to be cleared", func() bool { return l.report() == nil })
}
