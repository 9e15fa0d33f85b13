package rabbitmq

import (
	"crypto/tls"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	amqp "github.com/rabbitmq/amqp091-go"
	"pgregory.net/rapid"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport"
)

func TestURLListsHosts(t *testing.T) {
	endpoints, err := parseURL(" AMQPS://user:p%40ss,word@a,b:5000,[::1]/prod?heartbeat=5\r\n")
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, e := range endpoints {
		uri, _ := amqp.ParseURI(e.url)
		got = append(got, e.address+" "+uri.Password+" "+uri.Vhost)
	}
	if diff := cmp.Diff([]string{"a:5671 p@ss,word prod", "b:5000 p@ss,word prod", "[::1]:5671 p@ss,word prod"}, got); diff != "" {
		t.Error(diff)
	}
}

func TestBadSettingsNameTheFixAndNoSecret(t *testing.T) {
	source := func(c SourceConfig) Config {
		return Config{URL: "amqp://host", Sources: map[string]SourceConfig{"orders": c}}
	}
	for _, c := range []struct {
		config Config
		advice string
	}{
		{Config{}, "amqp://"},
		{Config{URL: "user:secret@host"}, "amqp://"},
		{Config{URL: "amqp://user:12/secret@host"}, "percent-encode"},
		{Config{URL: "amqp://user:secret%zz@host"}, "percent-encode"},
		{Config{URL: "amqp://user:secret@a,,b"}, "lacks a host"},
		{Config{URL: "amqp://user:secret@host:99999"}, "malformed"},
		{Config{URL: "amqp://user:secret@host", TLS: &tls.Config{}}, "amqps://"},
		{Config{URL: "amqp://host", Provision: 9}, "Provision"},
		{source(SourceConfig{Prefetch: 1 << 16}), "Prefetch"},
		{source(SourceConfig{QueueType: 5}), "QueueType"},
		{source(SourceConfig{ConsumerTimeout: 30}), "ConsumerTimeout"},
		{source(SourceConfig{BindingKeys: []string{"a"}}), "no exchange"},
		{source(SourceConfig{Queue: strings.Repeat("q", 250)}), "255 bytes"},
		{source(SourceConfig{DeadLetter: DeadLetterConfig{Queue: "orders"}}), "two purposes"},
		{source(SourceConfig{DeadLetter: DeadLetterConfig{Reject: true, RoutingKey: "k"}}), "Reject"},
	} {
		tr, err := New(c.config)
		if err == nil {
			_, err = tr.Entities(transport.Source{Name: "orders"}, transport.Plan{})
		}
		if err == nil || !strings.Contains(err.Error(), c.advice) || strings.Contains(err.Error(), "secret") {
			t.Errorf("for %+v got %v, want advice on %q", c.config, err, c.advice)
		}
	}
}

func FuzzURLNeverShowsThePassword(f *testing.F) {
	f.Add("", "host:5672/vhost")
	f.Add("1/", "a,b")
	f.Add("?", "[::1]?heartbeat=x")
	f.Fuzz(func(t *testing.T, prefix, rest string) {
		const secret = "hunter2"
		if strings.Contains(prefix+rest, secret) {
			return
		}
		endpoints, err := parseURL("amqp://user:" + prefix + secret + "@" + rest)
		if err != nil && strings.Contains(err.Error(), secret) || slices.ContainsFunc(endpoints, func(e endpoint) bool { return strings.Contains(e.address, secret) }) {
			t.Errorf("the password shows in %v or %v", endpoints, err)
		}
	})
}

// The model is the broker, which closes the channel on a tag that is not outstanding.
func TestAcksCoverExactlyWhatIsComplete(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			var open []*slot
			outstanding := make(map[uint64]bool) // to whether it is complete
			var problems []uint64
			a := &acks{send: func(prefix uint64, stragglers []uint64) {
				for _, tag := range append([]uint64{prefix}, stragglers...) {
					if tag != 0 && !outstanding[tag] {
						problems = append(problems, tag)
					}
					delete(outstanding, tag)
				}
				for tag, complete := range outstanding {
					if tag < prefix {
						if delete(outstanding, tag); !complete {
							problems = append(problems, tag)
						}
					}
				}
			}}
			a.setPrefetch(rapid.IntRange(1, 40).Draw(t, "prefetch"))
			var last uint64
			for _, step := range rapid.SliceOf(rapid.IntRange(0, 9)).Draw(t, "steps") {
				switch {
				case step < 4:
					last++
					open, outstanding[last] = append(open, &slot{tag: last}), false
					a.hold(open[len(open)-1])
				case step < 7 && len(open) > 0:
					i := rapid.IntRange(0, len(open)-1).Draw(t, "completed")
					outstanding[open[i].tag] = true
					a.complete(open[i])
					open = slices.Delete(open, i, i+1)
				case step == 7:
					a.pause()
				case step == 8:
					a.resume()
				default:
					time.Sleep(ackDelay)
					synctest.Wait()
				}
			}
			if a.paused {
				a.resume()
			}
			time.Sleep(ackDelay + stragglerDelay)
			synctest.Wait()
			if len(problems) > 0 || len(outstanding) != len(open) {
				t.Fatalf("wrongly acknowledged %v; outstanding %v with %d unfinished", problems, outstanding, len(open))
			}
		})
	})
}

