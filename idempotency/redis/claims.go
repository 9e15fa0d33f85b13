package redis

import (
	"context"
	_ "embed" // for the script
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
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
	// With several lanes of small groups, some are prepared while the server runs others.
	lanes, groupSize = 4, 64
	// maxKeys bounds how long one run of the script keeps the server.
	maxKeys = 256
)

// claims is Redis as an [inbox.ClaimStore].
type claims struct {
	client  goredis.UniversalClient
	config  Config
	script  *goredis.Script
	waiting *inbox.Coalescer[*call]
	// spare holds calls that were answered.
	spare sync.Pool
	// sharded is set when one run of the script may touch only one key.
	sharded atomic.Bool
	// compares is set when the server has SET with IFEQ.
	compares atomic.Bool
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
	key, claim, done string
}

func newClaims(client goredis.UniversalClient, config Config) *claims {
	c := &claims{client: client, config: config, script: goredis.NewScript(source)}
	c.spare.New = func() any { return &call{result: make(chan error, 1)} }
	_, single := client.(*goredis.Client)
	c.sharded.Store(!single)
	c.waiting = inbox.NewCoalescer(lanes, groupSize, c.flush)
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
	call := c.spare.Get().(*call)
	call.entries, call.deadline = c.appendEntries(call.entries[:0], step, owner, records), time.Now().Add(c.config.Timeout)
	if err := c.waiting.Add(call); err != nil {
		return "", err
	}
	select {
	case err := <-call.result:
		if err != nil {
			return "", err // a send that ran out of time may still be reading the call
		}
		defer c.spare.Put(call)
		return call.replies, nil
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
}

func (c *claims) appendEntries(entries []entry, step byte, owner inbox.Owner, records []inbox.Record) []entry {
	var scratch [256]byte
	entries = slices.Grow(entries, len(records))
	for _, r := range records {
		b := hex.AppendEncode(append(scratch[:0], c.config.Prefix...), r.ID[:])
		claim := len(b)
		b = strconv.AppendInt(append(b, "c1:"...), int64(owner), 16)
		done := len(b)
		text := string(hex.AppendEncode(append(b, "d1:"...), r.Digest[:]))
		entries = append(entries, entry{step, text[:claim], text[claim:done], text[done:]})
	}
	return entries
}

func (c *claims) flush(ctx context.Context, calls []*call) {
	entries := make([]*entry, 0, len(calls))
	for _, call := range calls {
		for i := range call.entries {
			entries = append(entries, &call.entries[i])
		}
	}
	replies, err := c.runBy(ctx, calls[len(calls)-1].deadline, entries)
	for _, call := range calls {
		if err == nil {
			call.replies, replies = replies[:len(call.entries)], replies[len(call.entries):]
		}
		call.result <- err
	}
}

// runBy keeps the deadline even on a caller's client that ignores it.
func (c *claims) runBy(ctx context.Context, deadline time.Time, entries []*entry) (string, error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	var replies string
	err := inbox.Within(time.Until(deadline), func() (err error) {
		replies, err = c.shortcut(ctx, entries)
		return err
	})
	if err != nil {
		return "", err
	}
	return replies, nil
}

// run may send an entry twice, which changes nothing.
func (c *claims) run(ctx context.Context, entries []*entry) (string, error) {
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

func (c *claims) send(ctx context.Context, entries []*entry, command, script string) (string, error) {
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

// arguments passes pointers, which become interfaces without an allocation.
func (c *claims) arguments(command, script string, entries []*entry) []any {
	args := append(make([]any, 0, 6+3*len(entries)), command, script, len(entries))
	steps := make([]byte, len(entries))
	for i, e := range entries {
		args, steps[i] = append(args, &e.key), e.step
	}
	args[3] = entries[0].key // a cluster client routes by it, and reads only a string
	args = append(args, c.config.Lease.Milliseconds(), c.config.Retention.Milliseconds(), steps)
	for _, e := range entries {
		args = append(args, &e.claim, &e.done)
	}
	return args
}
