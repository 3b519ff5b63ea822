package policy

import (
	"sync/atomic"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Stored gives the policy that is in a store. It is safe for concurrent use.
type Stored struct{ last atomic.Pointer[parsed] }

type parsed struct {
	digest string
	policy *Policy
	err    error
}

// In returns the policy as a snapshot or a transaction has it, so that a change holds at once for every
// authority of a database. It parses each version once. It fails if a later release has stored what this one cannot read.
func (s *Stored) In(v *state.View) (*Policy, error) {
	last, digest := s.last.Load(), v.PolicyDigest()
	if last == nil || last.digest != digest {
		last = &parsed{digest: digest, policy: &Policy{}}
		if digest != "" {
			last.policy, last.err = Parse(v.PolicyText())
		}
		s.last.Store(last)
	}
	if last.err != nil {
		return nil, errkind.Unavailable.Errorf("this authority cannot read the stored policy (%w); upgrade it, or run `fleetpki policy set` here", last.err)
	}
	return last.policy, nil
}
