// Package redis is an [idempotency.Store] on Redis. It has [idempotency.Claim]
// mode only, and sends the calls of many messages together.
package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/settle/settle/idempotency"
	"github.com/settle/settle/idempotency/internal/inbox"
)

// Config holds the store's settings. The zero value is ready to use.
type Config struct {
	// Prefix starts every key. Empty means "settle:inbox:".
	Prefix string `yaml:"prefix"`
	// Retention is how long a done message is remembered. Zero means 7 days.
	Retention time.Duration `yaml:"retention"`
	// Lease is how long a claim outlasts a worker that has died. A live worker
	// renews it. Zero means 30 seconds.
	Lease time.Duration `yaml:"lease"`
	// Timeout bounds each call. Zero means 10 seconds.
	Timeout time.Duration `yaml:"timeout"`
	// Logger is told at start if the server may evict records. Nil means [slog.Default].
	Logger *slog.Logger `yaml:"-"`
}

func (c Config) withDefaults() (Config, error) {
	c.Prefix = cmp.Or(c.Prefix, "settle:inbox:")
	c.Logger = cmp.Or(c.Logger, slog.Default())
	err := errors.Join(
		inbox.Duration("Retention", &c.Retention, inbox.DefaultRetention),
		inbox.Duration("Lease", &c.Lease, inbox.DefaultLease),
		inbox.Duration("Timeout", &c.Timeout, inbox.DefaultTimeout),
	)
	if err != nil {
		return c, fmt.Errorf("redis: %w", err)
	}
	return c, nil
}

// ErrClaimLost is the [context.Cause] of a handler that is cancelled because its
// claim could not be renewed.
var ErrClaimLost = inbox.ErrClaimLost

// A Store keeps one key for each message.
type Store struct {
	claims     *claims
	ownsClient bool
}

// Open connects to a redis:// or rediss:// address, as [goredis.ParseURL] reads it,
// and continues as [New]. Close closes the client.
func Open(ctx context.Context, address string, c Config) (*Store, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	// The parsers' errors quote parts of the address, which may be of the password.
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil || strings.Contains(u.Opaque+u.Path+u.RawQuery+u.Fragment, "@") {
		return nil, errors.New("redis: the URL is not valid; use redis://user:password@host:6379/0, with special characters percent-encoded")
	}
	options, err := goredis.ParseURL(u.String())
	if err != nil {
		return nil, err
	}
	options.ContextTimeoutEnabled = true
	options.ReadTimeout = cmp.Or(options.ReadTimeout, c.Timeout)
	client := goredis.NewClient(options)
	s, err := New(ctx, client, c)
	if err != nil {
		return nil, errors.Join(err, client.Close())
	}
	s.ownsClient = true
	return s, nil
}

// New returns a store on the caller's client, which may be for a cluster or a
// sentinel. It checks that the server answers and runs scripts.
func New(ctx context.Context, client goredis.UniversalClient, c Config) (*Store, error) {
	if client == nil {
		return nil, errors.New("redis: the client is nil; pass one, or use Open")
	}
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	s := &Store{claims: newClaims(client, c)}
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	if err := s.claims.Release(ctx, inbox.NewOwner(), []inbox.Record{{}}); err != nil {
		if !goredis.IsAuthError(err) && !goredis.IsPermissionError(err) {
			err = inbox.Outage(err)
		}
		return nil, errors.Join(fmt.Errorf("redis: %w", err), s.Close())
	}
	s.claims.detectCompare(ctx)
	if memory := client.InfoMap(ctx, "memory").Val()["Memory"]; cmp.Or(memory["maxmemory"], "0") != "0" && memory["maxmemory_policy"] != "noeviction" {
		c.Logger.WarnContext(ctx, "Redis may evict idempotency records, and duplicates would then run again; set maxmemory-policy to noeviction",
			"policy", memory["maxmemory_policy"])
	}
	return s, nil
}

// Inbox accepts [idempotency.Claim], which is also [idempotency.Auto].
func (s *Store) Inbox(mode idempotency.Mode) (idempotency.Inbox, error) {
	if mode != idempotency.Auto && mode != idempotency.Claim {
		return nil, fmt.Errorf("idempotency: the Redis store has no %v mode; use claim mode or a SQL store", mode)
	}
	return inbox.New(&inbox.Claims{Store: s.claims, Lease: s.claims.config.Lease, Timeout: s.claims.config.Timeout}), nil
}

// Close stops the store's goroutines, and closes the client if [Open] made it.
func (s *Store) Close() error {
	defer s.claims.waiting.Close()
	if !s.ownsClient {
		return nil
	}
	if err := s.claims.client.Close(); !errors.Is(err, goredis.ErrClosed) {
		return err
	}
	return nil
}
