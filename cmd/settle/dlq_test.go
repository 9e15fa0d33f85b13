package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
)

var billing = transport.Source{Name: "orders", Group: "billing"}

// withLetters runs a test on fake time, with the messages dead in orders/billing.
func withLetters(t *testing.T, messages []handler.Outgoing, test func(*testing.T, shell)) {
	synctest.Test(t, func(t *testing.T) {
		broker := memory.New(memory.Config{})
		bury(t, broker, billing, messages...)
		test(t, shell{t: t, broker: broker})
	})
}

func (s shell) left(want int) {
	s.t.Helper()
	if got := depthOf(s.t, s.broker, billing); got != want {
		s.t.Fatalf("%d letters are left, want %d", got, want)
	}
}

func TestStatsExitsNonZeroPastAThreshold(t *testing.T) {
	withLetters(t, orders(3), func(t *testing.T, s shell) {
		time.Sleep(2 * time.Hour)
		s.expect(0, words("dlq stats orders/billing orders/shipping --max-depth 3 --max-age 1d"), "orders.billing.dlq", "2h 0m ago")
		s.expect(exitUsage, words("dlq stats orders/billing --max-depth=-1"), "0 or more")
		s.expect(exitAlert, words("dlq stats orders -g billing --max-depth 2"), "3 dead letters, more than 2")
		s.expect(exitAlert, words("dlq stats orders/billing --max-age 90m --json"), `"age_seconds":7200`)
		s.broker.(*memory.Transport).Inject(memory.Faults{Down: true})
		s.expect(exitFailed, words("dlq stats orders/billing --max-depth 9"), "unknown")
	})
}

func TestThresholdThatCannotBeCheckedDoesNotPass(t *testing.T) {
	queue := []queueStats{{Depth: new(int64(5)), Partial: true}}
	for _, most := range []thresholds{{depth: 9}, {depth: -1, age: time.Hour}} {
		if err := most.judge(queue); exitCode(err) != exitIncomplete {
			t.Errorf("%+v gives %v", most, err)
		}
	}
}

func TestReadingCommandsKeepBodiesBackUntilAsked(t *testing.T) {
	withLetters(t, orders(60), func(t *testing.T, s shell) {
		for _, o := range []outcome{
			s.expect(0, words("dlq groups orders/billing"), "charge #: the gateway answered #", "panic in settle.failing at helpers_test.go"),
			s.expect(0, words("dlq list orders/billing"), "ValidationFailed", "Stopped after 50"),
			s.expect(0, words("dlq list orders/billing --json --text order-59 --since 1h"), `"id":"order-59"`),
			s.expect(0, words("dlq show orders/billing order-2"), "Stack", "no coupon for order-2"),
			s.expect(0, words("dlq list orders/billing --before 1999-12-31"), "No dead letters found"),
			s.expect(exitFailed, words("dlq show orders/billing order-99"), "no dead letter matches"),
		} {
			if strings.Contains(o.out, "4242-private") {
				t.Errorf("a body was shown: %s", o.out)
			}
		}
		s.expect(0, words("dlq show orders/billing --type Card --body"), `"card": "4242-private"`)
		s.left(60)
	})
}

func TestContentCannotControlTheTerminal(t *testing.T) {
	const escapes = "a\x1b[2J\x1b]0;title\a\r\u009b\u202e\x7f\xffz"
	m := handler.Outgoing{
		ID: escapes, Type: escapes, Key: escapes, CorrelationID: escapes, ContentType: escapes,
		Body: []byte(escapes), Headers: handler.Headers{{Key: escapes, Value: []any{escapes}}},
	}
	withLetters(t, []handler.Outgoing{m}, func(t *testing.T, s shell) {
		if err := s.broker.Publish(t.Context(), "orders", m); err != nil {
			t.Fatal(err)
		}
		for _, command := range []string{"dlq list", "dlq groups", "dlq show --body", "dlq export", "peek", "peek --body"} {
			for _, json := range []string{"--json=false", "--json"} {
				out := s.expect(0, words(command, json, "orders/billing")).out
				if out == "" || out != strings.ToValidUTF8(out, "") || strings.ContainsFunc(out, func(r rune) bool { return !unicode.IsGraphic(r) && r != '\n' }) {
					t.Errorf("%s %s prints %q", command, json, out)
				}
			}
		}
	})
}

