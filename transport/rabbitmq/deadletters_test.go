package rabbitmq_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
)

func TestBrowsingOftenNeitherDropsNorReorders(t *testing.T) {
	t.Parallel()
	for name, args := range map[string]amqp.Table{
		"own":           nil,
		"default limit": {"x-queue-type": "quorum"},
		"low limit":     {"x-queue-type": "quorum", "x-delivery-limit": 5},
		"classic":       {},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBroker(t)
			if args != nil {
				b.queue(b.name+".dlq", args)
			}
			tr := b.provision(rabbitmq.SourceConfig{QueueType: rabbitmq.Quorum})
			const n = 100 // more than one hand
			b.publish("", b.name+".dlq", numbered(n, nil)...)
			q := b.deadLetters(tr)
			first := browse(t, q, -1)
			for i := range 23 {
				limit := []int{3, 70, n}[i%3]
				if diff := cmp.Diff(ids(limit), idsOf(browse(t, q, limit))); diff != "" {
					t.Fatalf("browse %d: %s", i, diff)
				}
			}
			if diff := cmp.Diff(first, browse(t, q, -1)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestSharedQueueShowsWhoseEachLetterIsAndWhy(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	tr := b.provision(rabbitmq.SourceConfig{})
	dlq, n := b.name+".dlq", 0
	neighbour := func(suffix string, args amqp.Table) string {
		args["x-dead-letter-exchange"], args["x-dead-letter-routing-key"] = "", dlq
		b.queue(b.name+suffix, args)
		b.publish("", b.name+suffix, amqp.Publishing{MessageId: suffix})
		return b.name + suffix
	}
	arrived := func() { n++; b.awaitDepth(dlq, n) }
	refuse := func(queue string, requeue bool) {
		b.do(func(ch *amqp.Channel) error {
			return (<-must(ch.Consume(queue, "", false, false, false, false, nil))(t)).Reject(requeue)
		})
	}
	neighbour(".ttl", amqp.Table{"x-message-ttl": 0})
	arrived()
	neighbour(".short", amqp.Table{"x-max-length": 0})
	arrived()
	refuse(neighbour(".limit", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 0}), true)
	arrived()
	b.publish("", b.name, amqp.Publishing{MessageId: "rejected"})
	refuse(b.name, false)
	arrived()
	b.publish("", dlq, amqp.Publishing{MessageId: "spring", Headers: amqp.Table{
		"x-exception-message": "null order", "x-original-exchange": "", "x-original-routingKey": b.name + ".java",
	}})
	arrived()
	b.own(b.name + ".other")
	other := connect(t, rabbitmq.Config{URL: b.url, Provision: transport.ProvisionAll, Sources: map[string]rabbitmq.SourceConfig{
		b.name + ".other": {DeadLetter: rabbitmq.DeadLetterConfig{Queue: dlq}},
	}})
	start(t, other, inPlace(b.name+".other"), reject)
	b.publish("", b.name+".other", amqp.Publishing{MessageId: "settle"})
	arrived()

	q := b.deadLetters(tr)
	var got []string
	for _, l := range browse(t, q, -1) {
		got = append(got, fmt.Sprintf("%s %s source=%s origin=%s foreign=%v", l.Message.ID, l.Record.Reason, l.Record.Source[len(b.name):], l.Message.Origin.Entity[len(b.name):], l.Foreign))
	}
	if diff := cmp.Diff([]string{
		".ttl Expired source=.ttl origin=.ttl foreign=true",
		".short MaxLengthExceeded source=.short origin=.short foreign=true",
		".limit DeliveryLimitExceeded source=.limit origin=.limit foreign=true",
		"rejected Rejected source= origin= foreign=false",
		"spring Exception source=.java origin=.java foreign=true",
		"settle Invalid source=.other origin=.other foreign=true",
	}, got); diff != "" {
		t.Error(diff)
	}
	must((&deadletter.Manager{Queue: q, Source: b.name}).Redrive(t.Context(), deadletter.RedriveOptions{}))(t)
	if id := b.take(b.name).MessageId; id != "rejected" || b.depth(b.name) != 0 || b.depth(dlq) != n-1 {
		t.Errorf("the redrive sent %q, and left %d letters", id, b.depth(dlq))
	}
}

func TestClaimKeepsTheRestInOrderAndCountsWhatItHolds(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	q := b.deadLetters(b.provision(rabbitmq.SourceConfig{}))
	const n = 2500
	b.publish("", b.name+".dlq", numbered(n, nil)...)
	var kept []string
	removed := 0
	for page, err := range q.Claim(t.Context()) {
		check(t, err)
		var unwanted []*deadletter.Letter
		for _, l := range page {
			if (len(kept)+removed)%10 == 0 {
				unwanted, removed = append(unwanted, l), removed+1
			} else {
				kept = append(kept, l.Message.ID)
			}
		}
		check(t, q.Remove(t.Context(), unwanted))
		testenv.Eventually(t, "the depth to count held letters", func() bool { return must(q.Stats(t.Context()))(t).Depth == int64(n-removed) })
	}
	if diff := cmp.Diff(kept, idsOf(browse(t, q, -1))); diff != "" || removed != n/10 {
		t.Errorf("after removing %d: %s", removed, diff)
	}
	wantError(t, q.Remove(t.Context(), browse(t, q, 1)), nil, "not in the page")
}

func TestBrowseInsideAClaimSeesLettersThatCameBack(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	q := b.deadLetters(b.provision(rabbitmq.SourceConfig{}))
	b.publish("", b.name+".dlq", numbered(5, nil)...)
	for page, err := range q.Claim(t.Context()) {
		check(t, err)
		check(t, q.Remove(t.Context(), page[:1]))
		b.publish("", b.name+".dlq", amqp.Publishing{MessageId: "back1"}, amqp.Publishing{MessageId: "back2"})
		testenv.Eventually(t, "both letters", func() bool {
			got := idsOf(browse(t, q, -1))
			return slices.Contains(got, "back1") && slices.Contains(got, "back2")
		})
		break
	}
}

func TestReadingIsPartialWhereTheBrokerCapsIt(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.provision(rabbitmq.SourceConfig{})
	b.publish("", b.name+".dlq", numbered(400, nil)...)
	var last error
	read := 0
	for _, last = range b.deadLetters(connect(t, rabbitmq.Config{URL: b.url + "?channel_max=2"})).Browse(t.Context()) {
		read++
	}
	if wantError(t, last, deadletter.ErrPartial, "channel_max"); read < 300 {
		t.Errorf("only %d letters were read", read)
	}
	b.awaitDepth(b.name+".dlq", 400)
}

func TestStatsLeavesAQueueWithADeliveryLimitUnread(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name+".dlq", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 3})
	b.publish("", b.name+".dlq", numbered(2, nil)...)
	if got := must(b.deadLetters(connect(t, rabbitmq.Config{URL: b.url})).Stats(t.Context()))(t); got.Depth != 2 {
		t.Errorf("got %+v", got)
	}
	if b.take(b.name + ".dlq").Redelivered {
		t.Error("the first letter was delivered")
	}
}

