package servicebustest_test

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	sb "github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus/admin"

	sbt "github.com/settle/settle/transport/servicebus/servicebustest"
)

func (r *rig) status(err error, want int) {
	r.t.Helper()
	if e, ok := errors.AsType[*azcore.ResponseError](err); !ok || e.StatusCode != want {
		r.t.Fatalf("got %v, want status %d", err, want)
	}
}

func (r *rig) createQueue(name string, p admin.QueueProperties) error {
	return errOf(r.admin().CreateQueue(r.ctx, name, &admin.CreateQueueOptions{Properties: &p}))
}

func TestAQueueIsCreatedReadUpdatedAndDeleted(t *testing.T) {
	r := start(t, sbt.Config{})
	a := r.admin()
	want := admin.QueueProperties{
		LockDuration: new("PT30S"), MaxSizeInMegabytes: new(int32(2048)), RequiresDuplicateDetection: new(true), RequiresSession: new(true),
		DefaultMessageTimeToLive: new("P1DT1H0.5S"), DeadLetteringOnMessageExpiration: new(true), DuplicateDetectionHistoryTimeWindow: new("PT20S"),
		MaxDeliveryCount: new(int32(4)), EnableBatchedOperations: new(false), Status: new(admin.EntityStatusActive), EnablePartitioning: new(false),
		UserMetadata: new("<mine>"), AutoDeleteOnIdle: new("P10675199DT2H48M5.4775807S"), MaxMessageSizeInKilobytes: new(int64(1024)),
	}
	r.ok(r.createQueue("a/b", want))
	r.status(r.createQueue("A/B", want), http.StatusConflict)
	equal(r, "properties", must(a.GetQueue(r.ctx, "a/b", nil))(r).QueueProperties, want)

	want.MaxDeliveryCount = new(int32(5))
	equal(r, "updated", must(a.UpdateQueue(r.ctx, "a/b", want, nil))(r).QueueProperties, want)
	want.RequiresSession = new(false)
	r.status(errOf(a.UpdateQueue(r.ctx, "a/b", want, nil)), http.StatusBadRequest)

	must(a.DeleteQueue(r.ctx, "a/b", nil))(r)
	equal(r, "deleted queue", must(a.GetQueue(r.ctx, "a/b", nil))(r), nil)
	equal(r, "missing subscription", must(a.GetSubscription(r.ctx, "t", "s", nil))(r), nil)
	r.status(errOf(a.DeleteQueue(r.ctx, "a/b", nil)), http.StatusNotFound)
	r.status(errOf(a.UpdateQueue(r.ctx, "a/b", want, nil)), http.StatusNotFound)
}

func TestInvalidAndUnmodelledSettingsAreRefusedByName(t *testing.T) {
	r := start(t, sbt.Config{})
	for mention, p := range map[string]admin.QueueProperties{
		"lock duration":      {LockDuration: new("PT6M")},
		"ISO 8601":           {LockDuration: new("30s")},
		"MaxDeliveryCount":   {MaxDeliveryCount: new(int32(0))},
		"MaxSizeInMegabytes": {MaxSizeInMegabytes: new(int32(100))},
		"20 seconds":         {DuplicateDetectionHistoryTimeWindow: new("PT5S")},
		"cannot forward":     {ForwardTo: new("nowhere")},
		"AutoDeleteOnIdle":   {AutoDeleteOnIdle: new("PT1M")},
		"authorization rule": {AuthorizationRules: []admin.AuthorizationRule{{KeyName: new("k")}}},
	} {
		err := r.createQueue("q", p)
		if r.status(err, http.StatusBadRequest); !strings.Contains(err.Error(), mention) {
			t.Errorf("%v does not mention %s", err, mention)
		}
	}
	r.status(r.createQueue("-q", admin.QueueProperties{}), http.StatusBadRequest)
}

func TestRuntimePropertiesCountMessages(t *testing.T) {
	r := start(t, sbt.Config{
		Queues: []sbt.Queue{{Name: "q"}},
		Topics: []sbt.Topic{{Name: "t", Subscriptions: []sbt.Subscription{{Name: "s"}}}},
	})
	equal(r, "accessed before any use", must(r.admin().GetQueueRuntimeProperties(r.ctx, "q", nil))(r).AccessedAt, time.Time{})
	later := message("later")
	later.ScheduledEnqueueTime = new(time.Now().Add(time.Hour))
	r.send("q", message("a"), message("b"), message("c"), later)
	r.send("t", message("a"), later)
	receiver := r.receiver("q")
	r.ok(receiver.DeadLetterMessage(r.ctx, r.next(receiver), nil))

	q := must(r.admin().GetQueueRuntimeProperties(r.ctx, "q", nil))(r)
	equal(r, "queue", []int32{q.ActiveMessageCount, q.DeadLetterMessageCount, q.ScheduledMessageCount, int32(q.TotalMessageCount)}, []int32{2, 1, 1, 4})
	topic := must(r.admin().GetTopicRuntimeProperties(r.ctx, "t", nil))(r)
	equal(r, "topic", []int32{topic.SubscriptionCount, topic.ScheduledMessageCount}, []int32{1, 1})
	equal(r, "subscription", must(r.admin().GetSubscriptionRuntimeProperties(r.ctx, "t", "s", nil))(r).ActiveMessageCount, 1)
	equal(r, "tier", must(r.admin().GetNamespaceProperties(r.ctx, nil))(r).SKU, "Standard")
}

