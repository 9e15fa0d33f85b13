// Package servicebus runs Settle on Azure Service Bus: queues, subscriptions and
// sessions, through the azservicebus SDK.
//
// Consuming needs only the Listen right. A receiver finds out by trying whether its
// entity has sessions, and whether it may send retry copies and marks. The page
// docs/servicebus.md describes the entities, rights and limits.
package servicebus

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/transport"
)

var errClosed = errors.New("the transport is closed")

// A Transport is a client of one namespace.
type Transport struct {
	config     Config
	endpoint   endpoint
	credential azcore.TokenCredential // nil with a connection string
	web        *http.Transport
	clock      brokerClock
	closed     atomic.Bool
	// strays maps an entity to the time until which a broken link has keyed messages locked.
	strays   sync.Map
	survived survivals

	senders pool[*azservicebus.Sender]
	// readers peek, and hold no messages.
	readers pool[*azservicebus.Receiver]
}

var (
	_ transport.Transport     = (*Transport)(nil)
	_ transport.Administrator = (*Transport)(nil)
	_ transport.Peeker        = (*Transport)(nil)
)

// New checks the configuration, and the SDK's version. It does not connect.
func New(config Config) (*Transport, error) {
	config.Sources = maps.Clone(config.Sources)
	t := &Transport{config: config}
	if err := t.setUp(); err != nil {
		return nil, fmt.Errorf("servicebus: %w", err)
	}
	return t, nil
}

func (t *Transport) setUp() (err error) {
	t.endpoint, err = parseEndpoint(t.config.URL)
	if err = errors.Join(err, t.config.validate()); err != nil {
		return err
	}
	if build, _ := debug.ReadBuildInfo(); !t.config.AllowUntestedSDK {
		if err = checkBuild(build); err != nil {
			return err
		}
	}
	t.senders.transport, t.senders.needs, t.senders.attach = t, rightSend, attachSender
	t.readers.transport, t.readers.needs = t, rightListen
	t.readers.attach = func(ctx context.Context, client *azservicebus.Client, e entity) (*azservicebus.Receiver, error) {
		return e.attach(ctx, client, azservicebus.ReceiveModePeekLock)
	}
	// Some of Azure's HTTPS endpoints renegotiate, so the SDK's own HTTP client allows it too.
	webTLS := cmp.Or(t.config.TLS.Clone(), &tls.Config{})
	webTLS.Renegotiation = tls.RenegotiateFreelyAsClient
	t.web = &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: webTLS, TLSHandshakeTimeout: dialTimeout, IdleConnTimeout: time.Minute}

	switch t.credential = t.config.Credential; {
	case t.endpoint.connectionString != "" && t.credential != nil:
		err = errors.New("both Credential and a connection string are set; use an sb:// URL with Credential")
	case t.endpoint.connectionString == "" && t.credential == nil:
		t.credential, err = azidentity.NewDefaultAzureCredential(nil)
	}
	return err
}

// System returns "servicebus".
func (*Transport) System() string { return "servicebus" }

// Close ends the connections that publish and peek. Receivers have their own, so close those first.
func (t *Transport) Close() error {
	t.closed.Store(true)
	t.senders.reset()
	t.readers.reset()
	t.web.CloseIdleConnections()
	return nil
}
