package servicebustest

import (
	"cmp"
	"errors"
	"slices"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
)

// An Op is something that a client asks of the server, or a delivery to a client.
type Op string

// The operations. Each settlement covers both ways of making it: on the receiver's
// link and by lock token.
const (
	OpAuthorize       Op = "authorize" // presenting a token over AMQP
	OpAttach          Op = "attach"    // opening a sender or a receiver
	OpSend            Op = "send"      // one message or one batch, with or without a scheduled time
	OpSchedule        Op = "schedule"  // the call that returns sequence numbers
	OpCancelScheduled Op = "cancel-scheduled"
	OpDeliver         Op = "deliver" // handing one message to a receiver
	OpComplete        Op = "complete"
	OpAbandon         Op = "abandon"
	OpDefer           Op = "defer"
	OpDeadLetter      Op = "dead-letter"
	OpRelease         Op = "release" // an SDK giving back a message that nobody was waiting for
	OpRenewLock       Op = "renew-lock"
	OpPeek            Op = "peek"
	OpReceiveDeferred Op = "receive-deferred"
	OpAcceptSession   Op = "accept-session" // locking a session, once there is one to lock
	OpRenewSession    Op = "renew-session"
	OpGetSessionState Op = "get-session-state"
	OpSetSessionState Op = "set-session-state"
	OpListSessions    Op = "list-sessions"
	OpAdmin           Op = "admin" // any call to the admin API
)

// An Action is what a [Fault] does.
type Action int

const (
	// Fail answers with an error. For OpDeliver, which has no answer, it acts as Detach.
	Fail Action = iota
	// Drop never answers. For OpDeliver the message is taken and lost on the way.
	Drop
	// Cut drops the client's connection without warning.
	Cut
	// Detach closes the link with an error. For OpAdmin, which has no link, it acts as Fail.
	Detach
)

// A Fault scripts a failure.
type Fault struct {
	// Op is the operation to strike. Empty means any.
	Op Op
	// Entity is the path to strike. Empty means any. A dead-letter queue has its own path.
	Entity string
	// Action is what happens. Zero means Fail.
	Action Action
	// After lets the operation take effect first, so that only the answer is spoiled.
	After bool
	// Skip lets so many matching operations pass first.
	Skip int
	// Times is how often to strike. Zero means once; negative means until removed.
	Times int
	// Condition is the AMQP error condition, from which the status of a management
	// or admin call follows. Empty means "com.microsoft:server-busy" for Fail and
	// "amqp:link:detach-forced" for Detach.
	Condition string
}

// An Injection is a [Fault] in force.
type Injection struct {
	server *Server
	fault  Fault
	hits   int
}

// Inject puts f in force. When several faults match an operation, the oldest strikes.
func (s *Server) Inject(f Fault) *Injection {
	f.Entity, f.Times = broker.PathOf(f.Entity), cmp.Or(f.Times, 1)
	if f.Action == Detach {
		f.Condition = cmp.Or(f.Condition, broker.DetachForced)
	}
	f.Condition = cmp.Or(f.Condition, broker.ServerBusy)
	in := &Injection{server: s, fault: f}
	s.lock()
	defer s.unlock()
	s.faults = append(s.faults, in)
	return in
}

// Hits reports how often the fault has struck.
func (in *Injection) Hits() int {
	in.server.lock()
	defer in.server.unlock()
	return in.hits
}

// Remove ends the fault.
func (in *Injection) Remove() {
	in.server.lock()
	defer in.server.unlock()
	in.remove()
}

func (in *Injection) remove() {
	in.server.faults = slices.DeleteFunc(in.server.faults, func(other *Injection) bool { return other == in })
}

// A call is an operation on a path. An empty path holds the total for the operation.
type call struct {
	op   Op
	path string
}

// Calls reports how often op was attempted on path, or on any path if it is empty,
// whatever came of it.
func (s *Server) Calls(op Op, path string) int {
	s.lock()
	defer s.unlock()
	return s.calls[call{op, broker.PathOf(path)}]
}

// A faultError is the outcome of an operation that a fault struck.
type faultError struct {
	error
	action Action
}

func (e *faultError) Unwrap() error { return e.error }

func actionOf(err error) Action {
	if e, ok := errors.AsType[*faultError](err); ok {
		return e.action
	}
	return Fail
}

// perform counts an operation and applies it, unless a fault strikes first.
func (s *Server) perform(op Op, path string, apply func() error) error {
	if s.calls[call{op, ""}]++; path != "" {
		s.calls[call{op, path}]++
	}
	f := s.strike(op, path)
	if f == nil {
		return apply()
	}
	if f.After || op == OpDeliver && f.Action == Drop {
		_ = apply() // the fault takes the place of its result
	}
	return &faultError{broker.Errorf(f.Condition, "a scripted fault struck %s on %q", op, path), f.Action}
}

func (s *Server) strike(op Op, path string) *Fault {
	var struck *Injection
	for _, in := range s.faults {
		switch f := &in.fault; {
		case cmp.Or(f.Op, op) != op || cmp.Or(f.Entity, path) != path:
		case f.Skip > 0:
			f.Skip--
		case struck == nil:
			struck = in
		}
	}
	if struck == nil {
		return nil
	}
	if struck.hits++; struck.hits == struck.fault.Times {
		struck.remove()
	}
	return &struck.fault
}

// mayAnswer carries out the fault in err, if any, and reports whether the client is still owed an answer.
func (l *link) mayAnswer(err error) bool {
	switch actionOf(err) {
	case Drop:
	case Cut:
		l.channel.conn.cut()
	case Detach:
		l.detach(err)
	default:
		return true
	}
	return false
}
