package deadletter

import (
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

// A Letter is a dead message and the reason for it.
type Letter struct {
	// Ref finds the letter again in its queue, even if it has no id or shares one.
	Ref string
	// Message is as its handler saw it.
	Message handler.Message
	Record  Record
	// Properties holds, as text, what only this broker has, such as a priority or
	// a reply address. A transport restores the ones it knows when it sends.
	Properties map[string]string
	// Foreign is set if the letter is another consumer's, in a queue that they share.
	Foreign bool
	// Unsendable, if set, says why the letter cannot be redriven.
	Unsendable string
}

// Parse is for transports: it makes a letter of a message in a dead-letter queue,
// taking the record out of its headers. Record.Reason is empty if they hold none,
// and the transport then fills in what the broker knows. The list m.Headers is not kept.
func Parse(ref string, m handler.Message) *Letter {
	l := &Letter{Ref: ref, Message: m, Record: readRecord(m.Headers)}
	stamp.Restore(&l.Message)
	l.Message.Headers = stamp.AppendOthers(nil, m.Headers)
	return l
}
