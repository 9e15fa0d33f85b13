package rabbitmq

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

// A copy holds under movedPrefix whatever the broker would act on or overwrite.
const (
	movedPrefix     = stamp.Prefix + "amqp-"
	movedExpiration = movedPrefix + "expiration" // would cut a delay short, or delete a dead letter
	movedUserID     = movedPrefix + "user-id"    // must be the publishing user's
)

const headerDeliveryCount = "x-delivery-count"

// isCounter reports whether a header changes from one delivery to the next.
func isCounter(key string) bool { return key == headerDeliveryCount || key == "x-acquired-count" }

// isRouting reports whether a header has the broker send the message elsewhere too.
func isRouting(key string) bool { return key == "CC" || key == "BCC" }

func isMovable(key string) bool { return isRouting(key) || isDeathHeader(key) }

// An envelope is a message as it came from the broker.
type envelope struct {
	amqp.Publishing
	from route
	// ownDeath is set if its x-death headers tell of Settle's doing, and so are no part of the message.
	ownDeath bool
}

func newEnvelope(d *amqp.Delivery) envelope {
	return envelope{from: route{d.Exchange, d.RoutingKey}, Publishing: amqp.Publishing{
		Headers: d.Headers, Body: d.Body, MessageId: d.MessageId, Type: d.Type, CorrelationId: d.CorrelationId,
		ContentType: d.ContentType, ContentEncoding: d.ContentEncoding, Priority: d.Priority, ReplyTo: d.ReplyTo,
		Expiration: d.Expiration, Timestamp: d.Timestamp, UserId: d.UserId, AppId: d.AppId,
	}}
}

// lastDeath is the zero Death if there is none.
func (e *envelope) lastDeath() (d Death) {
	if entries, _ := e.Headers[headerDeath].([]any); len(entries) > 0 {
		d, _ = parseDeath(entries[0])
	}
	return d
}

// header gives the name under which the message has a header, if it does.
func (e *envelope) header(key string) (name string, ok bool) {
	if name, moved := strings.CutPrefix(key, movedPrefix); moved && isMovable(name) {
		_, superseded := e.Headers[name]
		return name, !superseded || e.ownDeath && isDeathHeader(name)
	}
	return key, !isCounter(key) && (!e.ownDeath || !isDeathHeader(key))
}

func (e *envelope) message() handler.Message {
	m := handler.Message{ID: e.MessageId, Type: e.Type, CorrelationID: e.CorrelationId, ContentType: e.ContentType, Body: e.Body, EnqueuedAt: plausible(e.Timestamp)}
	for key, field := range e.Headers {
		if name, ok := e.header(key); ok {
			if m.Headers == nil {
				m.Headers = make(handler.Headers, 0, len(e.Headers))
			}
			m.Headers = append(m.Headers, handler.Header{Key: name, Value: fromField(field)})
		}
	}
	slices.SortFunc(m.Headers, func(a, b handler.Header) int { return strings.Compare(a.Key, b.Key) })
	from := e.from
	// Dead-lettering overwrote the route, and the oldest entry remembers it.
	if deaths := Deaths(m.Headers); len(deaths) > 0 {
		if first := deaths[len(deaths)-1]; len(first.RoutingKeys) > 0 {
			from = route{first.Exchange, first.RoutingKeys[0]}
		}
	}
	m.Origin = from.origin()
	return m
}

// plausible reads a timestamp that its producer may have given in milliseconds.
func plausible(t time.Time) time.Time {
	const year5000 = 100_000_000_000
	switch seconds := t.Unix(); {
	case seconds <= 0 || seconds >= 1000*year5000:
		return time.Time{}
	case seconds >= year5000:
		return time.UnixMilli(seconds)
	}
	return t
}

func (r route) origin() handler.Origin {
	if r.exchange == "" {
		return handler.Origin{Entity: r.key, RoutingKey: r.key, Offset: handler.NoOffset}
	}
	return handler.Origin{Entity: r.exchange, RoutingKey: r.key, Offset: handler.NoOffset}
}

// carry gives a persistent copy that is safe to publish. It has no settle-* headers
// but the moved ones.
func (e *envelope) carry(extra int) amqp.Publishing {
	p := e.Publishing
	p.Headers = make(amqp.Table, len(e.Headers)+extra)
	for key, field := range e.Headers {
		name, ok := e.header(key)
		if ok && (name == movedExpiration || name == movedUserID || !strings.HasPrefix(name, stamp.Prefix)) {
			p.Headers[name] = field
		}
	}
	disarm(&p, isMovable)
	moveProperty(&p, movedExpiration, &p.Expiration)
	return p
}

// disarm makes p persistent, and moves its user id and some headers out of the broker's sight.
func disarm(p *amqp.Publishing, move func(key string) bool) {
	p.DeliveryMode = amqp.Persistent
	for key, field := range p.Headers {
		if move(key) {
			delete(p.Headers, key)
			p.Headers[movedPrefix+key] = field
		}
	}
	moveProperty(p, movedUserID, &p.UserId)
}

func moveProperty(p *amqp.Publishing, key string, property *string) {
	if *property != "" {
		p.Headers[key], *property = *property, ""
	}
}

// fingerprint names a message by its content, since RabbitMQ numbers none. It is
// the same on every delivery of one copy, and differs between Settle's copies.
func (e *envelope) fingerprint() string {
	var buffer [2048]byte
	b := buffer[:0]
	for _, text := range [...]string{e.MessageId, e.Type, e.CorrelationId} {
		b = append(appendTag(b, 's', len(text)), text...)
	}
	b = appendField(b, e.Timestamp)
	b = appendFields(b, e.Headers, func(key string) bool { return isCounter(key) || isRouting(key) || strings.HasPrefix(key, movedPrefix) })
	h := sha256.New()
	h.Write(appendTag(b, 'b', len(e.Body)))
	h.Write(e.Body)
	return hex.EncodeToString(h.Sum(buffer[:0])[:16])
}

func appendTag(b []byte, kind byte, length int) []byte {
	return append(strconv.AppendInt(append(b, kind), int64(length), 10), ':')
}

// appendFields appends a table's keys and values in order, but for those to skip.
func appendFields(b []byte, table amqp.Table, skip func(key string) bool) []byte {
	var buffer [32]string
	keys := buffer[:0]
	for key := range table {
		if skip == nil || !skip(key) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	for _, key := range keys {
		b = appendField(append(appendTag(b, 's', len(key)), key...), table[key])
	}
	return b
}

func appendField(b []byte, field any) []byte {
	switch field := field.(type) {
	case string:
		return append(appendTag(b, 's', len(field)), field...)
	case []byte:
		return append(appendTag(b, 'b', len(field)), field...)
	case time.Time:
		return append(strconv.AppendInt(append(b, 't'), field.Unix(), 10), ';')
	case []any:
		b = appendTag(b, 'a', len(field))
		for _, value := range field {
			b = appendField(b, value)
		}
		return b
	case amqp.Table:
		return appendFields(appendTag(b, 'm', len(field)), field, nil)
	}
	return fmt.Appendf(b, "v%v;", field)
}