func TestEntitiesAreListedInPages(t *testing.T) {
	r := start(t, sbt.Config{
		Queues: []sbt.Queue{{Name: "c"}, {Name: "a"}, {Name: "B"}},
		Topics: []sbt.Topic{{Name: "t", Subscriptions: []sbt.Subscription{{Name: "s"}}}},
	})
	var names []string
	for pager := r.admin().NewListQueuesPager(&admin.ListQueuesOptions{MaxPageSize: 2}); pager.More(); names = append(names, "|") {
		for _, q := range must(pager.NextPage(r.ctx))(r).Queues {
			names = append(names, q.QueueName)
		}
	}
	equal(r, "queues", strings.Join(names, ""), "aB|c|")
	equal(r, "topic", must(r.admin().NewListTopicsPager(nil).NextPage(r.ctx))(r).Topics[0].TopicName, "t")
	equal(r, "subscription", must(r.admin().NewListSubscriptionsPager("t", nil).NextPage(r.ctx))(r).Subscriptions[0].SubscriptionName, "s")
	equal(r, "rule", must(r.admin().NewListRulesPager("t", "s", nil).NextPage(r.ctx))(r).Rules, []admin.RuleProperties{{Name: "$Default", Filter: &admin.TrueFilter{}}})
}

func TestRulesFromTheAdminAPISelectMessages(t *testing.T) {
	r := start(t, sbt.Config{})
	a := r.admin()
	must(a.CreateTopic(r.ctx, "t", nil))(r)
	correlation := &admin.CorrelationFilter{Subject: new("order"), ApplicationProperties: map[string]any{"n": int64(1)}}
	must(a.CreateSubscription(r.ctx, "t", "s", &admin.CreateSubscriptionOptions{Properties: &admin.SubscriptionProperties{
		DefaultRule: &admin.RuleProperties{Name: "first", Filter: correlation},
	}}))(r)
	sql := &admin.SQLFilter{Expression: "n > @least", Parameters: map[string]any{"@least": int64(5)}}
	must(a.CreateRule(r.ctx, "t", "s", &admin.CreateRuleOptions{Name: new("second"), Filter: &admin.FalseFilter{}}))(r)
	must(a.UpdateRule(r.ctx, "t", "s", admin.RuleProperties{Name: "second", Filter: sql}))(r)
	equal[admin.RuleFilter](r, "correlation filter", must(a.GetRule(r.ctx, "t", "s", "first", nil))(r).Filter, correlation)
	equal[admin.RuleFilter](r, "SQL filter", must(a.GetRule(r.ctx, "t", "s", "second", nil))(r).Filter, sql)

	send := func(id, subject string, n int) {
		r.send("t", &sb.Message{MessageID: &id, Subject: &subject, ApplicationProperties: map[string]any{"n": n}})
	}
	send("correlated", "order", 1)
	send("wrong subject", "other", 1)
	send("wrong property", "order", 2)
	send("large", "other", 6)
	must(a.DeleteRule(r.ctx, "t", "s", "second", nil))(r)
	send("large, too late", "other", 6)
	equal(r, "selected", ids(r.peek("t/Subscriptions/s")), []string{"correlated", "large"})

	r.status(errOf(a.CreateRule(r.ctx, "t", "s", &admin.CreateRuleOptions{Name: new("first")})), http.StatusConflict)
	r.status(errOf(a.CreateRule(r.ctx, "t", "s", &admin.CreateRuleOptions{Filter: &admin.SQLFilter{Expression: "n >"}})), http.StatusBadRequest)
	r.status(errOf(a.CreateRule(r.ctx, "t", "s", &admin.CreateRuleOptions{Action: &admin.SQLAction{Expression: "SET n = 1"}})), http.StatusBadRequest)
	must(a.DeleteTopic(r.ctx, "t", nil))(r)
	equal(r, "subscription of a deleted topic", must(a.GetSubscription(r.ctx, "t", "s", nil))(r), nil)
}

func TestChangingAnEntityDetachesItsLinks(t *testing.T) {
	r := startQueue(t, sbt.Queue{})
	sender := r.sender("q")
	r.ok(sender.SendMessage(r.ctx, message("a"), nil))
	must(r.admin().UpdateQueue(r.ctx, "q", admin.QueueProperties{Status: new(admin.EntityStatusSendDisabled)}, nil))(r)
	r.refused(sender.SendMessage(r.ctx, message("b"), nil), "com.microsoft:entity-disabled")
	equal(r, "attaches", r.Calls(sbt.OpAttach, "q"), 2)
	equal(r, "still received", r.next(r.receiver("q")).MessageID, "a")
}

func TestAPartitionedQueueDetectsDuplicatesWithinAPartition(t *testing.T) {
	r := start(t, sbt.Config{})
	r.ok(r.createQueue("q", admin.QueueProperties{EnablePartitioning: new(true), RequiresDuplicateDetection: new(true)}))
	equal(r, "size", *must(r.admin().GetQueue(r.ctx, "q", nil))(r).MaxSizeInMegabytes, 16*1024)
	for _, key := range []string{"x", "y", "x"} {
		r.send("q", &sb.Message{MessageID: new("a"), PartitionKey: &key})
	}
	r.wantCounts("q", sbt.Counts{Active: 2, Duplicates: 1})
}
