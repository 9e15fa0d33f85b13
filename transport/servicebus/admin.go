package servicebus

import (
	"context"
	"encoding/xml"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"

	"github.com/settle/settle/internal/text"
	"github.com/settle/settle/transport"
)

// adminPatience bounds an admin call that the caller can do without, in case a firewall drops it.
const adminPatience = 5 * time.Second

// admin returns a client for one call, since the SDK does not pass a call's context to the credential.
func (t *Transport) admin(ctx context.Context) (client *admin.Client) {
	var options admin.ClientOptions
	options.Transport = adminTransport{t}
	options.Retry = policy.RetryOptions{MaxRetries: 3, RetryDelay: 50 * time.Millisecond, TryTimeout: time.Minute}
	options.Telemetry.ApplicationID = "settle"
	// These fail only on a connection string that New has refused.
	if t.credential == nil {
		client, _ = admin.NewClientFromConnectionString(t.endpoint.connectionString, &options)
	} else {
		client, _ = admin.NewClient(t.endpoint.namespace(), &boundCredential{inner: t.credential, life: ctx}, &options)
	}
	return client
}

// An adminTransport corrects the SDK, which always asks for HTTPS, and reads the broker's clock.
type adminTransport struct{ t *Transport }

func (a adminTransport) Do(request *http.Request) (*http.Response, error) {
	if a.t.closed.Load() {
		return nil, &connectionError{errClosed}
	}
	web := a.t.endpoint.web(a.t.config.AdminPort)
	request = request.Clone(request.Context())
	request.URL.Scheme, request.URL.Host = web.Scheme, web.Host
	sent := time.Now()
	response, err := a.t.web.RoundTrip(request)
	if err == nil {
		if date, err := http.ParseTime(response.Header.Get("Date")); err == nil {
			a.t.clock.observe(date, sent, time.Now())
		}
	}
	return response, err
}

type adminError struct {
	status int
	detail string
}

func (e *adminError) Error() string { return fmt.Sprintf("status %d: %s", e.status, e.detail) }

func errorDetail(response *http.Response) string {
	var body struct{ Detail string }
	if payload, err := runtime.Payload(response); err != nil || xml.Unmarshal(payload, &body) != nil {
		return http.StatusText(response.StatusCode)
	}
	return text.Clean(body.Detail, 512)
}

// settings are those that queues and subscriptions share. They hold nothing else of the subscription type.
type settings struct{ admin.SubscriptionProperties }

// describe returns nil if the entity does not exist.
func (t *Transport) describe(ctx context.Context, e entity) (*settings, error) {
	// The SDK panics if a queue's name is a topic's.
	found, err := guarded(func() (*settings, error) {
		if e.subscription != "" {
			s, err := t.admin(ctx).GetSubscription(ctx, e.name, e.subscription, nil)
			if s == nil {
				return nil, err
			}
			return &settings{s.SubscriptionProperties}, nil
		}
		q, err := t.admin(ctx).GetQueue(ctx, e.name, nil)
		if q == nil {
			return nil, err
		}
		return &settings{admin.SubscriptionProperties{
			LockDuration: q.LockDuration, RequiresSession: q.RequiresSession, MaxDeliveryCount: q.MaxDeliveryCount, Status: q.Status,
			DefaultMessageTimeToLive: q.DefaultMessageTimeToLive, DeadLetteringOnMessageExpiration: q.DeadLetteringOnMessageExpiration,
			AutoDeleteOnIdle: q.AutoDeleteOnIdle, ForwardTo: q.ForwardTo, ForwardDeadLetteredMessagesTo: q.ForwardDeadLetteredMessagesTo,
		}}, nil
	})
	return found, explain(err, rightManage, e)
}

func (t *Transport) describeSoon(ctx context.Context, e entity) (*settings, error) {
	ctx, cancel := context.WithTimeout(ctx, adminPatience)
	defer cancel()
	return t.describe(ctx, e)
}

// counts include messages that are locked.
type counts struct{ active, dead int64 }

func (t *Transport) count(ctx context.Context, e entity) (counts, error) {
	found, err := guarded(func() (*counts, error) {
		if e.subscription != "" {
			s, err := t.admin(ctx).GetSubscriptionRuntimeProperties(ctx, e.name, e.subscription, nil)
			if s == nil {
				return nil, err
			}
			return &counts{int64(s.ActiveMessageCount), int64(s.DeadLetterMessageCount)}, nil
		}
		q, err := t.admin(ctx).GetQueueRuntimeProperties(ctx, e.name, nil)
		if q == nil {
			return nil, err
		}
		return &counts{int64(q.ActiveMessageCount), int64(q.DeadLetterMessageCount)}, nil
	})
	if err == nil && found == nil {
		err = transport.ErrNotFound
	}
	return value(found), explain(err, rightManage, e)
}

// formatDuration gives ISO 8601, or nil for zero.
func formatDuration(d time.Duration) *string {
	if d == 0 {
		return nil
	}
	const day = 24 * time.Hour
	seconds := strconv.FormatFloat((d % time.Minute).Seconds(), 'f', -1, 64)
	return new(fmt.Sprintf("P%dDT%dM%sS", d/day, d%day/time.Minute, seconds))
}

var durationPattern = regexp.MustCompile(`^P(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?$`)

// parseDuration reads what .NET writes. It reports false for a century or more, which stands for never.
func parseDuration(iso *string) (time.Duration, bool) {
	parts := durationPattern.FindStringSubmatch(value(iso))
	if parts == nil {
		return 0, false
	}
	var seconds float64
	for i, unit := range [...]float64{86400, 3600, 60, 1} {
		n, _ := strconv.ParseFloat(parts[i+1], 64)
		seconds += n * unit
	}
	if seconds >= century.Seconds() {
		return 0, false
	}
	return time.Duration(seconds * float64(time.Second)).Round(time.Millisecond), true
}
