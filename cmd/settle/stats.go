package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/human"
	"github.com/settle/settle/transport"
)

type queueStats struct {
	Consumer   string    `json:"consumer"`
	Queue      string    `json:"queue,omitempty"`
	Depth      *int64    `json:"depth,omitempty"`
	Partial    bool      `json:"partial,omitempty"`
	Oldest     time.Time `json:"oldest,omitzero"`
	AgeSeconds int64     `json:"age_seconds,omitempty"`
	Error      string    `json:"error,omitempty"`
}

type thresholds struct {
	// depth is negative, and age zero, if there is none.
	depth int64
	age   time.Duration
}

func (a *app) statsCommand() *cobra.Command {
	most := thresholds{depth: -1}
	cmd := &cobra.Command{
		Use: "stats [CONSUMER...]", Short: "Show the depth and oldest age of dead-letter queues",
		Example: "  settle dlq stats orders/billing --max-depth 0 --max-age 4h",
	}
	cmd.Flags().Func("max-depth", "exit with 3 if a queue holds more than `n` letters", func(text string) (err error) {
		if most.depth, err = strconv.ParseInt(text, 10, 64); err != nil || most.depth < 0 {
			return errors.New("give a count of 0 or more")
		}
		return nil
	})
	cmd.Flags().Func("max-age", "exit with 3 if a letter is older than this `duration`", parseDuration(&most.age))
	return a.forConsumers(cmd, func(ctx context.Context, broker transport.Transport, consumers []consumer) error {
		all := make([]queueStats, len(consumers))
		var readers errgroup.Group
		readers.SetLimit(8)
		for i, c := range consumers {
			readers.Go(func() error { all[i] = a.readStats(ctx, broker, c); return nil })
		}
		if err := errors.Join(readers.Wait(), a.printStats(all)); err != nil {
			return err
		}
		return most.judge(all)
	})
}

func (a *app) readStats(ctx context.Context, broker transport.Transport, c consumer) queueStats {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	var stats deadletter.Stats
	if err := a.withQueue(ctx, broker, c.source, func(m *deadletter.Manager) (err error) {
		stats, err = m.Queue.Stats(ctx)
		return err
	}); err != nil {
		return queueStats{Consumer: c.String(), Error: err.Error()}
	}
	s := queueStats{Consumer: c.String(), Queue: stats.Name, Depth: &stats.Depth, Partial: stats.Partial, Oldest: jsonTime(stats.Oldest)}
	if !s.Oldest.IsZero() {
		s.AgeSeconds = int64(time.Since(s.Oldest).Seconds())
	}
	return s
}

func (a *app) printStats(all []queueStats) error {
	if a.json {
		return a.writeJSON(all)
	}
	t := a.table("CONSUMER", "QUEUE", "DEPTH", "OLDEST")
	for _, s := range all {
		switch {
		case s.Depth == nil:
			t.row(s.Consumer, "", "unknown", "")
		case s.Partial:
			t.row(s.Consumer, s.Queue, number(*s.Depth)+" or more", ago(s.Oldest))
		default:
			t.row(s.Consumer, s.Queue, number(*s.Depth), ago(s.Oldest))
		}
	}
	return t.flush()
}

// judge never passes a queue of which it cannot tell.
func (most thresholds) judge(all []queueStats) error {
	var past, failed, unsure []error
	for _, s := range all {
		switch {
		case s.Depth == nil:
			failed = append(failed, fmt.Errorf("%s: %s", s.Consumer, s.Error))
		case most.depth >= 0 && *s.Depth > most.depth:
			past = append(past, fmt.Errorf("%s has %s, more than %s", s.Consumer, human.Count(*s.Depth, "dead letter"), number(most.depth)))
		case most.age > 0 && !s.Oldest.IsZero() && time.Since(s.Oldest) > most.age:
			past = append(past, fmt.Errorf("%s has a dead letter from %s, older than %v", s.Consumer, ago(s.Oldest), most.age))
		case most.depth >= 0 && s.Partial, most.age > 0 && *s.Depth > 0 && s.Oldest.IsZero():
			unsure = append(unsure, fmt.Errorf("%s may be past a threshold; the broker does not tell its full depth or age", s.Consumer))
		}
	}
	switch problems := errors.Join(errors.Join(past...), errors.Join(failed...), errors.Join(unsure...)); {
	case past != nil:
		return &exitError{exitAlert, problems}
	case failed == nil && unsure != nil:
		return &exitError{exitIncomplete, problems}
	default:
		return problems
	}
}
