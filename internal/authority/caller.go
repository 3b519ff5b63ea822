package authority

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Caller is whoever calls a use case. The zero Caller is anyone.
type Caller struct {
	peer     state.Peer
	grant    *pb.Grant
	source   string
	frontend string
	// user marks a salt-api login, which has an admin's grant once its ACL has allowed the call.
	user bool
}

// itself is the caller of what the authority does of its own accord.
var itself = Caller{grant: &pb.Grant{Role: pb.Role_ROLE_AUTHORITY}}

// Anyone returns a caller that has proved nothing.
func Anyone(source string) Caller { return Caller{source: source} }

// User returns the caller for a call that a salt-api user's ACL has allowed.
func User(login *pb.Login, source string) Caller {
	return Caller{grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: clip(login.GetName(), 255)}, source: source, user: true}
}

// CallerOf returns the caller that a peer is by the record of its certificate.
func CallerOf(peer state.Peer, source string) Caller {
	c := Caller{peer: peer, source: source}
	if !peer.Issuance.GetListener() {
		c.grant = peer.Issuance.GetGrant()
	}
	return c
}

// Identify returns the peer of a connection, unless its certificate no longer holds.
func (a *Authority) Identify(ctx context.Context, conn *tls.ConnectionState) (state.Peer, error) {
	peer, err := a.db.Identify(ctx, conn)
	if forgotten, ok := errors.AsType[*state.ForgottenError](err); ok {
		// Unless that is on disk, the frontend must soon call again.
		err = cmp.Or(a.noteForgotten(ctx, forgotten), err)
	}
	// A frontend that was told of an end by a clock that is not believed would take itself for disowned.
	if errkind.Of(err) == errkind.Unauthenticated && a.now().After(conn.PeerCertificates[0].NotAfter) {
		err = cmp.Or(a.ClockFailure(), err)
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

// Role returns what the caller is.
func (c Caller) Role() pb.Role { return c.grant.GetRole() }

// Forwarding returns the anonymous caller at source that this frontend speaks for.
func (c Caller) Forwarding(source string) Caller {
	return Caller{source: clip(source, 64), frontend: c.grant.GetName()}
}

func (c Caller) actor() *pb.Actor {
	actor := &pb.Actor{Role: c.Role(), Name: c.grant.GetName(), Source: c.source, Frontend: c.frontend}
	if c.user {
		actor.Role = pb.Role_ROLE_USER
	}
	return actor
}

func (c Caller) require(roles ...pb.Role) error {
	if slices.Contains(roles, c.Role()) {
		return nil
	}
	return errkind.Forbidden.Errorf("this needs the %s role; get a token for it with `fleetpki token create`", datadir.RoleName(roles[0]))
}

func (c Caller) limited() bool { return len(c.grant.GetPatterns()) > 0 }

func (c Caller) requireFullAdmin() error {
	if c.limited() {
		return errkind.Forbidden.Errorf("the admin %s is limited to some hosts; ask an admin without limits to do this", c.grant.GetName())
	}
	return c.require(pb.Role_ROLE_ADMIN)
}

func (c Caller) covers(name string) bool {
	return !c.limited() || glob.MatchAny(c.grant.GetPatterns(), name)
}

func (c Caller) requireNames(names ...string) error {
	for _, name := range names {
		if !c.covers(name) {
			return errkind.Forbidden.Errorf("%q is outside the patterns %q of the admin %s; ask an admin who covers it", name, c.grant.GetPatterns(), c.grant.GetName())
		}
	}
	return nil
}

// change commits fn in the caller's name, unless the caller was revoked while
// the call was under way.
func (a *Authority) change(ctx context.Context, c Caller, fn func(*state.Tx) error) (uint64, error) {
	if a.onCommitted != nil {
		defer a.onCommitted.since(time.Now())
	}
	var events []*pb.Event
	revision, err := a.db.Change(ctx, c.actor(), func(tx *state.Tx) (err error) {
		// This runs on the store's goroutine, where a panic would end the process.
		defer errkind.Recover(&err)
		lead, err := a.clock.judge(a.now)
		if err != nil {
			return err
		}
		tx.SetLead(lead)
		if shown := c.peer.Issuance; shown != nil && tx.Issuance(shown.GetIssuerId(), shown.GetSerial()).GetRevocation() != nil {
			return errkind.Unauthenticated.Errorf("the certificate of %q has just been revoked", c.grant.GetName())
		}
		err = fn(tx)
		events = tx.Events()
		return err
	})
	if err == nil {
		for _, event := range events {
			logEvent(a.log, c, event)
		}
	}
	return revision, a.noteWrite(err)
}
