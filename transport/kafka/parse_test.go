package kafka

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/settle/settle/transport"
)

func TestURLGivesHostsTLSAndCredentials(t *testing.T) {
	const untidy = " KAFKAS://a:1, [::1]:2,b/\r\n"
	for url, want := range map[string]address{
		"kafka://a": {hosts: []string{"a"}},
		untidy:      {hosts: []string{"a:1", "[::1]:2", "b"}, tls: true},
		"kafka://me:p%40ss/w@rd?@a:1?sasl=SCRAM-SHA-256": {
			hosts: []string{"a:1"}, sasl: SASL{Mechanism: MechanismSCRAMSHA256, Username: "me", Password: "p@ss/w@rd?"},
		},
	} {
		got, err := parseURL(url)
		if diff := cmp.Diff(want, got, cmp.AllowUnexported(address{})); diff != "" || err != nil {
			t.Errorf("%q: %v\n%s", url, err, diff)
		}
	}
}

func TestBadConfigurationNamesTheFixAndNoSecret(t *testing.T) {
	const good = "kafka://127.0.0.1:1"
	for want, config := range map[string]Config{
		"must start with kafka://": {URL: "u:secret@a:9092"},
		"broker 1 ":                {URL: "kafka://u:secret"},
		"broker 2 ":                {URL: "kafka://a:1,b:99999"},
		"not a host and port":      {URL: "kafka://u:secret@a:1/orders"},
		"%25":                      {URL: "kafka://u:secret%@a"},
		"only the parameter sasl":  {URL: "kafka://a?password=secret"},
		"user name and a password": {URL: good, SASL: SASL{Password: "secret"}},
		"Token or TokenSource":     {URL: good + "?sasl=oauthbearer"},
		"SessionTimeout is 45ns":   {URL: good, SessionTimeout: 45},
		"CommitInterval is -1ns":   {URL: good, CommitInterval: -1},
		"Config.Protocol is 7":     {URL: good, Protocol: 7},
		"Config.Provision is 7":    {URL: good, Provision: 7},
		`["a"] has Partitions -1`:  {URL: good, Sources: map[string]SourceConfig{"a": {Partitions: -1}}},
		"Config.Options":           {URL: good, Options: []kgo.Opt{kgo.MetadataMinAge(0)}},
	} {
		if _, err := New(config); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestPlainIsChosenByItselfOnlyOverTLS(t *testing.T) {
	for secure, want := range map[bool]string{false: "SCRAM-SHA-256", true: "PLAIN"} {
		all, err := SASL{Username: "u", Password: "p"}.mechanisms(secure)
		if err != nil || all[len(all)-1].Name() != want {
			t.Errorf("with TLS %t, the last resort is %s (%v), want %s", secure, all[len(all)-1].Name(), err, want)
		}
	}
}

func TestEachMemberGetsItsShareOfTheSource(t *testing.T) {
	b := balancer{kgo.CooperativeStickyBalancer()}
	topics := map[string]int32{"orders": 4, "orders.retry.1s": 2, "orders.retry.1m": 2}
	owned := []map[string][]int32{{"orders": {0, 1, 2, 3}}, {"orders.retry.1s": {0, 1}, "orders.retry.1m": {0, 1}}}
	for generation := range int32(2) { // partitions are taken away, and then given
		var members []kmsg.JoinGroupResponseMember
		for i := range owned {
			metadata := b.JoinGroupMetadata([]string{"orders", "orders.retry.1m", "orders.retry.1s"}, owned[i], generation+1)
			members = append(members, kmsg.JoinGroupResponseMember{MemberID: fmt.Sprint(i), ProtocolMetadata: metadata})
		}
		group, _, err := b.MemberBalancer(members)
		if err != nil {
			t.Fatal(err)
		}
		shares := b.Balance(group.(*kgo.ConsumerBalancer), topics).(*kgo.BalancePlan).AsMemberIDMap()
		owned = []map[string][]int32{shares["0"], shares["1"]}
		if got, want := len(owned[1]["orders"]), 2*int(generation); got != want || len(owned[0]["orders"]) != 2 {
			t.Fatalf("after round %d the members have %v", generation+1, owned)
		}
	}
}

func FuzzURL(f *testing.F) {
	f.Add("kafkas://u:p@a:1,[::1]:2/?sasl=plain")
	f.Fuzz(func(t *testing.T, url string) {
		if a, err := parseURL(url); err == nil && (len(a.hosts) == 0 || slices.ContainsFunc(a.hosts, func(h string) bool { return strings.ContainsAny(h, "@/? ") })) {
			t.Fatalf("%q gives the hosts %q", url, a.hosts)
		}
	})
}

func FuzzRemoval(f *testing.F) {
	seed := removal{"id", 2, spans{{1, 2}, {5, 9}}}.record()
	f.Add(seed.Key, seed.Value)
	f.Add(seed.Key, []byte("1 id 2 9-5"))
	f.Fuzz(func(t *testing.T, key, value []byte) {
		r, ok := parseRemoval(&kgo.Record{Key: key, Value: value})
		if ok && (len(r.offsets) == 0 || r.offsets[0].start < 0) {
			t.Fatalf("%q gives %v", value, r)
		}
		if again, ok := parseRemoval(r.record()); len(r.offsets) > 0 && (!ok || !slices.Equal(again.offsets, r.offsets)) {
			t.Fatalf("%v reads back as %v", r, again)
		}
	})
}

func FuzzForeignLetter(f *testing.F) {
	f.Add("kafka_dlt-original-topic", []byte("orders"), "kafka_dlt-original-offset", []byte{0xff, 0, 0, 0, 0, 0, 0, 1})
	f.Add("__connect.errors.topic", []byte("\x1b[2J"), "__connect.errors.partition", []byte("99999999999"))
	f.Add("kafka_exception-fqcn", []byte("a."), "retry_topic-attempts", []byte{9})
	p := letterParser{layout: &layout{source: transport.Source{Name: "orders"}}, topic: &topic{name: "dlq"}}
	f.Fuzz(func(t *testing.T, key1 string, value1 []byte, key2 string, value2 []byte) {
		letter := p.parse(&kgo.Record{Headers: []kgo.RecordHeader{{Key: key1, Value: value1}, {Key: key2, Value: value2}}})
		if letter.Record.Reason == "" || letter.Record.Attempts < 0 || letter.Message.Origin.Offset < -1 && !strings.HasPrefix(key1+key2, "settle-") {
			t.Fatalf("got %+v", letter)
		}
	})
}
