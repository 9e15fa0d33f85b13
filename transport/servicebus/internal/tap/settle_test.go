package tap

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport/servicebus/servicebustest"
)

const (
	null     = "\x40"
	accepted = "\x00\x53\x24\x45"
	released = "\x00\x53\x26\x45"
	rejected = "\x00\x53\x25\xc0\x0b\x01\x00\x53\x1d\xc0\x05\x01\xa3\x02no"
)

func small(n byte) string { return string([]byte{typeSmallUint, n}) }

func begin(theirs uint16, ours byte) []byte {
	return frame(theirs, codeBegin, []string{string([]byte{0x60, 0, ours})}, nil)
}

func answer(channel uint16, first, last, state string) []byte {
	return frame(channel, codeDisposition, []string{"\x42", first, last, "\x41", state}, nil)
}

// A peer is a broker that has delivered the ids 0 to 2 on its channel 7, which is our 3.
type peer struct {
	net.Conn
	conn       *Conn
	deliveries []Delivery

	mu    sync.Mutex
	heard []byte
}

func newPeer(t *testing.T) *peer {
	ours, theirs := net.Pipe()
	p := &peer{Conn: theirs}
	p.conn = New(ours, Hooks{Arriving: func(d []Delivery) { p.deliveries = append(p.deliveries, d...) }})
	t.Cleanup(func() { _ = p.conn.Cut() })
	go func() { _, _ = io.Copy(io.Discard, p.conn) }()
	go func() {
		for buffer := make([]byte, 1024); ; {
			n, err := theirs.Read(buffer)
			if err != nil {
				return
			}
			p.mu.Lock()
			p.heard = append(p.heard, buffer[:n]...)
			p.mu.Unlock()
		}
	}()
	p.say(begin(7, 3), begin(3, 7))
	for id := range byte(3) {
		p.say(frame(7, codeTransfer, []string{"\x43", small(id), "\xa0\x01t"}, numbered(nil, nil)))
	}
	return p
}

func (p *peer) say(frames ...[]byte) {
	for _, f := range frames {
		_, _ = p.Write(f)
	}
	synctest.Wait()
}

// settle settles all three, has the broker reply at some leisure, and describes the results.
func (p *peer) settle(outcome Outcome, reply ...[]byte) (results string) {
	done := make(chan []error)
	go func() { done <- p.conn.Settle(context.Background(), outcome, p.deliveries, time.Second) }()
	synctest.Wait()
	for _, f := range reply {
		time.Sleep(900 * time.Millisecond)
		p.say(f)
	}
	for _, err := range <-done {
		if refusal, ok := errors.AsType[*amqp.Error](err); ok {
			results += string(refusal.Condition) + " "
		} else if errors.Is(err, ErrUnconfirmed) {
			results += "? "
		} else if err == nil {
			results += "yes "
		}
	}
	return results
}

func TestACompletionCountsOnlyIfTheBrokerConfirmsIt(t *testing.T) {
	const last = "\x70\xff\xff\xff\xff"
	all := answer(7, small(0), small(2), accepted)
	for name, c := range map[string]struct {
		reply [][]byte
		want  string
	}{
		"silence":               {nil, "? ? ? "},
		"one by one":            {[][]byte{answer(7, small(2), null, accepted), answer(7, "\x43", null, rejected)}, "no ? yes "},
		"a range":               {[][]byte{answer(7, small(1), small(2), accepted)}, "? yes yes "},
		"a range that wraps":    {[][]byte{answer(7, last, small(1), accepted)}, "yes yes ? "},
		"a range backwards":     {[][]byte{answer(7, small(2), small(1), accepted)}, "? ? ? "},
		"a second answer":       {[][]byte{answer(7, small(0), small(1), rejected), all}, "no no yes "},
		"settled with no state": {[][]byte{answer(7, small(0), null, null)}, "? ? ? "},
		"released":              {[][]byte{answer(7, small(0), small(2), released)}, "? ? ? "},
		"rejected for no cause": {[][]byte{answer(7, small(0), small(2), "\x00\x53\x25\x45")}, "? ? ? "},
		"another session's":     {[][]byte{answer(3, small(0), small(2), accepted)}, "? ? ? "},
		"about what we sent":    {[][]byte{frame(7, codeDisposition, []string{"\x41", small(0), small(2), "\x41", accepted}, nil)}, "? ? ? "},
		"the next session's":    {[][]byte{frame(7, codeEnd, nil, nil), begin(7, 3), all}, "? ? ? "},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := newPeer(t)
				if got := p.settle(Accepted, c.reply...); got != c.want {
					t.Errorf("the results are %q, want %q", got, c.want)
				}
				var want []byte
				for id := range uint32(3) {
					want = appendDisposition(want, 3, id, Accepted)
				}
				if !bytes.Equal(p.heard, want) {
					t.Errorf("the broker heard %x, want %x", p.heard, want)
				}
			})
		})
	}
}

