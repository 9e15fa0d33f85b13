package servicebus

import (
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
)

// through returns a transport for which server is the namespace.
func through(t *testing.T, server *httptest.Server, config Config) *Transport {
	t.Helper()
	config.URL = "Endpoint=sb://" + server.Listener.Addr().String() + ";SharedAccessKeyName=n;SharedAccessKey=k"
	client, err := New(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func trusting(server *httptest.Server) *tls.Config {
	return server.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
}

func TestAWebSocketFollowsNoRedirect(t *testing.T) {
	var reached atomic.Bool
	plain := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Store(true) }))
	defer plain.Close()
	server := httptest.NewTLSServer(http.RedirectHandler(plain.URL, http.StatusFound))
	defer server.Close()
	_, err := through(t, server, Config{WebSockets: true, TLS: trusting(server)}).dial(t.Context())
	if err == nil || reached.Load() {
		t.Errorf("dialling gave %v; the redirect was followed: %v", err, reached.Load())
	}
}

func TestTheServersCertificateAndNameAreVerified(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	misnamed := trusting(server)
	misnamed.ServerName = "another.invalid"
	for _, config := range []Config{{}, {WebSockets: true}, {TLS: misnamed}, {TLS: misnamed, WebSockets: true}} {
		_, err := through(t, server, config).dial(t.Context())
		if _, refused := errors.AsType[*tls.CertificateVerificationError](err); !refused {
			t.Errorf("with WebSockets %v and own roots %v, dialling gave %v", config.WebSockets, config.TLS != nil, err)
		}
	}
}

// Go's server cannot renegotiate, so only the setting is seen here.
func TestHTTPSMayRenegotiateAsInTheSDK(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	for _, given := range []*tls.Config{nil, trusting(server)} {
		used := through(t, server, Config{TLS: given}).web.TLSClientConfig
		if used == nil || used == given || used.Renegotiation != tls.RenegotiateFreelyAsClient {
			t.Errorf("with own roots %v, HTTPS does not renegotiate on a copy of the settings", given != nil)
		}
	}
}
