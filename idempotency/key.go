package idempotency

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
)

// A Key identifies a message to one consumer. Its fields may hold any bytes.
type Key struct {
	Consumer, Type, ID string
	// Variant is empty, except for a conflict that an operator chose to run
	// anyway. It is then the [Digest] of that message's body.
	Variant string
}

// Sum returns 128 bits of a SHA-256 over the fields, each preceded by its length
// as a uvarint. Durable stores keep it, so it never changes.
func (k Key) Sum() [16]byte {
	return Digest(k.appendTo(make([]byte, 0, 256)))
}

func (k Key) appendTo(b []byte) []byte {
	for _, field := range [...]string{k.Consumer, k.Type, k.ID, k.Variant} {
		b = append(binary.AppendUvarint(b, uint64(len(field))), field...)
	}
	return b
}

// Token returns [Key.Sum] as a UUID, to pass to another service as its
// idempotency key. It is the same on every attempt, redrive and broker. It is
// empty for a message with no id.
func (k Key) Token() string {
	if k.ID == "" {
		return ""
	}
	s := k.Sum()
	s[6], s[8] = s[6]&0x0f|0x80, s[8]&0x3f|0x80 // version 8, RFC 9562 variant
	return fmt.Sprintf("%x-%x-%x-%x-%x", s[:4], s[4:6], s[6:8], s[8:10], s[10:])
}

// Digest returns the first 128 bits of the SHA-256 of a body.
func Digest(body []byte) [16]byte {
	sum := sha256.Sum256(body)
	return [16]byte(sum[:16])
}

// KeyFrom returns the key of the message being handled. It is zero outside a
// worker and in a batch handler.
func KeyFrom(ctx context.Context) Key {
	if k, ok := ctx.Value((*Key)(nil)).(*Key); ok {
		return *k
	}
	return Key{}
}
