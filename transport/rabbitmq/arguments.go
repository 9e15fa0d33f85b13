package rabbitmq

import (
	"maps"
	"regexp"
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"
)

// arguments are those that a queue was declared with, or nil if they could not
// be read. Policies do not show in them.
type arguments amqp.Table

var (
	mismatchName  = regexp.MustCompile(`inequivalent arg '([^']+)'`)
	mismatchValue = regexp.MustCompile(`but current is (?:(none)$|the value '(.*)' of type '(\w+)'$|'(.*)'$)`)
)

// A declaration with this argument cannot create a queue, as it otherwise would if that
// had just been deleted. RabbitMQ 4 compares it only with a stream's.
const argMaxAge, invalidAge = "x-max-age", "none"

// arguments reads those of a queue that exists. AMQP has no call for that, but a
// declaration that differs is refused with one true value, so it is mended and
// repeated until it passes. That changes nothing, and needs the right to configure.
func (s *session) arguments(guess entity) arguments {
	const maxCorrections = 24
	d := declaration{durable: true, args: maps.Clone(guess.args)}
	d.args[argMaxAge] = invalidAge
	for range maxCorrections {
		err := s.do(func(ch *amqp.Channel) error {
			_, err := ch.QueueDeclare(guess.name, d.durable, d.autoDelete, false, false, d.args)
			return err
		})
		if err == nil {
			delete(d.args, argMaxAge)
			return arguments(d.args)
		}
		if refusal, ok := err.(*amqp.Error); !ok || !d.correct(refusal.Reason) { //nolint:errorlint // the client does not wrap it
			break
		}
	}
	return nil
}

type declaration struct {
	durable, autoDelete bool
	args                amqp.Table
}

// correct reports whether the refusal told it what to try next.
func (d *declaration) correct(refusal string) bool {
	name := mismatchName.FindStringSubmatch(refusal)
	if name == nil {
		return false
	}
	sent, wasSent := d.args[name[1]]
	switch value := mismatchValue.FindStringSubmatch(refusal); {
	case name[1] == "durable":
		d.durable = !d.durable
	case name[1] == "auto_delete":
		d.autoDelete = !d.autoDelete
	case value == nil || value[1] != "":
		// A refusal is cut at 255 bytes, and is shorter without our own value in it.
		delete(d.args, name[1])
		return wasSent
	default:
		_, sentText := sent.(string)
		d.args[name[1]] = parseArgument(value[2]+value[4], value[3] == "longstr" || value[3] == "" && sentText)
	}
	return true
}

func parseArgument(text string, isText bool) any {
	if isText {
		return text
	}
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		return n
	}
	return text == "true"
}

func (a arguments) has(name string) bool { return a[name] != nil }

func (a arguments) text(name string) string {
	s, _ := a[name].(string)
	return s
}

// classic is false if the type is not known.
func (a arguments) classic() bool {
	return a != nil && (!a.has(argType) || a.text(argType) == amqp.QueueTypeClassic)
}

// deliveryLimit is how often a message may be returned before the broker drops or
// dead-letters it. Arguments that could not be read are taken for the defaults.
func (a arguments) deliveryLimit(major int) (limit int64, bites bool) {
	limit, set := a[argDeliveryLimit].(int64)
	switch {
	case a.classic():
		return 0, false
	case set:
		return limit, limit >= 0 && limit < ownDeliveryLimit
	}
	return defaultDeliveryLimit, major >= 4
}
