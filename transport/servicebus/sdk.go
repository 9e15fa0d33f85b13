package servicebus

import (
	"fmt"
	"runtime/debug"
	"strings"
)

// The tap and the feed rely on how these releases behave, but Go builds a program with
// the newest that any of its modules asks for.
const (
	sdkModule, sdkRelease   = "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus", "v1.11"
	amqpModule, amqpRelease = "github.com/Azure/go-amqp", "v1.7"
)

// checkBuild passes a build that lists no modules, as a test's does, and a module that has no
// version, as in a workspace. The SDK's is checked again when it tells it to the broker.
func checkBuild(build *debug.BuildInfo) error {
	for _, m := range value(build).Deps {
		version := m.Version
		if m.Replace != nil && m.Replace.Path == m.Path {
			version = m.Replace.Version
		}
		if version == "" || version == "(devel)" {
			continue
		}
		if err := checkVersion(m.Path, version); err != nil {
			return err
		}
	}
	return nil
}

// checkVersion passes patch releases, and any other module.
func checkVersion(module, version string) error {
	tested, ok := map[string]string{sdkModule: sdkRelease, amqpModule: amqpRelease}[module]
	if !ok || strings.HasPrefix(version, tested+".") {
		return nil
	}
	return fmt.Errorf("this program is built with %[1]s %[2]s, but Settle relies on how %[3]s behaves; upgrade Settle, "+
		"run `go mod edit -replace %[1]s=%[1]s@%[3]s.0`, or set AllowUntestedSDK", module, version, tested)
}
