// Package panics turns a panic into an error.
package panics

import (
	"fmt"
	"runtime/debug"

	"github.com/settle/settle/handler"
)

// Error describes what recover returned. Call it in the deferred function, while the
// stack still shows the panic.
func Error(recovered any) error {
	return &handler.PanicError{Value: fmt.Sprint(recovered), Stack: string(debug.Stack())}
}
