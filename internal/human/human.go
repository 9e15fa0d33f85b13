// Package human writes counts and times as the command and the console show them.
package human

import (
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
)

// Count gives "1 letter" or "1,200 letters".
func Count[N int | int64](n N, noun string) string {
	return humanize.Comma(int64(n)) + " " + english.PluralWord(int(min(n, 2)), noun, "")
}

// Time gives a time to the second, in UTC.
func Time(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") }

// Age gives the time since t in its two largest units, such as "3h 59m".
func Age(t time.Time) string {
	const minute, hour, day = 60, 60 * 60, 24 * 60 * 60
	switch s := max(int64(time.Since(t).Seconds()), 0); {
	case s < minute:
		return fmt.Sprintf("%ds", s)
	case s < hour:
		return fmt.Sprintf("%dm %ds", s/minute, s%minute)
	case s < day:
		return fmt.Sprintf("%dh %dm", s/hour, s%hour/minute)
	default:
		return fmt.Sprintf("%dd %dh", s/day, s%day/hour)
	}
}
