package testenv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
)

// An Instance is a server that nobody else uses, so its owner may stop, kill or
// reconfigure it. Its ports and data last until Close.
type Instance struct {
	server Server
	script string
	env    []string
	vars   map[string]string
	close  func() error
}

// Private starts an instance for the length of the test. It skips or fails as
// [URL] does. A broker takes several seconds to start.
func Private(t testing.TB, s Server) *Instance {
	t.Helper()
	URL(t, s)
	in, err := StartInstance(t.Context(), s)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := in.Close(); err != nil {
			t.Error(err)
		}
	})
	return in
}

// StartInstance installs the server if need be, starts it on free ports and waits
// until it is ready. The server ends with Close, or when this process dies.
func StartInstance(ctx context.Context, s Server) (*Instance, error) {
	script, err := findScript()
	if err != nil {
		return nil, err
	}
	port, reservation, err := reservePorts(ctx)
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "settle-private-")
	if err != nil {
		return nil, errors.Join(err, reservation.Close())
	}
	in := &Instance{server: s, script: script}
	in.env = append(os.Environ(), "SETTLE_SERVERS_DIR="+dir, "SETTLE_SERVERS_PORT="+strconv.Itoa(port))
	down, err := in.startReaper()
	if err != nil {
		return nil, errors.Join(err, reservation.Close(), os.Remove(dir))
	}
	in.close = sync.OnceValue(func() error { return errors.Join(down(), reservation.Close()) })

	// PostgreSQL runs as another user when the tests run as root.
	if err := os.Chmod(dir, 0o755); err != nil {
		return nil, errors.Join(err, in.Close())
	}
	exports, err := in.run(ctx, "up")
	if err != nil {
		return nil, errors.Join(err, in.Close())
	}
	in.vars = parseExports(exports)
	return in, nil
}

// startReaper starts a shell that takes the server down once its input closes,
// which also happens when a test times out and no clean-up runs.
func (in *Instance) startReaper() (down func() error, err error) {
	reaper := exec.Command("sh", "-c", `read -r _; exec "$0" down "$1"`, in.script, in.server.scriptName())
	reaper.Env = in.env
	detach(reaper)
	lifeline, err := reaper.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := reaper.Start(); err != nil {
		return nil, err
	}
	return func() error {
		if err := errors.Join(lifeline.Close(), reaper.Wait()); err != nil {
			return fmt.Errorf("testenv: stopping %s: %w", in.server.scriptName(), err)
		}
		return nil
	}, nil
}

// URL returns the URL of the listener that the instance was started for.
func (in *Instance) URL() string { return in.Getenv(in.server.Variable()) }

// Getenv returns the instance's own value of a SETTLE_TEST_ variable.
func (in *Instance) Getenv(variable string) string { return in.vars[variable] }

// Stop shuts the server down cleanly.
func (in *Instance) Stop(ctx context.Context) error { return in.do(ctx, "stop") }

// Kill ends the server with SIGKILL.
func (in *Instance) Kill(ctx context.Context) error { return in.do(ctx, "kill") }

// Start brings the server back after Stop or Kill and waits until it is ready.
func (in *Instance) Start(ctx context.Context) error { return in.do(ctx, "up") }

// Restart is Stop, then Start.
func (in *Instance) Restart(ctx context.Context) error { return in.do(ctx, "restart") }

// Ctl runs the server's own client, as [Ctl] does, and returns its standard output.
func (in *Instance) Ctl(ctx context.Context, args ...string) (string, error) {
	return in.run(ctx, "ctl", args...)
}

// Close ends the server and deletes its data.
func (in *Instance) Close() error { return in.close() }

func (in *Instance) do(ctx context.Context, action string) error {
	_, err := in.run(ctx, action)
	return err
}

func (in *Instance) run(ctx context.Context, action string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, in.script, append([]string{action, in.server.scriptName()}, args...)...)
	cmd.Env = in.env
	return output(cmd)
}

// parseExports reads the lines that scripts/servers prints, whose values are
// quoted with backslashes.
func parseExports(exports string) map[string]string {
	unquote := strings.NewReplacer(`\\`, `\`, `\`, ``)
	vars := make(map[string]string)
	for line := range strings.Lines(exports) {
		name, value, _ := strings.Cut(strings.TrimPrefix(line, "export "), "=")
		vars[name] = unquote.Replace(strings.TrimSuffix(value, "\n"))
	}
	return vars
}

// reservePorts finds a block of free ports below the ephemeral range. It keeps
// listening on the last, which no server uses, so that other processes pass the
// block over even while its server is stopped.
func reservePorts(ctx context.Context) (first int, reservation io.Closer, err error) {
	const lowest, blocks, size = 12000, 500, 16
	for range 50 {
		first = lowest + size*rand.N(blocks)
		if reservation, err = reserveBlock(ctx, first, first+size-1); err == nil {
			return first, reservation, nil
		}
	}
	return 0, nil, fmt.Errorf("testenv: no free ports: %w", err)
}

func reserveBlock(ctx context.Context, first, last int) (io.Closer, error) {
	listen := func(port int) (net.Listener, error) {
		return new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:"+strconv.Itoa(port))
	}
	reservation, err := listen(last)
	if err != nil {
		return nil, err
	}
	for port := first; port < last; port++ {
		probe, err := listen(port)
		if err != nil {
			return nil, errors.Join(err, reservation.Close())
		}
		_ = probe.Close()
	}
	return reservation, nil
}
