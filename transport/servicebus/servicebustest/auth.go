package servicebustest

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"iter"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
)

// Rights are what a key or a token allows. Combine them with |.
type Rights uint8

const (
	// Listen allows receiving, settling, peeking and using sessions.
	Listen Rights = 1 << iota
	// Send allows sending, scheduling and cancelling.
	Send
	// Manage allows the admin API, and all that Listen and Send do.
	Manage

	allRights = Listen | Send | Manage
)

// String names the rights, as in "Listen-Send". It is also the name of their key.
func (r Rights) String() string {
	var names []string
	for i, name := range []string{"Listen", "Send", "Manage"} {
		if r&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if names == nil {
		return "None"
	}
	return strings.Join(names, "-")
}

// ConnectionString returns a connection string with every right. It turns TLS off for
// AMQP, as that of Microsoft's emulator does, and works in any process on this machine.
func (s *Server) ConnectionString() string { return s.ConnectionStringFor(Manage) }

// ConnectionStringFor is like [Server.ConnectionString], with only the given rights.
func (s *Server) ConnectionStringFor(r Rights) string { return s.connectionString(r.String()) }

// ConnectionStringForEntities is like [Server.ConnectionString], with a new key that has
// rights by path, as role assignments do. Each covers what is under its path, and the
// empty path covers the namespace.
func (s *Server) ConnectionStringForEntities(rights map[string]Rights) string {
	scoped := map[string]Rights{}
	for path, r := range rights {
		scoped[broker.PathOf(path)] |= r
	}
	s.lock()
	defer s.unlock()
	name := "Scoped-" + strconv.Itoa(len(s.keys))
	s.keys[name] = scoped
	return s.connectionString(name)
}

func (s *Server) connectionString(keyName string) string {
	return fmt.Sprintf("Endpoint=sb://%s;SharedAccessKeyName=%s;SharedAccessKey=%s;UseDevelopmentEmulator=true", s.Addr(), keyName, s.key(keyName))
}

// namespaceKeys has a key for each combination of rights.
func namespaceKeys() map[string]map[string]Rights {
	keys := map[string]map[string]Rights{}
	for r := range allRights + 1 {
		keys[r.String()] = map[string]Rights{"": r}
	}
	return keys
}

// scopes yields path and each path above it, ending with the namespace's empty one.
func scopes(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for yield(path) && path != "" {
			path = path[:max(strings.LastIndexByte(path, '/'), 0)]
		}
	}
}

// Credential returns a credential whose bearer token the server accepts for the given
// rights. It makes no request. A client that uses one needs [Server.TLSConfig] too.
func (s *Server) Credential(r Rights) azcore.TokenCredential { return credential(s.bearerToken(r)) }

type credential string

func (c credential) GetToken(context.Context, policy.TokenRequestOptions) (azcore.AccessToken, error) {
	return azcore.AccessToken{Token: string(c), ExpiresOn: time.Now().Add(time.Hour)}, nil
}

func (s *Server) key(name string) string      { return sign(s.secret, "key "+name) }
func (s *Server) bearerToken(r Rights) string { return sign(s.secret, "bearer "+r.String()) }

func sign(key, text string) string {
	mac := hmac.New(sha256.New, []byte(key))
	mac.Write([]byte(text))
	return base64.StdEncoding.EncodeToString(mac.Sum(nil))
}

// A grant is what a valid token allows.
type grant struct {
	rights  Rights
	expires time.Time // zero for a bearer token
	expiry  *broker.Timer
}

func (g *grant) allows(anyOf Rights) bool { return g != nil && g.rights&(anyOf|Manage) != 0 }

// verify checks a shared access signature or a bearer token for use on path.
func (s *Server) verify(token, path string) (*grant, error) {
	if fields, ok := strings.CutPrefix(token, "SharedAccessSignature "); ok {
		return s.verifySAS(fields, path)
	}
	for r := range allRights + 1 {
		if strings.TrimPrefix(token, "Bearer ") == s.bearerToken(r) {
			return &grant{rights: r}, nil
		}
	}
	return nil, broker.Errorf(broker.Unauthorized, "InvalidToken: the token was not issued by this server")
}

func (s *Server) verifySAS(fields, path string) (*grant, error) {
	sas := map[string]string{}
	for field := range strings.SplitSeq(fields, "&") {
		name, value, _ := strings.Cut(field, "=")
		sas[name] = value
	}
	// What does not parse is left empty, and fails the checks below.
	signature, _ := url.PathUnescape(sas["sig"])
	resource, _ := url.QueryUnescape(sas["sr"])
	seconds, _ := strconv.ParseInt(sas["se"], 10, 64)
	if !strings.Contains(resource, "://") {
		resource = "sb://" + resource
	}
	scope, _ := url.PathUnescape(broker.PathOf(resource))
	expires := time.Unix(seconds, 0)
	switch {
	case signature != sign(s.key(sas["skn"]), sas["sr"]+"\n"+sas["se"]):
		return nil, broker.Errorf(broker.Unauthorized, "InvalidSignature: the token has an invalid signature")
	case !expires.After(s.ns.Now()):
		return nil, broker.Errorf(broker.Unauthorized, "ExpiredToken: the token has expired")
	case scope != "" && !strings.HasPrefix(path+"/", scope+"/"):
		return nil, broker.Errorf(broker.Unauthorized, "InvalidAudience: the token is for %q, not %q", scope, path)
	}
	g := &grant{expires: expires}
	for scope := range scopes(path) {
		g.rights |= s.keys[sas["skn"]][scope]
	}
	return g, nil
}

// putToken serves a request to $cbs.
func (r *request) putToken() error {
	if name := r.properties.Get("operation").Text(); name != "put-token" {
		return broker.Errorf(broker.NotImplemented, "the operation %q is not modelled", name)
	}
	path := broker.PathOf(r.properties.Get("name").Text())
	entity := strings.TrimSuffix(path, managementSuffix)
	return r.server.perform(OpAuthorize, entity, func() error {
		g, err := r.server.verify(r.body.Text(), path)
		if err == nil && entity != "" {
			_, err = r.server.ns.Queue(entity)
		}
		if err == nil {
			r.channel.conn.grant(entity, g)
		}
		return err
	})
}

// grant lets the connection use path, and what is under it, until g expires or is replaced.
func (c *conn) grant(path string, g *grant) {
	ns := &c.server.ns
	if old := c.grants[path]; old != nil {
		ns.Stop(old.expiry)
	}
	c.grants[path] = g
	if g.expires.IsZero() {
		return
	}
	g.expiry = ns.At(ns.Now().Add(g.expires.Sub(ns.Now())), func() {
		delete(c.grants, path)
		c.detachIf(func(l *link) error { return c.authorize(l.queue.Key, l.needs()) })
	})
}

func (c *conn) authorize(path string, anyOf Rights) error {
	for scope := range scopes(path) {
		if c.grants[scope].allows(anyOf) {
			return nil
		}
	}
	return missingClaim(anyOf, path)
}

func missingClaim(r Rights, path string) error {
	return broker.Errorf(broker.Unauthorized, "Unauthorized access. '%v' claim(s) are required to perform this operation. Resource: %q", r, path)
}
