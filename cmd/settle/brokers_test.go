package main

import (
	"context"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/servicebus/servicebustest"
)

// A site is one consumer on a broker, provisioned by the command.
type site struct {
	shell
	url    string
	source transport.Source
	client transport.Transport
	remove func([]entityJSON) error
}

func onEachBroker(t *testing.T, test func(*testing.T, site)) {
	for name, setUp := range map[string]func(*testing.T, transport.Source) (url string, remove func([]entityJSON) error){
		"RabbitMQ": onRabbitMQ, "Kafka": onKafka, "ServiceBus": onServiceBus,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := site{shell: shell{t: t}, source: transport.Source{Name: testenv.Name(t), Group: "billing"}}
			s.source.Group += "_" + s.source.Name[len(s.source.Name)-6:] // Kafka's groups are shared by all topics
			s.url, s.remove = setUp(t, s.source)
			entities := decode[[]entityJSON](t, s.expect(0, s.args("plan --json")))
			t.Cleanup(func() {
				if err := s.remove(entities); err != nil {
					t.Error(err)
				}
			})
			s.expect(0, s.args("provision --yes"))

			a := &app{brokerURL: s.url, log: t.Output()}
			var err error
			if s.client, err = a.connect(); err != nil {
				t.Fatal(err)
			}
			t.Cleanup(a.disconnect)
			test(t, s)
		})
	}
}

func (s site) args(command string, more ...string) []string {
	return append(words(command, more...), "--broker", s.url, s.source.Name+"/"+s.source.Group)
}

func onRabbitMQ(t *testing.T, _ transport.Source) (string, func([]entityJSON) error) {
	url := testenv.URL(t, testenv.RabbitMQ)
	return url, func(entities []entityJSON) error {
		conn, err := amqp.Dial(url)
		if err != nil {
			return err
		}
		defer conn.Close()
		channel, err := conn.Channel()
		for _, e := range entities {
			if err == nil && e.Kind == "exchange" {
				err = channel.ExchangeDelete(e.Name, false, false)
			} else if err == nil {
				_, err = channel.QueueDelete(e.Name, false, false, false)
			}
		}
		return err
	}
}

func onKafka(t *testing.T, _ transport.Source) (string, func([]entityJSON) error) {
	host := testenv.Host(t, testenv.Kafka)
	return "kafka://" + host, func(entities []entityJSON) error {
		client, err := kgo.NewClient(kgo.SeedBrokers(host))
		if err != nil {
			return err
		}
		defer client.Close()
		var topics, groups []string
		for _, e := range entities {
			if e.Kind == "topic" {
				topics = append(topics, e.Name)
			} else {
				groups = append(groups, e.Name)
			}
		}
		admin := kadm.NewClient(client)
		if _, err = admin.DeleteTopics(context.Background(), topics...); err == nil {
			_, err = admin.DeleteGroups(context.Background(), groups...)
		}
		return err
	}
}

func onServiceBus(t *testing.T, source transport.Source) (string, func([]entityJSON) error) {
	// What a killed process held comes back when its locks run out. A lock must last
	// as long as it takes to pass the letters that stay.
	lock := 10 * time.Second
	if fullSize() {
		lock = time.Minute
	}
	subscription := servicebustest.Subscription{Name: source.Group, LockDuration: lock, MaxDeliveryCount: 2000}
	server, err := servicebustest.Start(servicebustest.Config{
		Topics: []servicebustest.Topic{{Name: source.Name, Subscriptions: []servicebustest.Subscription{subscription}}},
	})
	if err != nil {
		t.Fatal(err)
	}
	return server.ConnectionString(), func([]entityJSON) error { server.Close(); return nil }
}

func fullSize() bool { return os.Getenv("SETTLE_TEST_FULL") != "" }

// A ledger is a mended handler that counts its runs, by type and id.
type ledger struct {
	mu   sync.Mutex
	runs map[string]map[string]int
}

func (l *ledger) handle(_ context.Context, m *handler.Message) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.runs[m.Type] == nil {
		l.runs[m.Type] = map[string]int{}
	}
	l.runs[m.Type][m.ID]++
	return nil
}

func (l *ledger) count(messageType string) (distinct, runs int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, n := range l.runs[messageType] {
		runs += n
	}
	return len(l.runs[messageType]), runs
}

func (s site) groups() []groupJSON {
	return decode[summaryJSON](s.t, s.expect(0, s.args("dlq groups --json"))).Groups
}

// finish runs a redrive again until its group is gone, as an operator would.
func (s site) finish(g groupJSON) {
	s.t.Helper()
	testenv.Eventually(s.t, "the group to be gone", func() bool {
		if o := s.try(s.args("dlq redrive --yes --cause", g.Cause)...); o.code != 0 && o.code != exitIncomplete {
			s.t.Fatal(o)
		}
		if !slices.ContainsFunc(s.groups(), func(left groupJSON) bool { return left.Cause == g.Cause }) {
			return true
		}
		time.Sleep(time.Second)
		return false
	})
}

func TestKilledAndConcurrentRedrivesLoseNothing(t *testing.T) {
	each := 300
	if fullSize() {
		each = 13_334
	}
	onEachBroker(t, func(t *testing.T, s site) {
		s.expect(0, s.args("check"))
		bury(t, s.client, s.source, orders(3*each)...)
		groups := s.groups()
		slices.SortFunc(groups, func(a, b groupJSON) int { return strings.Compare(a.Example, b.Example) })
		if len(groups) != 3 || slices.ContainsFunc(groups, func(g groupJSON) bool { return g.Count != each }) {
			t.Fatalf("the groups are %+v", groups)
		}
		card, negative, coupon := groups[0], groups[1], groups[2]
		mended := &ledger{runs: map[string]map[string]int{}}
		consume(t, s.client, s.source, mended.handle)
		await := func(messageType string, n int) {
			testenv.Eventually(t, "redriven messages", func() bool { got, _ := mended.count(messageType); return got >= n })
		}

		killed := spawn(t, s.args("dlq redrive --yes --cause", card.Cause, "--rate", strconv.Itoa(each/10))...)
		await("Card", each/5)
		killed.Kill()
		if strings.Contains(killed.Output(), "redriven") {
			t.Fatal("the redrive ended before it was killed")
		}
		s.finish(card)
		await("Card", each)
		if got, _ := mended.count("Negative"); got > 0 {
			t.Fatalf("%d letters of another group were redriven", got)
		}

		args := s.args("dlq redrive --yes --cause", negative.Cause, "--rate", strconv.Itoa(each/2))
		for _, operator := range []*testenv.Child{spawn(t, args...), spawn(t, args...)} {
			for deadline := time.Now().Add(5 * testenv.Patience); !operator.Exited() && time.Now().Before(deadline); {
				time.Sleep(50 * time.Millisecond) // a deep queue on a busy machine outlasts Wait
			}
			// One may find letters held by the other, and say that it saw only a part.
			if err := operator.Wait(); err != nil && !strings.Contains(operator.Output(), "partial") {
				t.Error(err)
			}
		}
		s.finish(negative)
		await("Negative", each)

		_, cards := mended.count("Card")
		_, negatives := mended.count("Negative")
		t.Logf("duplicates among %d: %d after the kill, %d from two operators", each, cards-each, negatives-each)
		coupons, _ := mended.count("Coupon")
		if left := s.groups(); coupons > 0 || len(left) != 1 || left[0].Cause != coupon.Cause || left[0].Count != each {
			t.Errorf("%d of the third group ran, and what is left is %+v", coupons, left)
		}
	})
}
