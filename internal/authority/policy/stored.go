package policy

import (
	"sync"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Stored gives the policy that is in a store. It is safe for concurrent use.
type Stored struct {
	mu sync.Mutex
	// previous is for the snapshots that were taken before a change.
	last, previous *parsed
}

type parsed struct {
	digest string
	policy *Policy
	err    error
}

// In returns the policy as a snapshot or a transaction has it, so that a change holds at once for every
// authority of a database. It parses each version once. It fails if a later release has stored what this one cannot read.
func (s *Stored) In(v *state.View) (*Policy, error) {
	last := s.parse(v)
	if last.err != nil {
		return nil, errkind.Unavailable.Errorf("this authority cannot read the stored policy (%w); upgrade it, or run `fleetpki policy set` here", last.err)
	}
	return last.policy, nil
}

// parse holds the lock throughout, so that requests which come at once share one Policy:
// admission takes another pointer for a change of the policy.
func (s *Stored) parse(v *state.View) *parsed {
	digest := v.PolicyDigest()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, known := range []*parsed{s.last, s.previous} {
		if known != nil && known.digest == digest {
			return known
		}
	}
	s.previous, s.last = s.last, &parsed{digest: digest, policy: &Policy{}}
	if digest != "" {
		s.last.policy, s.last.err = Parse(v.PolicyText())
	}
	return s.last
}
