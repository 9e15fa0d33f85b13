package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/inert"
	"github.com/settle/settle/internal/stamp"
	"github.com/settle/settle/transport"
)

// maxBody is the largest body that send reads.
const maxBody = 128 << 20

func (a *app) sendCommand() *cobra.Command {
	var m handler.Outgoing
	cmd := &cobra.Command{
		Use: "send DESTINATION [BODY]", Short: "Publish one message to a queue or topic", Args: cobra.RangeArgs(1, 2),
		Example: `  settle send orders '{"quantity": 2}' --type OrderPlaced --id order-17`,
	}
	flags := cmd.Flags()
	file := flags.StringP("file", "f", "", "read the body from this `file`; - is standard input")
	flags.StringVar(&m.ID, "id", "", "the message `id` (default a random one)")
	flags.StringVar(&m.Type, "type", "", "the message `type`")
	flags.StringVar(&m.Key, "key", "", "the `key` that orders it")
	flags.StringVar(&m.CorrelationID, "correlation-id", "", "the correlation `id`")
	flags.StringVar(&m.ContentType, "content-type", "", "the body's media `type`")
	flags.Func("delay", "keep it from handlers for this `duration`", parseDuration(&m.Delay))
	flags.Func("ttl", "dead-letter it if it is not handled within this `duration`", parseDuration(&m.TTL))
	flags.Func("header", "add a text header, as `name=value`", func(s string) error {
		name, value, ok := strings.Cut(s, "=")
		if !ok || name == "" {
			return errors.New("write it as name=value")
		}
		m.Headers = append(m.Headers, handler.Header{Key: name, Value: value})
		return nil
	})
	yes := yesFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		switch {
		case a.literal:
			return usagef("a message goes to every group of its destination; leave out --group")
		case (len(args) == 2) == (*file != ""):
			return usagef("give the body once: as an argument, or with --file")
		case *file == "":
			m.Body = []byte(args[1])
		default:
			if m.Body, err = await(cmd.Context(), func() ([]byte, error) { return a.readBody(*file) }); err != nil {
				return err
			}
		}
		return a.send(cmd.Context(), args[0], m, *yes)
	}
	return cmd
}

func (a *app) readBody(name string) ([]byte, error) {
	in := a.in
	if name != "-" {
		file, err := os.Open(name)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		in = file
	}
	body, err := io.ReadAll(io.LimitReader(in, maxBody+1))
	if len(body) > maxBody {
		return nil, fmt.Errorf("the body is larger than %s", humanize.IBytes(maxBody))
	}
	return body, err
}

func (a *app) send(ctx context.Context, destination string, m handler.Outgoing, yes bool) error {
	broker, err := a.connect()
	if err != nil {
		return err
	}
	if !yes {
		size := humanize.IBytes(uint64(len(m.Body)))
		if err := a.confirm(ctx, fmt.Sprintf("Send %s to %s on %s?", size, destination, a.config.Broker())); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	m.ID = cmp.Or(m.ID, rand.Text())
	if err := broker.Publish(ctx, destination, m); err != nil {
		return fmt.Errorf("send %s: %w", m.ID, err)
	}
	if a.json {
		return a.writeJSON(map[string]string{"id": m.ID})
	}
	_, err = fmt.Fprintf(a.out, "Sent %s.\n", inert.Line(m.ID, 1000))
	return err
}

type headerJSON struct {
	Key   string `json:"key"`
	Type  string `json:"type"`
	Value string `json:"value"`
}

type messageJSON struct {
	ID            string       `json:"id"`
	Type          string       `json:"type,omitempty"`
	Key           string       `json:"key,omitempty"`
	CorrelationID string       `json:"correlation_id,omitempty"`
	ContentType   string       `json:"content_type,omitempty"`
	Origin        string       `json:"origin,omitempty"`
	EnqueuedAt    time.Time    `json:"enqueued_at,omitzero"`
	Headers       []headerJSON `json:"headers,omitempty"`
	Size          int          `json:"size"`
	Body          *string      `json:"body,omitempty"`
	BodyBase64    []byte       `json:"body_base64,omitempty"`
}

func newMessageJSON(m *handler.Message, withBody bool) messageJSON {
	j := messageJSON{
		ID: m.ID, Type: m.Type, Key: m.Key, CorrelationID: m.CorrelationID, ContentType: m.ContentType,
		Origin: m.Origin.String(), EnqueuedAt: jsonTime(m.EnqueuedAt), Size: len(m.Body),
	}
	for _, h := range m.Headers {
		kind, text := inert.Value(h.Value)
		j.Headers = append(j.Headers, headerJSON{h.Key, kind, text})
	}
	if withBody && m.Body != nil {
		if text := string(m.Body); inert.IsText(text) {
			j.Body = &text
		} else {
			j.BodyBase64 = m.Body
		}
	}
	return j
}

func (a *app) peekCommand() *cobra.Command {
	var limit int
	cmd := &cobra.Command{Use: "peek CONSUMER", Short: "Show the messages that wait for a consumer, and leave them there", Args: cobra.ExactArgs(1)}
	limitFlag(cmd, &limit, 10)
	body := cmd.Flags().Bool("body", false, "show each message in full, with its body")
	return a.forConsumers(cmd, func(ctx context.Context, broker transport.Transport, c []consumer) error {
		peeker, ok := broker.(transport.Peeker)
		if !ok {
			return fmt.Errorf("%s cannot show a waiting message without harming it", broker.System())
		}
		t := a.table("ENQUEUED", "ID", "TYPE", "KEY", "SIZE")
		n, err := take(peeker.Peek(ctx, c[0].source), limit, func(m *handler.Message) (err error) {
			stamp.Restore(m)
			switch {
			case a.json:
				err = a.writeJSON(newMessageJSON(m, *body))
			case *body:
				var s sheet
				s.envelope(m)
				s.content(m, true)
				_, err = fmt.Fprintln(a.out, s.String())
			default:
				t.row(moment(m.EnqueuedAt), m.ID, m.Type, m.Key, humanize.IBytes(uint64(len(m.Body))))
			}
			return err
		})
		return a.ended(n, limit, "waiting messages", cmp.Or(t.flush(), err))
	})
}