func TestAReleaseIsConfirmedByItsEchoToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if got := newPeer(t).settle(Released, answer(7, small(0), null, accepted), answer(7, small(1), null, released)); got != "yes yes ? " {
			t.Errorf("the results are %q", got)
		}
	})
}

// An id that outlived its session would complete another message.
func TestNothingIsSettledOnceALinkHasEnded(t *testing.T) {
	for _, code := range []byte{codeDetach, codeEnd} {
		for _, byBroker := range []bool{true, false} {
			t.Run(fmt.Sprintf("%#x,byBroker=%v", code, byBroker), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					p := newPeer(t)
					var want []byte
					if byBroker {
						p.say(frame(7, code, nil, nil), begin(7, 3))
					} else {
						want = frame(3, code, nil, nil)
						_, _ = p.conn.Write(want)
					}
					if got := p.settle(Accepted, answer(7, small(0), small(2), accepted)); got != "? ? ? " || !bytes.Equal(p.heard, want) {
						t.Errorf("the results are %q, and the broker heard %x", got, p.heard)
					}
				})
			})
		}
	}
}

// A recorder keeps the dispositions that are written to it.
type recorder struct {
	net.Conn
	frames [][]byte
}

func (r *recorder) Write(frame []byte) (int, error) {
	if code, _, _ := performative(frame); code == codeDisposition {
		r.frames = append(r.frames, slices.Clone(frame))
	}
	return r.Conn.Write(frame)
}

func TestSettleSendsTheSDKsOwnBytes(t *testing.T) {
	const total = 260 // ids of each width
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	server, err := servicebustest.Start(servicebustest.Config{Queues: []servicebustest.Queue{{Name: "orders"}}})
	check(err)
	defer server.Close()
	for range total {
		check(server.EnqueueRaw("orders", numbered(nil, nil)))
	}
	socket := &recorder{}
	client, err := azservicebus.NewClientFromConnectionString(server.ConnectionString(), &azservicebus.ClientOptions{
		NewWebSocketConn: func(ctx context.Context, _ azservicebus.NewWebSocketConnArgs) (_ net.Conn, err error) {
			socket.Conn, err = new(net.Dialer).DialContext(ctx, "tcp", server.Addr())
			return socket, err
		},
	})
	check(err)
	receiver, err := client.NewReceiverForQueue("orders", nil)
	check(err)
	messages, err := receiver.ReceiveMessages(t.Context(), total, &azservicebus.ReceiveMessagesOptions{TimeAfterFirstMessage: time.Minute})
	check(err)
	for _, m := range messages {
		check(receiver.CompleteMessage(t.Context(), m, nil))
	}
	// The SDK releases what arrives on the credit of a receive that is over.
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, _ = receiver.ReceiveMessages(ended, 1, nil)
	check(server.EnqueueRaw("orders", numbered(nil, nil)))
	testenv.Eventually(t, "a release", func() bool { return server.Calls(servicebustest.OpRelease, "") > 0 })
	check(client.Close(t.Context()))

	if len(socket.frames) != total+1 {
		t.Fatalf("the SDK sent %d dispositions for %d messages", len(socket.frames), total+1)
	}
	for id, theirs := range socket.frames {
		outcome := Accepted
		if id == total {
			outcome = Released
		}
		if ours := appendDisposition(nil, binary.BigEndian.Uint16(theirs[6:]), uint32(id), outcome); !bytes.Equal(ours, theirs) {
			t.Fatalf("for delivery %d the SDK sends %x, and Settle %x", id, theirs, ours)
		}
	}
}
