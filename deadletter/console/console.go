// Package console is a web page on which an operator reads, redrives and discards
// dead letters. It has no dependency outside the binary.
package console

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"html/template"
	"log/slog"
	"net/http"
	"slices"
	"sync"

	"github.com/settle/settle/deadletter"
)

//go:embed assets pages
var files embed.FS

// A Consumer is a source, or one group of it.
type Consumer struct {
	Source, Group string
}

// String gives "source" or "source/group".
func (c Consumer) String() string {
	return (&deadletter.Manager{Source: c.Source, Group: c.Group}).String()
}

// Config sets up a console. It needs Consumers, Open, and one of Token and Authenticate.
type Config struct {
	// Consumers lists those whose dead letters are shown.
	Consumers []Consumer
	// Open opens a consumer's dead letters, when they are first needed and again
	// after an error. The console closes what it returns.
	Open func(context.Context, Consumer) (deadletter.Queue, error)
	// Title says on every page which system this is, such as "production".
	Title string

	// Token is the secret that signs an operator in, of at least 16 characters. It is
	// typed into the page, or given once as ?token= in its address. A sign-in lasts 12 hours.
	Token string
	// Authenticate replaces Token in a server that knows its users. The name goes
	// into the journal and the log.
	Authenticate func(*http.Request) (name string, ok bool)
	// Hosts lists the host names under which the console is reached, without ports.
	// Loopback names are always allowed, and any other is refused.
	Hosts []string

	// ReadOnly turns off redrive and discard.
	ReadOnly bool
	// JournalDir is where discarded letters are written first. Empty turns off discard.
	JournalDir string
	// Logger gets a record of each change. Nil means [slog.Default].
	Logger *slog.Logger
}

const minToken = 16

func (c *Config) validate() error {
	switch {
	case len(c.Consumers) == 0 || c.Open == nil:
		return errors.New("console: Config needs Consumers to show, and Open")
	case slices.ContainsFunc(c.Consumers, func(c Consumer) bool { return c.Source == "" }):
		return errors.New("console: one of Config.Consumers has no Source")
	case (c.Token == "") == (c.Authenticate == nil):
		return errors.New("console: set one of Config.Token and Config.Authenticate; crypto/rand.Text makes a token")
	case c.Token != "" && len(c.Token) < minToken:
		return fmt.Errorf("console: the token has %d characters; use at least %d", len(c.Token), minToken)
	}
	return nil
}

// A Console is an [http.Handler]. Its links are relative, so it can be mounted
// under any path that ends in a slash, with [http.StripPrefix].
type Console struct {
	config  Config
	desks   []*desk
	pages   *template.Template
	handler http.Handler

	// ctx ends with Close. Background work runs under it, counted by tasks.
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup

	// mu guards all that changes in the console and in its desks, scans and jobs.
	mu    sync.Mutex
	scans []*scan // least recently used first
	jobs  []*job  // oldest first
}

// New returns a console. It does not connect until a page is asked for.
func New(config Config) (*Console, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	if config.Logger == nil {
		config.Logger = slog.Default()
	}
	pages, err := template.New("").Funcs(templateFuncs()).ParseFS(files, "pages/*.html")
	if err != nil {
		return nil, err
	}
	c := &Console{config: config, pages: pages}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	for _, consumer := range config.Consumers {
		if c.deskOf(consumer) == nil {
			c.desks = append(c.desks, &desk{Consumer: consumer, turn: make(chan struct{}, 1)})
		}
	}

	mux := http.NewServeMux()
	mux.Handle("GET /assets/{file}", http.FileServerFS(files))
	mux.HandleFunc("POST /signin", c.signIn)
	for pattern, serve := range map[string]action{
		"GET /{$}":     c.overview,
		"GET /queue":   c.queue,
		"GET /letter":  c.letter,
		"GET /confirm": c.confirm,
		"GET /job":     c.showJob,
		"POST /rescan": c.rescan,
		"POST /start":  c.start,
		"POST /stop":   c.stop,
		"/":            notFound,
	} {
		mux.Handle(pattern, c.signedIn(serve))
	}
	c.handler = c.guard(mux)
	return c, nil
}

func (c *Console) ServeHTTP(w http.ResponseWriter, r *http.Request) { c.handler.ServeHTTP(w, r) }

// Close stops any redrive or discard after its current batch, and closes the queues.
func (c *Console) Close() error {
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	c.tasks.Wait()

	c.mu.Lock()
	defer c.mu.Unlock()
	var errs []error
	for _, d := range c.desks {
		if d.link != nil {
			errs, d.link = append(errs, d.link.queue.Close()), nil
		}
	}
	return errors.Join(errs...)
}

// A task is work in the background.
type task struct {
	cancel context.CancelFunc
	done   chan struct{}
	// err is set before done is closed.
	err error
}

// spawn starts a task. The caller holds c.mu.
func (c *Console) spawn(work func(context.Context) error) *task {
	ctx, cancel := context.WithCancel(c.ctx)
	t := &task{cancel: cancel, done: make(chan struct{})}
	if ctx.Err() != nil {
		t.err = errors.New("the console is shutting down")
		close(t.done)
		return t
	}
	c.tasks.Go(func() {
		defer close(t.done)
		defer cancel()
		t.err = work(ctx)
	})
	return t
}

// state tells whether the task is running, and if not, how it ended.
func (t *task) state() (running bool, err error) {
	select {
	case <-t.done:
		return false, t.err
	default:
		return true, nil
	}
}

func (t *task) running() bool {
	running, _ := t.state()
	return running
}

func (t *task) wait(ctx context.Context) {
	select {
	case <-t.done:
	case <-ctx.Done():
	}
}
