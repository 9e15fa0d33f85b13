package redis_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/redis"
	"github.com/settle/settle/idempotency/storetest"
	"github.com/settle/settle/internal/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func connect(t testing.TB, url string) *goredis.Client {
	options, err := goredis.ParseURL(url)
	if err != nil {
		t.Fatal(err)
	}
	client := goredis.NewClient(options)
	t.Cleanup(func() { client.Close() })
	return client
}

// newPrefix returns a prefix whose keys are deleted when the test ends.
func newPrefix(t testing.TB) string {
	prefix, client := testenv.Name(t)+":", connect(t, testenv.URL(t, testenv.Redis))
	t.Cleanup(func() {
		ctx := context.Background()
		var keys []string
		for cursor := uint64(0); ; {
			if keys, cursor = client.Scan(ctx, cursor, prefix+"*", 10_000).Val(); len(keys) > 0 {
				client.Unlink(ctx, keys...)
			}
			if cursor == 0 {
				return
			}
		}
	})
	return prefix
}

func newInbox(t testing.TB, client goredis.UniversalClient, c redis.Config) idempotency.Inbox {
	store, err := redis.New(t.Context(), client, c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { store.Close() })
	inbox, err := store.Inbox(idempotency.Auto)
	if err != nil {
		t.Fatal(err)
	}
	return inbox
}

func nothing(context.Context, *handler.Message) error { return nil }

func want(t *testing.T, inbox idempotency.Inbox, id string, want error) {
	t.Helper()
	if err := inbox.Do(t.Context(), idempotency.Key{ID: id}, &handler.Message{}, handler.Func(nothing)); !errors.Is(err, want) {
		t.Errorf("message %s gave %v, want %v", id, err, want)
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	storetest.Run(t, storetest.Harness{
		Modes: []idempotency.Mode{idempotency.Claim},
		Setup: func(t *testing.T) storetest.Fixture {
			prefix := newPrefix(t)
			return storetest.Fixture{
				URL: testenv.URL(t, testenv.Redis),
				Open: func(ctx context.Context, o storetest.Options) (idempotency.Store, error) {
					return redis.Open(ctx, o.URL, redis.Config{Prefix: prefix, Lease: o.Lease, Timeout: o.Timeout, Retention: o.Retention})
				},
			}
		},
	})
}

func TestStoredFormatAndItsDamage(t *testing.T) {
	ctx, prefix, client := t.Context(), newPrefix(t), connect(t, testenv.URL(t, testenv.Redis))
	inbox := newInbox(t, client, redis.Config{Prefix: prefix})
	sum := idempotency.Key{ID: "a"}.Sum()
	key := prefix + hex.EncodeToString(sum[:])
	for _, damage := range []func(){
		func() {},
		func() { client.Set(ctx, key, "d1:e3b0", 0) },
		func() { client.Set(ctx, key, "d2:e3b0c44298fc1c149afbf4c8996fb924", 0) },
		func() { client.Set(ctx, key, "c1:1f", 0) }, // a claim that would never end
		func() { client.HSet(ctx, key, "field", "value") },
	} {
		client.Del(ctx, key)
		damage()
		want(t, inbox, "a", nil)
		if value, ttl := client.Get(ctx, key).Val(), client.TTL(ctx, key).Val(); value != "d1:e3b0c44298fc1c149afbf4c8996fb924" || ttl < 167*time.Hour {
			t.Errorf("the key holds %q for %v", value, ttl)
		}
	}
}

func TestServerTroubleIsAnOutage(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testenv.Private(t, testenv.Redis)
	client := connect(t, server.URL())
	inbox := newInbox(t, client, redis.Config{})
	want(t, inbox, "done", nil)
	configure := func(name, value string) func(context.Context) error {
		return func(ctx context.Context) error { return client.ConfigSet(ctx, name, value).Err() }
	}
	for name, trouble := range map[string]struct{ begin, end func(context.Context) error }{
		"stopped":   {server.Stop, server.Start}, // which also forgets the script
		"full":      {configure("maxmemory", "1"), configure("maxmemory", "0")},
		"read-only": {configure("min-replicas-to-write", "1"), configure("min-replicas-to-write", "0")},
	} {
		if err := trouble.begin(ctx); err != nil {
			t.Fatal(err)
		}
		err := inbox.Do(ctx, idempotency.Key{ID: name}, &handler.Message{}, handler.Func(func(context.Context, *handler.Message) error {
			t.Errorf("the handler ran on a server that is %s", name)
			return nil
		}))
		if handler.OutcomeOf(err).Kind != handler.KindUnavailable {
			t.Errorf("a server that is %s gave %v, want an outage", name, err)
		}
		if err := trouble.end(ctx); err != nil {
			t.Fatal(err)
		}
		testenv.Eventually(t, "the client to reconnect", func() bool { return client.Ping(ctx).Err() == nil })
		want(t, inbox, name, nil)
		want(t, inbox, "done", idempotency.ErrDuplicate)
	}

	client.ConfigSet(ctx, "maxmemory", "1gb")
	for policy, warns := range map[string]bool{"noeviction": false, "volatile-lru": true} {
		var log bytes.Buffer
		client.ConfigSet(ctx, "maxmemory-policy", policy)
		newInbox(t, client, redis.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		if strings.Contains(log.String(), "evict") != warns {
			t.Errorf("under %s the store logged %q", policy, &log)
		}
	}
}

func TestBadSettingsAreRefusedWithoutThePassword(t *testing.T) {
	for _, url := range []string{
		"redis://u:hunter2/x@127.0.0.1", "redis://:1/hunter2@127.0.0.1", "http://:hunter2@127.0.0.1", "redis://:hunter2@127.0.0.1/zero",
		"redis://nobody:hunter2@" + testenv.Host(t, testenv.Redis),
	} {
		_, err := redis.Open(t.Context(), url, redis.Config{})
		if err == nil || strings.Contains(err.Error(), "hunter2") || handler.OutcomeOf(err).Kind == handler.KindUnavailable {
			t.Errorf("%s gave %v, want a refusal without the password", url, err)
		}
	}
	if _, err := redis.Open(t.Context(), testenv.URL(t, testenv.Redis), redis.Config{Lease: 30}); err == nil || !strings.Contains(err.Error(), "Config.Lease") {
		t.Errorf("a lease of 30ns gave %v", err)
	}
}
