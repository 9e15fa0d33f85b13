package servicebus

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"
)

type countedLink struct{ closes atomic.Int32 }

func (l *countedLink) Close(context.Context) error {
	l.closes.Add(1)
	return nil
}

// A send that is cut off may have been stored, and would be made again.
func TestOneCallersFailureDoesNotCloseALinkUnderAnother(t *testing.T) {
	client, err := New(Config{URL: "Endpoint=sb://127.0.0.1:1;SharedAccessKeyName=n;SharedAccessKey=k;UseDevelopmentEmulator=true"})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	// These links never dial.
	p := &pool[*countedLink]{transport: client, attach: func(context.Context, *azservicebus.Client, entity) (*countedLink, error) { return &countedLink{}, nil }}
	defer p.reset()

	var shared *countedLink
	orders := entity{name: "orders"}
	err = p.use(t.Context(), orders, func(ctx context.Context, link *countedLink) error {
		shared = link
		_ = p.use(ctx, orders, func(context.Context, *countedLink) error { return &amqp.Error{Condition: amqp.ErrCondNotAllowed} })
		if link.closes.Load() > 0 {
			t.Error("the link was closed during a call")
		}
		return p.use(ctx, orders, func(_ context.Context, next *countedLink) error {
			if next == link {
				t.Error("a link that failed was given out again")
			}
			return nil
		})
	})
	if err != nil || shared.closes.Load() != 1 {
		t.Errorf("the call gave %v, and the link was closed %d times", err, shared.closes.Load())
	}
}
