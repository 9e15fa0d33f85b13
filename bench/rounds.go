package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// A broker makes the sources of one workload's trials.
type broker interface {
	url() string
	create(ctx context.Context, sources []string, s shape) error
	// clean deletes the trial's sources and whatever a client made beside them.
	clean(ctx context.Context, t trial) error
	close()
}

// A producer is a broker's own client, sending with confirmation.
type producer interface {
	send(ctx context.Context, source string, messages []message) error
	close()
}

func newBroker(t trial) (broker, error) {
	switch t.Broker {
	case onKafka:
		return newKafkaBroker()
	case onRabbitMQ:
		return newRabbitBroker()
	default:
		return newServiceBusBroker(t.Shape)
	}
}

func newProducer(t trial) (producer, error) {
	switch t.Broker {
	case onKafka:
		return newKafkaProducer(t)
	case onRabbitMQ:
		return newRabbitProducer(t.URL)
	default:
		return newServiceBusProducer(t.URL)
	}
}

// serverURL starts the named server if the environment has none.
func serverURL(name string) (string, error) {
	variable := "SETTLE_TEST_" + strings.ToUpper(name)
	if url := os.Getenv(variable); url != "" {
		return url, nil
	}
	up := exec.Command("bash", "-c", `vars=$(../scripts/servers up "$0") && eval "$vars" && printenv "$1"`, name, variable)
	up.Stderr = os.Stderr
	url, err := up.Output()
	if err != nil {
		return "", fmt.Errorf("set %s, or run this from the bench directory so that it can start the server: %w", variable, err)
	}
	return string(bytes.TrimSpace(url)), os.Setenv(variable, string(bytes.TrimSpace(url)))
}

func uniqueName() string { return "bench" + strings.ToLower(rand.Text()[:10]) }

// A stage holds what a workload's trials share.
type stage struct {
	broker broker
	// logs has the Kafka topics that are filled already, since reading leaves them as they are.
	logs map[shape][]string
	// dirty has the trials that are yet to be cleaned up after.
	dirty []trial
}

func (w workload) run(ctx context.Context, o options) (r report, err error) {
	contenders := slices.DeleteFunc(slices.Clone(w.contenders), func(c contender) bool { return o.only != nil && !slices.Contains(o.only, c.name) })
	if len(contenders) == 0 {
		return r, fmt.Errorf("it has no contender named %q", o.only)
	}
	st := &stage{logs: map[shape][]string{}}
	if w.base.Broker != "" {
		if st.broker, err = newBroker(w.base); err != nil {
			return r, err
		}
		defer func() {
			err = errors.Join(err, st.clean(ctx))
			st.broker.close()
		}()
	}

	samples := make([][]sample, len(contenders))
	for round := range o.rounds {
		for turn := range contenders {
			i := (round + turn) % len(contenders) // so that none always follows the same other
			t, c := w.base, contenders[i]
			if t.Client = c.client; c.change != nil {
				c.change(&t)
			}
			if t.Shape.Messages > 0 {
				t.Shape.Messages = max(int(float64(t.Shape.Messages)*o.scale), t.Shape.Sources, 100)
			}
			if i == 0 {
				t.Profile = o.profile
			}
			s, err := st.run(ctx, t)
			if err != nil {
				return r, err
			}
			samples[i] = append(samples[i], s)
		}
	}
	return newReport(w, contenders, samples), nil
}

func (st *stage) clean(ctx context.Context) (err error) {
	for _, t := range st.dirty {
		err = errors.Join(err, st.broker.clean(context.WithoutCancel(ctx), t))
	}
	st.dirty = nil
	return err
}

