package broker

import "fmt"

// The AMQP error conditions that the service reports.
const (
	NotFound        = "amqp:not-found"
	NotAllowed      = "amqp:not-allowed"
	NotImplemented  = "amqp:not-implemented"
	Unauthorized    = "amqp:unauthorized-access"
	DecodeError     = "amqp:decode-error"
	InternalError   = "amqp:internal-error"
	QuotaExceeded   = "amqp:resource-limit-exceeded"
	TooLarge        = "amqp:link:message-size-exceeded"
	DetachForced    = "amqp:link:detach-forced"
	BadArgument     = "com.microsoft:argument-error"
	AlreadyExists   = "com.microsoft:entity-already-exists"
	Disabled        = "com.microsoft:entity-disabled"
	MessageNotFound = "com.microsoft:message-not-found"
	LockLost        = "com.microsoft:message-lock-lost"
	SessionLockLost = "com.microsoft:session-lock-lost"
	SessionHeld     = "com.microsoft:session-cannot-be-locked"
	ServerBusy      = "com.microsoft:server-busy"
	Timeout         = "com.microsoft:timeout"
)

// An Error is a refusal by the service.
type Error struct {
	Condition   string
	Description string
}

func (e *Error) Error() string { return e.Description }

// Errorf returns an [*Error].
func Errorf(condition, format string, args ...any) error {
	return &Error{Condition: condition, Description: fmt.Sprintf(format, args...)}
}
