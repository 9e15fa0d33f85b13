package transport

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

// Prepare checks messages that are about to be published, and returns copies that
// each have an id. Their headers gain the due and expiry times, which the worker
// enforces even where the broker cannot, and the key if the broker has no place for one.
func Prepare(destination string, messages []handler.Outgoing, keyInHeader bool) ([]handler.Outgoing, error) {
	if destination == "" {
		return nil, errors.New("publish: the destination is empty; name a queue or topic")
	}
	now := time.Now()
	prepared := slices.Clone(messages)
	for i := range prepared {
		o := &prepared[i]
		if o.Delay < 0 || o.TTL < 0 {
			return nil, fmt.Errorf("publish: message %d has Delay %v and TTL %v; neither may be negative", i, o.Delay, o.TTL)
		}
		if j := slices.IndexFunc(o.Headers, stamp.Owned); j >= 0 {
			return nil, fmt.Errorf("publish: message %d has header %.60q; names that start with %q are reserved", i, o.Headers[j].Key, stamp.Prefix)
		}
		if o.ID == "" {
			o.ID = rand.Text()
		}

		var carried handler.Message
		var state stamp.State
		if keyInHeader {
			carried.Key = o.Key
		}
		if o.Delay > 0 {
			state.Due = now.Add(o.Delay)
		}
		if o.TTL > 0 {
			carried.ExpiresAt = now.Add(o.Delay).Add(o.TTL)
		}
		if carried.Key != "" || o.Delay > 0 || o.TTL > 0 {
			o.Headers = slices.Concat(o.Headers, stamp.Write(&carried, state))
		}
	}
	return prepared, nil
}
