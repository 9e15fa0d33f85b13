package deadletter_test

import (
	"context"
	"fmt"
	"log"

	"github.com/settle/settle/deadletter"
)

func ExampleManager() {
	ctx := context.Background()
	_, queue := filled(10) // in a program: broker.DeadLetters(ctx, source)
	m := &deadletter.Manager{Queue: queue, Source: "orders", Group: "billing"}

	summary, err := m.Groups(ctx, deadletter.Filter{}, nil)
	if err != nil {
		log.Fatal(err)
	}
	largest := summary.Groups[0]
	fmt.Println(largest.Count, largest.Reason, largest.Pattern)

	var o deadletter.RedriveOptions
	o.Filter.Causes, o.Rate = []string{largest.ID}, 100
	result, err := m.Redrive(ctx, o)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("redriven:", result.Done)
	// Output:
	// 4 RetriesExhausted charge #: gateway answered #
	// redriven: 4
}
