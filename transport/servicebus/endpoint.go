package servicebus

import (
	"cmp"
	"errors"
	"net"
	"net/url"
	"strconv"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
)

// An endpoint is where a namespace is. Errors about it never quote the URL, which may hold a key.
type endpoint struct {
	connectionString string // empty if a credential signs in
	host, port       string // the port is empty unless the URL gives one
	emulator         bool   // no TLS
}

func parseEndpoint(raw string) (endpoint, error) {
	raw = strings.Trim(raw, "\ufeff \t\r\n\"'")
	var e endpoint
	address := raw
	if !strings.HasPrefix(strings.ToLower(raw), "sb://") {
		var parts []string
		address = ""
		for part := range strings.SplitSeq(raw, ";") {
			key, value, _ := strings.Cut(part, "=")
			key, value = strings.TrimSpace(key), strings.TrimSpace(value)
			switch strings.ToLower(key) {
			case "":
				continue
			case "endpoint":
				address = value
			case "usedevelopmentemulator":
				e.emulator, _ = strconv.ParseBool(value)
			}
			parts = append(parts, key+"="+value)
		}
		e.connectionString = strings.Join(parts, ";")
	}

	u, err := url.Parse(address)
	switch {
	case err != nil || u.Scheme != "sb" || u.Hostname() == "" || strings.ContainsAny(u.Host, ";="):
		return e, errors.New("URL must be sb://NAME.servicebus.windows.net, or a connection string such as Endpoint=sb://...;SharedAccessKeyName=...;SharedAccessKey=<key>")
	case u.User != nil || strings.Trim(u.Path, "/") != "" || u.RawQuery != "" || u.Fragment != "":
		return e, errors.New("URL has more than a namespace after sb://; name the entity in the source, and give a key in a connection string that starts with Endpoint=")
	}
	e.host, e.port = u.Hostname(), u.Port()
	if e.connectionString == "" {
		if e.port == "" && !strings.ContainsAny(e.host, ".:") && e.host != "localhost" {
			e.host += ".servicebus.windows.net"
		}
	} else if _, err := azservicebus.NewClientFromConnectionString(e.connectionString, nil); err != nil {
		return e, errors.New("the connection string needs SharedAccessKeyName and SharedAccessKey, or SharedAccessSignature; UseDevelopmentEmulator is true or false")
	}
	return e, nil
}

// namespace is the host as the SDK names it in tokens.
func (e endpoint) namespace() string {
	if e.port == "" {
		return e.host
	}
	return net.JoinHostPort(e.host, e.port)
}

const emulatorPort = "5672"

func (e endpoint) amqpAddress() string {
	if e.emulator {
		return net.JoinHostPort(e.host, cmp.Or(e.port, emulatorPort))
	}
	return net.JoinHostPort(e.host, cmp.Or(e.port, "5671"))
}

// web returns where HTTP requests go. Port 0 means the default.
func (e endpoint) web(port int) url.URL {
	u := url.URL{Scheme: "https", Host: e.namespace()}
	if e.emulator {
		u.Scheme = "http"
	}
	switch {
	case port != 0:
		u.Host = net.JoinHostPort(e.host, strconv.Itoa(port))
	case e.emulator && cmp.Or(e.port, emulatorPort) == emulatorPort:
		u.Host = net.JoinHostPort(e.host, "5300")
	case e.port == "5671":
		u.Host = net.JoinHostPort(e.host, "443")
	}
	return u
}
