package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/internal/human"
	"github.com/settle/settle/internal/inert"
)

// A change is a redrive, import, discard or purge: counted, confirmed, run and reported.
type change struct {
	// ask and did are its verb, as in "Redrive" and "redriven".
	ask, did string
	options  *deadletter.Options
	yes      *bool
	journal  *deadletter.Journal
	// fromFile is set if the letters are not read from the queue.
	fromFile bool
}

func newChange(cmd *cobra.Command, ask, did string, o *deadletter.Options) *change {
	filterFlags(cmd, &o.Filter)
	limitFlag(cmd, &o.Limit, 0)
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "count what would be done, and change nothing")
	cmd.Flags().Func("rate", "at most `n` letters a second", func(s string) (err error) {
		if o.Rate, err = strconv.ParseFloat(s, 64); err != nil || !(o.Rate > 0) {
			return errors.New("give a positive number of letters a second")
		}
		return nil
	})
	once(cmd, "rate")
	return &change{ask: ask, did: did, options: o, yes: yesFlag(cmd)}
}

func (a *app) apply(ctx context.Context, m *deadletter.Manager, c *change, do func() (deadletter.Result, error)) error {
	o := c.options
	var total int64
	if !c.fromFile {
		total = a.depth(ctx, m)
	}
	pass := func() (deadletter.Result, error) {
		bar := a.bar(cmp.Or(int64(o.Limit), total))
		defer bar.clear()
		o.Progress = func(r deadletter.Result) {
			position, label := r.Done, c.did
			if o.Limit == 0 {
				position = r.Scanned
			}
			if o.DryRun {
				label = "found"
			}
			bar.show(position, r.Done, label)
		}
		return do()
	}
	if !o.DryRun && !*c.yes {
		if err := a.mayAsk(); err != nil {
			return err
		}
		var newest time.Time
		o.DryRun, o.Filter.Match = true, func(l *deadletter.Letter) bool {
			if !l.Foreign && l.Record.DeadAt.After(newest) {
				newest = l.Record.DeadAt
			}
			return true
		}
		preview, err := pass()
		o.DryRun = false
		switch {
		case err != nil && !errors.Is(err, deadletter.ErrPartial):
			return err
		case preview.Done == 0:
			return a.report(c, preview, err)
		}
		if !newest.IsZero() {
			a.say("The newest letter that matches died %s.", ago(newest))
		}
		if err := a.confirmChange(ctx, m, c, preview, err != nil); err != nil {
			return err
		}
		// No more are moved than were agreed to, whatever arrives meanwhile. The count alone
		// is not enough: on Kafka a new letter can be read ahead of an old one.
		o.Limit = preview.Done
		o.Filter.Match = func(l *deadletter.Letter) bool { return !l.Record.DeadAt.After(newest) }
		result, failure := pass()
		if failure == nil { // the limit ended the pass before it had seen all that it would skip
			result.Skipped = preview.Skipped
		}
		return a.report(c, result, cmp.Or(failure, err))
	}
	result, err := pass()
	return a.report(c, result, err)
}

func (a *app) confirmChange(ctx context.Context, m *deadletter.Manager, c *change, preview deadletter.Result, partial bool) error {
	a.explain(preview)
	if partial {
		a.say("The broker limits how many dead letters can be read at once, so others may match.")
	}
	return a.confirm(ctx, fmt.Sprintf("%s %s of %s on %s?", c.ask, human.Count(preview.Done, "letter"), m, a.config.Broker()))
}

func (a *app) explain(r deadletter.Result) {
	for _, line := range []struct {
		n    int
		text string
	}{
		{r.Skipped.Keyed, "Skipping %s with a key: later messages with that key may have run. --out-of-order sends them anyway."},
		{r.Skipped.Conflicts, "Skipping %s whose id was handled before with another body. Name one with --id to run it anyway."},
		{r.Skipped.Repeated, "Skipping %s redriven too often before. Raise --max-redrives, or name one with --id."},
		{r.Skipped.Unsendable, `Skipping %s that cannot be sent; "dlq show" says why.`},
		{r.Skipped.Foreign, "Leaving %s of other consumers alone."},
		{r.Distinct, "Taking %s as new, although the id was handled before with another body."},
	} {
		if line.n > 0 {
			a.say(line.text, human.Count(line.n, "letter"))
		}
	}
}

