package transport

import (
	"context"
	"iter"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/enum"
)

// Provision says which missing entities a transport creates. It never alters one that exists.
type Provision int

const (
	// ProvisionSide creates retry and dead-letter entities where rights allow, and
	// never the source, so that a misspelt source is an error.
	ProvisionSide Provision = iota
	// ProvisionAll creates the source too.
	ProvisionAll
	// ProvisionNone creates nothing.
	ProvisionNone
)

func provisionNames() []string { return []string{"side", "all", "none"} }

func (p Provision) String() string { return enum.Name(p, provisionNames()) }

// UnmarshalText accepts "side", "all" and "none".
func (p *Provision) UnmarshalText(text []byte) error { return enum.Parse(p, text, provisionNames()) }

// Validate is for a transport's constructor. It refuses a value that is none of the constants.
func (p Provision) Validate() error { return enum.Check("Config.Provision", p, provisionNames()) }

// An Administrator is a transport that can set up and examine a source without consuming it.
type Administrator interface {
	// Entities lists what the source needs. It does not connect.
	Entities(source Source, plan Plan) ([]Entity, error)
	// Provision creates those that are missing, as [ProvisionAll] would.
	Provision(ctx context.Context, source Source, plan Plan) error
	// Check changes nothing, and reports what would lose or stall messages.
	Check(ctx context.Context, source Source, plan Plan) ([]Finding, error)
}

// An Entity is a queue, topic, exchange, subscription or group that a consumer uses.
type Entity struct {
	Kind, Name string
	// Purpose says in a few words what it is for.
	Purpose string
	// Rights lists what a worker needs on it, in the broker's own terms.
	Rights []string
	// Settings lists what it is created with, as "name=value".
	Settings []string
}

// A Finding is something wrong with an entity.
type Finding struct {
	// Severe is set if messages would be lost, or the consumer would not start.
	Severe               bool
	Entity, Problem, Fix string
}

// A Peeker is a transport that can show waiting messages without harming them.
type Peeker interface {
	// Peek yields those that wait when it starts. The first error ends the sequence.
	Peek(ctx context.Context, source Source) iter.Seq2[*handler.Message, error]
}
