package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Ctl runs the shared server's own client, such as rabbitmqctl or a Kafka tool,
// and returns its standard output:
//
//	testenv.Ctl(t, testenv.Kafka, "consumer-groups", "--describe", "--group", group)
func Ctl(t testing.TB, s Server, args ...string) string {
	t.Helper()
	out, err := output(CtlCommand(t, s, args...))
	if err != nil {
		t.Fatal(err)
	}
	return out
}

// CtlCommand returns the command that [Ctl] runs, for a test that supplies its
// input or expects it to fail. The command still works during clean-up.
func CtlCommand(t testing.TB, s Server, args ...string) *exec.Cmd {
	t.Helper()
	URL(t, s)
	script, err := findScript()
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*Patience)
	t.Cleanup(cancel)
	return exec.CommandContext(ctx, script, append([]string{"ctl", s.scriptName()}, args...)...)
}

// findScript looks for scripts/servers in the working directory and above it.
func findScript() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for {
		script := filepath.Join(dir, "scripts", "servers")
		if _, err := os.Stat(script); err == nil {
			return script, nil
		}
		if dir == filepath.Dir(dir) {
			return "", errors.New("testenv: scripts/servers not found; run this inside the repository")
		}
		dir = filepath.Dir(dir)
	}
}

// output returns the command's standard output, or an error that quotes both streams.
func output(cmd *exec.Cmd) (string, error) {
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w\n%s%s", strings.Join(cmd.Args, " "), err, out, exit.Stderr)
	}
	return string(out), err
}
