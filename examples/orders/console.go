package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/deadletter/console"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/retry"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/memory"
	"github.com/settle/settle/worker"
)

// runConsole has a bad day at the shop, and serves the console on what is left of it.
func runConsole(ctx context.Context) error {
	broker := memory.New(memory.Config{})
	defer broker.Close()
	w := worker.New(broker, worker.Config{Logger: slog.New(slog.DiscardHandler)})
	w.Handle(worker.Consumer{Source: "orders", Retry: retry.Policy{MaxAttempts: 3, Initial: 20 * time.Millisecond}}, handler.JSON(chargeBadly))

	token := rand.Text()
	pages, err := console.New(console.Config{
		Title:     "orders example",
		Consumers: []console.Consumer{{Source: "orders"}},
		Open: func(ctx context.Context, c console.Consumer) (deadletter.Queue, error) {
			return broker.DeadLetters(ctx, transport.Source{Name: c.Source, Group: c.Group})
		},
		Token:      token,
		JournalDir: filepath.Join(os.TempDir(), "settle-orders-journal"),
	})
	if err != nil {
		return err
	}
	defer pages.Close()

	return runWhile(ctx, w, func(ctx context.Context, w *worker.Worker) error {
		day := badDay()
		fmt.Printf("Placing %d orders...\n", len(day))
		if err := w.Publish(ctx, "orders", day...); err != nil {
			return err
		}
		if _, err := awaitDeadLetter(ctx, w, day[len(day)-1].ID); err != nil {
			return err
		}
		return serve(ctx, pages, token)
	})
}

func serve(ctx context.Context, pages http.Handler, token string) error {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Printf("Open http://%s/?token=%s\n", socket.Addr(), token)
	fmt.Println("The gateway is back, so its letters succeed if you redrive them. Ctrl-C stops.")
	server := &http.Server{Handler: pages, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(socket); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func chargeBadly(ctx context.Context, o order) error {
	m := handler.MessageFrom(ctx)
	switch {
	case o.Card == "flaky" && m.Redrives == 0:
		return fmt.Errorf("charging %s: %w", m.ID, errors.New("the gateway answered 502 Bad Gateway"))
	case o.Card == "expired":
		return handler.Permanent("CardDeclined", fmt.Errorf("card %q has expired", "…"+m.CorrelationID[len(m.CorrelationID)-4:]))
	case o.Card == "gift":
		var balances map[string]int
		balances[m.ID] -= o.Quantity //nolint:staticcheck // a panic to look at
	case o.Quantity < 1:
		return handler.Permanent("ValidationFailed", fmt.Errorf("the quantity is %d", o.Quantity))
	}
	return nil
}

// badDay returns orders that arrive over three seconds. They fail in six ways, and the last is one that fails.
func badDay() []handler.Outgoing {
	items := []string{"book", "lamp", "sofa", "kettle", "rug"}
	const last = 599
	var day []handler.Outgoing
	for n := range last + 1 {
		o := order{Item: items[n%len(items)], Quantity: 1 + n%4, Card: "good"}
		switch {
		case n >= 200 && n < 440:
			o.Card = "flaky"
		case n%9 == 0 || n == last:
			o.Card = "expired"
		case n%17 == 0:
			o.Card = "gift"
		case n%23 == 0:
			o.Quantity = -o.Quantity
		}
		body, _ := json.Marshal(o)
		m := handler.Outgoing{
			ID: fmt.Sprint("order-", 4000+n), Type: "OrderPlaced", CorrelationID: fmt.Sprint("checkout-", 71000+7*n),
			ContentType: "application/json", Body: body, Delay: time.Duration(n) * 5 * time.Millisecond,
			Headers: handler.Headers{{Key: "region", Value: []string{"eu", "us", "apac"}[n%3]}, {Key: "schema", Value: int32(2)}},
		}
		switch {
		case n%61 == 0:
			m.Body = body[:len(body)/2]
		case n%97 == 0:
			m.ID = "order-4001" // taken, by another body
		}
		day = append(day, m)
	}
	return day
}
