package config

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"
)

// A teeProvider gives each measurement to two providers, since a reader cannot be added to
// one that exists. It covers the kinds of instrument that a worker uses; others reach the first.
type teeProvider struct {
	metric.MeterProvider
	second metric.MeterProvider
}

func (p teeProvider) Meter(name string, options ...metric.MeterOption) metric.Meter {
	return teeMeter{p.MeterProvider.Meter(name, options...), p.second.Meter(name, options...)}
}

type teeMeter struct {
	metric.Meter
	second metric.Meter
}

func both[I, O any](first, second func(string, ...O) (I, error), name string, options []O) (I, I, error) {
	a, errA := first(name, options...)
	b, errB := second(name, options...)
	return a, b, errors.Join(errA, errB)
}

func (m teeMeter) Int64Counter(name string, options ...metric.Int64CounterOption) (metric.Int64Counter, error) {
	a, b, err := both(m.Meter.Int64Counter, m.second.Int64Counter, name, options)
	return teeCounter{a, b}, err
}

func (m teeMeter) Int64Histogram(name string, options ...metric.Int64HistogramOption) (metric.Int64Histogram, error) {
	a, b, err := both(m.Meter.Int64Histogram, m.second.Int64Histogram, name, options)
	return teeIntHistogram{a, b}, err
}

func (m teeMeter) Float64Histogram(name string, options ...metric.Float64HistogramOption) (metric.Float64Histogram, error) {
	a, b, err := both(m.Meter.Float64Histogram, m.second.Float64Histogram, name, options)
	return teeFloatHistogram{a, b}, err
}

func (m teeMeter) Int64ObservableCounter(name string, options ...metric.Int64ObservableCounterOption) (metric.Int64ObservableCounter, error) {
	a, b, err := both(m.Meter.Int64ObservableCounter, m.second.Int64ObservableCounter, name, options)
	return teeObservableCounter{a, halves{a, b}}, err
}

func (m teeMeter) Int64ObservableGauge(name string, options ...metric.Int64ObservableGaugeOption) (metric.Int64ObservableGauge, error) {
	a, b, err := both(m.Meter.Int64ObservableGauge, m.second.Int64ObservableGauge, name, options)
	return teeObservableGauge{a, halves{a, b}}, err
}

func (m teeMeter) RegisterCallback(f metric.Callback, instruments ...metric.Observable) (metric.Registration, error) {
	var registrations [2]metric.Registration
	for side, meter := range []metric.Meter{m.Meter, m.second} {
		own := make([]metric.Observable, len(instruments))
		for i, instrument := range instruments {
			pair, ok := instrument.(paired)
			if !ok {
				return nil, errors.New("config: /metrics takes only integer counters and gauges in a callback")
			}
			own[i] = pair.half(side)
		}
		var err error
		registrations[side], err = meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error { return f(ctx, halfObserver{o, side}) }, own...)
		if err != nil {
			return nil, err
		}
	}
	return teeRegistration{registrations[0], registrations[1]}, nil
}

type (
	teeCounter struct {
		metric.Int64Counter
		second metric.Int64Counter
	}
	teeIntHistogram struct {
		metric.Int64Histogram
		second metric.Int64Histogram
	}
	teeFloatHistogram struct {
		metric.Float64Histogram
		second metric.Float64Histogram
	}
	teeObservableCounter struct {
		metric.Int64ObservableCounter
		halves
	}
	teeObservableGauge struct {
		metric.Int64ObservableGauge
		halves
	}
	teeRegistration struct {
		metric.Registration
		second metric.Registration
	}
	// A halfObserver observes one provider's half of each instrument.
	halfObserver struct {
		metric.Observer
		side int
	}

	paired interface {
		half(side int) metric.Int64Observable
	}
	halves [2]metric.Int64Observable
)

func (h halves) half(side int) metric.Int64Observable { return h[side] }

func (o halfObserver) ObserveInt64(instrument metric.Int64Observable, n int64, options ...metric.ObserveOption) {
	if pair, ok := instrument.(paired); ok {
		o.Observer.ObserveInt64(pair.half(o.side), n, options...)
	}
}

func (r teeRegistration) Unregister() error {
	return errors.Join(r.Registration.Unregister(), r.second.Unregister())
}

// The second provider, which /metrics reads, is always enabled.

func (teeCounter) Enabled(context.Context) bool        { return true }
func (teeIntHistogram) Enabled(context.Context) bool   { return true }
func (teeFloatHistogram) Enabled(context.Context) bool { return true }

func (c teeCounter) Add(ctx context.Context, n int64, options ...metric.AddOption) {
	c.Int64Counter.Add(ctx, n, options...)
	c.second.Add(ctx, n, options...)
}

func (h teeIntHistogram) Record(ctx context.Context, n int64, options ...metric.RecordOption) {
	h.Int64Histogram.Record(ctx, n, options...)
	h.second.Record(ctx, n, options...)
}

func (h teeFloatHistogram) Record(ctx context.Context, x float64, options ...metric.RecordOption) {
	h.Float64Histogram.Record(ctx, x, options...)
	h.second.Record(ctx, x, options...)
}
