package acceptance_test

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/settle/settle/internal/testenv"
)

// A mailAPI refuses one address, and throttles the first two calls for another.
type mailAPI struct {
	mu        sync.Mutex
	throttled []time.Time
	accepted  map[string]int
	tokens    map[string]string
	faults    []string
}

func (a *mailAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var email struct{ To string }
	token := r.Header.Get("Idempotency-Key")
	if err := json.NewDecoder(r.Body).Decode(&email); err != nil || token == "" || a.tokens[email.To] != "" && a.tokens[email.To] != token {
		a.faults = append(a.faults, fmt.Sprintf("a call for %q had token %q and error %v", email.To, token, err))
	}
	a.tokens[email.To] = token
	switch {
	case email.To == "nobody":
		w.WriteHeader(http.StatusUnprocessableEntity)
	case email.To == "busy@example.com" && len(a.throttled) < 2:
		a.throttled = append(a.throttled, time.Now())
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
	default:
		a.accepted[email.To]++
	}
}

func TestMailerExample(t *testing.T) {
	t.Parallel()
	stage, channel := testenv.Name(t), rabbitChannel(t)
	queue, exchange, dead := stage+".notifications.email", stage+".platform.dlx", stage+".platform.dead"
	server := must(url.Parse(testenv.URL(t, testenv.MySQL)))
	password, _ := server.User.Password()
	dsn := fmt.Sprintf("%s:%s@tcp(%s)/", server.User.Username(), password, server.Host)
	db := must(sql.Open("mysql", dsn))
	must(db.Exec("create database " + stage))
	t.Cleanup(func() {
		must(channel.QueueDelete(queue, false, false, false))
		must(channel.QueueDelete(dead, false, false, false))
		check(t, channel.ExchangeDelete(exchange, false, false))
		must(db.Exec("drop database " + stage))
		db.Close()
	})
	check(t, channel.ExchangeDeclare(exchange, "direct", true, false, false, false, nil))
	must(channel.QueueDeclare(dead, true, false, false, false, amqp.Table{"x-queue-type": "classic"}))
	check(t, channel.QueueBind(dead, "dead.email", exchange, false, nil))
	must(channel.QueueDeclare(queue, true, false, false, false,
		amqp.Table{"x-queue-type": "classic", "x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": "dead.email"}))

	api := &mailAPI{accepted: map[string]int{}, tokens: map[string]string{}}
	web := httptest.NewServer(api)
	defer web.Close()
	broker := must(url.Parse(testenv.URL(t, testenv.RabbitMQ)))
	broker.User = url.UserPassword(testenv.LimitedUser, testenv.LimitedPassword)
	child := buildExample(t, "mailer").start(t, "STAGE="+stage, "RABBITMQ_URL="+broker.String(), "MAIL_API="+web.URL, "MYSQL_DSN="+dsn+stage+"?parseTime=true")
	child.Await("consuming")

	must(db.Exec("insert into " + stage + ".opt_outs values ('quiet@example.com')"))
	for _, to := range []string{"ann@example.com", "ann@example.com", "quiet@example.com", "nobody", "busy@example.com"} {
		check(t, channel.Publish("", queue, false, false, amqp.Publishing{MessageId: "to-" + to, Body: fmt.Appendf(nil, `{"to": %q}`, to)}))
	}
	testenv.Eventually(t, "two deliveries", func() bool {
		var n int
		check(t, db.QueryRow("select count(*) from "+stage+".deliveries").Scan(&n))
		return n == 2
	})
	child.Await("OptedOut")
	child.Await("dead-lettered a message")
	stop(t, child, testenv.LimitedPassword, password)

	api.mu.Lock()
	defer api.mu.Unlock()
	if diff := cmp.Diff(map[string]int{"ann@example.com": 1, "busy@example.com": 1}, api.accepted); diff != "" || api.faults != nil {
		t.Errorf("faults %q; emails (-want +got):\n%s", api.faults, diff)
	}
	if gap := api.throttled[1].Sub(api.throttled[0]); gap < time.Second {
		t.Errorf("called again %v after Retry-After: 1", gap)
	}
	letter, found, err := channel.Get(dead, true)
	check(t, err)
	if !found || letter.MessageCount != 0 || letter.MessageId != "to-nobody" || letter.Headers["settle-reason"] != "Undeliverable" || letter.Headers["x-death"] == nil {
		t.Errorf("the other team's queue has %q with headers %v, and %d more; want the undeliverable email alone", letter.MessageId, letter.Headers, letter.MessageCount)
	}
}
