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

	"github.com/settle/settle/transport/servicebus/servicebustest"
)

const (
	null     = "\x40"
	accepted = "\x00\x53\x24\x45"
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

// accept completes all three, has the broker reply, and describes the results.
func (p *peer) accept(reply ...[]byte) (results string) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	done := make(chan []error)
	go func() { done <- p.conn.Accept(ctx, p.deliveries) }()
	synctest.Wait()
	p.say(reply...)
	for _, err := range <-done {
		if refusal, ok := errors.AsType[*amqp.Error](err); ok {
			results += string(refusal.Condition) + " "
		} else {
			results += map[error]string{nil: "yes ", ErrUnconfirmed: "? "}[err]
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
		"settled with no state": {[][]byte{answer(7, small(0), null, null)}, "yes ? ? "},
		"released":              {[][]byte{answer(7, small(0), small(2), "\x00\x53\x26\x45")}, "? ? ? "},
		"rejected for no cause": {[][]byte{answer(7, small(0), small(2), "\x00\x53\x25\x45")}, "? ? ? "},
		"another session's":     {[][]byte{answer(3, small(0), small(2), accepted)}, "? ? ? "},
		"about what we sent":    {[][]byte{frame(7, codeDisposition, []string{"\x41", small(0), small(2), "\x41", accepted}, nil)}, "? ? ? "},
		"the next session's":    {[][]byte{frame(7, codeEnd, nil, nil), begin(7, 3), all}, "? ? ? "},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := newPeer(t)
				if got := p.accept(c.reply...); got != c.want {
					t.Errorf("the results are %q, want %q", got, c.want)
				}
				if want := appendAccept(appendAccept(appendAccept(nil, 3, 0), 3, 1), 3, 2); !bytes.Equal(p.heard, want) {
					t.Errorf("the broker heard %x, want %x", p.heard, want)
				}
			})
		})
	}
}

// An id that outlived its session would complete another message.
func TestNothingIsAcceptedOnceALinkHasEnded(t *testing.T) {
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
					if got := p.accept(answer(7, small(0), small(2), accepted)); got != "? ? ? " || !bytes.Equal(p.heard, want) {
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

func TestAcceptSendsTheSDKsOwnBytes(t *testing.T) {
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
	check(client.Close(t.Context()))

	if len(socket.frames) != total {
		t.Fatalf("the SDK sent %d dispositions for %d messages", len(socket.frames), total)
	}
	for id, theirs := range socket.frames {
		if ours := appendAccept(nil, binary.BigEndian.Uint16(theirs[6:]), uint32(id)); !bytes.Equal(ours, theirs) {
			t.Fatalf("for delivery %d the SDK sends %x, and Accept %x", id, theirs, ours)
		}
	}
}
