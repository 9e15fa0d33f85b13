package testenv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

const roleVariable = "SETTLE_TEST_ROLE"

// Roles maps a name to the main function of a child process. Its context ends
// on SIGTERM. An error is printed and makes the exit status 1.
type Roles map[string]func(context.Context) error

// RunRole belongs first in TestMain. In a process that [Spawn] started, it runs
// the role and exits. Otherwise it returns at once.
func RunRole(roles Roles) {
	name := os.Getenv(roleVariable)
	if name == "" {
		return
	}
	go func() {
		// The input closes when the test process dies, however it dies.
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	if err := roles.run(name); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func (r Roles) run(name string) error {
	role, ok := r[name]
	if !ok {
		return fmt.Errorf("testenv: TestMain gave RunRole no role %q", name)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	return role(ctx)
}

// A Child is the test binary running again in one of its [Roles].
type Child struct {
	t       testing.TB
	role    string
	log     string
	process *os.Process
	exited  chan struct{}
	err     error // set before exited closes
}

// Spawn starts a child with extra environment variables, each NAME=value. At the
// end of the test the child is killed, and a failed test shows its output. A data
// race in the child fails the test, even if the child never exits by itself.
func Spawn(t testing.TB, role string, env ...string) *Child {
	t.Helper()
	if os.Getenv(roleVariable) != "" {
		t.Fatal("a child process is running the tests; call testenv.RunRole in TestMain")
	}
	c := &Child{t: t, role: role, log: filepath.Join(t.TempDir(), "output"), exited: make(chan struct{})}
	cmd, err := c.start(env)
	if err != nil {
		t.Fatalf("starting child %s: %v", role, err)
	}
	c.process = cmd.Process
	go func() {
		defer close(c.exited)
		c.err = cmd.Wait()
	}()
	t.Cleanup(func() {
		c.Kill()
		out := c.Output()
		if strings.Contains(out, "WARNING: DATA RACE") {
			t.Errorf("child %s has a data race", role)
		}
		if t.Failed() {
			t.Logf("output of child %s (pid %d):\n%s", role, c.PID(), out)
		}
	})
	return c
}

func (c *Child) start(env []string) (*exec.Cmd, error) {
	binary, err := os.Executable()
	if err != nil {
		return nil, err
	}
	log, err := os.Create(c.log)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(binary, "-test.run=^$")
	cmd.Env = append(append(os.Environ(), env...), roleVariable+"="+c.role)
	cmd.Stdout, cmd.Stderr = log, log
	if _, err := cmd.StdinPipe(); err != nil {
		return nil, err
	}
	return cmd, cmd.Start()
}

// PID returns the child's process id.
func (c *Child) PID() int { return c.process.Pid }

// Output returns all that the child has written to standard output and error.
func (c *Child) Output() string {
	c.t.Helper()
	out, err := os.ReadFile(c.log)
	if err != nil {
		c.t.Fatal(err)
	}
	return string(out)
}

// Await waits until the output contains text. It fails the test if the child
// exits without writing it.
func (c *Child) Await(text string) {
	c.t.Helper()
	Eventually(c.t, fmt.Sprintf("child %s to print %q", c.role, text), func() bool {
		exited := c.Exited()
		found := strings.Contains(c.Output(), text)
		if exited && !found {
			c.t.Fatalf("child %s exited (error: %v) without printing %q", c.role, c.err, text)
		}
		return found
	})
}

// Exited reports whether the child has ended.
func (c *Child) Exited() bool {
	select {
	case <-c.exited:
		return true
	default:
		return false
	}
}

// Wait waits for the child to end. The error is nil for exit status 0.
func (c *Child) Wait() error {
	c.t.Helper()
	select {
	case <-c.exited:
	case <-time.After(Patience):
		c.t.Fatalf("child %s is still running after %v", c.role, Patience)
	}
	return c.err
}

// Kill ends the child with SIGKILL and waits until it is gone.
func (c *Child) Kill() {
	_ = c.process.Kill() // fails only if the child has ended
	<-c.exited
}

// Stop sends SIGTERM and returns as Wait does. A child that is still starting has
// no handler for it yet, so Await a sign of life first.
//
// On Windows, Stop, Pause and Resume skip the test.
func (c *Child) Stop() error {
	c.t.Helper()
	c.signal(sigTerminate)
	return c.Wait()
}

// Pause freezes the child with SIGSTOP. Its sockets stay open.
func (c *Child) Pause() {
	c.t.Helper()
	c.signal(sigPause)
}

// Resume undoes Pause.
func (c *Child) Resume() {
	c.t.Helper()
	c.signal(sigResume)
}

func (c *Child) signal(sig syscall.Signal) {
	c.t.Helper()
	if sig == 0 {
		c.t.Skip("this test needs Unix signals")
	}
	if err := c.process.Signal(sig); err != nil && !errors.Is(err, os.ErrProcessDone) {
		c.t.Fatalf("signalling child %s: %v", c.role, err)
	}
}
