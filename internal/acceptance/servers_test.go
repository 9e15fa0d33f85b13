package acceptance_test

import (
	"context"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/rabbitmq"
	"github.com/settle/settle/transport/servicebus/servicebustest"
	"github.com/settle/settle/worker"
)

// onEachBroker gives test the URL of each broker, and afterwards deletes what was made for source.
func onEachBroker(t *testing.T, source transport.Source, test func(t *testing.T, url string)) {
	for name, url := range map[string]func(*testing.T) string{
		"memory":     func(*testing.T) string { return "memory://" },
		"servicebus": func(t *testing.T) string { return serviceBus(t, servicebustest.Config{}).ConnectionString() },
		"rabbitmq":   func(t *testing.T) string { return rabbitFor(t, source) },
		"kafka": func(t *testing.T) string {
			kafkaFor(t, source.Name)
			return testenv.URL(t, testenv.Kafka)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, url(t))
		})
	}
}

func serviceBus(t *testing.T, config servicebustest.Config) *servicebustest.Server {
	server := must(servicebustest.Start(config))
	t.Cleanup(server.Close)
	return server
}

func rabbitChannel(t *testing.T) *amqp.Channel {
	connection := must(amqp.Dial(testenv.URL(t, testenv.RabbitMQ)))
	t.Cleanup(func() { connection.Close() })
	return must(connection.Channel())
}

// rabbitFor returns RabbitMQ's URL, and deletes the source's entities after the test.
func rabbitFor(t *testing.T, source transport.Source) string {
	url, channel := testenv.URL(t, testenv.RabbitMQ), rabbitChannel(t)
	broker := must(rabbitmq.New(rabbitmq.Config{URL: url}))
	defer broker.Close()
	entities := must(broker.Entities(source, worker.Consumer{Source: source.Name, Group: source.Group}.Plan(worker.Config{})))
	t.Cleanup(func() {
		for _, e := range entities {
			switch {
			case !strings.HasPrefix(e.Name, source.Name):
			case e.Kind == "exchange":
				check(t, channel.ExchangeDelete(e.Name, false, false))
			default:
				must(channel.QueueDelete(e.Name, false, false, false))
			}
		}
	})
	return url
}

// kafkaFor returns a super user's client, and after the test deletes the topics and groups
// that are called name or start with it and a dot.
func kafkaFor(t *testing.T, name string) *kgo.Client {
	client := must(kgo.NewClient(kgo.SeedBrokers(testenv.Host(t, testenv.Kafka))))
	t.Cleanup(func() {
		defer client.Close()
		ctx, admin := context.WithoutCancel(t.Context()), kadm.NewClient(client)
		for _, topic := range must(admin.ListTopics(ctx)).Names() {
			if strings.HasPrefix(topic+".", name+".") {
				must(admin.DeleteTopics(ctx, topic))
			}
		}
		for _, group := range must(admin.ListGroups(ctx)).Groups() {
			if strings.HasPrefix(group+".", name+".") {
				must(admin.DeleteGroups(ctx, group))
			}
		}
	})
	return client
}

// A database is a PostgreSQL schema of the test's own.
type database struct {
	t    *testing.T
	conn *pgx.Conn
	url  string
}

func newDatabase(t *testing.T, schemaFile string) database {
	name, u := testenv.Name(t), must(url.Parse(testenv.URL(t, testenv.Postgres)))
	query := u.Query()
	query.Set("search_path", name)
	u.RawQuery = query.Encode()
	db := database{t, must(pgx.Connect(t.Context(), u.String())), u.String()}
	db.exec("create schema " + name + ";" + string(must(os.ReadFile(schemaFile))))
	t.Cleanup(func() {
		db.exec("drop schema " + name + " cascade")
		db.conn.Close(context.WithoutCancel(t.Context()))
	})
	return db
}

func (db database) exec(sql string) {
	db.t.Helper()
	_, err := db.conn.Exec(context.WithoutCancel(db.t.Context()), sql)
	check(db.t, err)
}

// column runs a query for one column of text.
func (db database) column(sql string) []string {
	return must(pgx.CollectRows(must(db.conn.Query(db.t.Context(), sql)), pgx.RowTo[string]))
}
