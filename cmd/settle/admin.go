package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/settle/settle/internal/human"
	"github.com/settle/settle/internal/inert"
	"github.com/settle/settle/transport"
)

// adminTimeout bounds the provisioning or checking of one consumer.
const adminTimeout = 2 * time.Minute

func (a *app) forAdministrator(cmd *cobra.Command, run func(context.Context, transport.Administrator, []consumer) error) *cobra.Command {
	return a.forConsumers(cmd, func(ctx context.Context, broker transport.Transport, consumers []consumer) error {
		admin, ok := broker.(transport.Administrator)
		if !ok {
			return fmt.Errorf("the %s broker has no entities to plan, provision or check", broker.System())
		}
		return run(ctx, admin, consumers)
	})
}

type entityJSON struct {
	Consumer string   `json:"consumer"`
	Kind     string   `json:"kind"`
	Name     string   `json:"name"`
	Purpose  string   `json:"purpose"`
	Rights   []string `json:"rights,omitempty"`
	Settings []string `json:"settings,omitempty"`
}

func entitiesOf(admin transport.Administrator, consumers []consumer) (all []entityJSON, _ error) {
	for _, c := range consumers {
		entities, err := admin.Entities(c.source, c.plan)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", c, err)
		}
		for _, e := range entities {
			all = append(all, entityJSON{c.String(), e.Kind, e.Name, e.Purpose, e.Rights, e.Settings})
		}
	}
	return all, nil
}

func describe(entities []entityJSON) string {
	var text strings.Builder
	for i, e := range entities {
		if i == 0 || e.Consumer != entities[i-1].Consumer {
			fmt.Fprintf(&text, "%s\n", e.Consumer)
		}
		fmt.Fprintf(&text, "  %s %s: %s\n", e.Kind, e.Name, e.Purpose)
		if len(e.Rights) > 0 {
			fmt.Fprintf(&text, "      rights:   %s\n", strings.Join(e.Rights, ", "))
		}
		if len(e.Settings) > 0 {
			fmt.Fprintf(&text, "      settings: %s\n", strings.Join(e.Settings, ", "))
		}
	}
	return inert.Block(text.String(), 16<<20)
}

func (a *app) planCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "plan [CONSUMER...]", Short: "Print the entities and rights that consumers need, without connecting"}
	return a.forAdministrator(cmd, func(_ context.Context, admin transport.Administrator, consumers []consumer) error {
		entities, err := entitiesOf(admin, consumers)
		if err != nil {
			return err
		}
		if a.json {
			return a.writeJSON(entities)
		}
		_, err = fmt.Fprint(a.out, describe(entities))
		return err
	})
}

func (a *app) provisionCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "provision [CONSUMER...]", Short: "Create the entities that are missing; those that exist are not altered"}
	yes := yesFlag(cmd)
	return a.forAdministrator(cmd, func(ctx context.Context, admin transport.Administrator, consumers []consumer) error {
		entities, err := entitiesOf(admin, consumers)
		if err != nil {
			return err
		}
		if !*yes {
			fmt.Fprint(a.log, describe(entities))
			if err := a.confirm(ctx, "Create those of these that are missing on "+a.config.Broker()+"?"); err != nil {
				return err
			}
		}
		for _, c := range consumers {
			ctx, cancel := context.WithTimeout(ctx, adminTimeout)
			err := admin.Provision(ctx, c.source, c.plan)
			cancel()
			if err != nil {
				return fmt.Errorf("%s: %w", c, err)
			}
			if !a.json {
				fmt.Fprintf(a.out, "Provisioned %s.\n", inert.Line(c.String(), 1000))
			}
		}
		if a.json {
			return a.writeJSON(entities)
		}
		return nil
	})
}

type findingJSON struct {
	Consumer string `json:"consumer"`
	Severe   bool   `json:"severe"`
	Entity   string `json:"entity"`
	Problem  string `json:"problem"`
	Fix      string `json:"fix"`
}

func (a *app) checkCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "check [CONSUMER...]", Short: "Connect and report what would lose or stall messages"}
	strict := cmd.Flags().Bool("strict", false, "exit with 3 on a warning too")
	return a.forAdministrator(cmd, func(ctx context.Context, admin transport.Administrator, consumers []consumer) error {
		all, failing := []findingJSON{}, 0
		var failures error
		for _, c := range consumers {
			ctx, cancel := context.WithTimeout(ctx, adminTimeout)
			findings, err := admin.Check(ctx, c.source, c.plan)
			cancel()
			if err != nil {
				failures = errors.Join(failures, fmt.Errorf("%s could not be checked: %w", c, err))
			} else if len(findings) == 0 && !a.json {
				fmt.Fprintf(a.out, "ok       %s\n", inert.Line(c.String(), 1000))
			}
			for _, f := range findings {
				all = append(all, findingJSON{c.String(), f.Severe, f.Entity, f.Problem, f.Fix})
				if f.Severe || *strict {
					failing++
				}
				if !a.json {
					a.printFinding(c, f)
				}
			}
		}
		if a.json {
			failures = errors.Join(failures, a.writeJSON(all))
		}
		if failing > 0 {
			return &exitError{exitAlert, errors.Join(fmt.Errorf("%s to fix", human.Count(failing, "finding")), failures)}
		}
		return failures
	})
}

func (a *app) printFinding(c consumer, f transport.Finding) {
	level := "warning"
	if f.Severe {
		level = "SEVERE"
	}
	fmt.Fprintf(a.out, "%-9s%s\n", level, inert.Line(fmt.Sprintf("%s: %s: %s", c, f.Entity, f.Problem), 2000))
	if f.Fix != "" {
		fmt.Fprintf(a.out, "%-9sfix: %s\n", "", inert.Line(f.Fix, 2000))
	}
}
