package authority

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

const maxCommonName = 64

// memberRoles are the kinds of the authority's own members: frontends and admins.
var memberRoles = map[pb.Kind]pb.Role{pb.Kind_KIND_FRONTEND: pb.Role_ROLE_FRONTEND, pb.Kind_KIND_ADMIN: pb.Role_ROLE_ADMIN}

// memberName has spaces, so that no compiler can take it for a certname.
func memberName(grant *pb.Grant) string {
	return commit.Clip("fleetpki "+datadir.RoleName(grant.GetRole())+" "+grant.GetName(), maxCommonName)
}

func (a *Authority) draftMember(grant *pb.Grant, key crypto.PublicKey) (signer.Unrecorded, error) {
	subject := ca.Subject{
		Name:      memberName(grant),
		PublicKey: key,
		URI:       peerid.Member(datadir.RoleName(grant.GetRole()), grant.GetName()),
	}
	if grant.GetRole() == pb.Role_ROLE_ADMIN && len(grant.GetPatterns()) == 0 {
		subject.Extensions = []ca.Extension{ca.CLIAuth()}
	}
	return a.signer.Sign(subject, ca.Client, grant, memberTTL)
}

// Renew issues a frontend's or an admin's certificate again, for the same
// key and grant. A retry with the same certificate gets the same renewal.
func (a *Authority) Renew(ctx context.Context, c Caller) (*pb.RenewResponse, error) {
	if err := c.Require(pb.Role_ROLE_ADMIN, pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	d, err := a.draftMember(c.Grant, c.Peer.Certificate.PublicKey)
	if err != nil {
		return nil, err
	}
	renewed := d.Cert
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		earlier, err := x509.ParseCertificate(tx.Renewal(c.Peer.Issuance))
		if err == nil && a.signer.StillHolds(&tx.View, earlier.Raw) && !ca.RenewalDue(earlier, a.Trust().Issuers[0], tx.Now()) {
			renewed = earlier
			return nil
		}
		if err := admission.CheckPace(&tx.View, c.Grant, tx.Now(), tx.Earliest()); err != nil {
			return err
		}
		d.Record(tx, pb.Action_ACTION_RENEWED, "")
		tx.PutRenewal(c.Peer.Issuance, d.Cert.Raw)
		return nil
	}); err != nil {
		return nil, err
	}
	return &pb.RenewResponse{Certificate: renewed.Raw, Bundle: a.Trust().Bundle.PEM}, nil
}

// CertifyListener issues a server certificate for the names that a frontend's token gave it.
func (a *Authority) CertifyListener(ctx context.Context, c Caller, csr []byte) (*x509.Certificate, error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	request, err := ca.ParseKeyRequest(csr)
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	subject := ca.Subject{Name: c.Grant.GetName(), PublicKey: request.PublicKey, AltNames: a.Trust().ServerNames(c.Grant)}
	if !slices.Contains(subject.AltNames.Plain(), subject.Name) {
		subject.Name = memberName(c.Grant) // Clients hold a common name against the constraints too, if it looks like a host's.
	}
	return a.certifyListener(ctx, c, subject, memberTTL)
}

func (a *Authority) certifyListener(ctx context.Context, c Caller, subject ca.Subject, ttl time.Duration) (*x509.Certificate, error) {
	grant := &pb.Grant{Role: c.Role(), Name: c.Grant.GetName(), AltNames: subject.AltNames.Besides(c.Grant.GetName()).Plain()}
	d, err := a.signer.Sign(subject, ca.Server, grant, ttl)
	if err != nil {
		return nil, err
	}
	if err := a.commitOwn(ctx, c, d, fmt.Sprintf("a server certificate (%s)", ca.KeyTypeOf(subject.PublicKey))); err != nil {
		return nil, err
	}
	return d.Cert, nil
}

// commitOwn records a certificate that its holder asked for, with no admin involved.
func (a *Authority) commitOwn(ctx context.Context, c Caller, d signer.Unrecorded, detail string) error {
	_, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		if c.Role() != pb.Role_ROLE_AUTHORITY {
			if err := admission.CheckPace(&tx.View, d.Issuance.GetGrant(), tx.Now(), tx.Earliest()); err != nil {
				return err
			}
		}
		d.Record(tx, pb.Action_ACTION_SIGNED, detail)
		return nil
	})
	return err
}

func revokeMember(role pb.Role, reason int32) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		name := target.GetName()
		// With a token of its own, or one that it made, a revoked admin would be back at once.
		tokens := unspentTokens(tx, func(t *pb.Token) bool {
			return t.GetGrant().GetRole() == role && t.GetGrant().GetName() == name || role == pb.Role_ROLE_ADMIN && t.GetCreatedBy() == name
		})
		if len(tx.IssuedTo(role, name))+len(tx.LostCertificates(role, name))+len(tokens) == 0 {
			return notFound
		}
		if target.GetFingerprint() != "" {
			return misses("every certificate of the %s %s is revoked together; leave out --fingerprint", datadir.RoleName(role), target.GetName())
		}
		for _, t := range tokens {
			revokeToken(tx, t)
		}
		ended := tx.RevokeAll(role, name, reason) + len(tokens)
		const stopMaster = "its Salt master gets no further revocations, so stop that master"
		v := done(ended > 0, "", "")
		switch master := tx.Master(name); {
		case role != pb.Role_ROLE_FRONTEND:
		case master.GetSignatureSha1() != "":
			v.message = stopMaster + "; the signature on its key cannot be revoked, so if that key is stolen, set master_finger on every minion"
		case master != nil:
			v.message = stopMaster
		default:
			v.message = "a master or compiler beside it gets no further revocations"
		}
		return v
	}
}

func (a *Authority) isMember(v *state.View, role pb.Role, name string) bool {
	return len(v.LiveCertificates(role, name, a.now())) > 0
}
