// Command bench runs Settle, its peers and hand-written client loops side by side, and
// prints their ratios. Each run is a fresh process, and contenders take turns.
//
//	go run . [flags] [workload or prefix...]
//
// It uses the servers that the SETTLE_TEST_ variables name, or else starts them with
// scripts/servers. docs/performance.md describes the method.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

type options struct {
	rounds  int
	scale   float64
	only    []string
	profile string
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	if spec := os.Getenv(trialVariable); spec != "" {
		return runTrial(spec)
	}
	var o options
	pflag.IntVar(&o.rounds, "rounds", 3, "runs of each contender")
	pflag.Float64Var(&o.scale, "scale", 1, "multiplies the number of messages")
	pflag.StringSliceVar(&o.only, "only", nil, "run only the contenders with these names")
	pflag.StringVar(&o.profile, "cpuprofile", "", "write the first contender's CPU profile to this file")
	asJSON := pflag.Bool("json", false, "print JSON Lines instead of tables")
	chart := pflag.String("chart", "", "draw the results as SVG in this file")
	list := pflag.Bool("list", false, "list the workloads")
	pflag.Parse()

	if *list {
		for _, w := range workloads() {
			fmt.Printf("%-26s %s\n", w.name, w.about)
		}
		return nil
	}
	if o.rounds < 1 || !(o.scale > 0) {
		return fmt.Errorf("--rounds is %d and --scale is %v; both must be positive", o.rounds, o.scale)
	}
	chosen, err := choose(pflag.Args())
	if err != nil {
		return err
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	var reports []report
	for _, w := range chosen {
		r, err := w.run(ctx, o)
		if err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
		if reports = append(reports, r); *asJSON {
			err = json.NewEncoder(os.Stdout).Encode(r)
		} else {
			err = r.print(os.Stdout)
		}
		if err != nil {
			return err
		}
	}
	if *chart == "" {
		return nil
	}
	return os.WriteFile(*chart, drawChart(reports), 0o644)
}

// choose takes a name, or a prefix that ends at a slash. With none it gives the targets.
func choose(names []string) (chosen []workload, err error) {
	if len(names) == 0 {
		return targets(), nil
	}
	for _, name := range names {
		matching := slices.DeleteFunc(workloads(), func(w workload) bool {
			return name != "all" && w.name != name && !strings.HasPrefix(w.name, strings.TrimSuffix(name, "/")+"/")
		})
		if len(matching) == 0 {
			return nil, fmt.Errorf("no workload is named %q; --list shows them", name)
		}
		chosen = append(chosen, matching...)
	}
	return chosen, nil
}
