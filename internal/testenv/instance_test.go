package testenv_test

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/settle/settle/internal/testenv"
)

func TestPrivateServerKeepsItsDataAndIsGoneAfterClose(t *testing.T) {
	in := testenv.Private(t, testenv.Redis)
	ctx := t.Context()
	key := testenv.Name(t)
	_, err := in.Ctl(ctx, "set", key, "kept")
	check(t, err)
	if got := testenv.Ctl(t, testenv.Redis, "exists", key); got != "0\n" {
		t.Errorf("the shared server has the key too: %q", got)
	}

	check(t, in.Restart(ctx))
	check(t, in.Kill(ctx))
	if listening(t, in.URL()) {
		t.Error("still listening after Kill")
	}
	check(t, in.Start(ctx))
	if got, err := in.Ctl(ctx, "get", key); got != "kept\n" {
		t.Errorf("after a restart and a kill got %q, %v", got, err)
	}

	check(t, in.Close())
	if listening(t, in.URL()) {
		t.Error("still listening after Close")
	}
	if _, err := os.Stat(in.Getenv("SETTLE_SERVERS_DIR")); !os.IsNotExist(err) {
		t.Errorf("the data directory remains: %v", err)
	}
}

func TestPrivateServerEndsWithItsOwner(t *testing.T) {
	testenv.URL(t, testenv.Redis)
	owner := testenv.Spawn(t, "owner")
	owner.Await("\n")
	server := strings.TrimSpace(owner.Output())
	if !listening(t, server) {
		t.Fatalf("nothing listens at %s", server)
	}
	owner.Kill()
	testenv.Eventually(t, "the server to end", func() bool { return !listening(t, server) })
}

func ownServer(ctx context.Context) error {
	in, err := testenv.StartInstance(ctx, testenv.Redis)
	if err != nil {
		return err
	}
	fmt.Println(in.URL())
	<-ctx.Done()
	return in.Close()
}

func listening(t *testing.T, server string) bool {
	t.Helper()
	u, err := url.Parse(server)
	check(t, err)
	conn, err := net.Dial("tcp", u.Host)
	if err == nil {
		conn.Close()
	}
	return err == nil
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
