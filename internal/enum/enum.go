// Package enum converts small integer settings to and from their names.
package enum

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Name returns the name of v, or its number if it has none.
func Name[T ~int](v T, names []string) string {
	if v < 0 || int(v) >= len(names) {
		return strconv.Itoa(int(v))
	}
	return names[v]
}

// Parse sets *v to the value that text names, ignoring case and surrounding space.
func Parse[T ~int](v *T, text []byte, names []string) error {
	i := slices.Index(names, strings.ToLower(strings.TrimSpace(string(text))))
	if i < 0 {
		return fmt.Errorf("%.40q is not one of %s", text, strings.Join(names, ", "))
	}
	*v = T(i)
	return nil
}

// Check returns an error that names the field if v has no name.
func Check[T ~int](field string, v T, names []string) error {
	if v < 0 || int(v) >= len(names) {
		return fmt.Errorf("%s is %d; use the constant for one of %s", field, int(v), strings.Join(names, ", "))
	}
	return nil
}
