package acceptance_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/google/go-cmp/cmp"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport/servicebus/servicebustest"
)

func TestPaymentsExample(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, inCheckout("examples", "payments", "schema.sql"))
	db.exec("insert into accounts (id) values ('ann')")
	server := serviceBus(t, servicebustest.Config{Topics: []servicebustest.Topic{{
		Name:          "payment-events",
		Subscriptions: []servicebustest.Subscription{{Name: "ledger-service", Sessions: true}, {Name: "fraud"}},
	}}})
	counts := func(subscription string) servicebustest.Counts {
		return must(server.Counts("payment-events/Subscriptions/" + subscription))
	}

	client := must(azservicebus.NewClientFromConnectionString(server.ConnectionString(), nil))
	defer client.Close(t.Context())
	sender := must(client.NewSender("payment-events", nil))
	pay := func(id, account string, cents int) {
		body := fmt.Appendf(nil, `{"account": %q, "cents": %d}`, account, cents)
		check(t, sender.SendMessage(t.Context(), &azservicebus.Message{MessageID: &id, SessionID: &account, Body: body}, nil))
	}
	pay("b1", "bob", 70) // his account is not open yet
	pay("b2", "bob", -70)
	pay("a1", "ann", 100)
	pay("a2", "ann", -60)
	pay("a2", "ann", -60)
	pay("a3", "ann", -60) // more than is left
	pay("a4", "ann", 25)

	listenOnly := server.ConnectionStringFor(servicebustest.Listen)
	_, key, _ := strings.Cut(listenOnly, "SharedAccessKey=")
	key, _, _ = strings.Cut(key, ";")
	env := []string{"SERVICEBUS_CONNECTION=" + listenOnly, "DATABASE_URL=" + db.url}
	payments := buildExample(t, "payments")
	child := payments.start(t, env...)
	child.Await("account bob is not open yet")
	testenv.Eventually(t, "Ann's payments to pass Bob's", func() bool { return counts("ledger-service").Completed == 4 })
	db.exec("insert into accounts (id) values ('bob')")
	testenv.Eventually(t, "Bob's payments", func() bool { return counts("ledger-service").Completed == 6 })
	stop(t, child, key, "settle-secret")
	if got := counts("ledger-service").DeadLetter; got != 1 {
		t.Fatalf("%d dead letters, want the overdraft alone", got)
	}

	check(t, payments.with("-replay").start(t, env...).Wait())
	got := db.column("select payment || ' ' || balance from entries order by account, id")
	if diff := cmp.Diff([]string{"a1 100", "a2 40", "a4 65", "a3 5", "b1 70", "b2 0"}, got); diff != "" {
		t.Errorf("entries (-want +got):\n%s", diff)
	}
	if own, sibling := counts("ledger-service"), counts("fraud"); own.Active+own.DeadLetter != 0 || sibling.Active != 7 {
		t.Errorf("left %+v on the subscription and %+v on its sibling; want nothing, and the 7 that were sent", own, sibling)
	}
}
