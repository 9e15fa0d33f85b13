package redis_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/redis"
	"github.com/settle/settle/internal/testenv"
)

// A watcher counts a client's scripts, and can make its server look too old for IFEQ.
type watcher struct {
	old     bool
	scripts atomic.Int64
}

func (w *watcher) see(cmds ...goredis.Cmder) error {
	for _, cmd := range cmds {
		if cmd.Name() == "evalsha" {
			w.scripts.Add(1)
		} else if w.old && cmd.Name() == "set" && slices.Contains(cmd.Args(), any("ifeq")) {
			return errors.New("ERR syntax error")
		}
	}
	return nil
}

func (*watcher) DialHook(next goredis.DialHook) goredis.DialHook { return next }

func (w *watcher) ProcessHook(next goredis.ProcessHook) goredis.ProcessHook {
	return func(ctx context.Context, cmd goredis.Cmder) error {
		if err := w.see(cmd); err != nil {
			return err
		}
		return next(ctx, cmd)
	}
}

func (w *watcher) ProcessPipelineHook(next goredis.ProcessPipelineHook) goredis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []goredis.Cmder) error {
		if err := w.see(cmds...); err != nil {
			return err
		}
		return next(ctx, cmds)
	}
}

func TestNewMessageNeedsTheScriptOnlyOnAnOldServer(t *testing.T) {
	for old, scripts := range map[bool]int64{false: 0, true: 2} {
		w, client := &watcher{old: old}, connect(t, testenv.URL(t, testenv.Redis))
		client.AddHook(w)
		inbox := newInbox(t, client, redis.Config{Prefix: newPrefix(t)})
		w.scripts.Store(0)
		want(t, inbox, "a", nil)
		if got := w.scripts.Load(); got != scripts {
			t.Errorf("old is %t: a new message ran %d scripts, want %d", old, got, scripts)
		}
		want(t, inbox, "a", idempotency.ErrDuplicate)
	}
}
