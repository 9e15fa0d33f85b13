package main

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

// connectTimeout bounds a call that does not grow with the depth of a queue.
const connectTimeout = 30 * time.Second

type consumer struct {
	source transport.Source
	plan   transport.Plan
}

func (c consumer) String() string {
	return (&deadletter.Manager{Source: c.source.Name, Group: c.source.Group}).String()
}

// consumers returns those that args name, or with no args, all in the configuration.
func (a *app) consumers(args []string) (chosen []consumer, _ error) {
	settings, err := a.load()
	if err != nil {
		return nil, err
	}
	known, unclear := settings.Consumers()
	named := known
	if len(args) > 0 {
		named = nil
	} else if unclear != nil {
		return nil, unclear
	} else if len(known) == 0 || a.literal {
		return nil, usagef(`name a consumer, as "source" or "source/group", or list them in a configuration file`)
	}
	for _, arg := range args {
		// An entry that only the code can complete is no obstacle to a consumer that is spelt out.
		if unclear != nil && !a.literal && !strings.Contains(arg, "/") {
			return nil, unclear
		}
		c, err := a.resolve(arg, known)
		if err != nil {
			return nil, err
		}
		named = append(named, c)
	}
	for _, c := range named {
		chosen = append(chosen, consumer{transport.Source{Name: c.Source, Group: c.Group}, settings.Plan(c)})
	}
	return chosen, nil
}

func (a *app) resolve(arg string, known []worker.Consumer) (worker.Consumer, error) {
	c := worker.Consumer{Source: arg, Group: a.group}
	if !a.literal {
		if i := slices.IndexFunc(known, func(k worker.Consumer) bool { return k.Name == arg || k.Source == arg && k.Group == "" }); i >= 0 {
			return known[i], nil
		}
		if i := strings.LastIndexByte(arg, '/'); i >= 0 {
			c.Source, c.Group = arg[:i], arg[i+1:]
		}
	}
	if c.Source == "" || c.Group == "" && c.Source != arg {
		return c, usagef(`%q is not a consumer; write "source" or "source/group"`, arg)
	}
	if i := slices.IndexFunc(known, func(k worker.Consumer) bool { return k.Source == c.Source && k.Group == c.Group }); i >= 0 {
		return known[i], nil
	}
	return c, nil
}

// completeConsumers offers the configuration's consumers, for the first argument or for all.
func (a *app) completeConsumers(every bool) cobra.CompletionFunc {
	return func(_ *cobra.Command, args []string, _ string) (names []string, _ cobra.ShellCompDirective) {
		if len(args) > 0 && !every {
			return nil, cobra.ShellCompDirectiveDefault
		}
		known, _ := a.consumers(nil) // without a configuration there is nothing to offer
		for _, c := range known {
			names = append(names, c.String())
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

// forConsumers makes cmd run on the consumers that it is given, or on all.
func (a *app) forConsumers(cmd *cobra.Command, run func(context.Context, transport.Transport, []consumer) error) *cobra.Command {
	cmd.ValidArgsFunction = a.completeConsumers(true)
	cmd.RunE = func(cmd *cobra.Command, args []string) error { return a.withConsumers(cmd.Context(), args, run) }
	return cmd
}

func (a *app) withConsumers(ctx context.Context, args []string, run func(context.Context, transport.Transport, []consumer) error) error {
	consumers, err := a.consumers(args)
	if err != nil {
		return err
	}
	broker, err := a.connect()
	if err != nil {
		return err
	}
	return run(ctx, broker, consumers)
}

// forQueue makes cmd run on the dead letters of its first argument.
func (a *app) forQueue(cmd *cobra.Command, run func(ctx context.Context, m *deadletter.Manager, rest []string) error) *cobra.Command {
	if cmd.Args == nil {
		cmd.Args = cobra.ExactArgs(1)
	}
	cmd.ValidArgsFunction = a.completeConsumers(false)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return a.withConsumers(cmd.Context(), args[:1], func(ctx context.Context, broker transport.Transport, c []consumer) error {
			return a.withQueue(ctx, broker, c[0].source, func(m *deadletter.Manager) error { return run(ctx, m, args[1:]) })
		})
	}
	return cmd
}

func (a *app) withQueue(ctx context.Context, broker transport.Transport, source transport.Source, run func(*deadletter.Manager) error) error {
	opening, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	queue, err := broker.DeadLetters(opening, source)
	if err != nil {
		return err
	}
	err = run(&deadletter.Manager{Queue: queue, Source: source.Name, Group: source.Group})
	return cmp.Or(err, a.closeQueue(ctx, queue))
}

// closeQueue explains a long wait, as when RabbitMQ restores the order of a deep
// queue, and lets a signal end it.
func (a *app) closeQueue(ctx context.Context, queue deadletter.Queue) error {
	const short = 2 * time.Second
	closed := make(chan error, 1)
	go func() { closed <- queue.Close() }() // if it is given up on, closing the broker ends it
	select {
	case err := <-closed:
		return err
	case <-time.After(short):
	}
	if ctx.Err() == nil {
		a.say("Putting the letters that were read back in order. Ctrl-C skips this: none is lost, but their order may change.")
	}
	select {
	case err := <-closed:
		return err
	case <-ctx.Done():
		return nil
	}
}
