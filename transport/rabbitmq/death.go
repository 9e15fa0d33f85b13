package rabbitmq

import (
	"slices"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/handler"
)

const (
	headerDeath      = "x-death"
	firstDeathPrefix = "x-first-death-"
	lastDeathPrefix  = "x-last-death-"
)

// A Death is one entry of the x-death header: a queue that dead-lettered the
// message, and why.
type Death struct {
	Queue string
	// Reason is "rejected", "expired", "maxlen" or "delivery_limit".
	Reason string
	// Count is how often that queue did so for that reason.
	Count int64
	// Time is in whole seconds.
	Time time.Time
	// Exchange and RoutingKeys are what the message had been published with.
	Exchange    string
	RoutingKeys []string
}

// Deaths parses the x-death header, newest first. It skips what is malformed.
// Settle's own retries leave no entry.
func Deaths(headers handler.Headers) []Death {
	field, _ := headers.Get(headerDeath)
	return parseDeaths(field)
}

func parseDeaths(field any) []Death {
	entries, _ := field.([]any)
	var deaths []Death
	for _, entry := range entries {
		if d, ok := parseDeath(entry); ok {
			deaths = append(deaths, d)
		}
	}
	return deaths
}

func parseDeath(entry any) (d Death, ok bool) {
	fields, ok := entry.(map[string]any)
	if !ok {
		fields, _ = entry.(amqp.Table)
	}
	d.Queue, _ = fields["queue"].(string)
	d.Reason, _ = fields["reason"].(string)
	d.Exchange, _ = fields["exchange"].(string)
	d.Time, _ = fields["time"].(time.Time)
	d.Count, _ = handler.Headers{{Value: fields["count"]}}.Int("")
	keys, _ := fields["routing-keys"].([]any)
	for _, key := range keys {
		if key, ok := key.(string); ok {
			d.RoutingKeys = append(d.RoutingKeys, key)
		}
	}
	return d, d.Queue != "" && d.Reason != ""
}

func isDeathHeader(key string) bool {
	return key == headerDeath || strings.HasPrefix(key, firstDeathPrefix) || strings.HasPrefix(key, lastDeathPrefix)
}

// rejection gives the headers that the broker would have written had the queue
// rejected a copy, so that shovels and other tools can read the dead letter.
func rejection(carried amqp.Table, queue string, from route, at time.Time) amqp.Table {
	const reason = "rejected"
	entry := amqp.Table{"queue": queue, "reason": reason, "count": int64(1), "time": at, "exchange": from.exchange, "routing-keys": []any{from.key}}
	if expiration, ok := carried[movedExpiration]; ok {
		entry["original-expiration"] = expiration
	}
	earlier, _ := carried[movedPrefix+headerDeath].([]any)
	earlier = slices.DeleteFunc(slices.Clone(earlier), func(e any) bool {
		d, ok := parseDeath(e)
		same := d.Queue == queue && d.Reason == reason
		if same {
			entry["count"] = d.Count + 1
		}
		return same || !ok
	})

	headers := amqp.Table{headerDeath: append([]any{entry}, earlier...)}
	for _, name := range [...]string{"queue", "reason", "exchange"} {
		headers[lastDeathPrefix+name], headers[firstDeathPrefix+name] = entry[name], entry[name]
		if first, ok := carried[movedPrefix+firstDeathPrefix+name]; ok {
			headers[firstDeathPrefix+name] = first
		}
	}
	return headers
}
