package servicebustest_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"

	"github.com/settle/settle/transport/servicebus/servicebustest"
)

// The connection fails after the server has stored a message, so the SDK sends it again.
func Example() {
	server, err := servicebustest.Start(servicebustest.Config{Queues: []servicebustest.Queue{{Name: "orders"}}})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	server.Inject(servicebustest.Fault{Op: servicebustest.OpSend, Action: servicebustest.Cut, After: true})

	ctx := context.Background()
	client, err := azservicebus.NewClientFromConnectionString(server.ConnectionString(), &azservicebus.ClientOptions{
		RetryOptions: azservicebus.RetryOptions{RetryDelay: time.Millisecond},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close(ctx)
	sender, err := client.NewSender("orders", nil)
	if err != nil {
		log.Fatal(err)
	}
	if err := sender.SendMessage(ctx, &azservicebus.Message{Body: []byte("one order")}, nil); err != nil {
		log.Fatal(err)
	}

	messages, err := server.Messages("orders")
	if err != nil {
		log.Fatal(err)
	}
	for _, m := range messages {
		fmt.Printf("%d: %s\n", m.SequenceNumber, m.Body)
	}
	// Output:
	// 1: one order
	// 2: one order
}
