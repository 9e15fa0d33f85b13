package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/settle/settle/config/internal/yamlfile"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/worker"
)

// Consumers returns the consumers that the file lists, in order of name, as far as they
// can be known without the code. A name with no dot stands for a source that is not given.
func (c *Config) Consumers() ([]worker.Consumer, error) {
	var consumers []worker.Consumer
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(c.settings.Consumers)) {
		o, consumer := c.settings.Consumers[name], worker.Consumer{Name: name, Source: name}
		if o.Source == nil && strings.Contains(name, ".") {
			errs = append(errs, c.file.At(errors.New("the name may be a source, or a source and a group; add source, and group if it has one"), "consumers", name))
		}
		errs = append(errs, c.override(&consumer))
		consumers = append(consumers, consumer)
	}
	if err := errors.Join(errs...); err != nil {
		return nil, wrap(err)
	}
	return consumers, nil
}

// Plan returns what a worker with this configuration tells its transport about the consumer.
func (c *Config) Plan(consumer worker.Consumer) transport.Plan {
	return consumer.Plan(worker.Config{Grace: c.settings.Grace, Logger: c.options.Logger})
}

// configure is the worker's [worker.Config.Configure].
func (c *Config) configure(consumers []worker.Consumer) error {
	var errs []error
	var names []string
	sources := slices.Clone(c.settings.Destinations)
	for i := range consumers {
		consumer := &consumers[i]
		if c.settings.Consumers[consumer.Name].Batch != nil && consumer.Batch == (worker.Batch{}) {
			errs = append(errs, c.file.At(errors.New("the consumer has no batch handler; remove this, or use HandleBatch"), "consumers", consumer.Name, "batch"))
		}
		errs = append(errs, c.override(consumer))
		names = append(names, consumer.Name)
		sources = append(sources, transport.Source{Name: consumer.Source, Group: consumer.Group}.String())
	}
	errs = append(errs,
		c.unmatched(slices.Sorted(maps.Keys(c.settings.Consumers)), names, "no consumer has this name", "consumers"),
		c.unmatched(c.configuredSources(), sources, "this is no consumer's source or source.group, and is not in destinations", brokerKind(c.settings.Broker), "sources"))
	return wrap(errors.Join(errs...))
}

func (c *Config) unmatched(keys, known []string, problem string, section ...string) error {
	var errs []error
	for _, key := range keys {
		if slices.Contains(known, key) {
			continue
		}
		fix := fmt.Sprintf("remove it, or use one of %q", known)
		if near := yamlfile.Nearest(key, known); near != "" {
			fix = fmt.Sprintf("did you mean %q?", near)
		}
		errs = append(errs, c.file.At(fmt.Errorf("%s; %s", problem, fix), append(section, key)...))
	}
	return errors.Join(errs...)
}

func (c *Config) override(consumer *worker.Consumer) error {
	o, ok := c.settings.Consumers[consumer.Name]
	if !ok {
		return nil
	}
	set(&consumer.Source, o.Source)
	set(&consumer.Group, o.Group)
	set(&consumer.Concurrency, o.Concurrency)
	set(&consumer.Rate, o.Rate)
	set(&consumer.Timeout, o.Timeout)
	set(&consumer.Window, o.Window)
	set(&consumer.WindowBytes, (*int)(o.WindowBytes))
	set(&consumer.OnExhausted, o.OnExhausted)
	set(&consumer.Ordering, o.Ordering)
	set(&consumer.Idempotency, o.Idempotency)
	set(&consumer.SkipConflicts, o.SkipConflicts)
	set(&consumer.Retry.MaxAttempts, o.Retry.MaxAttempts)
	set(&consumer.Retry.Initial, o.Retry.Initial)
	set(&consumer.Retry.Multiplier, o.Retry.Multiplier)
	set(&consumer.Retry.Max, o.Retry.Max)
	set(&consumer.Retry.MaxOutage, o.Retry.MaxOutage)
	set(&consumer.Retry.Mode, o.Retry.Mode)
	if o.Batch != nil {
		set(&consumer.Batch.Size, o.Batch.Size)
		set(&consumer.Batch.Bytes, (*int)(o.Batch.Bytes))
		set(&consumer.Batch.Wait, o.Batch.Wait)
	}
	return c.file.Blame(consumer.Validate(), "consumers", consumer.Name)
}

func set[T any](field, value *T) {
	if value != nil {
		*field = *value
	}
}
