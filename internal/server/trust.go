package server

import (
	"context"

	"github.com/fleetpki/fleetpki/internal/state"
)

// Trust is nil, which means 503, while the database is away: another authority
// may have acknowledged a revocation that this one's CRL lacks.
func (b puppetBackend) Trust() *state.Trust {
	trust, _ := b.CurrentTrust(context.Background())
	return trust
}
