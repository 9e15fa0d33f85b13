package rabbitmq

import (
	"cmp"
	"errors"
	"net"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const defaultDialTimeout = 10 * time.Second

// An endpoint is one host of a broker.
type endpoint struct {
	url     string // holds the password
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
		single := scheme + "://" + authority[:hosts] + host + tail
		uri, err := amqp.ParseURI(single)
		if err != nil || uri.Port < 1 || uri.Port > 65535 || uri.ConnectionTimeout < 0 {
			return nil, errors.New("the URL is malformed; " + urlForm)
		}
		endpoints = append(endpoints, endpoint{
			url:     single,
			address: net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port)),
			secure:  scheme == "amqps",
			timeout: cmp.Or(time.Duration(uri.ConnectionTimeout)*time.Millisecond, defaultDialTimeout),
		})
	}
	return endpoints, nil
}
