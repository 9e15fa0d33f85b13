package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus/servicebustest"
)

// A broker is what the test needs to know of each kind.
type broker struct {
	url string
	// file is the workers' configuration file, if they need one.
	file string
	// backlog counts the messages that no worker has settled, once none runs.
	backlog func() int
	remove  func(transport.Entity) error
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func rabbitMQ(t *testing.T, source string) broker {
	url := testenv.URL(t, testenv.RabbitMQ)
	conn, err := amqp.Dial(url)
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	ch, err := conn.Channel()
	check(t, err)
	return broker{
		url: url,
		backlog: func() int {
			queue, err := ch.QueueDeclarePassive(source, true, false, false, false, nil)
			check(t, err)
			return queue.Messages
		},
		remove: func(e transport.Entity) error {
			if e.Kind == "exchange" {
				return ch.ExchangeDelete(e.Name, false, false)
			}
			_, err := ch.QueueDelete(e.Name, false, false, false)
			return err
		},
	}
}

func kafka(t *testing.T, source string) broker {
	client, err := kgo.NewClient(kgo.SeedBrokers(testenv.Host(t, testenv.Kafka)))
	check(t, err)
	t.Cleanup(client.Close)
	admin := kadm.NewClient(client)
	// A killed worker keeps its partitions until its session ends.
	file := filepath.Join(t.TempDir(), "settle.yaml")
	check(t, os.WriteFile(file, []byte("kafka:\n  session_timeout: 6s\n"), 0o600))
	return broker{
		url:  testenv.URL(t, testenv.Kafka),
		file: file,
		backlog: func() (lag int) {
			ends, endsErr := admin.ListEndOffsets(t.Context(), source)
			commits, commitsErr := admin.FetchOffsets(t.Context(), source)
			check(t, errors.Join(endsErr, commitsErr, ends.Error()))
			ends.Each(func(end kadm.ListedOffset) {
				commit, _ := commits.Lookup(source, end.Partition)
				lag += int(end.Offset - max(commit.At, 0))
			})
			return lag
		},
		remove: func(e transport.Entity) error {
			if !strings.HasPrefix(e.Name, source) || e.Kind != "topic" {
				return nil // a group goes with its topics
			}
			_, err := admin.DeleteTopics(context.Background(), e.Name)
			return err
		},
	}
}

func serviceBus(t *testing.T, source string) broker {
	server, err := servicebustest.Start(servicebustest.Config{
		Queues: []servicebustest.Queue{{Name: source, LockDuration: 5 * time.Second, MaxDeliveryCount: 1000}},
	})
	check(t, err)
	t.Cleanup(server.Close)
	return broker{
		url: server.ConnectionString(),
		backlog: func() int {
			counts, err := server.Counts(source)
			check(t, err)
			return counts.Active + counts.Scheduled
		},
		remove: func(transport.Entity) error { return nil },
	}
}
