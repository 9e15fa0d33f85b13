package servicebustest

import (
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/broker"
)

const adminCost = 10

// admit spends credits on a request, or refuses it if this second's are gone.
func (s *Server) admit(cost int) error {
	s.spend(0)
	if s.config.CreditsPerSecond > 0 && s.credits <= 0 {
		return broker.Errorf(broker.ServerBusy, "The request was terminated because the namespace is being throttled. Error code: 50009. Please wait 2 seconds and try again.")
	}
	s.spend(cost)
	return nil
}

func (s *Server) spend(cost int) {
	if now := s.ns.Now(); !now.Before(s.refillAt) {
		s.credits, s.refillAt = s.config.CreditsPerSecond, now.Add(time.Second)
	}
	s.credits -= cost
}
