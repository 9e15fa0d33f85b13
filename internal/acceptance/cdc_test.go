package acceptance_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"google.golang.org/protobuf/proto"

	"github.com/settle/settle/examples/cdc/shoppb"
	"github.com/settle/settle/internal/testenv"
)

func TestChangeCaptureExample(t *testing.T) {
	t.Parallel()
	stage := testenv.Name(t)
	db := newDatabase(t, inCheckout("examples", "cdc", "schema.sql"))
	client := kafkaFor(t, stage)
	admin := kadm.NewClient(client)
	customers, stock, dead := stage+".shop.customers", stage+".shop.stock", stage+".warehouse.dlq"
	check(t, must(admin.CreateTopics(t.Context(), 3, 1, map[string]*string{"cleanup.policy": new("compact")}, customers, stock)).Error())
	must(admin.CreateTopic(t.Context(), 1, 1, nil, dead))
	for _, acl := range []*kadm.ACLBuilder{
		kadm.NewACLs().Topics(customers, stock).Groups(stage + ".warehouse").Operations(kadm.OpRead),
		kadm.NewACLs().Topics(dead).Operations(kadm.OpWrite),
	} {
		acl.Allow("User:" + testenv.LimitedUser).AllowHosts("*").ResourcePatternType(kadm.ACLPatternLiteral)
		must(admin.CreateACLs(t.Context(), acl))
		t.Cleanup(func() { must(admin.DeleteACLs(context.WithoutCancel(t.Context()), acl)) })
	}

	var records []*kgo.Record
	change := func(topic, id string, value []byte) {
		records = append(records, &kgo.Record{Topic: topic, Key: []byte(id), Value: value})
	}
	produce := func() {
		check(t, client.ProduceSync(t.Context(), records...).FirstErr())
		records = nil
	}
	var wantCustomers []string
	for version := range 10 {
		for n := range 100 {
			id, name := fmt.Sprintf("c%02d", n), fmt.Sprint("version ", version)
			switch {
			case version == 5 && n%2 == 0, version == 9 && n%10 == 0:
				change(customers, id, nil)
				continue
			case version == 9:
				wantCustomers = append(wantCustomers, id+" "+name)
			}
			change(customers, id, must(proto.Marshal(&shoppb.Customer{Name: name})))
		}
	}
	change(stock, "lamp", must(proto.Marshal(&shoppb.Stock{Units: 3})))
	change(stock, "lamp", must(proto.Marshal(&shoppb.Stock{Units: 0}))) // empty, but no tombstone
	change(stock, "sofa", must(proto.Marshal(&shoppb.Stock{Units: 1})))
	change(stock, "sofa", nil)
	produce()

	child := buildExample(t, "cdc").start(t, "STAGE="+stage, "DATABASE_URL="+db.url,
		"KAFKA_URL="+testenv.URL(t, testenv.KafkaSASL), "KAFKA_USER="+testenv.LimitedUser, "KAFKA_PASSWORD="+testenv.LimitedPassword)
	child.Await("consuming")
	stockIsRight := func() bool {
		return slices.Equal(db.column("select id || ' ' || units from stock"), []string{"lamp 0"})
	}
	testenv.Eventually(t, "the tables to match the topics", func() bool {
		return stockIsRight() && slices.Equal(db.column("select id || ' ' || name from customers order by id"), wantCustomers)
	})
	if n := must(strconv.Atoi(db.column("select count(distinct xmin::text)::text from settle_inbox")[0])); n > 250 {
		t.Errorf("1,004 records took %d transactions, so they were not batched", n)
	}

	change(stock, "lamp", []byte{0xff})
	change(stock, "lamp", must(proto.Marshal(&shoppb.Stock{Units: 9})))
	produce()
	child.Await("state=halted")
	change(customers, "new", must(proto.Marshal(&shoppb.Customer{Name: "after the halt"})))
	produce()
	testenv.Eventually(t, "the other topic to go on", func() bool { return len(db.column("select id from customers where id = 'new'")) == 1 })
	stop(t, child, testenv.LimitedPassword, "settle-secret")
	if !stockIsRight() {
		t.Error("a change passed the record that could not be decoded")
	}
}
