package transport

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// A Mark is a durable note on a message that stays where it is. Marks are not
// changed once made.
type Mark struct {
	// Attempts counts those spent.
	Attempts int
	// Due is the earliest time of the next run.
	Due time.Time
	// FirstFailure and OutageSince are when it first failed, and first met an outage.
	FirstFailure, OutageSince time.Time
	// Runners has a random id for each process that started the handler and was
	// not seen to return from it. There are at most [MaxRunners].
	Runners []uint32
}

// MaxRunners is how many processes must die on a message before it is quarantined.
const MaxRunners = 3

const markVersion = "1"

// MarshalText gives the version, attempts, the three times in Unix milliseconds
// (rounded up; 0 for none) and the runners, in decimal with spaces between.
func (m *Mark) MarshalText() ([]byte, error) {
	b := fmt.Appendf(nil, "%s %d", markVersion, m.Attempts)
	for _, t := range [...]time.Time{m.Due, m.FirstFailure, m.OutageSince} {
		var ms int64
		if !t.IsZero() {
			ms = max(t.Add(time.Millisecond-1).UnixMilli(), 0)
		}
		b = fmt.Appendf(b, " %d", ms)
	}
	for _, r := range m.Runners {
		b = fmt.Appendf(b, " %d", r)
	}
	return b, nil
}

// UnmarshalText reads what MarshalText wrote. Treat a mark that it refuses as no mark.
func (m *Mark) UnmarshalText(text []byte) error {
	const fixed = 5
	fields := strings.SplitN(string(text), " ", fixed+MaxRunners)
	if len(fields) < fixed || fields[0] != markVersion {
		return errors.New("the mark is damaged or of an unknown version")
	}
	var read Mark
	times := [...]*time.Time{&read.Due, &read.FirstFailure, &read.OutageSince}
	for i, field := range fields[1:] {
		n, err := strconv.ParseUint(field, 10, 48)
		switch {
		case err == nil && i == 0 && n < math.MaxInt32:
			read.Attempts = int(n)
		case err == nil && i > 0 && i <= len(times):
			if n > 0 {
				*times[i-1] = time.UnixMilli(int64(n))
			}
		case err == nil && i > len(times) && n <= math.MaxUint32:
			read.Runners = append(read.Runners, uint32(n))
		default:
			return fmt.Errorf("field %d of the mark is damaged", i+2)
		}
	}
	*m = read
	return nil
}
