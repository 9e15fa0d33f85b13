package servicebustest_test

import (
	"testing"

	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// BenchmarkMessage sends, locks and completes 1 KiB messages over TCP, each with frames
// of its own. Its client does next to nothing, so most of the time is the server's.
func BenchmarkMessage(b *testing.B) {
	const inFlight = 256
	r := startQueue(b, sbt.Queue{})
	p := r.dial(attach(attach(opening(r.token(), wire.MaxFrameSize, 0, 1<<30), 0, true, "q"), 1, false, "q"))
	m := wire.Message{
		Properties:  wire.List(wire.String("an-id-of-a-usual-length"), nil, nil, wire.String("OrderPlaced")),
		Application: wire.Map(wire.String("tenant"), wire.String("acme"), wire.String("priority"), wire.Int(7)),
		Body:        wire.Describe(wire.SectionData, wire.Binary(make([]byte, 1024))),
	}
	payload := m.Append(nil)
	var out []byte
	b.ReportAllocs()
	b.ResetTimer()
	for done := uint32(0); int(done) < b.N; done += inFlight {
		out = wire.AppendFrame(out, 0, wire.Flow, nil, wire.Uint(done), wire.Uint(1<<30), wire.Uint(1+done), wire.Uint(1<<30), wire.Uint(0), wire.Uint(done), wire.Uint(inFlight))
		for i := range uint32(inFlight) {
			out = wire.AppendFrame(out, 0, wire.Transfer, payload, wire.Uint(1), wire.Uint(1+done+i), wire.Binary(nil), wire.Uint(0))
		}
		must(p.conn.Write(out))(r)
		out = out[:0]
		for range inFlight {
			_, f := p.read(wire.Transfer)
			out = wire.AppendFrame(out, 0, wire.Disposition, nil, wire.Bool(true), f.Fields[1], nil, nil, wire.Composite(wire.Accepted))
		}
	}
}
