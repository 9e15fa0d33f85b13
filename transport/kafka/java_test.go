package kafka_test

import (
	"context"
	"errors"
	"log/slog"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/worker"
)

func TestKafkasOwnToolsWorkWithSettle(t *testing.T) {
	t.Parallel()
	c := realCluster(t)
	source, k := c.source(t, 3), c.connect(t)
	producer := testenv.CtlCommand(t, testenv.Kafka, "console-producer", "--topic", source.Name, "--compression-codec", "lz4",
		"--reader-property", "parse.key=true", "--reader-property", "parse.headers=true", "--reader-property", "null.marker=NULL")
	producer.Stdin = strings.NewReader("message-id:m1,type:Placed\tanna\t1\nmessage-id:m2,type:Placed\tben\t-2\nmessage-id:m3,type:Gone\tcleo\tNULL\n")
	if output, err := producer.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	check(t, k.Publish(t.Context(), source.Name, handler.Outgoing{ID: "m4", Key: "cleo", Body: []byte("4")}))

	handled := make(chan handler.Message, 4)
	w := worker.New(k, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	w.Handle(worker.Consumer{Source: source.Name}, handler.JSON(func(ctx context.Context, quantity *int) error {
		handled <- *handler.MessageFrom(ctx)
		if quantity != nil && *quantity < 0 {
			return handler.Permanent("ValidationFailed", errors.New("negative quantity"))
		}
		return nil
	}))
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- w.Run(ctx) }()
	testenv.Eventually(t, "four messages", func() bool { return len(handled) == 4 })
	stop()
	check(t, <-ended)
	messages := map[string]handler.Message{}
	for range 4 {
		m := <-handled
		messages[m.ID] = m
	}
	same(t, "first message", messages["m1"].Type+" "+messages["m1"].Key+" "+string(messages["m1"].Body), "Placed anna 1")
	same(t, "tombstone", messages["m3"].Body, nil)
	same(t, "partition of a key that Java wrote too", messages["m4"].Origin.Partition, messages["m3"].Origin.Partition)

	letter := testenv.Ctl(t, testenv.Kafka, "console-consumer", "--topic", source.Name+".dlq", "--partition", "0", "--offset", "earliest",
		"--max-messages", "1", "--formatter-property", "print.headers=true", "--formatter-property", "print.key=true")
	for _, want := range []string{"message-id:m2", "settle-reason:ValidationFailed", "settle-error:negative quantity", "settle-origin:" + source.Name, "settle-attempts:1", "\tben\t-2"} {
		if !strings.Contains(letter, want) || !utf8.ValidString(letter) {
			t.Errorf("the console consumer does not show %q in: %s", want, letter)
		}
	}

	table := testenv.Ctl(t, testenv.Kafka, "consumer-groups", "--describe", "--group", source.Name)
	var lags []string
	for _, row := range regexp.MustCompile(`(?m)^\S+ +`+source.Name+` +\d+ +\S+ +\S+ +(\S+)`).FindAllStringSubmatch(table, -1) {
		lags = append(lags, row[1])
	}
	same(t, "lag in "+table, lags, []string{"0", "0", "0"})
}
