// Package testenv gives tests real servers and ways to make them fail: the
// shared servers of scripts/servers, private ones to kill, a TCP proxy to cut,
// and child processes to crash.
package testenv

import (
	"crypto/tls"
	"crypto/x509"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A Server names one listener of a test server. Its URL is in the environment
// variable SETTLE_TEST_ followed by this name.
type Server string

// The listeners that scripts/servers starts. The TLS ones require [ClientTLS].
// KafkaSASL takes PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 and unsigned OAUTHBEARER.
const (
	RabbitMQ    Server = "RABBITMQ"
	RabbitMQTLS Server = "RABBITMQ_TLS"
	Kafka       Server = "KAFKA"
	KafkaTLS    Server = "KAFKA_TLS"
	KafkaSASL   Server = "KAFKA_SASL"
	Postgres    Server = "POSTGRES"
	MySQL       Server = "MYSQL"
	Redis       Server = "REDIS"
)

// The admin is a super user on [KafkaSASL]. The limited user has no rights there
// until granted some, and on [RabbitMQ] may read and write but not declare.
const (
	AdminUser       = "admin"
	AdminPassword   = "admin-secret"
	LimitedUser     = "limited"
	LimitedPassword = "limited-secret"
)

// Variable returns the name of the environment variable that holds the URL.
func (s Server) Variable() string { return "SETTLE_TEST_" + string(s) }

// scriptName returns what scripts/servers calls the process behind the listener.
func (s Server) scriptName() string {
	name, _, _ := strings.Cut(string(s), "_")
	return strings.ToLower(name)
}

// URL returns the shared server's URL. Without one it skips the test, or fails
// it when CI or SETTLE_TEST_REQUIRE is set.
func URL(t testing.TB, s Server) string {
	t.Helper()
	return require(t, s.Variable())
}

// Host returns the host and port of [URL].
func Host(t testing.TB, s Server) string {
	t.Helper()
	return parseURL(t, URL(t, s)).Host
}

// Certs returns the directory of ca.pem, client.pem and client.key. It skips or
// fails as [URL] does.
func Certs(t testing.TB) string {
	t.Helper()
	return require(t, "SETTLE_TEST_CERTS")
}

// ClientTLS returns a configuration that the shared TLS listeners accept.
func ClientTLS(t testing.TB) *tls.Config {
	t.Helper()
	dir := Certs(t)
	cert, err := tls.LoadX509KeyPair(filepath.Join(dir, "client.pem"), filepath.Join(dir, "client.key"))
	if err != nil {
		t.Fatal(err)
	}
	ca, err := os.ReadFile(filepath.Join(dir, "ca.pem"))
	if err != nil {
		t.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	return &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{cert}}
}

func require(t testing.TB, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	if value != "" {
		return value
	}
	const advice = `%s is not set; start the servers with: eval "$(scripts/servers up)"`
	if os.Getenv("CI") != "" || os.Getenv("SETTLE_TEST_REQUIRE") != "" {
		t.Fatalf(advice, variable)
	}
	t.Skipf(advice, variable)
	return ""
}

func parseURL(t testing.TB, raw string) *url.URL {
	t.Helper()
	u, err := url.Parse(raw)
	if err != nil {
		t.Fatal(err)
	}
	return u
}
