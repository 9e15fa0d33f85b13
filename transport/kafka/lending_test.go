package kafka

import "testing"

func TestLendingPausesWhileAnOldLoanIsOut(t *testing.T) {
	const size = lendingRound / 4
	var l lender
	var held load
	if l.pass(100, 100, &held) != copied {
		t.Error("a small body was lent")
	}
	slow := &receipt{loan: l.pass(size, size, &held)}
	held.add(slow, +1)
	lent := 1
	for range 100 {
		if l.pass(size, size, &held) != copied {
			lent++
		}
	}
	if lent != 8 {
		t.Errorf("%d bodies were lent, want the 8 of two rounds", lent)
	}
	held.add(slow, -1)
	for range 100 {
		if l.pass(size, size, &held) == copied {
			t.Fatal("a body was copied although no loan is out")
		}
	}
}
