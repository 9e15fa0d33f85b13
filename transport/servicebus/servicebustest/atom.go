package servicebustest

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
)

const (
	serviceBusXMLNS = "http://schemas.microsoft.com/netservices/2010/10/servicebus/connect"
	mebibyte        = 1 << 20
	gibibyte        = 1 << 30
	// partitions multiplies the size of a partitioned entity, as in the Standard tier.
	partitions = 16
)

type errorXML struct {
	XMLName xml.Name `xml:"Error"`
	Code    int
	Detail  string
}

type feedXML struct {
	XMLName xml.Name    `xml:"http://www.w3.org/2005/Atom feed"`
	Title   string      `xml:"title"`
	Entries []*entryXML `xml:"entry"`
}

type entryXML struct {
	XMLName xml.Name   `xml:"http://www.w3.org/2005/Atom entry"`
	ID      string     `xml:"id"`
	Title   string     `xml:"title"`
	Content contentXML `xml:"content"`
}

type contentXML struct {
	Type         string        `xml:"type,attr"`
	Queue        *entityXML    `xml:"QueueDescription"`
	Topic        *entityXML    `xml:"TopicDescription"`
	Subscription *entityXML    `xml:"SubscriptionDescription"`
	Rule         *ruleXML      `xml:"RuleDescription"`
	Namespace    *namespaceXML `xml:"NamespaceInfo"`
}

func (c *contentXML) entity() (broker.Kind, *entityXML) {
	switch {
	case c.Queue != nil:
		return broker.KindQueue, c.Queue
	case c.Topic != nil:
		return broker.KindTopic, c.Topic
	}
	return broker.KindSubscription, c.Subscription
}

type namespaceXML struct {
	XMLNS                     string `xml:"xmlns,attr"`
	CreatedTime, ModifiedTime time.Time
	MessagingSKU, Name        string
}

// entityXML has the elements of all three kinds of entity.
type entityXML struct {
	XMLNS string `xml:"xmlns,attr"`

	LockDuration                              isoDuration `xml:",omitempty"`
	MaxSizeInMegabytes                        int64       `xml:",omitempty"`
	RequiresDuplicateDetection                bool
	RequiresSession                           bool
	DefaultMessageTimeToLive                  isoDuration
	DeadLetteringOnMessageExpiration          bool
	DeadLetteringOnFilterEvaluationExceptions *bool
	DuplicateDetectionHistoryTimeWindow       isoDuration `xml:",omitempty"`
	DefaultRule                               []ruleXML   `xml:"DefaultRuleDescription"`
	MaxDeliveryCount                          *int
	EnableBatchedOperations                   *bool
	Status                                    string
	ForwardTo                                 string `xml:",omitempty"`
	ForwardDeadLetteredMessagesTo             string `xml:",omitempty"`
	UserMetadata                              string `xml:",omitempty"`
	AutoDeleteOnIdle                          isoDuration
	SupportOrdering                           bool
	EnablePartitioning                        bool
	MaxMessageSizeInKilobytes                 int `xml:",omitempty"`

	// Refused unless they have their defaults.
	EnableExpress         bool
	IsAnonymousAccessible bool
	AuthorizationRules    []struct{}                   `xml:"AuthorizationRules>AuthorizationRule"`
	Unknown               []struct{ XMLName xml.Name } `xml:",any"`

	// Reported, and ignored in a request.
	SizeInBytes                      int64
	MessageCount                     int
	SubscriptionCount                *int
	CreatedAt, UpdatedAt, AccessedAt string
	CountDetails                     countsXML
}

type countsXML struct {
	ActiveMessageCount, DeadLetterMessageCount, ScheduledMessageCount int
	TransferMessageCount, TransferDeadLetterMessageCount              int
}

func (d *entityXML) check() error {
	switch size := d.MaxSizeInMegabytes; {
	case len(d.Unknown) > 0:
		return notModelled(d.Unknown[0].XMLName.Local)
	case d.EnableExpress || d.IsAnonymousAccessible:
		return notModelled("an express or anonymous entity")
	case len(d.AuthorizationRules) > 0:
		return notModelled("an authorization rule on an entity")
	case size < 0 || size > 80<<10 || size%1024 != 0:
		return broker.Errorf(broker.BadArgument, "MaxSizeInMegabytes is %d; use a multiple of 1024 up to 81920", size)
	case d.MaxDeliveryCount != nil && *d.MaxDeliveryCount < 1:
		return broker.Errorf(broker.BadArgument, "MaxDeliveryCount is %d; use at least 1", *d.MaxDeliveryCount)
	case d.DuplicateDetectionHistoryTimeWindow != 0 && d.DuplicateDetectionHistoryTimeWindow < isoDuration(20*time.Second):
		return broker.Errorf(broker.BadArgument, "DuplicateDetectionHistoryTimeWindow must be at least 20 seconds")
	}
	return nil
}

func (d *entityXML) settings() (broker.Settings, error) {
	return broker.Settings{
		LockDuration:           time.Duration(d.LockDuration),
		MaxDeliveryCount:       *cmp.Or(d.MaxDeliveryCount, new(0)),
		TTL:                    time.Duration(d.DefaultMessageTimeToLive),
		DeadLetterExpired:      d.DeadLetteringOnMessageExpiration,
		DeadLetterFilterErrors: *cmp.Or(d.DeadLetteringOnFilterEvaluationExceptions, new(true)),
		Sessions:               d.RequiresSession,
		DetectDuplicates:       d.RequiresDuplicateDetection,
		DuplicateWindow:        time.Duration(d.DuplicateDetectionHistoryTimeWindow),
		Partitioned:            d.EnablePartitioning,
		MaxSize:                d.MaxSizeInMegabytes * mebibyte,
		MaxMessageSize:         d.MaxMessageSizeInKilobytes << 10,
		ForwardTo:              d.ForwardTo,
		ForwardDeadLettersTo:   d.ForwardDeadLetteredMessagesTo,
		Status:                 d.Status,
		AutoDeleteOnIdle:       time.Duration(d.AutoDeleteOnIdle),
		Metadata:               d.UserMetadata,
		Unbatched:              !*cmp.Or(d.EnableBatchedOperations, new(true)),
		Ordered:                d.SupportOrdering,
	}, d.check()
}

