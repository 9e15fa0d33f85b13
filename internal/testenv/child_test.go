package testenv_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle/internal/testenv"
)

func TestMain(m *testing.M) {
	testenv.RunRole(testenv.Roles{
		"owner":  ownServer,
		"ticker": tick,
		"fail":   func(context.Context) error { return errors.New(os.Getenv("REASON")) },
	})
	m.Run()
}

func tick(ctx context.Context) error {
	for ctx.Err() == nil {
		fmt.Println("tick")
		time.Sleep(5 * time.Millisecond)
	}
	fmt.Println("drained")
	return nil
}

func TestStopLetsAChildFinishAndKillDoesNot(t *testing.T) {
	stopped, killed := testenv.Spawn(t, "ticker"), testenv.Spawn(t, "ticker")
	stopped.Await("tick")
	killed.Await("tick")
	check(t, stopped.Stop())
	stopped.Await("drained")
	killed.Kill()
	if killed.Wait() == nil || strings.Contains(killed.Output(), "drained") {
		t.Error("the killed child ended cleanly")
	}
}

func TestPausedChildDoesNothingUntilResumed(t *testing.T) {
	child := testenv.Spawn(t, "ticker")
	child.Await("tick")
	child.Pause()
	var paused string
	testenv.Eventually(t, "the ticks to stop", func() bool {
		paused = child.Output()
		time.Sleep(200 * time.Millisecond)
		return child.Output() == paused
	})
	child.Resume()
	child.Await(paused + "tick")
}

func TestChildReportsItsError(t *testing.T) {
	child := testenv.Spawn(t, "fail", "REASON=out of luck")
	if err := child.Wait(); err == nil || child.Output() != "out of luck\n" {
		t.Errorf("got %v and output %q", err, child.Output())
	}
}