func TestChangeNeedsConfirmation(t *testing.T) {
	withLetters(t, orders(9), func(_ *testing.T, s shell) {
		redrive := words("dlq redrive orders/billing --reason ValidationFailed")
		s.piped = "y\n"
		s.expect(exitUsage, redrive, "--yes")
		s.expect(exitUsage, words("send orders {}"), "--yes")
		s.expect(0, append(redrive, "--dry-run"), "3 letters would be redriven")
		s.typed = "\n"
		s.expect(exitFailed, redrive, "Redrive 3 letters of orders/billing on", "nothing was changed")
		s.left(9)
		s.typed = "Y\r\n"
		s.expect(0, redrive, "3 letters redriven")
		s.left(6)
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestLettersThatArriveDuringThePromptAreNotTaken(t *testing.T) {
	withLetters(t, orders(3), func(t *testing.T, s shell) {
		a := &app{out: io.Discard, log: io.Discard, canAsk: true, in: readerFunc(func(p []byte) (int, error) {
			bury(t, s.broker, billing, orders(2)...)
			return copy(p, "yes\n"), nil
		})}
		a.broker = s.broker
		if code := a.run(t.Context(), words("dlq discard orders/billing --why junk --journal-dir", t.TempDir())); code != 0 {
			t.Errorf("exit code %d", code)
		}
		s.left(2)
	})
}

func TestNewLetterDoesNotTakeThePlaceOfOneThatWasCounted(t *testing.T) {
	withLetters(t, orders(3), func(t *testing.T, s shell) {
		a := &app{out: io.Discard, log: io.Discard, canAsk: true, in: readerFunc(func(p []byte) (int, error) {
			time.Sleep(time.Second)
			s.expect(0, words("dlq discard orders/billing --id order-0 --why other --yes --journal-dir", t.TempDir()))
			bury(t, s.broker, billing, handler.Outgoing{ID: "unseen"})
			return copy(p, "yes\n"), nil
		})}
		a.broker = s.broker
		if code := a.run(t.Context(), words("dlq discard orders/billing --why junk --journal-dir", t.TempDir())); code != 0 {
			t.Errorf("exit code %d", code)
		}
		s.left(1)
		s.expect(0, words("dlq list orders/billing"), "unseen")
	})
}

func TestSlipInAFlagNeverWidensAChange(t *testing.T) {
	for want, flags := range map[string]string{
		"--text is given twice":   "--why junk --text nothing --text order",
		"--before is given twice": "--why junk --before 1999-01-01 --before 2999-01-01",
		"--limit is given twice":  "--why junk -n 1 --limit 3",
		"--why has no value":      "--why --id=order-1",
		"--by has no value":       "--why junk --by --dry-run",
	} {
		t.Run(want, func(t *testing.T) {
			withLetters(t, orders(3), func(t *testing.T, s shell) {
				s.expect(exitUsage, words("dlq discard orders/billing --yes "+flags+" --journal-dir", t.TempDir()), want)
				s.left(3)
			})
		})
	}
}

func TestMistakesInArgumentsChangeNothing(t *testing.T) {
	withLetters(t, orders(3), func(_ *testing.T, s shell) {
		for want, args := range map[string][]string{
			"--text is empty":    words("dlq redrive orders/billing --yes --text", ""),
			"--cause is empty":   words("dlq redrive orders/billing --yes --cause", ""),
			"name=value":         words("dlq redrive orders/billing --yes --header tenant="),
			"a positive number":  words("dlq redrive orders/billing --yes --limit 0"),
			"letters a second":   words("dlq redrive orders/billing --yes --rate -1"),
			"with its zone":      words("dlq redrive orders/billing --yes --since 01/02/2026"),
			"accepts 1 arg":      words("dlq redrive orders/billing order-1 --yes"),
			"is not a consumer":  words("dlq redrive orders/ --yes"),
			"why":                words("dlq discard orders/billing --yes"),
			"older-than":         words("dlq purge orders/billing --yes --why old"),
			"with a unit":        words("dlq purge orders/billing --yes --why old --older-than 30"),
			"unknown command":    words("dlq redrvie orders/billing"),
			"give the body once": words("send orders --yes"),
		} {
			s.expect(exitUsage, args, want)
		}
		s.left(3)
	})
}

func TestKeyedLettersNeedConsent(t *testing.T) {
	messages := orders(3)
	messages[0].Key = "account-1"
	withLetters(t, messages, func(_ *testing.T, s shell) {
		s.expect(exitIncomplete, words("dlq redrive orders/billing --yes"), "2 letters redriven", "--out-of-order")
		s.expect(0, words("dlq redrive orders/billing --yes --out-of-order --json"), `"done":1`)
		s.left(0)
	})
}

func TestRedriveBeforeTheFixStopsByItself(t *testing.T) {
	withLetters(t, orders(300), func(t *testing.T, s shell) {
		consume(t, s.broker, billing, failing)
		s.expect(exitReturning, words("dlq redrive orders/billing --yes"), "20 letters redriven", "--keep-going")
		s.left(300)
	})
}

func TestInterruptedRedriveSaysHowFarItGot(t *testing.T) {
	withLetters(t, orders(30), func(t *testing.T, s shell) {
		ctx, cancel := context.WithTimeout(t.Context(), 4500*time.Millisecond)
		defer cancel()
		var out, log strings.Builder
		a := &app{out: &out, log: &log, animate: true}
		a.broker = s.broker
		code := a.run(ctx, words("dlq redrive orders/billing --yes --rate 1 --limit 10"))
		if code != exitInterrupted || !strings.HasPrefix(out.String(), "5 letters redriven") || !strings.Contains(log.String(), "40%") {
			t.Errorf("exit code %d: %q %q", code, out.String(), log.String())
		}
		s.left(25)
	})
}

type slowToClose struct {
	deadletter.Queue
	release chan struct{}
}

func (q slowToClose) Close() error { <-q.release; return nil }

func TestLongCloseIsExplainedAndCanBeSkipped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		q := slowToClose{release: make(chan struct{})}
		defer close(q.release)
		var log strings.Builder
		if err := (&app{log: &log}).closeQueue(ctx, q); err != nil || ctx.Err() == nil || !strings.Contains(log.String(), "Ctrl-C") {
			t.Errorf("got %v and %q", err, log.String())
		}
	})
}

