package handler

import (
	"context"
	"fmt"
	"maps"
	"slices"
)

// A Router picks a handler by [Message.Type], exactly as spelt.
type Router struct {
	Types map[string]Handler
	// Fallback takes every other type. If it is nil, they are dead-lettered.
	Fallback Handler
}

// Handle passes m to the handler for its type.
func (r Router) Handle(ctx context.Context, m *Message) error {
	if h := r.Types[m.Type]; h != nil {
		return h.Handle(ctx, m)
	}
	if r.Fallback != nil {
		return r.Fallback.Handle(ctx, m)
	}
	known := slices.Sorted(maps.Keys(r.Types))
	return Permanent(ReasonUnknownType, fmt.Errorf("no handler for type %.200q; there are handlers for %q", m.Type, known))
}