func (st *stage) run(ctx context.Context, t trial) (s sample, err error) {
	t.Group = uniqueName()
	if t.Store != "" {
		var drop func(int64) error
		if t.StoreURL, drop, err = newStore(ctx, t); err != nil {
			return s, err
		}
		defer func() { err = errors.Join(err, drop(s.Handled)) }()
	}
	if st.broker != nil {
		if t.Broker != onKafka {
			defer func() { err = errors.Join(err, st.clean(ctx)) }()
		}
		if err := st.fill(ctx, &t); err != nil {
			return s, err
		}
	}

	samples := make([]sample, max(t.Processes, 1))
	group, ctx := errgroup.WithContext(ctx)
	for i := range samples {
		group.Go(func() (err error) {
			samples[i], err = spawn(ctx, t)
			return err
		})
	}
	if t.PerSecond > 0 {
		group.Go(func() error { return trickle(ctx, t) })
	}
	err = group.Wait()
	for _, other := range samples[1:] {
		samples[0].PerSecond += other.PerSecond
	}
	return samples[0], err
}

// fill gives the trial its sources, with the backlog that it starts on.
func (st *stage) fill(ctx context.Context, t *trial) error {
	t.URL = st.broker.url()
	backlog := t.PerSecond == 0 && !t.Sends
	defer func() { st.dirty = append(st.dirty, *t) }()
	if t.Sources = st.logs[t.Shape]; backlog && t.Sources != nil {
		return nil
	}
	t.Sources = nil
	for i := range max(t.Shape.Sources, 1) {
		t.Sources = append(t.Sources, fmt.Sprintf("%s-%d", t.Group, i))
	}
	if err := st.broker.create(ctx, t.Sources, t.Shape); err != nil || !backlog {
		return err
	}
	if t.Broker == onKafka {
		st.logs[t.Shape] = t.Sources
	}

	p, err := newProducer(*t)
	if err != nil {
		return err
	}
	defer p.close()
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(4)
	each, n := t.Shape.Messages/len(t.Sources), 0
	t.Shape.Messages = each * len(t.Sources)
	for chunk := range t.Shape.chunks(t.Shape.messages(t.Shape.Messages)) {
		for len(chunk) > 0 {
			source, part := t.Sources[n/each], chunk[:min(len(chunk), each-n%each)]
			group.Go(func() error { return p.send(ctx, source, part) })
			chunk, n = chunk[len(part):], n+len(part)
		}
	}
	return group.Wait()
}

// trickle publishes at the trial's rate, once its client has had time to start.
func trickle(ctx context.Context, t trial) error {
	p, err := newProducer(t)
	if err != nil {
		return err
	}
	defer p.close()
	time.Sleep(1500 * time.Millisecond)
	group, ctx := errgroup.WithContext(ctx)
	ticks := time.NewTicker(time.Second / time.Duration(t.PerSecond))
	defer ticks.Stop()
	for m := range t.Shape.messages(t.PerSecond * int(lightSpan/time.Second)) {
		group.Go(func() error { return p.send(ctx, t.Sources[0], []message{m}) })
		<-ticks.C
	}
	return group.Wait()
}

func spawn(ctx context.Context, t trial) (s sample, err error) {
	spec, err := json.Marshal(t)
	if err != nil {
		return s, err
	}
	self, err := os.Executable()
	if err != nil {
		return s, err
	}
	child := exec.CommandContext(ctx, self)
	child.Env, child.Stderr = append(os.Environ(), trialVariable+"="+string(spec)), os.Stderr
	out, err := child.Output()
	if err == nil {
		err = json.Unmarshal(out, &s)
	}
	return s, err
}

// rawPublish sends the trial's messages through the broker's own client.
func rawPublish(ctx context.Context, t trial, m *meter) error {
	p, err := newProducer(t)
	if err != nil {
		return err
	}
	defer p.close()
	return sendAll(ctx, t, m, func(chunk []message) error { return p.send(ctx, t.Sources[0], chunk) })
}

// sendAll keeps four chunks in flight, and then waits for ctx to end.
func sendAll(ctx context.Context, t trial, m *meter, send func([]message) error) error {
	chunks := slices.Collect(t.Shape.chunks(t.Shape.messages(t.Shape.Messages)))
	for _, chunk := range chunks {
		for i := 0; t.AsCopies && i < len(chunk); i++ {
			chunk[i].headers = copyHeaders(t.Sources[0], chunk[i])
		}
	}
	var group errgroup.Group
	group.SetLimit(4)
	for _, chunk := range chunks {
		group.Go(func() error {
			err := send(chunk)
			m.count(len(chunk))
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}
