package servicebus

import (
	"os"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/transport/servicebus/internal/tap"
	"github.com/settle/settle/transport/servicebus/servicebustest"
)

func TestAnUntestedSDKIsRefused(t *testing.T) {
	for _, c := range []struct {
		module  debug.Module
		refused bool
	}{
		{debug.Module{Path: sdkModule, Version: "v1.11.3"}, false},
		{debug.Module{Path: sdkModule, Version: "v1.12.0-beta.1"}, true},
		{debug.Module{Path: sdkModule, Version: "v1.110.0"}, true},
		{debug.Module{Path: amqpModule, Version: "v1.8.0"}, true},
		{debug.Module{Path: amqpModule, Version: "v1.8.0", Replace: &debug.Module{Path: amqpModule, Version: "v1.7.0"}}, false},
		{debug.Module{Path: amqpModule, Version: "v1.7.0", Replace: &debug.Module{Path: amqpModule, Version: "v1.6.0"}}, true},
		{debug.Module{Path: amqpModule, Version: "v1.7.0", Replace: &debug.Module{Path: "../fork", Version: "(devel)"}}, false},
		{debug.Module{Path: amqpModule, Version: "(devel)"}, false}, // a module of the workspace
		{debug.Module{Path: sdkModule}, false},
		{debug.Module{Path: "example.com/other", Version: "v9.0.0"}, false},
	} {
		err := checkBuild(&debug.BuildInfo{Deps: []*debug.Module{&c.module}})
		if (err != nil) != c.refused || c.refused && !strings.Contains(err.Error(), c.module.Path) {
			t.Errorf("%+v: %v", c.module, err)
		}
	}
	if err := checkBuild(nil); err != nil {
		t.Errorf("with no list of modules: %v", err)
	}
}

func TestTheTestedReleasesAreThoseOfThisModule(t *testing.T) {
	file, err := os.ReadFile("../../go.mod")
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{sdkModule + " " + sdkRelease + ".", amqpModule + " " + amqpRelease + "."} {
		if !strings.Contains(string(file), want) {
			t.Errorf("go.mod does not require %sx; read what changed in the SDK, and then update sdk.go", want)
		}
	}
}

func TestTheVersionThatTheSDKAnnouncesCanEndAConnection(t *testing.T) {
	server, err := servicebustest.Start(servicebustest.Config{Queues: []servicebustest.Queue{{Name: "orders"}}})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	client, err := New(Config{URL: server.ConnectionString(), AllowUntestedSDK: true})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	conn, err := client.connect(tap.Hooks{Opening: func(version string) error { return checkVersion(sdkModule, "not "+version) }})
	if err != nil {
		t.Fatal(err)
	}
	defer conn.close(t.Context())
	_, err = entity{name: "orders"}.attach(t.Context(), conn.client, azservicebus.ReceiveModePeekLock)
	if err = conn.blame(err); err == nil || !strings.Contains(err.Error(), "not "+sdkRelease) || server.Calls(servicebustest.OpAuthorize, "") > 0 {
		t.Errorf("attaching gave %v, want a refusal before any token", err)
	}
}