func TestPurgedLettersCanBeSentBackFromTheJournal(t *testing.T) {
	withLetters(t, orders(3), func(t *testing.T, s shell) {
		time.Sleep(49 * time.Hour)
		bury(t, s.broker, billing, handler.Outgoing{ID: "young"})
		r := decode[struct {
			deadletter.Result
			Journal string
		}](t, s.expect(0, words("dlq purge orders/billing --older-than 2d --why retention --yes --json --journal-dir", t.TempDir())))
		s.left(1)
		s.expect(exitFailed, words("dlq import orders/shipping --yes", r.Journal), "line 1", "--retarget")
		s.expect(0, words("dlq import orders/billing --yes", r.Journal), "3 letters sent")
		s.expect(0, words("peek orders/billing"), "order-0", "order-1", "order-2")
	})
}

func TestCorrectedExportIsSentAndDamagedOneIsNot(t *testing.T) {
	withLetters(t, orders(3), func(t *testing.T, s shell) {
		name := filepath.Join(t.TempDir(), "letters.jsonl")
		s.expect(0, words("dlq export orders/billing -o", name), "Exported 3 letters")
		s.expect(exitFailed, words("dlq export orders/billing -n 1 -o", name), "exists already")
		file, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		s.piped = string(file) + "{oops}\n"
		s.expect(exitFailed, words("dlq import orders/billing - --yes"), "line 4")
		s.expect(0, words("peek orders/billing"), "No waiting messages")
		s.piped = strings.ReplaceAll(string(file), "4242-private", "corrected")
		s.expect(0, words("dlq import orders/billing - --yes --id order-1"), "1 letter sent")
		s.expect(0, words("peek orders/billing --body"), "order-1", "corrected")
	})
}

func TestSentMessageCanBePeeked(t *testing.T) {
	withLetters(t, nil, func(t *testing.T, s shell) {
		s.piped = "\x00\x01"
		s.expect(0, words("send orders -f - --id a --key k --header n=1,2 --yes"), "Sent a.")
		got := decode[messageJSON](t, s.expect(0, words("peek orders/billing --body --json")))
		if got.Key != "k" || string(got.BodyBase64) != s.piped || got.Headers[0].Value != "1,2" {
			t.Errorf("got %+v", got)
		}
	})
}