func (a *app) report(c *change, r deadletter.Result, err error) error {
	if _, damaged := errors.AsType[*deadletter.LineError](err); damaged && (c.options.DryRun || r.Done == 0) {
		return err
	}
	var journal string
	if c.journal != nil {
		journal = c.journal.Name()
	}
	a.explain(r)
	if a.json {
		err = cmp.Or(err, a.writeJSON(struct {
			deadletter.Result
			DryRun  bool   `json:"dry_run"`
			Journal string `json:"journal,omitempty"`
		}{r, c.options.DryRun, journal}))
	} else {
		did := c.did
		if c.options.DryRun {
			did = "would be " + did
		}
		fmt.Fprintf(a.out, "%s %s, of %s read.\n", human.Count(r.Done, "letter"), did, number(r.Scanned))
		if journal != "" {
			fmt.Fprintf(a.out, "Journal: %s\n", inert.Line(journal, 1000))
		}
	}
	switch skipped := r.Skipped.Total() - r.Skipped.Foreign; {
	case errors.Is(err, deadletter.ErrReturning):
		return fmt.Errorf("%w; fix the cause and run this again, or pass --keep-going", err)
	case err == nil && skipped > 0:
		return exitf(exitIncomplete, "%s skipped", human.Count(skipped, "letter"))
	}
	return err
}

func redriveFlags(cmd *cobra.Command, o *deadletter.RedriveOptions) {
	flags := cmd.Flags()
	flags.BoolVar(&o.OutOfOrder, "out-of-order", false, "send letters that have a key, although later ones with that key may have run")
	flags.Func("max-redrives", "skip letters already redriven `n` times (default 3)", func(s string) (err error) {
		if o.MaxRedrives, err = strconv.Atoi(s); err != nil || o.MaxRedrives < 1 {
			return errors.New("give a positive number")
		}
		return nil
	})
	flags.Func("trial", "how long to wait after the first 20 letters, to see if they fail again (`duration`, default 500ms)", parseDuration(&o.Trial))
	flags.BoolVar(&o.KeepGoing, "keep-going", false, "go on even if the messages keep failing")
	cmd.MarkFlagsMutuallyExclusive("trial", "keep-going")
}

func (a *app) redriveCommand() *cobra.Command {
	var o deadletter.RedriveOptions
	cmd := &cobra.Command{
		Use: "redrive CONSUMER", Short: "Send dead letters back to the consumer that failed them",
		Example: "  settle dlq redrive orders/billing --cause 5f0c2a91d4 --rate 200",
	}
	c := newChange(cmd, "Redrive", "redriven", &o.Options)
	redriveFlags(cmd, &o)
	return a.forQueue(cmd, func(ctx context.Context, m *deadletter.Manager, _ []string) error {
		return a.apply(ctx, m, c, func() (deadletter.Result, error) { return m.Redrive(ctx, o) })
	})
}

func (a *app) importCommand() *cobra.Command {
	var o deadletter.ImportOptions
	cmd := &cobra.Command{
		Use: "import CONSUMER FILE", Short: "Send an export or a journal to its consumer", Args: cobra.ExactArgs(2),
		Long: "Sends the letters in FILE, or standard input if that is -, as a redrive would. Nothing is sent\nif any line is damaged. Nothing is removed from the dead-letter queue.",
	}
	c := newChange(cmd, "Send", "sent", &o.Options)
	c.fromFile = true
	redriveFlags(cmd, &o.RedriveOptions)
	cmd.Flags().BoolVar(&o.Retarget, "retarget", false, "accept a file that was exported for another consumer")
	return a.forQueue(cmd, func(ctx context.Context, m *deadletter.Manager, name []string) error {
		file, err := a.openRereadable(ctx, name[0])
		if err != nil {
			return err
		}
		defer file.Close()
		err = a.apply(ctx, m, c, func() (deadletter.Result, error) { return m.Import(ctx, file, o) })
		if errors.Is(err, deadletter.ErrOtherConsumer) {
			err = fmt.Errorf("%w; pass --retarget if that is meant", err)
		}
		if _, damaged := errors.AsType[*deadletter.LineError](err); damaged {
			err = fmt.Errorf("%s: %w", name[0], err)
		}
		return err
	})
}

