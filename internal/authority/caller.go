package authority

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"time"

	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Caller is whoever calls a use case.
type Caller = commit.Caller

// Identify returns the peer of a connection, unless its certificate no longer holds.
func (a *Authority) Identify(ctx context.Context, conn *tls.ConnectionState) (state.Peer, error) {
	peer, err := a.db.Identify(ctx, conn)
	if forgotten, ok := errors.AsType[*state.ForgottenError](err); ok {
		// Unless that is on disk, the frontend must soon call again.
		err = cmp.Or(a.noteForgotten(ctx, forgotten), err)
	}
	// A frontend that was told of an end by a clock that is not believed would take itself for disowned.
	if errkind.Of(err) == errkind.Unauthenticated && a.now().After(conn.PeerCertificates[0].NotAfter) {
		err = cmp.Or(a.clock.Failure(), err)
	}
	return peer, err
}

// AwaitDistrust returns, with the reason, as soon as Identify would fail for a
// connection with a certificate, or when ctx ends.
func (a *Authority) AwaitDistrust(ctx context.Context, conn *tls.ConnectionState) error {
	for {
		revoked := a.db.Revoked()
		peer, err := a.Identify(ctx, conn)
		if err != nil {
			return err
		}
		select {
		case <-revoked:
		case <-time.After(peer.Certificate.NotAfter.Sub(a.now()) + time.Second):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
