// Settle is the operator's command: it reads, redrives and discards dead letters,
// sends and peeks at messages, and sets up and checks a broker's entities.
//
// Run "settle help" for its commands and exit codes.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/settle/settle/config"
	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/inert"
	"github.com/settle/settle/transport"
)

const (
	exitFailed      = 1
	exitUsage       = 2
	exitAlert       = 3
	exitIncomplete  = 4
	exitReturning   = 5
	exitInterrupted = 130
)

const about = `Settle's operator command, for Azure Service Bus, RabbitMQ and Kafka.

The broker comes from --broker, SETTLE_BROKER or the configuration file. A CONSUMER
is "source", "source/group", or the name of a consumer in that file.

Exit codes:
    0  done
    1  failed, or declined at the prompt
    2  wrong arguments
    3  past a threshold of "dlq stats", or a severe finding of "check"
    4  done in part: letters were skipped, or the broker hides some
    5  stopped because redriven messages keep failing
  130  interrupted`

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	a := &app{
		in: os.Stdin, out: os.Stdout, log: os.Stderr,
		canAsk: term.IsTerminal(int(os.Stdin.Fd())), animate: term.IsTerminal(int(os.Stderr.Fd())),
	}
	os.Exit(a.run(ctx, os.Args[1:]))
}

// An app is one run of the command.
type app struct {
	in io.Reader
	// out gets results, and log all that is meant only for a person.
	out, log        io.Writer
	canAsk, animate bool

	file, brokerURL, group string
	// literal is set if --group was given, so that a source may hold a slash.
	literal bool
	json    bool
	// provision, if set, overrides the configuration's.
	provision *transport.Provision

	config     *config.Config
	broker     transport.Transport
	ownsBroker bool
}

func (a *app) run(ctx context.Context, args []string) int {
	started := false
	root := &cobra.Command{
		Use: "settle", Long: about, Version: version(), SilenceErrors: true, SilenceUsage: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups(), refuseEmpty(cmd))
			started, a.literal = err == nil, cmd.Flags().Changed("group")
			// A misspelt group must be an error, and not a new, empty dead-letter queue.
			if cmd.Name() != "send" && cmd.Name() != "check" {
				a.provision = new(transport.ProvisionNone)
			}
			return err
		},
	}
	flags := root.PersistentFlags()
	flags.StringVarP(&a.file, "config", "c", "", "the configuration `file` (default $SETTLE_CONFIG)")
	flags.StringVar(&a.brokerURL, "broker", "", "the broker's `URL` (default $SETTLE_BROKER, which keeps a password out of the process list)")
	flags.StringVarP(&a.group, "group", "g", "", "the consumer's `group`; CONSUMER is then only the source")
	flags.BoolVar(&a.json, "json", false, "write JSON, for scripts")

	dlq := &cobra.Command{
		Use: "dlq", Short: "Read, redrive and discard dead letters",
		Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	dlq.AddCommand(a.statsCommand(), a.groupsCommand(), a.listCommand(), a.showCommand(), a.redriveCommand(),
		a.discardCommand(), a.purgeCommand(), a.exportCommand(), a.importCommand())
	root.AddCommand(dlq, a.consoleCommand(), a.sendCommand(), a.peekCommand(),
		a.planCommand(), a.provisionCommand(), a.checkCommand(), a.schemaCommand(), a.versionCommand())
	root.SetArgs(args)
	root.SetOut(a.out)
	root.SetErr(a.log)

	cmd, err := root.ExecuteContextC(ctx)
	a.disconnect()
	switch {
	case err == nil:
		return 0
	case !started:
		err = usagef("%w\nSee %q.", err, cmd.CommandPath()+" --help")
	case ctx.Err() != nil:
		err = exitf(exitInterrupted, "interrupted: %w", err)
	}
	a.say("settle: %s", inert.Block(err.Error(), 8000))
	return exitCode(err)
}

// An exitError chooses the exit code.
type exitError struct {
	code int
	error
}

func exitf(code int, format string, args ...any) error {
	return &exitError{code, fmt.Errorf(format, args...)}
}

func usagef(format string, args ...any) error { return exitf(exitUsage, format, args...) }

func exitCode(err error) int {
	switch e, chosen := errors.AsType[*exitError](err); {
	case chosen:
		return e.code
	case errors.Is(err, deadletter.ErrReturning):
		return exitReturning
	case errors.Is(err, deadletter.ErrPartial):
		return exitIncomplete
	}
	return exitFailed
}