// openRereadable opens a file. It copies standard input or a pipe to a temporary one.
func (a *app) openRereadable(ctx context.Context, name string) (io.ReadSeekCloser, error) {
	in := a.in
	if name != "-" {
		file, err := os.Open(name)
		if err != nil {
			return nil, err
		}
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			return file, nil
		}
		defer file.Close()
		in = file
	}
	file, err := os.CreateTemp("", "settle-import-")
	if err != nil {
		return nil, err
	}
	if _, err := await(ctx, func() (int64, error) { return io.Copy(file, in) }); err != nil {
		return nil, errors.Join(err, temporary{file}.Close())
	}
	return temporary{file}, nil
}

type temporary struct{ *os.File }

func (t temporary) Close() error { return errors.Join(t.File.Close(), os.Remove(t.Name())) }

func (a *app) discardCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "discard CONSUMER", Short: "Write dead letters to a journal, and remove them",
		Example: `  settle dlq discard orders --reason ValidationFailed --why "test orders"`,
	}
	return a.removal(cmd, "Discard", "discarded", func(ctx context.Context, m *deadletter.Manager, o deadletter.DiscardOptions) (deadletter.Result, error) {
		return m.Discard(ctx, o)
	})
}

func (a *app) purgeCommand() *cobra.Command {
	var age time.Duration
	cmd := &cobra.Command{
		Use: "purge CONSUMER", Short: "Discard dead letters past an age",
		Example: `  settle dlq purge orders --older-than 30d --why retention --yes`,
	}
	cmd.Flags().Func("older-than", "the `duration` since a letter died, such as 30d (required)", parseDuration(&age))
	cmd.MarkFlagsOneRequired("older-than")
	once(cmd, "older-than")
	return a.removal(cmd, "Purge", "purged", func(ctx context.Context, m *deadletter.Manager, o deadletter.DiscardOptions) (deadletter.Result, error) {
		return m.Purge(ctx, age, o)
	})
}

func (a *app) removal(cmd *cobra.Command, ask, did string, remove func(context.Context, *deadletter.Manager, deadletter.DiscardOptions) (deadletter.Result, error)) *cobra.Command {
	var o deadletter.DiscardOptions
	c := newChange(cmd, ask, did, &o.Options)
	cmd.Flags().StringVar(&o.Why, "why", "", "the `reason`, for the journal (required)")
	cmd.Flags().StringVar(&o.By, "by", "", "your `name`, for the journal (default user@host)")
	cmd.MarkFlagsOneRequired("why", "dry-run")
	dir := journalFlag(cmd)
	return a.forQueue(cmd, func(ctx context.Context, m *deadletter.Manager, _ []string) error {
		c.journal = m.NewJournal(*dir)
		o.Journal, o.By = c.journal, cmp.Or(o.By, operator())
		err := a.apply(ctx, m, c, func() (deadletter.Result, error) { return remove(ctx, m, o) })
		return errors.Join(err, c.journal.Close())
	})
}

func journalFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("journal-dir", cmp.Or(os.Getenv("SETTLE_JOURNAL_DIR"), "settle-journal"), "the `folder` for journals; also $SETTLE_JOURNAL_DIR")
}

func operator() string {
	name := "uid " + strconv.Itoa(os.Getuid())
	if u, err := user.Current(); err == nil {
		name = u.Username
	}
	host, _ := os.Hostname() // the name alone will do
	return cmp.Or(os.Getenv("SUDO_USER"), name) + "@" + host
}
