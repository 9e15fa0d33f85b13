package redis

import (
	"context"
	"errors"

	goredis "github.com/redis/go-redis/v9"
)

// detectCompare asks for a SET that a server with IFEQ declines. Others, before
// Redis 8.4, give a syntax error.
func (c *claims) detectCompare(ctx context.Context) {
	err := c.client.Do(ctx, "set", c.config.Prefix+"probe", "", "ifeq", "absent", "px", 1).Err()
	c.compares.Store(errors.Is(err, goredis.Nil))
}

// shortcut is run, for less of the server's time. One SET takes a new message or
// completes a claim that still holds; the script decides whatever that leaves.
func (c *claims) shortcut(ctx context.Context, entries []*entry) (string, error) {
	if !c.compares.Load() {
		return c.run(ctx, entries)
	}
	var lease, retention any = c.config.Lease.Milliseconds(), c.config.Retention.Milliseconds()
	sets, pipe := make([]*goredis.StatusCmd, len(entries)), c.client.Pipeline()
	for i, e := range entries {
		switch e.step {
		case take:
			sets[i] = goredis.NewStatusCmd(ctx, "set", e.key, &e.claim, "nx", "px", lease)
		case complete:
			sets[i] = goredis.NewStatusCmd(ctx, "set", e.key, &e.done, "ifeq", &e.claim, "px", retention)
		default:
			continue
		}
		if err := pipe.Process(ctx, sets[i]); err != nil {
			return "", err
		}
	}
	if _, err := pipe.Exec(ctx); err != nil && !errors.As(err, new(goredis.Error)) {
		return "", err
	}

	replies := make([]byte, len(entries))
	var rest []*entry
	for i, set := range sets {
		if set != nil && set.Err() == nil && set.Val() == "OK" {
			replies[i] = 'y'
		} else {
			rest = append(rest, entries[i])
		}
	}
	if len(rest) == 0 {
		return string(replies), nil
	}
	decided, err := c.run(ctx, rest)
	if err != nil {
		return "", err
	}
	for i, reply := range replies {
		if reply == 0 {
			replies[i], decided = decided[0], decided[1:]
		}
	}
	return string(replies), nil
}
