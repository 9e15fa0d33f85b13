package retry

import "github.com/settle/settle/internal/enum"

// A Mode says where a message waits for its next attempt.
type Mode int

const (
	// Auto waits in the worker for short delays and for keyed messages, and
	// otherwise on the broker.
	Auto Mode = iota
	// InPlace always waits in the worker, which keeps the message's lock.
	InPlace
	// Broker sends a delayed copy, so a keyed message steps out of its key's
	// order. A consumer that cannot send such copies does not start.
	Broker
)

func modeNames() []string { return []string{"auto", "in_place", "broker"} }

func (m Mode) String() string { return enum.Name(m, modeNames()) }

// UnmarshalText accepts "auto", "in_place" and "broker".
func (m *Mode) UnmarshalText(text []byte) error { return enum.Parse(m, text, modeNames()) }
