package kafka

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// groups holds a transport's group members. Receivers in one group share a member,
// unless they consume the same topic and so must compete.
type groups struct {
	transport *Transport

	mu      sync.Mutex
	members []*member
	// ghosts are members that could not leave. The group would wait a whole session for them.
	ghosts []ghost
}

type ghost struct {
	group, id string
	classic   bool
}

// leaveTimeout bounds a goodbye, which otherwise waits for a rebalance to end.
const leaveTimeout = 5 * time.Second

func (g *groups) join(ctx context.Context, r *receiver) (*member, error) {
	g.dismissGhosts(ctx, r)
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, m := range g.members {
		if err := m.clash(r.layout); err != nil {
			return nil, err
		}
	}
	for _, m := range g.members {
		if m.group == r.layout.Group && m.admits(r) {
			m.add(r)
			return m, nil
		}
	}
	m, err := newMember(g.transport, r)
	if err != nil {
		return nil, err
	}
	g.members = append(g.members, m)
	m.add(r)
	return m, nil
}

func (g *groups) leave(ctx context.Context, m *member, r *receiver) {
	g.mu.Lock()
	last := m.remove(r)
	if last {
		g.members = slices.DeleteFunc(g.members, func(other *member) bool { return other == m })
	}
	g.mu.Unlock()
	if !last {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, leaveTimeout)
	defer cancel()
	left := m.close(ctx)
	if id, _ := m.client.GroupMetadata(); !left && id != "" && m.instanceID == nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.ghosts = append(g.ghosts, ghost{m.group, id, m.classic.Load()})
	}
}

// dismissGhosts tries once for each. If that fails, the session timeout does the same.
func (g *groups) dismissGhosts(ctx context.Context, r *receiver) {
	var ghosts []ghost
	g.mu.Lock()
	g.ghosts = slices.DeleteFunc(g.ghosts, func(e ghost) bool {
		if e.group == r.layout.Group {
			ghosts = append(ghosts, e)
		}
		return e.group == r.layout.Group
	})
	g.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, leaveTimeout)
	defer cancel()
	for _, e := range ghosts {
		var request kmsg.Request = &kmsg.LeaveGroupRequest{Group: e.group, MemberID: e.id, Members: []kmsg.LeaveGroupRequestMember{{MemberID: e.id}}}
		if !e.classic {
			request = &kmsg.ConsumerGroupHeartbeatRequest{Group: e.group, MemberID: e.id, MemberEpoch: -1, RebalanceTimeoutMillis: -1}
		}
		_, _ = r.client.Request(ctx, request)
	}
}
