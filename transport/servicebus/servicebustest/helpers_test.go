package servicebustest_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	sb "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
	"github.com/Azure/go-amqp"
	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"

	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	// patience bounds what should happen at once, on a busy machine.
	patience = time.Minute
	// moment is the length of a lock, TTL or delay that a test waits out.
	moment = 200 * time.Millisecond
)

// A rig is a server and an SDK client that does not retry.
type rig struct {
	*sbt.Server
	t      testing.TB
	ctx    context.Context
	client *sb.Client
}

func start(t testing.TB, cfg sbt.Config) *rig {
	t.Helper()
	if t, ok := t.(*testing.T); ok {
		t.Parallel()
	}
	server, err := sbt.Start(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return (&rig{Server: server, t: t, ctx: ctx}).connect(server.ConnectionString())
}

// startQueue starts a server with one queue, named "q".
func startQueue(t testing.TB, q sbt.Queue) *rig {
	t.Helper()
	q.Name = "q"
	return start(t, sbt.Config{Queues: []sbt.Queue{q}})
}

func noRetries() *sb.ClientOptions {
	return &sb.ClientOptions{RetryOptions: sb.RetryOptions{MaxRetries: -1}}
}

// connect returns a rig with a client of its own.
func (r *rig) connect(connectionString string) *rig {
	return r.with(sb.NewClientFromConnectionString(connectionString, noRetries()))
}

func (r *rig) with(client *sb.Client, err error) *rig {
	r.t.Helper()
	r.ok(err)
	r.t.Cleanup(func() { _ = client.Close(context.Background()) })
	return &rig{Server: r.Server, t: r.t, ctx: r.ctx, client: client}
}

func (r *rig) adminOptions() *admin.ClientOptions {
	return &admin.ClientOptions{ClientOptions: azcore.ClientOptions{Transport: r.HTTPClient(), Retry: policy.RetryOptions{MaxRetries: -1}}}
}

func (r *rig) admin() *admin.Client {
	return must(admin.NewClientFromConnectionString(r.ConnectionString(), r.adminOptions()))(r)
}

func (r *rig) ok(err error) {
	if err != nil {
		r.t.Helper()
		r.t.Fatal(err)
	}
}

func must[T any](v T, err error) func(*rig) T {
	return func(r *rig) T {
		if err != nil {
			r.t.Helper()
			r.t.Fatal(err)
		}
		return v
	}
}

func errOf[T any](_ T, err error) error { return err }

func equal[T any](r *rig, what string, got, want T) {
	r.t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		r.t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

// refused checks for an SDK error code or an AMQP condition.
func (r *rig) refused(err error, want string) {
	r.t.Helper()
	got := ""
	if e, ok := errors.AsType[*sb.Error](err); ok {
		got = string(e.Code)
	} else if e, ok := errors.AsType[*amqp.Error](err); ok {
		got = string(e.Condition)
	}
	if got != want {
		r.t.Fatalf("got %q (%v), want %q", got, err, want)
	}
}

func (r *rig) sender(path string) *sb.Sender { return must(r.client.NewSender(path, nil))(r) }

func (r *rig) trySend(path string, m *sb.Message) error {
	sender := r.sender(path)
	defer sender.Close(r.ctx)
	return sender.SendMessage(r.ctx, m, nil)
}

func (r *rig) send(path string, messages ...*sb.Message) {
	r.t.Helper()
	sender := r.sender(path)
	defer sender.Close(r.ctx)
	for _, m := range messages {
		r.ok(sender.SendMessage(r.ctx, m, nil))
	}
}

func message(id string) *sb.Message { return &sb.Message{MessageID: &id, Body: []byte(id)} }

func inSession(session, id string) *sb.Message {
	m := message(id)
	m.SessionID = &session
	return m
}

// receiver opens any path: the SDK takes a queue's name as it is.
func (r *rig) receiver(path string) *sb.Receiver {
	return must(r.client.NewReceiverForQueue(path, nil))(r)
}

type receiver interface {
	ReceiveMessages(context.Context, int, *sb.ReceiveMessagesOptions) ([]*sb.ReceivedMessage, error)
}

func (r *rig) receive(from receiver, n int) (got []*sb.ReceivedMessage) {
	r.t.Helper()
	for len(got) < n {
		got = append(got, must(from.ReceiveMessages(r.ctx, n-len(got), nil))(r)...)
	}
	return got
}

func (r *rig) next(from receiver) *sb.ReceivedMessage {
	r.t.Helper()
	return r.receive(from, 1)[0]
}

func (r *rig) peek(path string) []*sb.ReceivedMessage {
	r.t.Helper()
	receiver := r.receiver(path)
	defer receiver.Close(r.ctx)
	return must(receiver.PeekMessages(r.ctx, 250, nil))(r)
}

func ids(messages []*sb.ReceivedMessage) (ids []string) {
	for _, m := range messages {
		ids = append(ids, m.MessageID)
	}
	return ids
}

// counts leaves out the size, which depends on the encoding.
func (r *rig) counts(path string) sbt.Counts {
	r.t.Helper()
	c := must(r.Counts(path))(r)
	c.Bytes = 0
	return c
}

func (r *rig) wantCounts(path string, want sbt.Counts) {
	r.t.Helper()
	equal(r, "counts of "+path, r.counts(path), want)
}

func (r *rig) awaitCounts(path string, want sbt.Counts) {
	r.t.Helper()
	r.await(func() bool { return r.counts(path) == want })
	r.wantCounts(path, want)
}

// await returns when done does, or when patience has run out.
func (r *rig) await(done func() bool) {
	for !done() && r.ctx.Err() == nil {
		time.Sleep(5 * time.Millisecond)
	}
}

// until returns a rig whose calls give up a moment after done says so.
func (r *rig) until(done func() bool) *rig {
	limited := *r
	ctx, cancel := context.WithCancel(r.ctx)
	limited.ctx = ctx
	go func() {
		defer cancel()
		r.await(done)
		select {
		case <-r.ctx.Done():
		case <-time.After(moment):
		}
	}()
	return &limited
}
