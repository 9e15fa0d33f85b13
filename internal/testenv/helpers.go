package testenv

import (
	"crypto/rand"
	"regexp"
	"strings"
	"testing"
	"time"
)

// Patience is how long the helpers wait for something that must happen. It is
// far longer than anything should take, so that a busy machine fails no test.
const Patience = 90 * time.Second

var notAlphanumeric = regexp.MustCompile(`[^a-z0-9]+`)

// Name returns a new name, based on the test's, that is valid unquoted as a
// queue, topic, group, table or key. It is at most 40 bytes long.
func Name(t testing.TB) string {
	test := strings.ToLower(strings.TrimPrefix(t.Name(), "Test"))
	test = notAlphanumeric.ReplaceAllString(test, "_")
	return "t_" + test[:min(len(test), 27)] + "_" + strings.ToLower(rand.Text()[:10])
}

// Eventually polls cond until it holds, and fails the test after [Patience].
// what completes the sentence "waiting for ...".
func Eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !cond(); pause = min(2*pause, 100*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up after %v waiting for %s", Patience, what)
		}
		time.Sleep(pause)
	}
}
