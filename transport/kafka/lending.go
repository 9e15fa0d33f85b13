package kafka

// A large body is lent: it stays in the response that it was fetched in, since copying it
// is most of what it costs to deliver. While it is held it keeps that whole response
// alive, so loans are made in two rounds, which each cover lendingRound bytes of the log.
// A round starts again only once its loans are all settled. Until then bodies are copied.
const (
	minLoan      = slabBytes + 1
	lendingRound = 8 << 20
)

// A loan says which round a body was lent in.
type loan uint8

const (
	copied loan = iota
	evenRound
	oddRound
	loanKinds
)

// A lender decides which bodies are lent.
type lender struct {
	odd    bool
	passed int // bytes since the round started
}

func (l *lender) round() (current, other loan) {
	if l.odd {
		return oddRound, evenRound
	}
	return evenRound, oddRound
}

// pass is told of every record that leaves a feed, with what is held at that moment.
func (l *lender) pass(size, bodySize int, held *load) loan {
	if _, other := l.round(); l.passed >= lendingRound {
		if held.loans[other] > 0 {
			return copied
		}
		l.odd, l.passed = !l.odd, 0
	}
	if l.passed += size; bodySize < minLoan {
		return copied
	}
	current, _ := l.round()
	return current
}