func TestRejectionWaitsForTheAcksThatAPauseHoldsBack(t *testing.T) {
	var sent []uint64
	record := func(tag uint64) { sent = append(sent, tag) }
	a := &acks{send: func(prefix uint64, _ []uint64) { record(prefix) }}
	first, second := &slot{tag: 1}, &slot{tag: 2}
	a.hold(first)
	a.hold(second)
	a.pause()
	a.complete(first)
	a.withdraw(second, record)
	if len(sent) > 0 {
		t.Errorf("%v were settled during the pause", sent)
	}
	a.resume()
	if diff := cmp.Diff([]uint64{1, 2}, sent); diff != "" {
		t.Error(diff)
	}
}

func TestAcksInOrderShareAFrame(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := &acks{send: func(uint64, []uint64) {}}
		a.setPrefetch(512)
		for tag := range uint64(10 * maxAckBatch) {
			s := &slot{tag: tag + 1}
			a.hold(s)
			a.complete(s)
		}
		if got := a.tally(0); got.frames != 10 || got.held != 0 {
			t.Errorf("got %+v, want 10 frames and nothing held", got)
		}
	})
}

func TestStragglerDoesNotWaitLongForAPrefixThatCreeps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := &acks{send: func(uint64, []uint64) {}}
		a.setPrefetch(512)
		slots := make([]slot, 100)
		for i := range slots {
			slots[i].tag = uint64(i + 1)
			a.hold(&slots[i])
		}
		a.complete(&slots[99])
		const steps = 30
		for i := range steps {
			a.complete(&slots[i])
			time.Sleep(stragglerDelay / 2)
			synctest.Wait()
			if held := a.tally(0).held; i == 0 && held != 99 || i == steps-1 && held != 99-steps {
				t.Errorf("after step %d, %d are held", i, held)
			}
		}
	})
}

func TestPrefetchFollowsTheLoad(t *testing.T) {
	for name, c := range map[string]struct {
		load
		want int
	}{
		"slow handler":          {load{prefetch: 8, capacity: 4096, held: 8, unwanted: 2}, 0},
		"fast handler":          {load{prefetch: 8, capacity: 4096, pace: 1000, progressing: true}, 1008},
		"up to the window":      {load{prefetch: 3000, capacity: 4096, pace: 9000, progressing: true}, 4096},
		"turned slow":           {load{prefetch: 4096, capacity: 4096, pace: 2, held: 4096, unwanted: 4000}, 10},
		"turned idle":           {load{prefetch: 4096, capacity: 4096}, 0},
		"large messages":        {load{prefetch: 4096, capacity: 64, pace: 1000, progressing: true}, 64},
		"waiting messages":      {load{prefetch: 8, capacity: 4096, held: 8, starved: true}, 16},
		"window nearly waiting": {load{prefetch: 2048, capacity: 4096, held: 4090, starved: true}, 6},
		"window all waiting":    {load{prefetch: 6, capacity: 4096, held: 4096, starved: true}, 0},
	} {
		if c.concurrency = 4; c.resize() != c.want {
			t.Errorf("%s: got %d, want %d", name, c.resize(), c.want)
		}
	}
}

