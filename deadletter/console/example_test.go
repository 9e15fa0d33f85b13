package console_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/deadletter/console"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
)

func Example() {
	broker := memory.New(memory.Config{})
	defer broker.Close()

	c, err := console.New(console.Config{
		Consumers: []console.Consumer{{Source: "orders"}},
		Open: func(ctx context.Context, c console.Consumer) (deadletter.Queue, error) {
			return broker.DeadLetters(ctx, transport.Source{Name: c.Source, Group: c.Group})
		},
		Token:      rand.Text(),
		JournalDir: "journal",
	})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	mux := http.NewServeMux()
	mux.Handle("/dlq/", http.StripPrefix("/dlq", c))

	page := httptest.NewRecorder()
	mux.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "http://localhost/dlq/", nil))
	fmt.Println(http.StatusText(page.Code))
	// Output: Unauthorized
}
