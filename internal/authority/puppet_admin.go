package authority

import (
	"context"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// PuppetAdmin returns the admin that a peer is on the Puppet CA API. Besides our
// own admins, that takes hosts with pp_cli_auth or a listed certname, as Puppet does.
func (a *Authority) PuppetAdmin(ctx context.Context, peer state.Peer, source string) (Caller, error) {
	c := commit.CallerOf(peer, source)
	if c.Role() == pb.Role_ROLE_ADMIN {
		return c, nil
	}
	if peer.Certificate == nil {
		return c, errkind.Forbidden.Errorf("this needs an admin's client certificate")
	}
	name := peer.Certificate.Subject.CommonName
	if !ca.SubjectOf(peer.Certificate).HasCLIAuth() && !slices.Contains(a.settings().PuppetAdmins, name) {
		return c, errkind.Forbidden.Errorf("%q is not an admin; use an admin's certificate, or list this certname with `fleetpki serve --puppet-admin`", name)
	}
	// Off the record, a certificate could not be revoked by name.
	if c.Role() != pb.Role_ROLE_AGENT {
		return c, errkind.Forbidden.Errorf("the certificate of %q is not on record as a host's, so it cannot act as an admin; enrol it again", name)
	}
	c.Grant = &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: name}
	return c, a.db.View(ctx, func(v *state.View) error {
		// A revoked frontend counts too: whoever took it over still has the key.
		if len(v.IssuedTo(pb.Role_ROLE_FRONTEND, name)) > 0 {
			return errkind.Forbidden.Errorf("a frontend has joined as %s and can read that host's key, so the host cannot act as an admin; use a certificate from `fleetpki login`", name)
		}
		return nil
	})
}

// HostAs is Host for an admin, who may be limited to some names.
func (a *Authority) HostAs(ctx context.Context, c Caller, name string) (*pb.Host, error) {
	if err := c.RequireNames(name); err != nil {
		return nil, err
	}
	return a.Host(ctx, name)
}

// Hosts sends the hosts in some states, or all, a page at a time.
func (a *Authority) Hosts(ctx context.Context, c Caller, states []pb.State, send func([]*pb.Host) error) error {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return err
	}
	return eachPage(ctx, a.db, state.Range{States: states, Limit: listPage}, (*state.View).Hosts, (*pb.Host).GetName, c.Covers, send)
}