func (s *Server) describe(e *broker.Entity) *entryXML {
	n := e.Counts()
	d := &entityXML{
		XMLNS:                            serviceBusXMLNS,
		RequiresDuplicateDetection:       e.DetectDuplicates,
		RequiresSession:                  e.Sessions,
		DefaultMessageTimeToLive:         isoDuration(e.TTL),
		DeadLetteringOnMessageExpiration: e.DeadLetterExpired,
		EnableBatchedOperations:          new(!e.Unbatched),
		Status:                           e.Status,
		ForwardTo:                        s.entityURL(e.ForwardTo),
		ForwardDeadLetteredMessagesTo:    s.entityURL(e.ForwardDeadLettersTo),
		UserMetadata:                     e.Metadata,
		SupportOrdering:                  e.Ordered,
		EnablePartitioning:               e.Partitioned,
		AutoDeleteOnIdle:                 isoDuration(e.AutoDeleteOnIdle),
		SizeInBytes:                      n.Bytes,
		MessageCount:                     n.Active + n.Scheduled + n.DeadLetter + n.TransferDeadLetter,
		CreatedAt:                        s.timestamp(e.Created),
		UpdatedAt:                        s.timestamp(e.Updated),
		AccessedAt:                       s.timestamp(e.Accessed),
		CountDetails: countsXML{
			ActiveMessageCount: n.Active, DeadLetterMessageCount: n.DeadLetter,
			ScheduledMessageCount: n.Scheduled, TransferDeadLetterMessageCount: n.TransferDeadLetter,
		},
	}
	if e.Kind != broker.KindTopic {
		d.LockDuration, d.MaxDeliveryCount = isoDuration(e.LockDuration), new(e.MaxDeliveryCount)
	}
	if e.Kind != broker.KindSubscription {
		d.MaxSizeInMegabytes, d.MaxMessageSizeInKilobytes = e.MaxSize/mebibyte, e.MaxMessageSize>>10
		d.DuplicateDetectionHistoryTimeWindow = isoDuration(e.DuplicateWindow)
	}
	entry := s.newEntry(e.Path, e.Name)
	switch e.Kind {
	case broker.KindQueue:
		entry.Content.Queue = d
	case broker.KindTopic:
		entry.Content.Topic, d.SubscriptionCount = d, new(len(e.Subscriptions()))
	case broker.KindSubscription:
		entry.Content.Subscription, d.DeadLetteringOnFilterEvaluationExceptions = d, new(e.DeadLetterFilterErrors)
	}
	return entry
}

func (s *Server) describeNamespace() *entryXML {
	entry, started := s.newEntry("$namespaceinfo", "servicebustest"), s.ns.Reported(s.started).UTC()
	entry.Content.Namespace = &namespaceXML{
		XMLNS: serviceBusXMLNS, CreatedTime: started, ModifiedTime: started, MessagingSKU: "Standard", Name: entry.Title,
	}
	return entry
}

func (s *Server) newEntry(path, title string) *entryXML {
	return &entryXML{ID: "https://" + s.Addr() + "/" + path, Title: title, Content: contentXML{Type: "application/xml"}}
}

func (s *Server) entityURL(address string) string {
	if address == "" || strings.Contains(address, "://") {
		return address
	}
	return "sb://" + s.Addr() + "/" + address
}

func (s *Server) timestamp(t time.Time) string {
	if t.IsZero() {
		return "0001-01-01T00:00:00" // the service's "never"
	}
	return s.ns.Reported(t).UTC().Format(time.RFC3339Nano)
}

// An isoDuration is a duration in the part of ISO 8601 that .NET writes.
type isoDuration time.Duration

var isoDurationSyntax = regexp.MustCompile(`^P(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?$`)

// MarshalText uses the largest units, as the service does whatever it was given.
func (d isoDuration) MarshalText() ([]byte, error) {
	left := time.Duration(d)
	if left == broker.Forever {
		return []byte("P10675199DT2H48M5.4775807S"), nil // TimeSpan.MaxValue
	}
	take := func(unit time.Duration, letter string) string {
		n := left / unit
		if left %= unit; n == 0 {
			return ""
		}
		return strconv.FormatInt(int64(n), 10) + letter
	}
	text := "P" + take(24*time.Hour, "D") + "T" + take(time.Hour, "H") + take(time.Minute, "M")
	if left > 0 {
		text += strconv.FormatFloat(left.Seconds(), 'f', -1, 64) + "S"
	}
	return []byte(strings.TrimSuffix(text, "T")), nil
}

func (d *isoDuration) UnmarshalText(text []byte) error {
	parts := isoDurationSyntax.FindSubmatch(text)
	var total float64
	for i, unit := range []time.Duration{24 * time.Hour, time.Hour, time.Minute, time.Second} {
		if parts != nil {
			n, _ := strconv.ParseFloat(string(parts[1+i]), 64) // 0 if absent
			total += n * float64(unit)
		}
	}
	switch {
	case total < 1:
		return fmt.Errorf("%.40q is not a positive ISO 8601 duration", text)
	case total >= float64(broker.Forever):
		*d = isoDuration(broker.Forever)
	default:
		*d = isoDuration(total)
	}
	return nil
}
