package console_test

import (
	"context"
	"errors"
	"iter"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/deadletter/console"
	"github.com/settle/settle/deadletter/internal/fake"
	"github.com/settle/settle/handler"
)

func TestConsoleDoesNotStartUnguarded(t *testing.T) {
	for _, weak := range []string{"", "short"} {
		config := configFor(t, nil)
		config.Token = weak
		if _, err := console.New(config); err == nil {
			t.Errorf("the token %q was accepted", weak)
		}
	}
}

func TestStrangersAndOtherSitesAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := incident(10)
		config := configFor(t, q)
		config.Hosts = []string{"DLQ.example"}
		v := visit(t, config)
		for name, c := range map[string]struct {
			got  answer
			want int
		}{
			"no cookie":       {v.do(http.MethodGet, "queue?"+billing, "", "Cookie", ""), http.StatusUnauthorized},
			"a wrong cookie":  {v.start("do=redrive", "Cookie", v.cookie+"0"), http.StatusUnauthorized},
			"a wrong token":   {v.get("?token=" + token + "x"), http.StatusUnauthorized},
			"another host":    {v.start("do=redrive", "Host", "other.example:8080"), http.StatusMisdirectedRequest},
			"a listed host":   {v.do(http.MethodGet, "", "", "Host", "dlq.example"), http.StatusOK},
			"another origin":  {v.start("do=redrive", "Origin", "http://localhost:9090"), http.StatusForbidden},
			"another site":    {v.start("do=redrive", "Sec-Fetch-Site", "cross-site"), http.StatusForbidden},
			"a change by GET": {v.get("start?do=redrive&" + billing), http.StatusNotFound},
		} {
			if c.got.Code != c.want || strings.Contains(c.got.html, "order-") || strings.Contains(c.got.html, token) {
				t.Errorf("%s: got %d, want %d: %s", name, c.got.Code, c.want, c.got.html)
			}
		}
		if synctest.Wait(); q.Depth() != 10 {
			t.Errorf("%d letters are left", q.Depth())
		}
		if next := v.do(http.MethodPost, "signin", "token="+token+"&next=//other.example/").Header().Get("Location"); next != "./" {
			t.Errorf("signing in leads to %q", next)
		}
	})
}

func TestReadOnlyConsoleChangesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := incident(10)
		config := configFor(t, q)
		config.ReadOnly = true
		v := visit(t, config)
		redrive, discard := v.start("do=redrive"), v.start("do=discard&by=a&why=b")
		page := v.get("queue?" + billing).html
		if redrive.Code != http.StatusForbidden || discard.Code != http.StatusForbidden || q.Depth() != 10 || strings.Contains(page, "Redrive") || !strings.Contains(page, "order-") {
			t.Errorf("got %d and %d, with %d left: %s", redrive.Code, discard.Code, q.Depth(), page)
		}
	})
}

func TestDamagedFormNeverWidensAChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := incident(10)
		v := visit(t, configFor(t, q))
		for _, form := range []string{
			"do=redrive&selected=1", "do=redrive&since=yesterday", "do=redrive&limit=0", "do=redrive&limit=x",
			"do=redrive&rate=NaN", "do=redrive&text=%zz", "do=discard&by=a&why=+", "do=purge",
			"do=redrive&header=tenant%3D", "do=redrive&shown=0", "do=redrive&shown=x", "do=redrive&newest=x",
		} {
			if got := v.start(form); got.Code != http.StatusBadRequest {
				t.Errorf("%s: got %d", form, got.Code)
			}
		}
		if synctest.Wait(); q.Depth() != 10 {
			t.Errorf("%d letters are left", q.Depth())
		}
	})
}

func TestDiscardTakesNoMoreThanWasShownAndNamesTheUser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := incident(10)
		config := configFor(t, q)
		config.Token, config.Authenticate = "", func(r *http.Request) (string, bool) { return "on-call", r.Header.Get("Stranger") == "" }
		v := visit(t, config)
		v.expect("confirm?do=discard&"+billing, "Discard 10 letters?", `name="shown" value="10"`)
		q.Add(&deadletter.Letter{})
		refused := v.start("do=discard&why=junk", "Stranger", "yes")
		v.start("do=discard&shown=10&by=someone+else&why=junk")
		synctest.Wait()
		names, _ := filepath.Glob(filepath.Join(config.JournalDir, "*"))
		journal, err := os.ReadFile(strings.Join(names, ""))
		if refused.Code != http.StatusForbidden || q.Depth() != 1 || strings.Count(string(journal), `"by":"on-call"`) != 10 {
			t.Errorf("got %d, with %d left; %v %s", refused.Code, q.Depth(), err, journal)
		}
	})
}

func TestLetterThatDiedAfterTheCountIsLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := &fake.Queue{}
		q.Add(&deadletter.Letter{Record: deadletter.Record{DeadAt: time.Now()}}, &deadletter.Letter{Message: handler.Message{Key: "skipped"}})
		v := visit(t, configFor(t, q))
		form := v.confirm()
		q.Add(&deadletter.Letter{Record: deadletter.Record{DeadAt: time.Now().Add(time.Second)}})
		v.start(form.Encode())
		if synctest.Wait(); len(q.Sent()) != 1 {
			t.Errorf("%d letters were sent", len(q.Sent()))
		}
	})
}

// A slowQueue takes a millisecond over each letter.
type slowQueue struct {
	*fake.Queue
	readers atomic.Int32
	t       *testing.T
}