func TestHeadersThatAMQPLacksAreWidened(t *testing.T) {
	got, err := toTable(handler.Headers{
		{Key: "int", Value: 1 << 40}, {Key: "uint", Value: uint64(7)}, {Key: "duration", Value: time.Second},
		{Key: "list", Value: []string{"a"}}, {Key: "uuid", Value: [2]byte{1, 2}},
		{Key: "via", Value: "a"}, {Key: "via", Value: "b"}, {Key: "via", Value: "c"},
	})
	want := amqp.Table{"int": int64(1 << 40), "uint": int64(7), "duration": int64(1e9), "list": []any{"a"}, "uuid": []byte{1, 2}, "via": []any{"a", "b", "c"}}
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Error(err, diff)
	}
	loop := map[string]any{}
	loop["self"] = loop
	if _, err := toTable(handler.Headers{{Key: "loop", Value: loop}}); err == nil {
		t.Error("a header that contains itself was accepted")
	}
}

func fields(depth int) *rapid.Generator[any] {
	kinds := []*rapid.Generator[any]{
		rapid.Just[any](nil), rapid.Bool().AsAny(), rapid.Int64().AsAny(), rapid.Uint16().AsAny(),
		rapid.SampledFrom([]string{"", "rejected", "orders"}).AsAny(), rapid.Just[any](time.Unix(1e12, 0)),
	}
	if depth > 0 {
		keys := rapid.SampledFrom([]string{"queue", "reason", "count", "time", "exchange", "routing-keys"})
		kinds = append(kinds, rapid.SliceOfN(fields(depth-1), 0, 3).AsAny(), rapid.MapOf(keys, fields(depth-1)).AsAny())
	}
	return rapid.OneOf(kinds...)
}

// Whatever a producer put in the headers that the broker treats specially, a handler
// sees the same after a lap through a retry queue.
func TestRetryCopyReadsBackAsItsOriginal(t *testing.T) {
	keys := rapid.SampledFrom([]string{"x-death", "x-first-death-queue", "x-last-death-reason", "CC", "plain"})
	rapid.Check(t, func(t *rapid.T) {
		table, err := toFields(amqp.Table{}, rapid.MapOf(keys, fields(3)).Draw(t, "headers"), 0)
		if err != nil {
			t.Fatal(err)
		}
		original := envelope{Publishing: amqp.Publishing{Headers: table}}
		copied := envelope{Publishing: original.carry(0), ownDeath: true}
		for key := range copied.Headers {
			if isMovable(key) {
				t.Fatalf("the broker would act on %s", key)
			}
		}
		maps.Copy(copied.Headers, rejection(copied.Headers, "orders.retry.1s", route{}, time.Now()))
		if diff := cmp.Diff(original.message().Headers, copied.message().Headers); diff != "" {
			t.Fatal(diff)
		}
	})
}

func TestTimestampInMillisecondsIsRead(t *testing.T) {
	want := time.UnixMilli(1_700_000_000_123)
	e := envelope{Publishing: amqp.Publishing{Timestamp: time.Unix(want.UnixMilli(), 0)}}
	if got := e.message().EnqueuedAt; !got.Equal(want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestStoredMarksKeepTheirFormat(t *testing.T) {
	e := envelope{Publishing: amqp.Publishing{MessageId: "a", Body: []byte("body"), Timestamp: time.Unix(5, 0), Headers: amqp.Table{"n": int32(1), headerDeliveryCount: int64(3)}}}
	got := string(appendMark(appendMark(nil, e.fingerprint(), &transport.Mark{Attempts: 2, Runners: []uint32{9}}), "gone", nil))
	if want := "552b92f2386ee58b776c468644170424 1 2 0 0 0 9\ngone\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func FuzzMarksReadBack(f *testing.F) {
	f.Add([]byte("a 1 2 0 0 0 9\nb\na 2 damaged"))
	f.Fuzz(func(t *testing.T, body []byte) {
		first, second := make(map[string]*transport.Mark), make(map[string]*transport.Mark)
		readMarks(body, first)
		for key, mark := range first {
			readMarks(appendMark(nil, key, mark), second)
		}
		if diff := cmp.Diff(first, second); diff != "" {
			t.Error(diff)
		}
	})
}

func FuzzRefusalGivesValidArguments(f *testing.F) {
	const refusal = "PRECONDITION_FAILED - inequivalent arg 'x-dead-letter-exchange' for queue 'q' in vhost '/': received "
	f.Add(refusal + "none but current is the value 'it's' of type 'longstr'")
	f.Add(refusal + "'a' but current is '7'")
	f.Add(refusal + "the value 'a' of type 'longstr' but current is no...")
	f.Fuzz(func(t *testing.T, refusal string) {
		d := declaration{args: amqp.Table{argDeadExchange: "a"}}
		if d.correct(refusal); d.args.Validate() != nil {
			t.Errorf("got %v", d.args)
		}
	})
}
