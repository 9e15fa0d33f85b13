package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/deadletter/console"
	"github.com/settle/settle/transport"
)

const tokenVariable = "SETTLE_CONSOLE_TOKEN"

func (a *app) consoleCommand() *cobra.Command {
	var config console.Config
	cmd := &cobra.Command{
		Use: "console [CONSUMER...]", Short: "Serve the dead-letter console",
		Long: "Serves the dead-letter console and prints its address. It asks for the token in\n" + tokenVariable + ", or makes one and puts it in that address.",
	}
	listen := cmd.Flags().String("listen", "127.0.0.1:8377", "the `address` to listen on")
	cmd.Flags().StringArrayVar(&config.Hosts, "host", nil, "a host `name` under which it is reached, besides loopback ones")
	cmd.Flags().BoolVar(&config.ReadOnly, "read-only", false, "turn off redrive and discard")
	dir := journalFlag(cmd)
	return a.forConsumers(cmd, func(ctx context.Context, broker transport.Transport, consumers []consumer) error {
		for _, c := range consumers {
			config.Consumers = append(config.Consumers, console.Consumer{Source: c.source.Name, Group: c.source.Group})
		}
		config.Open = func(ctx context.Context, c console.Consumer) (deadletter.Queue, error) {
			return broker.DeadLetters(ctx, transport.Source{Name: c.Source, Group: c.Group})
		}
		config.Title, config.JournalDir, config.Logger = a.config.Broker(), *dir, slog.New(slog.NewTextHandler(a.log, nil))
		return a.serveConsole(ctx, *listen, config)
	})
}

func (a *app) serveConsole(ctx context.Context, listen string, config console.Config) error {
	given := strings.TrimSpace(os.Getenv(tokenVariable))
	config.Token = cmp.Or(given, rand.Text())
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	defer listener.Close()
	bound := listener.Addr().(*net.TCPAddr)
	host := "localhost"
	if !bound.IP.IsUnspecified() {
		host = bound.IP.String()
		config.Hosts = append(config.Hosts, host)
	}
	c, err := console.New(config)
	if err != nil {
		return err
	}
	if !bound.IP.IsLoopback() {
		a.say("The console speaks plain HTTP and can be reached from other hosts. Put a TLS proxy in front of it.")
	}
	address := "http://" + net.JoinHostPort(host, strconv.Itoa(bound.Port)) + "/"
	if given == "" {
		address += "?token=" + config.Token
	}
	if a.json {
		err = a.writeJSON(map[string]string{"url": address})
	} else {
		_, err = fmt.Fprintln(a.out, address)
	}
	if err == nil {
		server := &http.Server{Handler: c, ReadTimeout: 30 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute}
		defer context.AfterFunc(ctx, func() { _ = server.Close() })() // runs outlive their pages, so no request is worth waiting for
		if err = server.Serve(listener); errors.Is(err, http.ErrServerClosed) {
			err = nil
		}
	}
	return errors.Join(err, c.Close())
}
