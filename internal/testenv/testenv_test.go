package testenv_test

import (
	"crypto/tls"
	"fmt"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/settle/settle/internal/testenv"
)

// verdictRecorder notes how a helper ends a test, without ending the real one.
type verdictRecorder struct {
	testing.TB
	verdict string
}

func (r *verdictRecorder) Fatalf(format string, args ...any) { r.end("fail: "+format, args) }
func (r *verdictRecorder) Skipf(format string, args ...any)  { r.end("skip: "+format, args) }

func (r *verdictRecorder) end(format string, args []any) {
	r.verdict = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func verdict(t *testing.T, test func(testing.TB)) string {
	r := &verdictRecorder{TB: t, verdict: "pass"}
	done := make(chan struct{})
	go func() {
		defer close(done)
		test(r)
	}()
	<-done
	return r.verdict
}

func TestMissingServerSkipsUnlessRequired(t *testing.T) {
	for _, c := range []struct{ url, ci, require, want string }{
		{want: "skip: SETTLE_TEST_REDIS is not set"},
		{ci: "true", want: "fail: SETTLE_TEST_REDIS is not set"},
		{require: "1", want: "fail: SETTLE_TEST_REDIS is not set"},
		{url: "redis://127.0.0.1:1", ci: "true", want: "pass"},
	} {
		t.Setenv("SETTLE_TEST_REDIS", c.url)
		t.Setenv("CI", c.ci)
		t.Setenv("SETTLE_TEST_REQUIRE", c.require)
		if got := verdict(t, func(t testing.TB) { testenv.URL(t, testenv.Redis) }); !strings.HasPrefix(got, c.want) {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestEventuallyWaitsAndThenGivesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := 0
		testenv.Eventually(t, "the 20th call", func() bool { calls++; return calls == 20 })
		got := verdict(t, func(t testing.TB) { testenv.Eventually(t, "nothing", func() bool { return false }) })
		if want := "fail: gave up after 1m30s waiting for nothing"; calls != 20 || got != want {
			t.Errorf("got %d calls and %q, want 20 and %q", calls, got, want)
		}
	})
}

func TestNamesAreUniqueAndPlain(t *testing.T) {
	t.Run("ü/a long name, with punctuation", func(t *testing.T) {
		a, b := testenv.Name(t), testenv.Name(t)
		if a == b || !regexp.MustCompile(`^[a-z][a-z0-9_]{10,39}$`).MatchString(a) {
			t.Errorf("got %q and %q", a, b)
		}
	})
}

func TestTLSListenersPresentATrustedCertificate(t *testing.T) {
	for _, server := range []testenv.Server{testenv.RabbitMQTLS, testenv.KafkaTLS} {
		t.Run(string(server), func(t *testing.T) {
			conn, err := tls.Dial("tcp", testenv.Host(t, server), testenv.ClientTLS(t))
			if err != nil {
				t.Fatal(err)
			}
			conn.Close()
		})
	}
}
