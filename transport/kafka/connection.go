package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// An address is what a URL says.
type address struct {
	hosts []string
	tls   bool
	sasl  SASL
}

// parseURL quotes nothing in its errors, since any part of a bad URL may be a password.
// It splits the hosts itself because net/url takes only one.
func parseURL(raw string) (address, error) {
	var a address
	scheme, rest, _ := strings.Cut(strings.TrimSpace(raw), "://")
	if a.tls = strings.EqualFold(scheme, "kafkas"); !a.tls && !strings.EqualFold(scheme, "kafka") {
		return a, errors.New("Config.URL must start with kafka:// or kafkas://, as in kafka://localhost:9092")
	}
	if at := strings.LastIndexByte(rest, '@'); at >= 0 {
		user, password, _ := strings.Cut(rest[:at], ":")
		var badUser, badPassword error
		a.sasl.Username, badUser = url.PathUnescape(user)
		a.sasl.Password, badPassword = url.PathUnescape(password)
		if badUser != nil || badPassword != nil {
			return a, errors.New("Config.URL has a stray % in its credentials; write it as %25")
		}
		rest = rest[at+1:]
	}
	hosts, query, _ := strings.Cut(rest, "?")
	if query != "" {
		mechanism, ok := strings.CutPrefix(query, "sasl=")
		if !ok || a.sasl.Mechanism.UnmarshalText([]byte(mechanism)) != nil {
			return a, fmt.Errorf("Config.URL takes only the parameter sasl, set to one of %s", strings.Join(mechanismNames(), ", "))
		}
	}
	for host := range strings.SplitSeq(strings.TrimSuffix(hosts, "/"), ",") {
		host = strings.TrimSpace(host)
		if !validHost(host) {
			return a, fmt.Errorf("broker %d of Config.URL is not a host and port; write kafka://host:9092,other:9092", len(a.hosts)+1)
		}
		a.hosts = append(a.hosts, host)
	}
	return a, nil
}

func validHost(host string) bool {
	u, err := url.Parse("//" + host)
	if err != nil || u.Host != host || u.Hostname() == "" || strings.HasSuffix(host, ":") {
		return false
	}
	port, err := strconv.ParseUint(cmp.Or(u.Port(), "9092"), 10, 16)
	return err == nil && port > 0 && (host[0] == '[' || !strings.Contains(u.Hostname(), ":"))
}

// clientOptions gives the defaults that all of the transport's clients share.
func clientOptions(c Config, a address) ([]kgo.Opt, error) {
	options := []kgo.Opt{
		kgo.SeedBrokers(a.hosts...),
		kgo.ClientID(c.ClientID),
		kgo.DisableClientMetrics(),
		kgo.MetadataMinAge(250 * time.Millisecond),
		kgo.MaxDecompressBatchBytes(maxBatchBytes),
	}
	secure := a.tls || c.TLS != nil
	if secure {
		options = append(options, kgo.DialTLSConfig(cmp.Or(c.TLS, &tls.Config{MinVersion: tls.VersionTLS12})))
	}
	s := c.SASL
	s.Mechanism = cmp.Or(s.Mechanism, a.sasl.Mechanism)
	s.Username = cmp.Or(s.Username, a.sasl.Username)
	s.Password = cmp.Or(s.Password, a.sasl.Password)
	mechanisms, err := s.mechanisms(secure)
	if len(mechanisms) > 0 {
		options = append(options, kgo.SASL(mechanisms...))
	}
	return options, err
}

func (s SASL) mechanisms(secure bool) ([]sasl.Mechanism, error) {
	hasToken := s.Token != "" || s.TokenSource != nil
	switch auto := s.Mechanism == MechanismAuto; {
	case hasToken && (auto || s.Mechanism == MechanismOAuthBearer):
		return []sasl.Mechanism{oauth.Oauth(s.bearer)}, nil
	case s.Mechanism == MechanismOAuthBearer:
		return nil, errors.New("SASL mechanism oauthbearer needs Config.SASL.Token or TokenSource")
	case auto && s.Username == "" && s.Password == "":
		return nil, nil
	case s.Username == "" || s.Password == "":
		return nil, errors.New("SASL needs both a user name and a password; set them in Config.SASL or in the URL")
	}
	hashed, unhashed := scram.Auth{User: s.Username, Pass: s.Password}, plain.Auth{User: s.Username, Pass: s.Password}
	all := []sasl.Mechanism{hashed.AsSha512Mechanism(), hashed.AsSha256Mechanism(), unhashed.AsMechanism()}
	switch {
	case s.Mechanism == MechanismSCRAMSHA512:
		return all[:1], nil
	case s.Mechanism == MechanismSCRAMSHA256:
		return all[1:2], nil
	case s.Mechanism == MechanismPlain:
		return all[2:], nil
	case secure:
		return all, nil
	}
	return all[:2], nil
}

func (s SASL) bearer(ctx context.Context) (oauth.Auth, error) {
	if s.TokenSource == nil {
		return oauth.Auth{Token: s.Token}, nil
	}
	token, err := s.TokenSource(ctx)
	return oauth.Auth{Token: token}, err
}