func (q *slowQueue) Browse(ctx context.Context) iter.Seq2[*deadletter.Letter, error] {
	return func(yield func(*deadletter.Letter, error) bool) {
		if q.readers.Add(1) > 1 {
			q.t.Error("two scans overlap")
		}
		defer q.readers.Add(-1)
		for l, err := range q.Queue.Browse(ctx) {
			if time.Sleep(time.Millisecond); !yield(l, err) {
				return
			}
		}
	}
}

func TestChangeStartedBeforeTheCountEndsTakesOnlyWhatWasCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := incident(5000)
		v := visit(t, configFor(t, &slowQueue{Queue: q, t: t}))
		if got := v.do(http.MethodPost, "start", "do=discard&by=a&why=b&"+billing); got.Code != http.StatusBadRequest {
			t.Errorf("a form with no count got %d", got.Code)
		}
		form := v.confirm()
		v.do(http.MethodPost, "start", form.Encode())
		time.Sleep(time.Hour)
		if shown, _ := strconv.Atoi(form.Get("shown")); shown == 0 || shown == 5000 || q.Depth() != 5000-shown {
			t.Errorf("the page showed %d letters, and %d were taken", shown, 5000-q.Depth())
		}
	})
}

func TestSignInExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		v := visit(t, configFor(t, incident(1)))
		if cookie := v.get("?token=" + token).Header().Get("Set-Cookie"); !strings.Contains(cookie, "Max-Age=43200") {
			t.Errorf("the browser is not told when to drop %s", cookie)
		}
		time.Sleep(12*time.Hour - time.Second)
		if got := v.get("").Code; got != http.StatusOK {
			t.Errorf("just before the end, got %d", got)
		}
		time.Sleep(2 * time.Second)
		for _, cookie := range []string{v.cookie, strings.Replace(v.cookie, "=", "=9", 1)} {
			if got := v.do(http.MethodGet, "", "", "Cookie", cookie).Code; got != http.StatusUnauthorized {
				t.Errorf("after the end, %s got %d", cookie, got)
			}
		}
	})
}

func TestPagesDoNotWaitForTheEndOfADeepQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		v := visit(t, configFor(t, &slowQueue{Queue: incident(5000), t: t}))
		start := time.Now()
		v.expect("queue?"+billing, "Reading 5,000 letters", "ValidationFailed", "1–50 of")
		v.expect("letter?ref=3&"+billing, "Error chain")
		v.expect("confirm?do=redrive&"+billing, "Redrive the first")
		v.expect("queue?text=coupon&"+billing, "Waiting to read")
		if took := time.Since(start); took > time.Second {
			t.Errorf("the pages took %v", took)
		}
		time.Sleep(time.Second * 11)
		start = time.Now()
		panics := (&deadletter.Letter{Record: deadletter.Record{Reason: deadletter.ReasonExhausted, Stack: stack}}).Cause().ID
		v.expect("queue?page=99&cause="+panics+"&"+billing, "<b>500 letters</b> of 5,000", "151–200 of 500")
		if took := time.Since(start); took > 0 {
			t.Errorf("a group's page read the queue again, for %v", took)
		}
	})
}

func TestLongBodyIsFetchedOnRequestAndCut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := &fake.Queue{}
		q.Add(&deadletter.Letter{Message: handler.Message{Body: []byte("x" + strings.Repeat("é", 50_000) + "middle" + strings.Repeat("é", 1<<20))}})
		q.Add(&deadletter.Letter{})
		v := visit(t, configFor(t, q))
		v.get("queue?" + billing)
		v.expect("letter?body=1&ref=0&"+billing, "émiddleé", "only its start")
		v.expect("letter?body=1&ref=1&"+billing, "tombstone")
		v.expect("letter?ref=2&"+billing, "not in the queue")
	})
}

func TestCappedQueueIsSaidToBePartial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := incident(30)
		q.Cap = 10
		visit(t, configFor(t, q)).expect("queue?"+billing, "This is partial", "<b>10 letters</b>")
	})
}

func TestQueueIsOpenedAgainAfterAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		queues := []deadletter.Queue{&fake.Queue{Down: errors.New("connection reset")}, incident(10)}
		config := configFor(t, nil)
		config.Open = func(context.Context, console.Consumer) (q deadletter.Queue, _ error) {
			q, queues = queues[0], queues[1:]
			return q, nil
		}
		v := visit(t, config)
		v.expect("queue?"+billing, "could not be read", "connection reset")
		v.expect("queue?"+billing, "<b>10 letters</b>")
	})
}

func TestOneRunAtATimeAndCloseEndsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := incident(100)
		v := visit(t, configFor(t, q))
		job := v.start("do=redrive&rate=1").Header().Get("Location")
		time.Sleep(9500 * time.Millisecond)
		v.expect(job, "10 letters redriven", "Running")
		if second := v.start("do=redrive"); second.Code != http.StatusConflict {
			t.Errorf("a second run got %d", second.Code)
		}
		if err := v.console.Close(); err != nil || q.Depth() != 90 {
			t.Errorf("%v, with %d left", err, q.Depth())
		}
		v.expect(job, "Stopped")
	})
}

func TestRunSaysWhyItStoppedAndWhatItLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := &fake.Queue{}
		q.Add(&deadletter.Letter{Message: handler.Message{Key: "k"}})
		for l := range incident(100).Browse(t.Context()) {
			q.Add(l)
		}
		q.OnSend = func(_ context.Context, sent []*deadletter.Letter) error { q.Add(sent...); return nil }
		v := visit(t, configFor(t, q))
		v.expect("confirm?do=redrive&"+billing, "Without this, 1 letter will stay")
		job := v.start("do=redrive").Header().Get("Location")
		time.Sleep(time.Second)
		v.expect(job, "20 of them are dead letters again", "need your consent")
	})
}
