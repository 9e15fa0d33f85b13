package wire

import "fmt"

// The sections of a message, in the order in which they come.
const (
	sectionHeader Descriptor = 0x70 + iota
	sectionDeliveryAnnotations
	sectionAnnotations
	sectionProperties
	sectionApplication
	SectionData
	sectionSequence
	SectionValue
	sectionFooter
)

// Positions in [Message.Header].
const (
	HeaderTTL           = 2
	HeaderDeliveryCount = 4
)

// Positions in [Message.Properties].
const (
	MessageID = iota
	_
	To
	Subject
	ReplyTo
	CorrelationID
	ContentType
	_
	AbsoluteExpiryTime
	CreationTime
	GroupID
	_
	ReplyToGroupID
)

// A Message is a message cut into its sections. Absent ones are nil.
type Message struct {
	Header              Value  // a list
	DeliveryAnnotations Value  // a map
	Annotations         Value  // a map
	Properties          Value  // a list
	Application         Value  // a map
	Body                []byte // the body sections and the footer, descriptors included
}

// ParseMessage cuts b into sections, which point into it.
func ParseMessage(b []byte) (Message, error) {
	var m Message
	leading := m.leading()
	var last Descriptor
	for len(b) > 0 {
		section, rest, err := Split(b)
		if err != nil {
			return Message{}, err
		}
		kind, content := section.Described()
		repeats := kind == SectionData || kind == sectionSequence
		if kind < sectionHeader || kind > sectionFooter || kind < last || kind == last && !repeats {
			return Message{}, fmt.Errorf("%w: unexpected message section %#x", ErrMalformed, uint64(kind))
		}
		if kind < SectionData {
			*leading[kind-sectionHeader] = content
		} else if m.Body == nil {
			m.Body = b
		}
		last, b = kind, rest
	}
	return m, nil
}

func (m *Message) leading() [5]*Value {
	return [...]*Value{&m.Header, &m.DeliveryAnnotations, &m.Annotations, &m.Properties, &m.Application}
}

// Append appends the encoded message to b.
func (m *Message) Append(b []byte) []byte {
	for i, section := range m.leading() {
		if *section != nil {
			b = append(appendDescriptor(b, sectionHeader+Descriptor(i)), *section...)
		}
	}
	return append(b, m.Body...)
}

// Size is the length of the encoded message, less the descriptors of its leading sections.
func (m *Message) Size() int {
	n := len(m.Body)
	for _, section := range m.leading() {
		n += len(*section)
	}
	return n
}

// Sections returns the content of each body section of the given kind.
func (m *Message) Sections(kind Descriptor) []Value {
	var found []Value
	for b := m.Body; ; {
		n := length(b)
		if n < 0 {
			return found
		}
		if d, content := Value(b[:n]).Described(); d == kind {
			found = append(found, content)
		}
		b = b[n:]
	}
}
