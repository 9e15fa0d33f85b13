package redis

import (
	"context"
	_ "embed" // for the script
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/internal/inbox"
)

//go:embed claims.lua
var source string

// The script's steps.
const (
	take     = 't'
	renew    = 'r'
	complete = 'c'
	release  = 'x'
)

const (
	// With two lanes, one group is prepared while the server runs the other.
	lanes = 2
	// maxKeys bounds how long one run of the script keeps the server.
	maxKeys = 256
)

// claims is Redis as an [inbox.ClaimStore].
type claims struct {
	client  goredis.UniversalClient
	config  Config
	script  *goredis.Script
	waiting *inbox.Coalescer[*call]
	// sharded is set when one run of the script may touch only one key.
	sharded atomic.Bool
}

// A call is one step for some records. It owns its memory, since its caller may
// stop waiting.
type call struct {
	entries  []entry
	deadline time.Time
	replies  string
	result   chan error
}

type entry struct {
	step             byte
	key, claim, done []byte
}

func newClaims(client goredis.UniversalClient, config Config) *claims {
	c := &claims{client: client, config: config, script: goredis.NewScript(source)}
	_, single := client.(*goredis.Client)
	c.sharded.Store(!single)
	c.waiting = inbox.NewCoalescer(lanes, maxKeys, c.flush)
	return c
}

func (c *claims) Take(ctx context.Context, owner inbox.Owner, records []inbox.Record, results []error) error {
	replies, err := c.do(ctx, take, owner, records)
	for i, reply := range []byte(replies) {
		switch reply {
		case 'y':
		case 'd':
			results[i] = idempotency.ErrDuplicate
		case 'c':
			results[i] = idempotency.ErrConflict
		default:
			results[i] = idempotency.ErrBusy
		}
	}
	return err
}

func (c *claims) Renew(ctx context.Context, owner inbox.Owner, records []inbox.Record) error {
	return held(c.do(ctx, renew, owner, records))
}

func (c *claims) Complete(ctx context.Context, owner inbox.Owner, records []inbox.Record) error {
	return held(c.do(ctx, complete, owner, records))
}

func (c *claims) Release(ctx context.Context, owner inbox.Owner, records []inbox.Record) error {
	_, err := c.do(ctx, release, owner, records)
	return err
}

func held(replies string, err error) error {
	if strings.Contains(replies, "n") {
		return inbox.ErrClaimLost
	}
	return err
}

// do returns the script's reply for each record.
func (c *claims) do(ctx context.Context, step byte, owner inbox.Owner, records []inbox.Record) (string, error) {
	if ctx.Err() != nil {
		return "", context.Cause(ctx)
	}
	call := &call{entries: c.entries(step, owner, records), deadline: time.Now().Add(c.config.Timeout), result: make(chan error, 1)}
	if err := c.waiting.Add(call); err != nil {
		return "", err
	}
	// A caller's client may ignore deadlines, so the wait has its own.
	timer := time.NewTimer(c.config.Timeout)
	defer timer.Stop()
	select {
	case err := <-call.result:
		return call.replies, err
	case <-timer.C:
		return "", inbox.ErrSilent
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
}

func (c *claims) entries(step byte, owner inbox.Owner, records []inbox.Record) []entry {
	const claimSize, hashSize = 3 + 16, 32
	text := make([]byte, 0, claimSize+len(records)*(len(c.config.Prefix)+3+2*hashSize))
	text = strconv.AppendInt(append(text, "c1:"...), int64(owner), 16)
	claim := text
	entries := make([]entry, len(records))
	for i, r := range records {
		key := len(text)
		text = hex.AppendEncode(append(text, c.config.Prefix...), r.ID[:])
		done := len(text)
		text = hex.AppendEncode(append(text, "d1:"...), r.Digest[:])
		entries[i] = entry{step, text[key:done], claim, text[done:]}
	}
	return entries
}

func (c *claims) flush(ctx context.Context, calls []*call) {
	// A claim that nobody waits for would only hold its message up.
	now := time.Now()
	calls = slices.DeleteFunc(calls, func(call *call) bool { return now.After(call.deadline) })
	entries := make([]entry, 0, len(calls))
	for _, call := range calls {
		entries = append(entries, call.entries...)
	}
	ctx, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	replies, err := c.run(ctx, entries)
	for _, call := range calls {
		if err == nil {
			call.replies, replies = replies[:len(call.entries)], replies[len(call.entries):]
		}
		call.result <- err
	}
}

// run may send an entry twice, which changes nothing.
func (c *claims) run(ctx context.Context, entries []entry) (string, error) {
	replies, err := c.send(ctx, entries, "evalsha", c.script.Hash())
	switch {
	case err == nil:
		return replies, nil
	case strings.Contains(err.Error(), "CROSSSLOT"): // a cluster behind one address
		c.sharded.Store(true)
	case !goredis.HasErrorPrefix(err, "NOSCRIPT"):
		return "", err
	}
	return c.send(ctx, entries, "eval", source)
}

func (c *claims) send(ctx context.Context, entries []entry, command, script string) (string, error) {
	size := maxKeys
	if c.sharded.Load() {
		size = 1
	}
	pipe := c.client.Pipeline()
	var runs []*goredis.StringCmd
	for chunk := range slices.Chunk(entries, size) {
		run := goredis.NewStringCmd(ctx, c.arguments(command, script, chunk)...)
		run.SetFirstKeyPos(3)
		runs = append(runs, run)
		if err := pipe.Process(ctx, run); err != nil {
			return "", err
		}
	}
	if _, err := pipe.Exec(ctx); err != nil {
		return "", err
	}
	var replies strings.Builder
	for _, run := range runs {
		replies.WriteString(run.Val())
	}
	if replies.Len() != len(entries) {
		return "", fmt.Errorf("the server gave %d replies for %d keys", replies.Len(), len(entries))
	}
	return replies.String(), nil
}

func (c *claims) arguments(command, script string, entries []entry) []any {
	args := append(make([]any, 0, 6+3*len(entries)), command, script, len(entries))
	steps := make([]byte, len(entries))
	for i, e := range entries {
		args, steps[i] = append(args, string(e.key)), e.step
	}
	args = append(args, c.config.Lease.Milliseconds(), c.config.Retention.Milliseconds(), steps)
	for _, e := range entries {
		args = append(args, e.claim, e.done)
	}
	return args
}
