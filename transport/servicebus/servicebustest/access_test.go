package servicebustest_test

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	sb "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"
	"github.com/coder/websocket"

	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
)

// can tries each kind of operation on "q" and names those that were allowed.
func (r *rig) can(a *admin.Client) string {
	var allowed []string
	try := func(name string, err error) {
		if err == nil {
			allowed = append(allowed, name)
		} else if name == "manage" {
			r.status(err, http.StatusUnauthorized)
		} else {
			r.refused(err, "unauthorized")
		}
	}
	r.connect(r.ConnectionString()).send("q", message("a"))
	try("send", r.trySend("q", message("b")))
	try("schedule", errOf(r.sender("q").ScheduleMessages(r.ctx, []*sb.Message{message("c")}, time.Now(), nil)))
	try("receive", errOf(r.receiver("q").ReceiveMessages(r.ctx, 1, nil)))
	try("peek", errOf(r.receiver(deadLetters).PeekMessages(r.ctx, 1, nil)))
	try("manage", errOf(a.GetQueue(r.ctx, "q", nil)))
	return strings.Join(allowed, " ")
}

func (r *rig) canWith(connectionString string) string {
	return r.connect(connectionString).can(must(admin.NewClientFromConnectionString(connectionString, r.adminOptions()))(r))
}

func TestKeysAndBearerTokensAllowOnlyTheirRights(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	for rights, want := range map[sbt.Rights]string{
		0:                     "",
		sbt.Listen:            "receive peek",
		sbt.Send:              "send schedule",
		sbt.Listen | sbt.Send: "send schedule receive peek",
		sbt.Manage:            "send schedule receive peek manage",
	} {
		equal(r, "a key for "+rights.String(), r.canWith(r.ConnectionStringFor(rights)), want)

		options := noRetries()
		options.TLSConfig = r.TLSConfig()
		bearer := r.with(sb.NewClient(r.Addr(), r.Credential(rights), options))
		equal(r, "a token for "+rights.String(), bearer.can(must(admin.NewClient(r.Addr(), r.Credential(rights), r.adminOptions()))(r)), want)
	}
	equal(r, "a scoped key", r.canWith(r.ConnectionStringForEntities(map[string]sbt.Rights{"Q": sbt.Listen, "other": sbt.Manage})), "receive peek")
	listener := must(admin.NewClientFromConnectionString(r.ConnectionStringFor(sbt.Listen), r.adminOptions()))(r)
	equal(r, "a missing queue, without Manage", must(listener.GetQueue(r.ctx, "missing", nil))(r), nil)
	equal(r, "a wrong key", r.canWith(strings.Replace(r.ConnectionString(), "AccessKey=", "AccessKey=x", 1)), "")
}

// signed returns a connection string that holds a signature for path instead of a key.
func (r *rig) signed(path string, expiry time.Time) string {
	key := regexp.MustCompile(`KeyName=(.*);SharedAccessKey=(.*);`).FindStringSubmatch(r.ConnectionString())
	resource := url.QueryEscape("sb://" + r.Addr() + "/" + path)
	mac := hmac.New(sha256.New, []byte(key[2]))
	fmt.Fprintf(mac, "%s\n%d", resource, expiry.Unix())
	return fmt.Sprintf("Endpoint=sb://%s;UseDevelopmentEmulator=true;SharedAccessSignature=SharedAccessSignature sr=%s&sig=%s&se=%d&skn=%s",
		r.Addr(), resource, url.QueryEscape(base64.StdEncoding.EncodeToString(mac.Sum(nil))), expiry.Unix(), key[1])
}

func TestASignatureCoversItsResourceUntilItExpires(t *testing.T) {
	r := start(t, sbt.Config{Queues: []sbt.Queue{{Name: "q"}, {Name: "idle"}}})
	hour := time.Now().Add(time.Hour)
	equal(r, "for the queue", r.canWith(r.signed("q", hour)), "send schedule receive peek manage")
	equal(r, "for another", r.canWith(r.signed("idle", hour)), "")
	equal(r, "expired", r.canWith(r.signed("q", time.Now().Add(-time.Second))), "")

	// The first call ends when the waiting link is detached; the second is refused.
	receiver := r.connect(r.signed("idle", time.Now().Add(2*time.Second))).receiver("idle")
	_, err := receiver.ReceiveMessages(r.ctx, 1, nil)
	if err == nil {
		_, err = receiver.ReceiveMessages(r.ctx, 1, nil)
	}
	r.refused(err, "unauthorized")
}

func TestAMQPRunsOverWebSockets(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	for _, scheme := range []string{"ws:", "wss:"} {
		options := noRetries()
		options.NewWebSocketConn = func(ctx context.Context, args sb.NewWebSocketConnArgs) (net.Conn, error) {
			//nolint:bodyclose // the library closes it
			ws, _, err := websocket.Dial(ctx, strings.Replace(args.Host, "wss:", scheme, 1), &websocket.DialOptions{Subprotocols: []string{"amqp"}, HTTPClient: r.HTTPClient()})
			if err != nil {
				return nil, err
			}
			return websocket.NetConn(context.Background(), ws, websocket.MessageBinary), nil
		}
		over := r.with(sb.NewClientFromConnectionString(r.ConnectionString(), options))
		over.send("q", &sb.Message{MessageID: &scheme, Body: make([]byte, 200<<10)})
		equal(r, "received", over.next(over.receiver("q")).MessageID, scheme)
	}
}
