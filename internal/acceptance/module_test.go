package acceptance_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	gomodule "golang.org/x/mod/module"
	"golang.org/x/mod/zip"
)

// A release is the checkout as a version of the module. The tests share the user's module
// and build caches, to be quick, and take their versions out of the former again.
type release struct {
	version string
	files   []zip.File
	cache   string
}

type checkoutFile string

func (f checkoutFile) Path() string                 { return string(f) }
func (f checkoutFile) Lstat() (fs.FileInfo, error)  { return os.Lstat(inCheckout(string(f))) }
func (f checkoutFile) Open() (io.ReadCloser, error) { return os.Open(inCheckout(string(f))) }

// newRelease names the version for its content, so that it is compiled once for all ways of fetching it.
func newRelease(t *testing.T) release {
	r, digest := release{cache: command(t, "", nil, "go", "env", "GOMODCACHE")}, sha256.New()
	for name := range strings.Lines(command(t, inCheckout(), nil, "git", "ls-files", "--cached", "--others", "--exclude-standard")) {
		file := checkoutFile(strings.TrimSpace(name))
		if content, err := os.ReadFile(inCheckout(file.Path())); err == nil {
			fmt.Fprintln(digest, file, sha256.Sum256(content))
			r.files = append(r.files, file)
		}
	}
	r.version = fmt.Sprintf("v0.0.1-test%x", digest.Sum(nil)[:6])
	t.Cleanup(func() {
		if dir := filepath.Join(r.cache, module+"@"+r.version); exists(dir) {
			check(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error { return os.Chmod(path, 0o700) }))
			check(t, os.RemoveAll(dir))
		}
		downloads := filepath.Join(r.cache, "cache", "download", module, "@v")
		for _, file := range append(must(filepath.Glob(filepath.Join(downloads, r.version+".*"))), filepath.Join(downloads, "list")) {
			check(t, os.RemoveAll(file))
		}
	})
	return r
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// offline gives the go command the proxies, then what it has downloaded before, and no network.
func (r release) offline(proxies ...string) []string {
	proxies = append(proxies, filepath.Join(r.cache, "cache", "download"))
	return []string{"GOPROXY=file://" + strings.Join(proxies, ",file://"), "GOSUMDB=off", "GOWORK=off", "GOPRIVATE=", "GONOPROXY=none", "GIT_ALLOW_PROTOCOL=file"}
}

// asZip publishes the release in a module proxy's directory, and returns the environment that finds it.
func (r release) asZip(t *testing.T) []string {
	proxy := t.TempDir()
	var archive bytes.Buffer
	check(t, zip.Create(&archive, gomodule.Version{Path: module, Version: r.version}, r.files))
	writeFiles(t, filepath.Join(proxy, module, "@v"), map[string]string{
		"list":              r.version + "\n",
		r.version + ".info": fmt.Sprintf(`{"Version": %q}`, r.version),
		r.version + ".mod":  readCheckout("go.mod"),
		r.version + ".zip":  archive.String(),
	})
	return r.offline(proxy)
}

// asRepository tags the release in a new git repository, and returns the environment that finds it.
func (r release) asRepository(t *testing.T) []string {
	repository, files := t.TempDir(), map[string]string{}
	for _, f := range r.files {
		files[f.Path()] = readCheckout(f.Path())
	}
	writeFiles(t, repository, files)
	env := append(r.offline(), "GONOPROXY="+module, "GIT_CONFIG_GLOBAL="+os.DevNull,
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+repository+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module)
	for _, args := range []string{"init", "add --force .", "-c user.name=test -c user.email=test@example.com commit --message release", "tag " + r.version} {
		command(t, repository, env, append([]string{"git"}, strings.Fields(args)...)...)
	}
	t.Cleanup(func() {
		for _, info := range must(filepath.Glob(filepath.Join(r.cache, "cache", "vcs", "*.info"))) {
			if origin, _ := os.ReadFile(info); strings.HasSuffix(string(origin), "https://"+module) {
				check(t, os.RemoveAll(strings.TrimSuffix(info, ".info")))
				check(t, os.Remove(info))
			}
		}
	})
	return env
}

func writeFiles(t *testing.T, dir string, files map[string]string) {
	for name, content := range files {
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
}

func readmeProgram(t *testing.T) string {
	for _, block := range matches("(?s)```go\n(.*?)```", readCheckout("README.md")) {
		if regexp.MustCompile(`(?m)^package main$`).MatchString(block) {
			return block
		}
	}
	t.Fatal("README.md has no whole program")
	return ""
}

func TestANewModuleRunsTheReadmeAndInstallsTheCommand(t *testing.T) {
	t.Parallel()
	if tool(t, "git"); !exists(inCheckout(".git")) {
		t.Skip("this is not a git checkout")
	}
	command(t, inCheckout(), nil, "go", "mod", "download")
	for label, publish := range map[string]func(release, *testing.T) []string{"git": release.asRepository, "zip": release.asZip} {
		t.Run(label, func(t *testing.T) {
			r, dir := newRelease(t), t.TempDir()
			env := append(publish(r, t), "GOBIN="+dir)
			writeFiles(t, dir, map[string]string{
				"main.go":            readmeProgram(t),
				"rabbitonly/main.go": readCheckout("internal", "acceptance", "testdata", "rabbitonly.go"),
			})
			goCommand := func(args ...string) string { return command(t, dir, env, append([]string{"go"}, args...)...) }
			goCommand("mod", "init", "example.com/shop")
			goCommand("get", matches(`(?m)^go get (\S+)`, readCheckout("README.md"))[0]+"@"+r.version)
			goCommand("build", "-ldflags=-s -w", "-o", "shop")
			child := program{dir, []string{filepath.Join(dir, "shop")}}.start(t, "SETTLE_BROKER=memory://")
			child.Await("consuming")
			stop(t, child)

			goCommand("install", "-ldflags=-s -w", module+"/cmd/settle@"+r.version)
			if out := command(t, dir, nil, filepath.Join(dir, "settle"), "version"); !strings.Contains(out, r.version) {
				t.Errorf("settle version printed %q, want %s", out, r.version)
			}

			unwanted := regexp.MustCompile(`(?mi)^(.*(azure|servicebus|kafka|franz-go|pgx|mysql|sqlite|sqldb|redis|gorm|prometheus|yaml|testenv|goleak|go-cmp).*|(net|git).*test|testing.*|database/sql)$`)
			if linked := unwanted.FindAllString(goCommand("list", "-deps", "./rabbitonly"), -1); len(linked) > 0 {
				t.Errorf("a RabbitMQ-only worker links %q", linked)
			}
			if linked := strings.Fields(goCommand("list", "-deps", ".")); !slices.Contains(linked, module+"/transport/kafka") || slices.Contains(linked, "testing") {
				t.Error("a worker from package config must link every broker, and no test code")
			}
			goCommand("build", "-ldflags=-s -w", "-o", os.DevNull, "./rabbitonly")
		})
	}
}
