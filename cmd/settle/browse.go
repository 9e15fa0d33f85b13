package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/human"
	"github.com/settle/settle/internal/inert"
)

// depth returns how many letters a progress bar should expect, or zero.
func (a *app) depth(ctx context.Context, m *deadletter.Manager) int64 {
	if !a.animate {
		return 0
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	stats, err := m.Queue.Stats(ctx)
	if err != nil || stats.Partial {
		return 0
	}
	return stats.Depth
}

// matchBar is for work that counts only the letters that match.
func (a *app) matchBar(ctx context.Context, m *deadletter.Manager, f deadletter.Filter) *bar {
	if !reflect.ValueOf(f).IsZero() {
		return a.bar(0)
	}
	return a.bar(a.depth(ctx, m))
}

type groupJSON struct {
	Cause   string    `json:"cause"`
	Count   int       `json:"count"`
	AtLeast bool      `json:"at_least,omitempty"`
	Keyed   int       `json:"keyed"`
	Foreign int       `json:"foreign"`
	Reason  string    `json:"reason"`
	Pattern string    `json:"pattern"`
	Example string    `json:"example"`
	First   time.Time `json:"first,omitzero"`
	Last    time.Time `json:"last,omitzero"`
}

type summaryJSON struct {
	Total   int         `json:"total"`
	Other   int         `json:"other"`
	Partial bool        `json:"partial"`
	Groups  []groupJSON `json:"groups"`
}

func (a *app) groupsCommand() *cobra.Command {
	var f deadletter.Filter
	cmd := &cobra.Command{Use: "groups CONSUMER", Short: "Sort dead letters by the cause of their failure"}
	filterFlags(cmd, &f)
	return a.forQueue(cmd, func(ctx context.Context, m *deadletter.Manager, _ []string) error {
		bar := a.matchBar(ctx, m, f)
		s, err := m.Groups(ctx, f, func(s deadletter.Summary) { bar.show(s.Total, s.Total, "read") })
		bar.clear()
		if err != nil && s.Total == 0 {
			return err
		}
		if !a.json {
			return cmp.Or(a.printGroups(s), err)
		}
		out := summaryJSON{Total: s.Total, Other: s.Other, Partial: err != nil, Groups: []groupJSON{}}
		for _, g := range s.Groups {
			out.Groups = append(out.Groups, groupJSON{g.ID, g.Count, g.AtLeast, g.Keyed, g.Foreign, g.Reason, g.Pattern, g.Example, g.First.UTC(), g.Last.UTC()})
		}
		return cmp.Or(a.writeJSON(out), err)
	})
}

func (a *app) printGroups(s deadletter.Summary) error {
	const shown = 50
	t, rest, foreign := a.table("CAUSE", "LETTERS", "FIRST", "LAST", "REASON", "PATTERN"), s.Total, 0
	for _, g := range s.Groups[:min(len(s.Groups), shown)] {
		count := number(g.Count)
		if g.AtLeast {
			count += "+"
		}
		t.row(g.ID, count, ago(g.First), ago(g.Last), g.Reason, g.Pattern)
		rest, foreign = rest-g.Count, foreign+g.Foreign
	}
	err := t.flush()
	if s.Total == 0 {
		a.say("No dead letters found.")
	}
	if rest > 0 {
		a.say("Smaller groups hold another %s; --json lists more of them.", human.Count(rest, "letter"))
	}
	if foreign > 0 {
		a.say("The queue is shared, and other consumers own %s of these.", number(foreign))
	}
	return err
}

type letterJSON struct {
	Ref      string    `json:"ref"`
	ID       string    `json:"id"`
	Type     string    `json:"type,omitempty"`
	Key      string    `json:"key,omitempty"`
	Origin   string    `json:"origin,omitempty"`
	Foreign  bool      `json:"foreign,omitempty"`
	DeadAt   time.Time `json:"dead_at,omitzero"`
	Attempts int       `json:"attempts"`
	Redrives int       `json:"redrives"`
	Cause    string    `json:"cause"`
	Reason   string    `json:"reason"`
	Error    string    `json:"error,omitempty"`
	TraceID  string    `json:"trace_id,omitempty"`
}

func (a *app) listCommand() *cobra.Command {
	var f deadletter.Filter
	var limit int
	cmd := &cobra.Command{Use: "list CONSUMER", Short: "List dead letters, without their bodies"}
	filterFlags(cmd, &f)
	limitFlag(cmd, &limit, 50)
	return a.forQueue(cmd, func(ctx context.Context, m *deadletter.Manager, _ []string) error {
		t := a.table("DIED", "ID", "TYPE", "ORIGIN", "ATTEMPTS", "REASON", "ERROR")
		n, err := take(m.List(ctx, f), limit, func(l *deadletter.Letter) error {
			msg, r := &l.Message, &l.Record
			if a.json {
				return a.writeJSON(letterJSON{
					l.Ref, msg.ID, msg.Type, msg.Key, msg.Origin.String(), l.Foreign,
					jsonTime(r.DeadAt), r.Attempts, msg.Redrives, l.Cause().ID, r.Reason, r.Error, r.TraceID,
				})
			}
			origin := msg.Origin.Entity
			if l.Foreign {
				origin += " (other consumer)"
			}
			t.row(moment(r.DeadAt), cmp.Or(msg.ID, "--ref "+l.Ref), msg.Type, origin, strconv.Itoa(r.Attempts), r.Reason, inert.Line(r.Error, 100))
			return nil
		})
		return a.ended(n, limit, "dead letters", cmp.Or(t.flush(), err))
	})
}

func (a *app) showCommand() *cobra.Command {
	var o deadletter.ExportOptions
	cmd := &cobra.Command{
		Use: "show CONSUMER [ID]", Short: "Show all about a dead letter", Args: cobra.RangeArgs(1, 2),
		Long:    "Shows the first dead letter that matches. With --json it is written as \"dlq export\" would, body included.",
		Example: "  settle dlq show orders order-17 --body\n  settle dlq show orders --cause 5f0c2a91d4",
	}
	filterFlags(cmd, &o.Filter)
	limitFlag(cmd, &o.Limit, 1)
	body := cmd.Flags().Bool("body", false, "show the body too")
	return a.forQueue(cmd, func(ctx context.Context, m *deadletter.Manager, id []string) (err error) {
		o.Filter.IDs = append(o.Filter.IDs, id...)
		var n int
		if a.json {
			n, err = m.Export(ctx, a.out, o)
		} else {
			n, err = take(m.List(ctx, o.Filter), o.Limit, func(l *deadletter.Letter) error { return a.printLetter(l, *body) })
		}
		if n == 0 && err == nil {
			return errors.New("no dead letter matches")
		}
		return err
	})
}

func (a *app) exportCommand() *cobra.Command {
	var o deadletter.ExportOptions
	cmd := &cobra.Command{Use: "export CONSUMER", Short: "Copy dead letters to a JSON Lines file; they stay in the queue"}
	filterFlags(cmd, &o.Filter)
	limitFlag(cmd, &o.Limit, 0)
	name := cmd.Flags().StringP("output", "o", "-", "a new `file` to write, which only you can read; - is standard output")
	return a.forQueue(cmd, func(ctx context.Context, m *deadletter.Manager, _ []string) error {
		if *name == "-" {
			_, err := m.Export(ctx, a.out, o)
			return err
		}
		file, err := os.OpenFile(*name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if errors.Is(err, os.ErrExist) {
			return fmt.Errorf("%s exists already; choose another name, or delete it", *name)
		} else if err != nil {
			return err
		}
		bar := a.matchBar(ctx, m, o.Filter)
		o.Progress = func(n int) { bar.show(n, n, "exported") }
		n, err := m.Export(ctx, file, o)
		bar.clear()
		err = cmp.Or(errors.Join(file.Sync(), file.Close()), err)
		switch {
		case err != nil && n == 0:
			return errors.Join(err, os.Remove(*name))
		case a.json:
			return cmp.Or(a.writeJSON(struct {
				Done    int  `json:"done"`
				Partial bool `json:"partial"`
			}{n, err != nil}), err)
		}
		fmt.Fprintf(a.out, "Exported %s to %s.\n", human.Count(n, "letter"), inert.Line(*name, 1000))
		return err
	})
}
