package authority

import (
	"context"

	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

// WrapStore opens the store again, behind wrap. Nothing may be using the authority.
func (a *Authority) WrapStore(ctx context.Context, wrap func(store.Backend) store.Backend) (*state.DB, error) {
	if err := a.db.Close(); err != nil {
		return nil, err
	}
	var backend store.Backend
	at, err := locate.Store(a.dir, nil)
	if at.Database != nil {
		backend, err = postgres.Open(ctx, at.Database)
	} else if err == nil {
		backend, err = bolt.Open(a.dir.Store())
	}
	if err != nil {
		return nil, err
	}
	if a.db, err = state.Open(ctx, wrap(backend), a.now); err != nil {
		return nil, err
	}
	return a.db, a.assemble(ctx, at, Options{})
}

// MaintainOnce is one round of Maintain.
func (a *Authority) MaintainOnce(ctx context.Context) error { return a.maintainOnce(ctx) }

// KeepLocalAdmin is a part of that.
func (a *Authority) KeepLocalAdmin(ctx context.Context) error { return a.keepLocalAdmin(ctx) }

// InitDir makes a CA. The tests outside this package set it, since those inside cannot import offline.
var InitDir func(ctx context.Context, dir string) error

// Clock returns what the authority believes about the time.
func (a *Authority) Clock() *commit.Clock { return a.clock }

// Prune is one pass of what Maintain does now and then.
func (a *Authority) Prune(ctx context.Context) error { return a.prune(ctx) }
