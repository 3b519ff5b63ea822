package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

// Login is Join for an admin that shows a JWT. If admins' identities have several audiences, it tries each in turn.
func Login(ctx context.Context, dir string, authorities []string, pin peerid.Pin, command token.IdentityCommand) (*pb.Grant, error) {
	// There it would take the place of the admin that nobody can lock out.
	if durable.Exists(datadir.Dir(dir).SigningKeys()) {
		return nil, fmt.Errorf("%s is an authority's own directory, whose reader is an admin already; to log in as yourself, use another --dir", dir)
	}
	return join(ctx, dir, pb.Role_ROLE_ADMIN, authorities, pin, func(service pb.IdentityServiceClient, csr, _ []byte) (joined, error) {
		wanted, err := service.GetAudiences(ctx, &pb.GetAudiencesRequest{})
		if err != nil {
			return nil, err
		}
		failure := errors.New("the authority named no audience")
		for i, audience := range wanted.GetAudiences() {
			jwt, err := command.Run(ctx, audience)
			if err == nil {
				var reply *pb.LoginResponse
				if reply, err = service.Login(ctx, &pb.LoginRequest{Csr: csr, Identity: jwt}); errkind.Of(err) != errkind.Conflict || err == nil {
					return reply, err
				}
			}
			if i == 0 {
				failure = err
			} else if err.Error() != failure.Error() {
				failure = fmt.Errorf("%w; and for the audience %q: %w", failure, audience, err)
			}
		}
		return nil, failure
	})
}

// Authority returns the addresses that the client dials, and the pin that it holds them to.
func (c *Client) Authority() ([]string, peerid.Pin) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.addresses), peerid.PinOf(c.chain.Root(), c.issuer)
}

// CheckLogin fails if the client is an admin by identity whose time is up.
func (c *Client) CheckLogin(now time.Time) error {
	if cert := c.Certificate(); peerid.OfIdentityAdmin(cert) && now.After(cert.NotAfter) {
		return errkind.Unauthenticated.Errorf("the login in %s ended at %s; run `fleetpki login --identity-command COMMAND` again", string(c.dir), cert.NotAfter.Format(time.RFC3339))
	}
	return nil
}
