package memory_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
)

var orders = transport.Source{Name: "orders"}

// A link is a receiver whose sink takes only as many messages as the test asks for.
type link struct {
	transport.Receiver
	transport.Sink
	room chan int
	done chan struct{}
	err  error

	mu   sync.Mutex
	want int
	got  []*transport.Delivery
}

func open(b *memory.Transport, source transport.Source) *link {
	r, err := b.Open(context.Background(), source, transport.Plan{Ordered: true})
	must(err)
	l := &link{Receiver: r, room: make(chan int, 1), done: make(chan struct{})}
	go func() {
		defer close(l.done)
		l.err = r.Receive(context.Background(), l)
	}()
	return l
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func (l *link) Room(ctx context.Context) (transport.Room, error) {
	for {
		l.mu.Lock()
		want := l.want
		l.mu.Unlock()
		if want > 0 {
			return transport.Room{Messages: want, Bytes: 1 << 20}, nil
		}
		select {
		case <-l.room:
		case <-ctx.Done():
			return transport.Room{}, ctx.Err()
		}
	}
}

func (l *link) Deliver(deliveries ...*transport.Delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.got, l.want = append(l.got, deliveries...), l.want-len(deliveries)
}

// take returns up to n deliveries that can be had without time passing.
func (l *link) take(n int) (got []*transport.Delivery) {
	l.mu.Lock()
	l.want = n
	l.mu.Unlock()
	select {
	case l.room <- n:
	default:
	}
	synctest.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	got, l.got, l.want = l.got, nil, 0
	return got
}

func (l *link) settle(s transport.Settlement) error {
	batch := []transport.Settlement{s}
	l.Settle(context.Background(), batch)
	return batch[0].Err
}

func publish(b *memory.Transport, key string, ids ...string) {
	for _, id := range ids {
		must(b.Publish(context.Background(), orders.Name, handler.Outgoing{ID: id, Key: key}))
	}
}

func wantIDs(t *testing.T, got []*transport.Delivery, want ...string) {
	t.Helper()
	var ids []string
	for _, d := range got {
		ids = append(ids, d.Message.ID)
	}
	if !slices.Equal(ids, want) {
		t.Fatalf("got messages %q, want %q", ids, want)
	}
}

func bubble(t *testing.T, test func(*testing.T, *memory.Transport)) {
	synctest.Test(t, func(t *testing.T) {
		b := memory.New(memory.Config{})
		defer b.Close()
		test(t, b)
	})
}

func TestLockExpiresUnlessHeld(t *testing.T) {
	bubble(t, func(t *testing.T, b *memory.Transport) {
		publish(b, "", "held", "idle")
		l := open(b, orders)
		first := l.take(2)
		first[0].Receipt.Lease().Hold()
		defer first[0].Receipt.Lease().Release()
		must(l.settle(transport.Settlement{Delivery: first[1], Action: transport.Note, Mark: &transport.Mark{Attempts: 2}}))

		time.Sleep(time.Hour)
		again := l.take(2)
		wantIDs(t, again, "idle")
		if d := again[0]; !d.Redelivered || d.Mark == nil || d.Mark.Attempts != 2 {
			t.Errorf("it came back with Redelivered %v and mark %v", d.Redelivered, d.Mark)
		}
		if err := l.settle(transport.Settlement{Delivery: first[1]}); !errors.Is(err, transport.ErrLeaseLost) {
			t.Errorf("completing under the expired lock: %v", err)
		}
		if err := l.settle(transport.Settlement{Delivery: first[0]}); err != nil {
			t.Errorf("completing under the renewed lock: %v", err)
		}
	})
}

func TestKeyBelongsToOneReceiverAtATime(t *testing.T) {
	bubble(t, func(t *testing.T, b *memory.Transport) {
		publish(b, "a", "a1", "a2", "a3")
		publish(b, "b", "b1")
		one, two := open(b, orders), open(b, orders)
		held := one.take(2)
		if held[0].Receipt.Lease() != held[1].Receipt.Lease() {
			t.Error("one key has two leases")
		}
		wantIDs(t, two.take(1), "b1")

		must(one.settle(transport.Settlement{Delivery: held[1], Action: transport.Release}))
		wantIDs(t, two.take(5))
		must(one.settle(transport.Settlement{Delivery: held[0], Action: transport.Release}))
		moved := two.take(5)
		wantIDs(t, moved, "a1", "a2", "a3")
		if moved[0].Redelivered {
			t.Error("a message given back in good order counts as redelivered")
		}
	})
}

func TestEarlyMessagesWaitForTheirSources(t *testing.T) {
	bubble(t, func(t *testing.T, b *memory.Transport) {
		publish(b, "", "early")
		billing := open(b, transport.Source{Name: "orders", Group: "billing"})
		publish(b, "", "late")
		wantIDs(t, billing.take(5), "early", "late")
		wantIDs(t, open(b, transport.Source{Name: "orders", Group: "audit"}).take(5), "early")
	})
}

func TestPublisherMayReuseItsBuffers(t *testing.T) {
	bubble(t, func(t *testing.T, b *memory.Transport) {
		buffer := []byte("old")
		must(b.Publish(t.Context(), "orders", handler.Outgoing{
			Body: buffer, Headers: handler.Headers{{Key: "nested", Value: map[string]any{"list": []any{buffer}}}},
		}))
		copy(buffer, "new")
		m := open(b, orders).take(1)[0].Message
		want := handler.Headers{{Key: "nested", Value: map[string]any{"list": []any{[]byte("old")}}}}
		if diff := cmp.Diff(want, m.Headers); diff != "" || string(m.Body) != "old" {
			t.Errorf("body %q, headers (-want +got):\n%s", m.Body, diff)
		}
	})
}

func TestSilentLinkAnswersNothing(t *testing.T) {
	bubble(t, func(t *testing.T, b *memory.Transport) {
		l := open(b, orders)
		b.Silence()
		publish(b, "", "m")
		wantIDs(t, l.take(1))
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if _, err := l.Probe(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Probe: %v", err)
		}
		if n, err := open(b, orders).Probe(t.Context()); n != 1 || err != nil {
			t.Errorf("Probe on a new link = %d, %v", n, err)
		}
	})
}

func TestDownBrokerBreaksLinksAndKeepsMessages(t *testing.T) {
	bubble(t, func(t *testing.T, b *memory.Transport) {
		publish(b, "", "m")
		l := open(b, orders)
		lease := l.take(1)[0].Receipt.Lease()
		b.Inject(memory.Faults{Down: true})
		<-l.done
		if _, err := b.Open(t.Context(), orders, transport.Plan{}); err == nil || l.err == nil || lease.Err() == nil {
			t.Errorf("Open: %v; Receive: %v; lease: %v; want three errors", err, l.err, lease.Err())
		}
		b.Inject(memory.Faults{})
		wantIDs(t, open(b, orders).take(1), "m")
	})
}

func TestTwoClaimsNeverShareALetter(t *testing.T) {
	const total = 1000
	bubble(t, func(t *testing.T, b *memory.Transport) {
		l := open(b, orders)
		for i := range total {
			publish(b, "", strconv.Itoa(i))
			must(l.settle(transport.Settlement{
				Delivery: l.take(1)[0], Action: transport.DeadLetter, Copy: &transport.Copy{Record: &deadletter.Record{Reason: "Bad"}},
			}))
		}
		q, err := b.DeadLetters(t.Context(), orders)
		must(err)
		removed := 0
		for kept := range q.Claim(t.Context()) {
			for page := range q.Claim(t.Context()) {
				must(q.Remove(t.Context(), page))
				removed += len(page)
			}
			if removed != total-len(kept) {
				t.Errorf("the second claim got %d letters while the first held %d of %d", removed, len(kept), total)
			}
		}
		for letter := range q.Browse(t.Context()) {
			if q.Remove(t.Context(), []*deadletter.Letter{letter}) == nil {
				t.Fatal("a letter was removed without a claim")
			}
		}
		if stats, _ := q.Stats(t.Context()); stats.Depth != int64(total-removed) {
			t.Errorf("depth is %d, want %d", stats.Depth, total-removed)
		}
	})
}

// Whatever receivers do, each message is completed exactly once, and in its key's order.
func TestNothingIsLostOrReordered(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			b := memory.New(memory.Config{LockDuration: rapid.SampledFrom([]time.Duration{0, memory.NoExpiry}).Draw(t, "lock")})
			defer b.Close()
			links := [2]*link{open(b, orders), open(b, orders)}
			var held [2][]*transport.Delivery
			pending, count := map[string][]string{}, 0
			complete := func(i int) {
				d := held[i][0]
				held[i] = held[i][1:]
				if links[i].settle(transport.Settlement{Delivery: d}) != nil {
					return
				}
				key := d.Message.Key
				at := slices.Index(pending[key], d.Message.ID)
				if at < 0 || key != "" && at > 0 {
					t.Fatalf("completed %s of key %q while %q were pending", d.Message.ID, key, pending[key])
				}
				pending[key] = slices.Delete(pending[key], at, at+1)
			}
			for _, step := range rapid.SliceOfN(rapid.IntRange(0, 17), 0, 100).Draw(t, "steps") {
				switch i := step % 2; step / 2 {
				case 0, 1, 2:
					key, id := []string{"", "a", "b"}[step/2], fmt.Sprint(count)
					publish(b, key, id)
					pending[key], count = append(pending[key], id), count+1
				case 3, 4:
					held[i] = append(held[i], links[i].take(2)...)
				case 5:
					if len(held[i]) > 0 {
						complete(i)
					}
				case 6:
					for _, d := range held[i] {
						_ = links[i].settle(transport.Settlement{Delivery: d, Action: transport.Release}) // its lock may be gone
					}
					held[i] = nil
				case 7:
					time.Sleep(40 * time.Second)
				case 8:
					must(links[i].Close(context.Background()))
					links[i], held[i] = open(b, orders), nil
				}
				synctest.Wait()
			}
			b.Cut()
			links[0] = open(b, orders)
			for held[0] = links[0].take(count); len(held[0]) > 0; {
				complete(0)
			}
			for key, ids := range pending {
				if len(ids) > 0 {
					t.Fatalf("key %q lost %q", key, ids)
				}
			}
		})
	})
}
