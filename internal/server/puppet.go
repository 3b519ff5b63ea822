package server

import (
	"context"

	"github.com/fleetpki/fleetpki/internal/authority"
)

// puppetBackend fits the authority to the Puppet CA API.
type puppetBackend struct{ *authority.Authority }

func (puppetBackend) Ready() bool { return true }

func (b puppetBackend) Submit(ctx context.Context, source, name string, csr []byte) error {
	return b.Authority.Submit(ctx, authority.Anyone(source), name, csr)
}
