package kafka_test

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/transport"
	"github.com/settle/settle/transport/kafka"
)

func provision(p transport.Provision) func(*kafka.Config) {
	return func(c *kafka.Config) { c.Provision = p }
}

func openError(t *testing.T, k *kafka.Transport, source transport.Source) error {
	r, err := k.Open(t.Context(), source, plan())
	if err == nil {
		check(t, r.Close(t.Context()))
	}
	return err
}

func wantError(t *testing.T, err, cause error, parts ...string) {
	t.Helper()
	if err == nil || cause != nil && !errors.Is(err, cause) {
		t.Fatalf("got %v, want an error (%v)", err, cause)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%q is not in: %v", part, err)
		}
	}
}

func TestConsumerDoesNotStartWhereItWouldLoseMessages(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := transport.Source{Name: c.name(t)}
		wantError(t, openError(t, c.connect(t), source), transport.ErrNotFound, `"`+source.Name+`"`)
		same(t, "a misspelt source got side topics", c.has(t, source.Name+".dlq"), false)

		c.create(t, source.Name, 1)
		wantError(t, openError(t, c.connect(t, provision(transport.ProvisionNone)), source), transport.ErrNotFound, source.Name+".dlq", "DeadLetterTopic")
		wantError(t, openError(t, c.connect(t, withSource(source, kafka.SourceConfig{DeadLetterTopic: source.Name})), source), nil, "two jobs")
		wantError(t, openError(t, c.connect(t), transport.Source{Name: source.Name, Group: "a/b"}), nil, "is no topic name", "Config.Sources")
		c.create(t, source.Name+".dlq", 1, "cleanup.policy=compact")
		wantError(t, openError(t, c.connect(t), source), nil, "compacted")
	})
}

func TestProvisionCreatesWhatEntitiesListsAndCheckCreatesNothing(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source, p := transport.Source{Name: c.name(t), Group: "billing"}, plan()
		p.BrokerRetry = true
		k := c.connect(t, provision(transport.ProvisionAll), withSource(source, kafka.SourceConfig{Partitions: 2, RetryPartitions: 1}))
		findings, err := k.Check(t.Context(), source, p)
		check(t, err)
		same(t, "findings before", findings, nil)
		same(t, "Check created the source", c.has(t, source.Name), false)

		check(t, k.Provision(t.Context(), source, p))
		entities, err := k.Entities(source, p)
		check(t, err)
		var names []string
		for _, e := range entities {
			names = append(names, strings.TrimPrefix(e.Name, source.Name))
			same(t, e.Name+" is a topic", c.has(t, e.Name), e.Kind == "topic")
		}
		same(t, "entities", names, []string{"", "billing", ".billing.dlq", ".billing.dlq.state", ".billing.retry.1s", ".billing.retry.10s", ".billing.retry.1m", ".billing.retry.10m"})
		findings, err = c.connect(t, provision(transport.ProvisionNone)).Check(t.Context(), source, p)
		check(t, err)
		same(t, "findings after", findings, nil)
	})
}

func TestSideTopicsFollowARenamedTopicAndGroup(t *testing.T) {
	source := transport.Source{Name: "orders"}
	for want, settings := range map[string]kafka.SourceConfig{
		"prod.orders prod.orders.dlq prod.orders.retry.1s": {Topic: "prod.orders"},
		"audit orders.audit.dlq orders.audit.retry.1s":     {Group: "audit"},
	} {
		k := (&cluster{url: "kafka://127.0.0.1:1"}).connect(t, withSource(source, settings)) // is never dialled
		e, err := k.Entities(source, plan())
		check(t, err)
		same(t, "names", e[1].Name+" "+e[2].Name+" "+e[4].Name, want)
	}
}

func TestCheckFindsSettingsThatLoseOrStallMessages(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source, p := c.source(t, 1, "retention.ms=60000"), plan()
		p.RetrySpan = time.Hour
		c.create(t, source.Name+".dlq", 1, "retention.ms=86400000", "max.message.bytes=1000")
		findings, err := c.connect(t, provision(transport.ProvisionNone)).Check(t.Context(), source, p)
		check(t, err)
		var got []string
		for _, f := range findings {
			got = append(got, fmt.Sprintf("%s %t %.22s", strings.TrimPrefix(f.Entity, source.Name), f.Severe, f.Fix))
		}
		same(t, "findings", got, []string{
			" true raise retention.ms, or", ".dlq false set retention.ms=-1", ".dlq false set max.message.bytes=",
			".retry.* false create the retry topic", ".dlq.state false create it with cleanup",
		})
	})
}

func TestPeekAndProbeSeeWhatTheGroupHasNotFinished(t *testing.T) {
	t.Parallel()
	onBoth(t, func(t *testing.T, c *cluster) {
		source := c.source(t, 1)
		c.fill(t, source.Name, 0, 4)
		k := c.connect(t)
		l := receive(t, k, source)
		d := l.take(4)
		l.complete(d[0], d[2])
		l.close()
		c.fill(t, source.Name, 0, 1)
		var peeked []int64
		for m, err := range k.Peek(t.Context(), source) {
			check(t, err)
			peeked = append(peeked, m.Origin.Offset)
		}
		same(t, "peeked offsets", peeked, []int64{1, 3, 4})

		idle, err := k.Open(t.Context(), source, plan())
		check(t, err)
		backlog, err := idle.Probe(t.Context())
		check(t, errors.Join(err, idle.Close(t.Context())))
		same(t, "backlog", backlog, 3)
	})
}

