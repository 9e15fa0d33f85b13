package servicebustest_test

import (
	"bufio"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	sb "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"

	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// These tests speak AMQP without the SDK, to reach what only other clients do.

func (r *rig) token() string {
	return must(r.Credential(sbt.Manage).GetToken(r.ctx, policy.TokenRequestOptions{}))(r).Token
}

func (r *rig) rawSession() *amqp.Session {
	conn := must(amqp.Dial(r.ctx, "amqp://"+r.Addr(), &amqp.ConnOptions{SASLType: amqp.SASLTypeAnonymous()}))(r)
	r.t.Cleanup(func() { conn.Close() })
	return must(conn.NewSession(r.ctx, nil))(r)
}

func (r *rig) authorized() *amqp.Session {
	s := r.rawSession()
	equal[any](r, "put-token", r.request(s, "$cbs", "put-token", r.token())["status-code"], int32(200))
	return s
}

func (r *rig) request(s *amqp.Session, node, operation string, body any) map[string]any {
	replies := must(s.NewReceiver(r.ctx, node, nil))(r)
	r.ok(must(s.NewSender(r.ctx, node, nil))(r).Send(r.ctx, &amqp.Message{ApplicationProperties: map[string]any{"operation": operation}, Value: body}, nil))
	return must(replies.Receive(r.ctx, nil))(r).ApplicationProperties
}

func (r *rig) rawNext(path string) *amqp.Message {
	return must(must(r.authorized().NewReceiver(r.ctx, path, nil))(r).Receive(r.ctx, nil))(r)
}

func TestALinkNeedsAToken(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	r.refused(errOf(r.rawSession().NewSender(r.ctx, "q", nil)), "amqp:unauthorized-access")
}

func TestWhatIsNotModelledIsRefused(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	s := r.authorized()
	equal[any](r, "status", r.request(s, "q/$management", "com.microsoft:batch-delete-messages", "")["statusCode"], int32(501))
	r.refused(errOf(s.NewReceiver(r.ctx, "q", &amqp.ReceiverOptions{Filters: []amqp.LinkFilter{amqp.NewSelectorFilter("a = 1")}})), "amqp:not-implemented")
	r.refused(must(s.NewSender(r.ctx, "q", nil))(r).Send(r.ctx, &amqp.Message{Format: 7, Value: ""}, nil), "amqp:not-implemented")
}

func TestWaitingForASessionTimesOut(t *testing.T) {
	r := startQueue(t, sbt.Queue{Sessions: true})
	r.refused(errOf(r.authorized().NewReceiver(r.ctx, "q", &amqp.ReceiverOptions{
		Filters:    []amqp.LinkFilter{amqp.NewLinkFilter("com.microsoft:session-filter", 0x137000000C, nil)},
		Properties: map[string]any{"com.microsoft:timeout": uint32(10)},
	})), "com.microsoft:timeout")
}

func TestAMessageIsSplitToTheClientsFrameSize(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	r.send("q", &sb.Message{Body: make([]byte, 2000)})
	p := r.dial(flow(attach(opening(r.token(), 512, 0, 100), 0, true, "q"), 100))
	for frames, more := 0, true; more; frames++ {
		_, f := p.read(wire.Transfer)
		if more = f.Fields[5].Bool(); len(f.Payload) > 512 || !more && frames < 4 {
			t.Fatalf("frame %d has %d bytes, more = %v", frames, len(f.Payload), more)
		}
	}
}

func TestADrainSendsWhatIsReadyAndSpendsTheRest(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	r.send("q", message("a"))
	p := r.dial(wire.AppendFrame(attach(opening(r.token(), 512, 0, 100), 0, true, "q"), 0, wire.Flow, nil,
		wire.Uint(0), wire.Uint(100), wire.Uint(1), wire.Uint(100), wire.Uint(0), wire.Uint(0), wire.Uint(5), nil, wire.Bool(true)))
	p.read(wire.Transfer)
	_, f := p.read(wire.Flow)
	equal(r, "delivery count and credit", []uint32{f.Fields[5].Uint(), f.Fields[6].Uint()}, []uint32{5, 0})
	r.send("q", message("b"))
	r.wantCounts("q", sbt.Counts{Active: 2, Locked: 1})
}

// A peer is a client that writes its own frames.
type peer struct {
	*rig
	conn   net.Conn
	reader *bufio.Reader
}

// opening takes a connection as far as an authorized session, without waiting for answers.
func opening(token string, frameSize, idleMillis, window uint32) []byte {
	b := wire.AppendFrame([]byte(wire.SASLHeader), 0, wire.SASLInit, nil, wire.Symbol("ANONYMOUS"))
	b = wire.AppendFrame(append(b, wire.AMQPHeader...), 0, wire.Open, nil, wire.String("peer"), nil, wire.Uint(frameSize), nil, wire.Uint(idleMillis))
	b = wire.AppendFrame(b, 0, wire.Begin, nil, nil, wire.Uint(0), wire.Uint(window), wire.Uint(100))
	b = attach(attach(b, 10, true, "$cbs"), 11, false, "$cbs")
	put := wire.Message{Application: wire.Map(wire.String("operation"), wire.String("put-token")), Body: wire.Describe(wire.SectionValue, wire.String(token))}
	return wire.AppendFrame(b, 0, wire.Transfer, put.Append(nil), wire.Uint(11), wire.Uint(0), wire.Binary(nil), wire.Uint(0), wire.Bool(true))
}

func attach(b []byte, handle uint32, receives bool, address string) []byte {
	return wire.AppendFrame(b, 0, wire.Attach, nil, wire.String(address), wire.Uint(handle), wire.Bool(receives), nil, nil,
		wire.Composite(wire.Source, wire.String(address)), wire.Composite(wire.Target, wire.String(address)))
}

// flow opens the session's window up to a frame and gives link 0 credit, asking for an echo.
func flow(b []byte, windowEnd uint32) []byte {
	return wire.AppendFrame(b, 0, wire.Flow, nil, wire.Uint(0), wire.Uint(windowEnd), wire.Uint(1), wire.Uint(100),
		wire.Uint(0), wire.Uint(0), wire.Uint(10), nil, nil, wire.Bool(true))
}

func (r *rig) dial(first []byte) *peer {
	conn := must(net.Dial("tcp", r.Addr()))(r)
	r.t.Cleanup(func() { conn.Close() })
	r.ok(conn.SetDeadline(time.Now().Add(patience)))
	must(conn.Write(first))(r)
	return &peer{r, conn, bufio.NewReader(conn)}
}

// read returns the next frame of the given kind, and counts those before it.
func (p *peer) read(last wire.Descriptor) (counts map[wire.Descriptor]int, f wire.Frame) {
	counts = map[wire.Descriptor]int{}
	for {
		head := must(p.reader.Peek(8))(p.rig)
		if strings.HasPrefix(string(head), "AMQP") {
			must(p.reader.Discard(8))(p.rig)
			continue
		}
		b := make([]byte, must(wire.ParseFrame(head, &f))(p.rig))
		must(io.ReadFull(p.reader, b))(p.rig)
		if must(wire.ParseFrame(b, &f))(p.rig); f.Kind == last {
			return counts, f
		}
		counts[f.Kind]++
	}
}

func TestTransfersWaitForTheClientsWindowAndSettleByRange(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	r.send("q", message("a"), message("b"), message("c"))
	p := r.dial(flow(attach(opening(r.token(), 512, 0, 1), 0, true, "q"), 1))
	p.read(wire.Transfer)
	must(p.conn.Write(wire.AppendFrame(nil, 1, wire.Begin, nil, nil, wire.Uint(0), wire.Uint(1), wire.Uint(1))))(r)
	before, _ := p.read(wire.Begin)
	equal(r, "transfers beyond the window", before[wire.Transfer], 0)

	must(p.conn.Write(flow(nil, 3)))(r)
	before, _ = p.read(wire.Flow)
	equal(r, "transfers once it opens", before[wire.Transfer], 2)
	must(p.conn.Write(wire.AppendFrame(nil, 0, wire.Disposition, nil, wire.Bool(true), wire.Uint(1), wire.Uint(1<<31), wire.Bool(true), wire.Composite(wire.Accepted))))(r)
	r.awaitCounts("q", sbt.Counts{Active: 1, Locked: 1, Completed: 2})
}

func TestAnIdleConnectionGetsHeartbeats(t *testing.T) {
	r := start(t, sbt.Config{})
	p := r.dial(opening(r.token(), 512, 20, 1))
	for range 3 {
		p.read(0)
	}
}

func TestABadFrameClosesOnlyItsConnection(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	for _, bad := range []string{"\xff\xff\xff\xff\x02\x00\x00\x00", "\x00\x00\x00\x09\x02\x00\x00\x00\xd0", string(wire.AppendFrame(nil, 9, wire.Flow, nil))} {
		_, f := r.dial(append(opening(r.token(), 512, 0, 1), bad...)).read(wire.Close)
		equal(r, "condition", f.Fields[0].Fields()[0].Text(), "amqp:connection:framing-error")
	}
	r.send("q", message("a"))
}

// FuzzConnection sends anything on an authorized connection. The server must not panic or hang.
func FuzzConnection(f *testing.F) {
	transfer := func(b []byte, handle uint32, operation string) []byte {
		m := wire.Message{
			Application: wire.Map(wire.String("operation"), wire.String(operation)),
			Body: wire.Describe(wire.SectionValue, wire.Map(
				wire.String("message-count"), wire.Int(5), wire.String("session-id"), wire.String("x"), wire.String("sequence-numbers"), wire.Array(wire.Long(1)))),
		}
		return wire.AppendFrame(b, 0, wire.Transfer, m.Append(nil), wire.Uint(handle), wire.Uint(1), wire.Binary(nil), wire.Uint(0))
	}
	plain := flow(transfer(attach(attach(nil, 0, true, "q"), 1, false, "q"), 1, ""), 9)
	f.Add(wire.AppendFrame(plain, 0, wire.Disposition, nil, wire.Bool(true), wire.Uint(0), nil, nil, wire.Composite(wire.Modified, nil, wire.Bool(true))))
	for _, operation := range []string{"peek-message", "receive-by-sequence-number", "get-session-state", "get-message-sessions", "cancel-scheduled-message"} {
		for _, node := range []string{"q/$management", "s/$management"} {
			f.Add(flow(transfer(attach(attach(nil, 0, true, node), 1, false, node), 1, "com.microsoft:"+operation), 9))
		}
	}
	r := start(f, sbt.Config{Queues: []sbt.Queue{{Name: "q", MaxSize: 1 << 20}, {Name: "s", Sessions: true}}})
	first := string(opening(r.token(), 512, 0, 100))
	f.Fuzz(func(t *testing.T, frames []byte) {
		p := (&rig{Server: r.Server, t: t}).dial([]byte(first))
		_, _ = p.conn.Write(frames) // the server may hang up first
		_ = p.conn.(*net.TCPConn).CloseWrite()
		p.wantEnd()
	})
}

func (p *peer) wantEnd() {
	if _, err := io.Copy(io.Discard, p.reader); errors.Is(err, os.ErrDeadlineExceeded) {
		p.t.Error("the connection is still open")
	}
}
