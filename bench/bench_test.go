package main

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
)

func TestEveryContenderHasAClient(t *testing.T) {
	names := map[string]bool{}
	for _, w := range workloads() {
		if names[w.name] {
			t.Errorf("two workloads are named %s", w.name)
		}
		names[w.name] = true
		for _, c := range w.contenders {
			if clientFor(trial{Broker: w.base.Broker, Client: c.client}) == nil {
				t.Errorf("%s has no client for %s", w.name, c.name)
			}
		}
	}
}

func TestBodiesAreJSONOfTheGivenSize(t *testing.T) {
	n := int64(0)
	for m := range (shape{Bytes: 100}).messages(300) {
		var o order
		if err := json.Unmarshal(m.body, &o); err != nil || len(m.body) != 100 || o.N != n || numberOf(m.body) != n || !sentAt(m.body).Equal(time.Unix(0, o.SentAt)) {
			t.Fatalf("message %d is %s: %v", n, m.body, err)
		}
		n++
	}
}

func TestReportGivesMediansAndRatios(t *testing.T) {
	r := newReport(workload{name: "w"}, plain("a", "b"), [][]sample{
		{{PerSecond: 900, CPU: 1}, {PerSecond: 300, CPU: 2}, {PerSecond: 200, CPU: 3}},
		{{PerSecond: 100, CPU: 8}},
	})
	if a, b := r.Rows[0], r.Rows[1]; a.PerSecond != 300 || a.Slowest != 200 || a.Fastest != 900 || b.Ratio != 3 || b.CPURatio != 0.25 {
		t.Errorf("got %+v", r)
	}
	var table strings.Builder
	if err := r.print(&table); err != nil || !strings.Contains(table.String(), "3.00x") {
		t.Errorf("got %v and\n%s", err, &table)
	}
}
