package server

import (
	"context"

	"github.com/fleetpki/fleetpki/internal/api/saltapi"
	"github.com/fleetpki/fleetpki/internal/authority"
)

// Reloader runs beside the authority until ctx ends, and calls reload to change its policy.
type Reloader func(ctx context.Context, reload func(authority.Options) error)

// run reloads all or nothing: the salt-api, which does so for its own file, goes between the check and the change.
func (r Reloader) run(ctx context.Context, a *authority.Authority, saltAPI *saltapi.Server) error {
	if r == nil {
		return nil
	}
	r(ctx, func(opts authority.Options) error {
		apply, err := a.PrepareReload(opts)
		if err == nil && saltAPI != nil {
			err = saltAPI.Reload()
		}
		if err == nil {
			apply()
		}
		return err
	})
	return nil
}
