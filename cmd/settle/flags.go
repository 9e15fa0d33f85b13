package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/xhit/go-str2duration/v2"

	"github.com/settle/settle/deadletter"
)

// refuseEmpty catches an unset shell variable, which would widen a filter to every letter.
// Without quotes, it makes its flag take the next one as a value.
func refuseEmpty(cmd *cobra.Command) (err error) {
	cmd.Flags().Visit(func(f *pflag.Flag) {
		var values []string
		if list, ok := f.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		} else if f.Value.Type() == "string" {
			values = []string{f.Value.String()}
		}
		for _, value := range values {
			if value == "" && f.Name != "group" {
				err = fmt.Errorf("--%s is empty; give it a value or leave it out", f.Name)
			}
			word, _, _ := strings.Cut(value, "=")
			if name, ok := strings.CutPrefix(word, "--"); ok && cmd.Flags().Lookup(name) != nil {
				err = fmt.Errorf("--%s has no value, since %s is a flag", f.Name, word)
			}
		}
	})
	return err
}

// once refuses a repeat of these flags, which would drop the first value and so widen a change.
func once(cmd *cobra.Command, names ...string) {
	for _, name := range names {
		f := cmd.Flags().Lookup(name)
		f.Value = single{f.Value, f}
	}
}

type single struct {
	pflag.Value
	flag *pflag.Flag
}

func (s single) Set(value string) error {
	if s.flag.Changed {
		return fmt.Errorf("--%s is given twice, and takes one value", s.flag.Name)
	}
	return s.Value.Set(value)
}

func filterFlags(cmd *cobra.Command, f *deadletter.Filter) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.Causes, "cause", nil, "only the failure group with this `id`, as \"dlq groups\" prints it")
	flags.StringArrayVar(&f.Reasons, "reason", nil, "only letters with this `reason`")
	flags.StringArrayVar(&f.Types, "type", nil, "only messages of this `type`")
	flags.StringArrayVar(&f.IDs, "id", nil, "only the message with this `id`")
	flags.StringArrayVar(&f.Refs, "ref", nil, "only the letter with this `ref`, for one with no id of its own")
	flags.StringVar(&f.Text, "text", "", "only letters with this `text` in an id, the error, a header or the body")
	flags.Func("header", "only messages with this header, as `name[=value]`", func(s string) error {
		name, value, hasValue := strings.Cut(s, "=")
		if _, repeated := f.Headers[name]; name == "" || hasValue && value == "" || repeated {
			return errors.New("give each header once, as name or name=value")
		}
		if f.Headers == nil {
			f.Headers = map[string]string{}
		}
		f.Headers[name] = value
		return nil
	})
	flags.Func("since", "only letters that died at or after this `time`: 2h, 7d, 2026-03-01 or 2026-03-01T14:30:00Z", parseTime(&f.Since))
	flags.Func("before", "only letters that died before this `time`", parseTime(&f.Before))
	once(cmd, "text", "since", "before")
}

func parseTime(t *time.Time) func(string) error {
	return func(s string) (err error) {
		var age time.Duration
		if parseDuration(&age)(s) == nil {
			*t = time.Now().Add(-age)
			return nil
		}
		for _, layout := range []string{time.RFC3339Nano, time.DateOnly, "2006-01-02 15:04:05 UTC"} {
			if *t, err = time.Parse(layout, s); err == nil && !t.IsZero() {
				return nil
			}
		}
		return errors.New("give an age such as 90m or 7d, a UTC date such as 2026-03-01, or a time with its zone such as 2026-03-01T14:30:00Z")
	}
}

func parseDuration(d *time.Duration) func(string) error {
	return func(s string) (err error) {
		if *d, err = str2duration.ParseDuration(s); err != nil || *d <= 0 {
			return errors.New("give a positive duration with a unit, such as 30s, 90m, 12h or 7d")
		}
		return nil
	}
}

// limitFlag takes a positive number or "all". Zero is refused, as it could mean either none or all.
func limitFlag(cmd *cobra.Command, limit *int, preset int) {
	*limit = preset
	usage := "stop after `n` messages"
	if preset > 0 {
		usage += fmt.Sprintf(`, or "all" (default %d)`, preset)
	}
	cmd.Flags().FuncP("limit", "n", usage, func(s string) (err error) {
		if *limit, err = strconv.Atoi(s); s != "all" && (err != nil || *limit < 1) {
			return errors.New(`give a positive number, or "all"`)
		}
		return nil
	})
	once(cmd, "limit")
}

func yesFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().BoolP("yes", "y", false, "do not ask for confirmation")
}
