package rabbitmq_test

import (
	"fmt"
	"log"

	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
)

func Example() {
	t, err := rabbitmq.New(rabbitmq.Config{
		URL: "amqp://guest:guest@rabbit-1,rabbit-2/",
		Sources: map[string]rabbitmq.SourceConfig{
			"orders.billing": {BindingKeys: []string{"order.paid"}, SingleActiveConsumer: true},
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer t.Close()

	// Give t to worker.New. Listing what a consumer needs does not connect.
	entities, err := t.Entities(transport.Source{Name: "orders", Group: "billing"}, transport.Plan{})
	if err != nil {
		log.Fatal(err)
	}
	for _, e := range entities {
		fmt.Println(e.Kind, e.Name)
	}
	// Output:
	// exchange orders
	// queue orders.billing
	// exchange orders.billing.dlx
	// queue orders.billing.dlq
	// stream orders.billing.marks
}