func redrive(ctx context.Context, url, source string, rate float64) error {
	tr, err := rabbitmq.New(rabbitmq.Config{URL: url})
	if err != nil {
		return err
	}
	defer tr.Close()
	q, err := tr.DeadLetters(ctx, transport.Source{Name: source})
	if err != nil {
		return err
	}
	defer q.Close()
	_, err = (&deadletter.Manager{Queue: q, Source: source}).Redrive(ctx, deadletter.RedriveOptions{Options: deadletter.Options{Rate: rate}, Trial: -1})
	return err
}

func redriveOperator(ctx context.Context) error {
	return redrive(ctx, os.Getenv("BROKER"), os.Getenv("SOURCE"), 500)
}

func TestKilledAndConcurrentRedrivesLoseNothing(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.provision(rabbitmq.SourceConfig{})
	n := size(3000, 40_000)
	b.publish("", b.name+".dlq", numbered(n, nil)...)
	operator := testenv.Spawn(t, "redrive", "BROKER="+b.url, "SOURCE="+b.name)
	testenv.Eventually(t, "the redrive to be under way", func() bool { return b.depth(b.name) > 100 })
	operator.Kill()

	var operators sync.WaitGroup
	for range 2 {
		operators.Go(func() {
			if err := redrive(t.Context(), b.url, b.name, 0); err != nil && !errors.Is(err, deadletter.ErrPartial) {
				t.Error(err)
			}
		})
	}
	operators.Wait()
	b.awaitDepth(b.name+".dlq", 0)
	got := b.drain(b.name)
	slices.Sort(got)
	t.Logf("%d letters gave %d messages", n, len(got))
	if diff := cmp.Diff(ids(n), slices.Compact(got)); diff != "" {
		t.Error(diff)
	}
}

// drain empties a queue, and gives the ids that it held.
func (b *broker) drain(queue string) (list []string) {
	n := b.depth(queue)
	b.do(func(ch *amqp.Channel) error {
		deliveries, err := ch.Consume(queue, "", true, false, false, false, nil)
		for err == nil && len(list) < n {
			select {
			case d := <-deliveries:
				list = append(list, d.MessageId)
			case <-time.After(testenv.Patience):
				return fmt.Errorf("only %d of %d messages came", len(list), n)
			}
		}
		return err
	})
	return list
}

func TestPeekRefusesWhereItWouldDoHarm(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 3})
	b.publish("", b.name, numbered(1, nil)...)
	tr := connect(t, rabbitmq.Config{URL: b.url})
	peek := func() (err error) {
		for _, err = range tr.Peek(t.Context(), b.source()) {
			break
		}
		return err
	}
	wantError(t, peek(), errors.ErrUnsupported, "delivery limit")
	openLink(t, tr, b.source(), plan())
	wantError(t, peek(), errors.ErrUnsupported, "consumers")
}

// trickle forwards what the broker sends at about 40 KiB a second, and gives its URL.
func trickle(t *testing.T, target string) string {
	listener, host := must(net.Listen("tcp", "127.0.0.1:0"))(t), must(url.Parse(target))(t).Host
	var links sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		links.Wait()
	})
	links.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", host)
			if err != nil {
				_ = client.Close()
				return
			}
			links.Go(func() {
				defer server.Close()
				_, _ = io.Copy(server, client)
			})
			links.Go(func() {
				defer client.Close()
				for buffer := make([]byte, 4<<10); ; {
					n, err := server.Read(buffer)
					if _, failed := client.Write(buffer[:n]); err != nil || failed != nil {
						return
					}
					time.Sleep(time.Duration(n) * time.Second / (40 << 10))
				}
			})
		}
	})
	return strings.Replace(target, host, listener.Addr().String(), 1)
}

func TestLetterThatIsSlowToArriveIsNotTakenForMissing(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.queue(b.name+".dlq", nil)
	b.publish("", b.name+".dlq", numbered(1, make([]byte, 256<<10))...)
	if got := browse(t, b.deadLetters(connect(t, rabbitmq.Config{URL: trickle(t, b.url)})), -1); len(got) != 1 {
		t.Errorf("got %d letters", len(got))
	}
}