func TestSecuredListenersCarryMessages(t *testing.T) {
	t.Parallel()
	c := realCluster(t)
	saslURL, tlsURL := testenv.URL(t, testenv.KafkaSASL), testenv.URL(t, testenv.KafkaTLS)
	admin := func(m kafka.Mechanism) kafka.Config {
		return kafka.Config{URL: saslURL, SASL: kafka.SASL{Mechanism: m, Username: testenv.AdminUser, Password: testenv.AdminPassword}}
	}
	token := func(context.Context) (string, error) {
		encode, now := base64.RawURLEncoding.EncodeToString, time.Now().Unix()
		return encode([]byte(`{"alg":"none"}`)) + "." + encode(fmt.Appendf(nil, `{"sub":"admin","iat":%d,"exp":%d}`, now, now+3600)) + ".", nil
	}
	for name, config := range map[string]kafka.Config{
		"mutual TLS":    {URL: strings.Replace(tlsURL, "kafka:", "kafkas:", 1), TLS: testenv.ClientTLS(t)},
		"PLAIN":         admin(kafka.MechanismPlain),
		"SCRAM-SHA-256": admin(kafka.MechanismSCRAMSHA256),
		"SCRAM in URL":  {URL: strings.Replace(saslURL, "//", "//"+testenv.AdminUser+":"+testenv.AdminPassword+"@", 1)},
		"OAUTHBEARER":   {URL: saslURL, SASL: kafka.SASL{TokenSource: token}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source, k := c.source(t, 1), c.connect(t, func(c *kafka.Config) { *c = config })
			check(t, k.Publish(t.Context(), source.Name, handler.Outgoing{ID: "1"}))
			l := receive(t, k, source)
			l.settle(deadLetter(source, l.take(1)[0], nil))
			same(t, "id", browse(t, openQueue(t, k, source))[0].Message.ID, "1")
		})
	}

	t.Run("wrong password", func(t *testing.T) {
		err := openError(t, c.connect(t, func(c *kafka.Config) { *c = admin(kafka.MechanismAuto); c.SASL.Password = "hunter2" }), transport.Source{Name: "any"})
		if wantError(t, err, transport.ErrUnauthorized); strings.Contains(err.Error(), "hunter2") {
			t.Errorf("the password is in: %v", err)
		}
	})
	t.Run("unknown authority", func(t *testing.T) {
		k := c.connect(t, func(c *kafka.Config) { c.URL = strings.Replace(tlsURL, "kafka:", "kafkas:", 1) })
		wantError(t, openError(t, k, transport.Source{Name: "any"}), nil, "certificate")
	})
}

func TestRightsAreNamedAndTheLeastOfThemSuffice(t *testing.T) {
	t.Parallel()
	c := realCluster(t)
	source := c.source(t, 1)
	failed := source.Name + "-failed"
	c.create(t, failed, 1)
	c.fill(t, source.Name, 0, 1)
	k := c.connect(t, withSource(source, kafka.SourceConfig{DeadLetterTopic: failed}), func(c *kafka.Config) {
		c.URL, c.SASL = testenv.URL(t, testenv.KafkaSASL), kafka.SASL{Username: testenv.LimitedUser, Password: testenv.LimitedPassword}
	})
	// grant checks that the right is asked for, gives it, and waits for that to take effect.
	grant := func(acl *kadm.ACLBuilder, right kadm.ACLOperation, resource string) {
		t.Helper()
		demand := fmt.Sprintf("%s needs the right %v", resource, right)
		wantError(t, openError(t, k, source), transport.ErrUnauthorized, demand)
		acl.ResourcePatternType(kadm.ACLPatternLiteral).Allow("User:" + testenv.LimitedUser).AllowHosts().Operations(right)
		_, err := c.admin.CreateACLs(t.Context(), acl)
		check(t, err)
		t.Cleanup(func() {
			_, err := c.admin.DeleteACLs(context.Background(), acl)
			check(t, err)
		})
		testenv.Eventually(t, "the right", func() bool { return !strings.Contains(fmt.Sprint(openError(t, k, source)), demand) })
	}
	grant(kadm.NewACLs().Topics(source.Name), kadm.OpRead, `topic "`+source.Name+`"`)
	grant(kadm.NewACLs().Groups(source.Name), kadm.OpRead, `group "`+source.Name+`"`)
	grant(kadm.NewACLs().Topics(failed), kadm.OpWrite, `topic "`+failed+`"`)

	l := receive(t, k, source, withRetryTopics)
	same(t, "traits", l.Traits(), transport.Traits{Marks: true, Settlers: l.Traits().Settlers})
	l.settle(deadLetter(source, l.take(1)[0], nil))
	_, err := l.Probe(t.Context())
	check(t, err)
	l.close()
	same(t, "committed offset", c.committed(t, source, 0).At, 1)
	wantError(t, k.Publish(t.Context(), source.Name, handler.Outgoing{}), transport.ErrUnauthorized, "needs the right WRITE")
}
