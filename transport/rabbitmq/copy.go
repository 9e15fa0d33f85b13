package rabbitmq

import (
	"maps"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

// Room left in the properties' frame for what the broker adds. A message that
// outgrows the frame cannot be read at all.
const (
	counterReserve = 64
	deathReserve   = 2048
)

func addHeaders(p *amqp.Publishing, headers handler.Headers) {
	for _, h := range headers {
		p.Headers[h.Key] = h.Value
	}
}

func (o *topology) retryCopy(original *envelope, c *transport.Copy) publication {
	p := original.carry(len(c.Stamp) + len(c.Trace))
	addHeaders(&p, c.Trace)
	addHeaders(&p, c.Stamp)
	tier := transport.TierFor(time.Until(c.Due))
	return publication{route: route{key: o.retryQueue(tier)}, Publishing: p, reserve: deathReserve}
}

// deadCopy fits the original, the record and an x-death entry into room bytes of
// properties. The message comes first, then the record's short facts.
func (o *topology) deadCopy(original *envelope, m *handler.Message, c *transport.Copy, room int) amqp.Publishing {
	const shortFacts = 1024
	p := original.carry(32)
	from := route{m.Origin.Entity, m.Origin.RoutingKey}
	if from.exchange == from.key && o.Exchange != from.exchange {
		from.exchange = ""
	}
	death := rejection(p.Headers, o.Queue, from, c.Record.DeadAt)

	budget := room - counterReserve - propertiesSize(&p)
	if budget < 0 {
		maps.DeleteFunc(p.Headers, func(key string, _ any) bool { return strings.HasPrefix(key, movedPrefix) })
	}
	if size := fieldSize(death) + c.Trace.Size(); budget-size >= shortFacts {
		maps.Copy(p.Headers, death)
		addHeaders(&p, c.Trace)
		budget -= size
	}
	addHeaders(&p, c.Record.Headers(m, budget))
	return p
}
