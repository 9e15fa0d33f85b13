package config_test

import (
	"context"
	"fmt"
	"log"

	"github.com/settle/settle/config"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/worker"
)

func ExampleOpen() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()

	// Leave Broker out, and SETTLE_BROKER or the file chooses it.
	w, err := config.Open(ctx, config.Options{Broker: "memory://"})
	if err != nil {
		log.Fatal(err)
	}
	w.Handle(worker.Consumer{Source: "greetings"}, handler.JSON(func(_ context.Context, name string) error {
		fmt.Println("hello,", name)
		stop()
		return nil
	}))
	if err := w.Publish(ctx, "greetings", handler.Outgoing{Body: []byte(`"world"`)}); err != nil {
		log.Fatal(err)
	}
	if err := w.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output: hello, world
}
