package servicebus

import (
	"context"
	"iter"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"pgregory.net/rapid"
)

func TestALocksLengthIsKnownToASecondWhateverTheSkew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const roundTrip, lock = 100 * time.Millisecond, time.Minute
		for skew := -3 * time.Hour; skew < 3*time.Hour; skew += skew.Abs()/3 + 37*time.Millisecond {
			var c brokerClock
			sent := time.Now()
			time.Sleep(roundTrip)
			c.observe(sent.Add(skew+roundTrip/2).Truncate(time.Second), sent, time.Now())
			time.Sleep(time.Minute)
			if left := c.left(time.Now().Add(skew + lock)); (left - lock).Abs() > time.Second+roundTrip {
				t.Errorf("with a skew of %v, a lock of %v seems to last %v", skew, lock, left)
			}
		}
	})
}

func TestWithoutTheBrokersTimeLocksAreRenewedEarly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c brokerClock
		for seems, want := range map[time.Duration]time.Duration{-time.Hour: shortestLock, 0: shortestLock, 2 * time.Minute: 30 * time.Second, time.Hour: shortestLock} {
			if got := c.left(time.Now().Add(seems)); got != want {
				t.Errorf("a lock that seems to last %v is trusted for %v, want %v", seems, got, want)
			}
		}
		// A proxy has answered with a Date of its own.
		c.observe(time.Now().Add(time.Hour), time.Now(), time.Now())
		if got := c.granted(time.Now().Add(time.Minute), time.Now()); got != 30*time.Second {
			t.Errorf("under a wrong clock, a new lock is trusted for %v", got)
		}
	})
}

func TestPagingFindsEveryMessageThroughGapsAndShortPages(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// A partitioned entity uses the top bits.
		numbers := rapid.SliceOfDistinct(rapid.Int64Range(0, math.MaxInt64-1), rapid.ID).Draw(t, "numbers")
		slices.Sort(numbers)
		limit := rapid.IntRange(1, 5).Draw(t, "limit")
		p := pager(func(_ context.Context, from int64, n int) (page []*azservicebus.ReceivedMessage, _ error) {
			for i, _ := slices.BinarySearch(numbers, from); i < len(numbers) && len(page) < min(n, limit); i++ {
				page = append(page, &azservicebus.ReceivedMessage{SequenceNumber: &numbers[i]})
			}
			return page, nil
		})
		for _, messages := range []iter.Seq2[*azservicebus.ReceivedMessage, error]{p.present(t.Context()), p.listing(t.Context())} {
			var got []int64
			for m := range messages {
				got = append(got, *m.SequenceNumber)
			}
			if !slices.Equal(got, numbers) {
				t.Errorf("got %v", got)
			}
		}
	})
}

func TestAListingStartsAfterTwoRoundTripsAndEndsWhileLettersKeepComing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const roundTrip, depth = 10 * time.Millisecond, 4000
		start := time.Now()
		p := pager(func(_ context.Context, from int64, n int) (page []*azservicebus.ReceivedMessage, _ error) {
			time.Sleep(roundTrip)
			for end := depth + int64(time.Since(start)/time.Second); from < end && len(page) < n; from++ {
				page = append(page, &azservicebus.ReceivedMessage{SequenceNumber: new(from)})
			}
			return page, nil
		})
		listed := 0
		for range p.listing(t.Context()) {
			if listed++; listed == 1 && time.Since(start) > 2*roundTrip {
				t.Errorf("the first letter took %v", time.Since(start))
			}
			time.Sleep(time.Second / 2)
		}
		if listed != depth {
			t.Errorf("%d letters were listed, want %d", listed, depth)
		}
	})
}

func TestAClaimCrawlsOnlyIfRepeatsTakeItsTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const period = 2 * time.Minute
		for name, c := range map[string]struct {
			pace   pace
			crawls bool
		}{
			"near the limit":      {pace{fresh: 1000, repeats: 119_000}, true},
			"at half the limit":   {pace{fresh: 60_000, repeats: 60_000}, false},
			"with a slow caller":  {pace{fresh: 500, repeats: 40_000, offering: period * 3 / 4}, false},
			"waiting for another": {pace{}, false},
		} {
			c.pace.since = time.Now()
			early := c.pace.crawls(period)
			time.Sleep(period)
			if got := c.pace.crawls(period); early || got != c.crawls {
				t.Errorf("%s: it crawls: %v at once, and %v after the period", name, early, got)
			}
		}
	})
}

type peekerFunc func(from int64)

func (f peekerFunc) PeekMessages(_ context.Context, _ int, o *azservicebus.PeekMessagesOptions) ([]*azservicebus.ReceivedMessage, error) {
	f(*o.FromSequenceNumber)
	return nil, nil
}

func TestAProbeNamesNoPartition(t *testing.T) {
	partition := int64(-1)
	if err := ping(t.Context(), peekerFunc(func(from int64) { partition = from >> 48 })); err != nil || partition != 0 {
		t.Errorf("it named partition %d, and gave %v", partition, err)
	}
}

func FuzzParseEntry(f *testing.F) {
	f.Add("orders:7:1700000000000 2 1 3 1700000001000 0 0 42")
	f.Add("orders:7:1 2 9 3 0 0 0")
	f.Fuzz(func(t *testing.T, line string) {
		if e, ok := parseEntry(line); ok {
			if again, ok := parseEntry(e.String()); !ok || again.String() != e.String() {
				t.Errorf("%q was read as %q, and that as %q", line, e, again)
			}
		}
	})
}

func FuzzParseDuration(f *testing.F) {
	for _, seed := range []string{"PT1M", "P14D", "PT0.5S", "P1DT2H3M4S", "P10675199DT2H48M5.4775807S", "P1Y"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, iso string) {
		if d, ok := parseDuration(&iso); ok && d != 0 {
			if again, ok := parseDuration(formatDuration(d)); !ok || again != d || d < 0 {
				t.Errorf("%q was read as %v, and that as %v", iso, d, again)
			}
		}
	})
}

func FuzzParseEndpoint(f *testing.F) {
	f.Add("sb://shop")
	f.Add("Endpoint=sb://[::1]:5672/;SharedAccessKeyName=n;SharedAccessKey=k=;UseDevelopmentEmulator=true;EntityPath=orders")
	f.Fuzz(func(t *testing.T, raw string) {
		if e, err := parseEndpoint(raw); err == nil && (e.host == "" || e.emulator && e.connectionString == "") {
			t.Errorf("%q was read as %+v", raw, e)
		}
	})
}

func TestWhereEachKindOfURLLeads(t *testing.T) {
	const key = ";SharedAccessKeyName=n;SharedAccessKey=k"
	for raw, want := range map[string]string{
		"sb://shop": "shop.servicebus.windows.net:5671 https://shop.servicebus.windows.net",
		"Endpoint=sb://shop.servicebus.windows.net/" + key:             "shop.servicebus.windows.net:5671 https://shop.servicebus.windows.net",
		"Endpoint=sb://localhost;UseDevelopmentEmulator=true" + key:    "localhost:5672 http://localhost:5300",
		"Endpoint=sb://localhost:81;UseDevelopmentEmulator=True" + key: "localhost:81 http://localhost:81",
	} {
		e, err := parseEndpoint(raw)
		if web := e.web(0); err != nil || e.amqpAddress()+" "+web.String() != want {
			t.Errorf("%s leads to %s and %s (%v), want %s", raw, e.amqpAddress(), &web, err, want)
		}
	}
}
