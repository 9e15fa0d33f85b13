package main

import (
	"context"
	"log"
	"os"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/worker"
)

func main() {
	broker, err := rabbitmq.New(rabbitmq.Config{URL: os.Args[1]})
	if err != nil {
		log.Fatal(err)
	}
	w := worker.New(broker, worker.Config{})
	w.Handle(worker.Consumer{Source: "orders"}, handler.JSON(func(context.Context, string) error { return nil }))
	log.Print(w.Run(context.Background()), broker.Close())
}
