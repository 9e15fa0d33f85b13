package acceptance_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/worker"
)

const module = "github.com/settle/settle"

func TestMain(m *testing.M) {
	testenv.RunRole(testenv.Roles{"exec": execProgram, "outcomes": reportOutcomes})
	for _, name := range []string{"BROKER", "STORE", "PROVISION", "LISTEN", "CONFIG"} {
		os.Unsetenv("SETTLE_" + name) // the developer's own may name a real system
	}
	os.Exit(m.Run())
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func inCheckout(path ...string) string {
	return must(filepath.Abs(filepath.Join("..", "..", filepath.Join(path...))))
}

// command runs a program to its end, and returns its output.
func command(t *testing.T, dir string, env []string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	var stderr strings.Builder
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", strings.Join(args, " "), err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// A program is a command line and where it runs.
type program struct {
	dir  string
	args []string
}

func buildExample(t *testing.T, name string) program {
	t.Helper()
	dir, binary := inCheckout("examples", name), filepath.Join(t.TempDir(), name)
	command(t, dir, nil, "go", "build", "-ldflags=-s -w", "-o", binary)
	return program{dir, []string{binary}}
}

func (p program) with(args ...string) program {
	return program{p.dir, append([]string{p.args[0]}, args...)}
}

func (p program) start(t *testing.T, env ...string) *testenv.Child {
	t.Helper()
	return testenv.Spawn(t, "exec", append([]string{"EXEC_DIR=" + p.dir, "EXEC_ARGS=" + strings.Join(p.args, "\n")}, env...)...)
}

// execProgram turns a child into any program.
func execProgram(context.Context) error {
	if err := os.Chdir(os.Getenv("EXEC_DIR")); err != nil {
		return err
	}
	args := strings.Split(os.Getenv("EXEC_ARGS"), "\n")
	return syscall.Exec(args[0], args, os.Environ())
}

// stop ends a child as an orchestrator would, and checks that it drained and kept its secrets.
func stop(t *testing.T, child *testenv.Child, secrets ...string) {
	t.Helper()
	check(t, child.Stop())
	for _, secret := range secrets {
		if strings.Contains(child.Output(), secret) {
			t.Errorf("the output holds the secret %q", secret)
		}
	}
}

// tool finds a program that CI installs.
func tool(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil && os.Getenv("CI") == "" {
		t.Skipf("%s is not on PATH", name)
	}
	check(t, err)
	return path
}

// get returns the body of a page, which must be there.
func get(t *testing.T, client *http.Client, url string) string {
	t.Helper()
	response, err := client.Get(url)
	check(t, err)
	defer response.Body.Close()
	body := string(must(io.ReadAll(response.Body)))
	if response.StatusCode != http.StatusOK {
		t.Fatalf("%s gave %s: %s", url, response.Status, body)
	}
	return body
}

func testLog(t *testing.T) *slog.Logger { return slog.New(slog.NewTextHandler(t.Output(), nil)) }

// startWorker runs w, and returns once it has started. The result drains it.
func startWorker(ctx context.Context, w *worker.Worker) (drain func() error, err error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	done := make(chan error, 1)
	go func() { done <- w.Run(ctx) }()
	select {
	case <-w.Started():
		return func() error { cancel(); return <-done }, nil
	case err := <-done:
		cancel()
		return nil, fmt.Errorf("the worker did not start: %w", err)
	}
}

func runWorker(t *testing.T, w *worker.Worker) {
	t.Helper()
	drain, err := startWorker(t.Context(), w)
	check(t, err)
	t.Cleanup(func() { check(t, drain()) })
}
