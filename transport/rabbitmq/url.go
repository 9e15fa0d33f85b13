package rabbitmq

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const defaultDialTimeout = 10 * time.Second

// An endpoint is one host of a broker.
type endpoint struct {
	url     string   // holds the password, and always starts with amqp://
	uri     amqp.URI // as it was given
	address string
	secure  bool
	timeout time.Duration
}

const urlForm = "write amqp://user:password@host:port/vhost, and percent-encode any of :/?#@% or space in the user, password and vhost"

// parseURL gives an endpoint for each host. Its errors quote nothing, since any
// part of a malformed URL may be the password.
func parseURL(raw string) ([]endpoint, error) {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(raw), "://")
	if scheme = strings.ToLower(scheme); scheme != "amqp" && scheme != "amqps" {
		return nil, errors.New("the URL does not start with amqp:// or amqps://")
	}
	authority, tail := rest, ""
	if i := strings.IndexAny(rest, "/?#"); i >= 0 {
		authority, tail = rest[:i], rest[i:]
	}
	if strings.ContainsAny(tail, "@#") {
		return nil, errors.New("the URL has an @ or # after its host; " + urlForm)
	}
	hosts := strings.LastIndex(authority, "@") + 1

	var endpoints []endpoint
	for host := range strings.SplitSeq(authority[hosts:], ",") {
		if host == "" || host[0] == ':' {
			return nil, errors.New("the URL lacks a host; " + urlForm)
		}
		single := "://" + authority[:hosts] + host + tail
		uri, err := amqp.ParseURI(scheme + single)
		if err != nil || uri.Port < 1 || uri.Port > 65535 || uri.ConnectionTimeout < 0 {
			return nil, errors.New("the URL is malformed; " + urlForm)
		}
		endpoints = append(endpoints, endpoint{
			url:     "amqp" + single,
			uri:     uri,
			address: net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port)),
			secure:  scheme == "amqps",
			timeout: cmp.Or(time.Duration(uri.ConnectionTimeout)*time.Millisecond, defaultDialTimeout),
		})
	}
	return endpoints, nil
}

// tlsConfig completes the user's settings, or without those, reads the files that the URL names.
func (e endpoint) tlsConfig(given *tls.Config) (*tls.Config, error) {
	if given != nil {
		config := given.Clone()
		config.ServerName = cmp.Or(config.ServerName, e.uri.Host)
		return config, nil
	}
	config := &tls.Config{ServerName: cmp.Or(e.uri.ServerName, e.uri.Host), MinVersion: tls.VersionTLS12}
	if e.uri.CACertFile != "" {
		authorities, err := os.ReadFile(e.uri.CACertFile)
		if err != nil {
			return nil, fmt.Errorf("the URL's cacertfile: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(authorities) {
			return nil, fmt.Errorf("the URL's cacertfile %q holds no certificate in PEM form", e.uri.CACertFile)
		}
	}
	if e.uri.CertFile != "" && e.uri.KeyFile != "" {
		certificate, err := tls.LoadX509KeyPair(e.uri.CertFile, e.uri.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("the URL's certfile and keyfile: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}
