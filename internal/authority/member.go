package authority

import (
	"bytes"
	"context"
	"crypto"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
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
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

// joining is one attempt to spend a token on a key.
type joining struct {
	role    pb.Role
	tokenID string
	// holder is the digest of the key as the request spells it, and identity is the same for every spelling.
	holder, identity string
	token            *pb.Token
	// grant is what the certificate is for: the token's own, or for a pool that with the frontend's name.
	grant *pb.Grant
	// earlier is the certificate that the same token already gave this key.
	earlier []byte
}

// Join spends a token on a frontend's or an admin's certificate. A retry with
// the same key gets the same certificate.
func (a *Authority) Join(ctx context.Context, c Caller, r *pb.JoinRequest) (*pb.JoinResponse, error) {
	slot, err := a.settings().Limiter.Enter(ctx, c, a.now())
	if err != nil {
		return nil, err
	}
	defer slot.Release()
	request, err := ca.ParseKeyRequest(r.GetCsr())
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	j, err := a.findJoin(ctx, r, request.RawSubjectPublicKeyInfo)
	if err != nil {
		return nil, err
	}
	j.identity = state.KeyIdentity(request.PublicKey)
	var cert []byte
	if j.grant, err = grantFor(j.token, r); err == nil {
		cert, err = a.join(ctx, c, j, request)
	}
	grant := j.grant
	if kind := errkind.Of(err); kind == errkind.Unauthenticated || kind == errkind.Conflict {
		return nil, a.commit.Refuse(ctx, c, state.KindOfRole[grant.GetRole()], grant.GetName(), err)
	}
	if err != nil {
		return nil, err
	}
	return &pb.JoinResponse{Certificate: cert, Bundle: a.Trust().Bundle.PEM, Grant: grant}, nil
}

func (a *Authority) findJoin(ctx context.Context, r *pb.JoinRequest, publicKey []byte) (*joining, error) {
	holder := sha256.Sum256(publicKey)
	j := &joining{role: r.GetRole(), tokenID: token.ID(r.GetProof().GetTokenKey()), holder: hex.EncodeToString(holder[:])}
	return j, a.db.View(ctx, func(v *state.View) error {
		if j.token = v.Token(j.tokenID); !bytes.Equal(j.token.GetPublicKey(), r.GetProof().GetTokenKey()) || !token.JoinClaim(j.role, publicKey).ProvedBy(r.GetProof()) {
			return errkind.Unauthenticated.Errorf("this authority does not know the token%s; make one with `fleetpki token create`", admission.VoidedTokens(v))
		}
		return nil
	})
}

func (a *Authority) join(ctx context.Context, c Caller, j *joining, request *x509.CertificateRequest) ([]byte, error) {
	if j.grant.GetPool() != nil {
		// The name's last holder may have lapsed only a moment ago.
		if _, err := a.tendPools(ctx); err != nil {
			return nil, err
		}
	}
	if err := a.db.View(ctx, func(v *state.View) error { return a.checkJoin(v, j) }); err != nil {
		return nil, err
	}
	if j.earlier != nil {
		// The first attempt may have failed between revoking the old holder and the CRL.
		return j.earlier, a.signer.RefreshCRLs(ctx)
	}
	grant := j.grant
	d, err := a.signMember(grant, request.PublicKey, lifetime(grant))
	if err != nil {
		return nil, err
	}
	if _, err := a.commit.Change(ctx, Caller{Grant: grant, Source: c.Source}, func(tx *state.Tx) error {
		if err := a.checkJoin(&tx.View, j); err != nil || j.earlier != nil {
			return err
		}
		replaces := j.token.GetReplace() && tx.Redemptions(j.tokenID) == 0
		if grant.GetRole() == pb.Role_ROLE_FRONTEND {
			a.succeedFrontend(tx, grant.GetName(), replaces)
		}
		if replaces {
			tx.RevokeAll(grant.GetRole(), grant.GetName(), state.ReasonSuperseded)
		}
		d.Record(tx, pb.Action_ACTION_JOINED, "with token "+j.tokenID+" from "+j.token.GetCreatedBy())
		tx.EndRedemption(j.tokenID, j.holder)
		tx.PutRedemption(j.tokenID, j.holder, &pb.Redemption{Certificate: d.Cert.Raw})
		j.earlier = d.Cert.Raw
		return nil
	}); err != nil {
		return nil, err
	}
	return j.earlier, a.signer.RefreshCRLs(ctx)
}

// checkJoin says why the token cannot be used now, or else looks for an earlier use by this key.
func (a *Authority) checkJoin(v *state.View, j *joining) error {
	if role := j.token.GetGrant().GetRole(); state.HolderRole(role) != state.HolderRole(j.role) {
		return errkind.Unauthenticated.Errorf("this token is for the role %s, not %s; make one with `fleetpki token create --role %[2]s`", datadir.RoleName(role), datadir.RoleName(j.role))
	}
	if j.role == pb.Role_ROLE_ADMIN && j.token.GetGrant().GetName() == localAdmin { // Earlier releases made such tokens.
		return errkind.Unauthenticated.Wrap(errLocalReserved)
	}
	if earlier := v.Redemption(j.tokenID, j.holder).GetCertificate(); a.signer.StillHolds(v, earlier) {
		j.earlier = earlier
		return nil
	} else if earlier != nil && j.grant.GetPool() == nil { // In a pool, one that has left spends another use.
		return errkind.Unauthenticated.Errorf("the token is spent, and the certificate that it gave no longer holds; make a new one with `fleetpki token create`")
	}
	if v.Compromised(j.identity) {
		return errkind.Conflict.Errorf("this key was revoked as compromised, and is never admitted again; remove %s/ from --dir, and join again with a new one", datadir.RoleName(j.role))
	}
	if err := admission.CheckUsable(v, v.Token(j.tokenID), a.now()); err != nil {
		return err
	}
	if j.grant.GetPool() != nil {
		return a.checkPoolName(v, j.grant.GetName())
	}
	return a.checkNameFree(v, j.token)
}

// checkNameFree keeps one name to one frontend. An admin may have several machines.
func (a *Authority) checkNameFree(v *state.View, t *pb.Token) error {
	grant := t.GetGrant()
	if grant.GetRole() != pb.Role_ROLE_FRONTEND || t.GetReplace() || !a.isMember(v, grant.GetRole(), grant.GetName()) {
		return nil
	}
	return errkind.Conflict.Errorf("a frontend named %s has already joined; to put a new one in its place, make the token with --replace", grant.GetName())
}

// freeCompiler revokes the certificates of a frontend's compiler and frees its
// name, if a frontend obtained them. The next frontend then obtains new ones.
// A certificate that the compiler had by itself is left alone. served is the name's latest, ended or not.
func freeCompiler(tx *state.Tx, name string, served *pb.Issuance, reason int32) {
	if served.GetForFrontend() || slices.ContainsFunc(tx.LiveCertificates(pb.Role_ROLE_AGENT, name, tx.Earliest()), (*pb.Issuance).GetForFrontend) {
		tx.FreeHost(name, reason)
	}
}

// succeedFrontend clears what earlier frontends left under the name of one that joins.
func (a *Authority) succeedFrontend(tx *state.Tx, name string, replaces bool) {
	tx.RevokeLost(pb.Role_ROLE_FRONTEND, name, state.ReasonSuperseded)
	tx.ForgetHandOver(name)
	if tx.Master(name) != nil {
		tx.PutMaster(&pb.Master{Frontend: name})
	}
	compiler := tx.Holder(name)
	host, issuance := compiler.Host, compiler.Served
	switch {
	case host.GetRevoked() && (!replaces || !a.ca.Judge(&tx.View).CutOff(issuance)):
		// Revoking a frontend keeps its compiler's name taken, or autosign could give it to the thief.
		if issuance.GetForFrontend() && !a.isMember(&tx.View, pb.Role_ROLE_FRONTEND, name) {
			tx.FreeHost(name, state.ReasonSuperseded)
		}
	case replaces:
		if issuance.GetForFrontend() {
			issuance.HandedOn = host.GetCertificate()
			tx.PutIssuance(issuance)
		}
		freeCompiler(tx, name, issuance, state.ReasonSuperseded)
	}
}

const maxCommonName = 64

// memberRoles are the kinds of the authority's own members: frontends and admins.
var memberRoles = map[pb.Kind]pb.Role{pb.Kind_KIND_FRONTEND: pb.Role_ROLE_FRONTEND, pb.Kind_KIND_ADMIN: pb.Role_ROLE_ADMIN}

// memberName has spaces, so that no compiler can take it for a certname.
func memberName(grant *pb.Grant) string {
	return commit.Clip("fleetpki "+datadir.RoleName(grant.GetRole())+" "+grant.GetName(), maxCommonName)
}

func (a *Authority) signMember(grant *pb.Grant, key crypto.PublicKey, ttl time.Duration) (signer.Unrecorded, error) {
	subject := ca.Subject{
		Name:      memberName(grant),
		PublicKey: key,
		URI:       peerid.Member(datadir.RoleName(grant.GetRole()), grant.GetName()),
	}
	if grant.GetRole() == pb.Role_ROLE_ADMIN && len(grant.GetPatterns()) == 0 {
		subject.Extensions = []ca.Extension{ca.CLIAuth()}
	}
	return a.signer.Sign(subject, ca.Client, grant, ttl)
}

// Renew issues a frontend's or an admin's certificate again, for the same
// key and grant. A retry with the same certificate gets the same renewal.
func (a *Authority) Renew(ctx context.Context, c Caller) (*pb.RenewResponse, error) {
	if err := c.Require(pb.Role_ROLE_ADMIN, pb.Role_ROLE_VIEWER, pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	if peerid.IsIdentityAdmin(c.Grant.GetName()) {
		return nil, errkind.Forbidden.Errorf("the certificate of an admin by identity is not renewed; run `fleetpki login` again")
	}
	d, err := a.signMember(c.Grant, c.Peer.Certificate.PublicKey, lifetime(c.Grant))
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
		if err := checkOwn(tx, d.Issuance); err != nil {
			return err
		}
		d.Record(tx, pb.Action_ACTION_RENEWED, "")
		tx.PutRenewal(c.Peer.Issuance, d.Cert.Raw)
		if c.Grant.GetPool() != nil {
			shelveEnded(tx, c.Grant.GetName())
		}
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
	grant := &pb.Grant{Role: c.Role(), Name: c.Grant.GetName(), AltNames: subject.AltNames.Besides(c.Grant.GetName()).Plain()}
	grant.Pool = c.Grant.GetPool()
	d, err := a.signer.Sign(subject, ca.Server, grant, lifetime(c.Grant))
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
			if err := checkOwn(tx, d.Issuance); err != nil {
				return err
			}
		}
		d.Record(tx, pb.Action_ACTION_SIGNED, detail)
		return nil
	})
	return err
}

// checkOwn says why a frontend or an admin cannot have a certificate that it asks for by itself.
func checkOwn(tx *state.Tx, issuance *pb.Issuance) error {
	if tx.Compromised(issuance.GetKeyIdentity()) {
		return errkind.Conflict.Errorf("this key was revoked as compromised, and is never certified again; join again with a new token and an empty --dir")
	}
	return admission.CheckPace(&tx.View, issuance.GetGrant(), tx.Now(), tx.Earliest())
}

func revokeMember(role pb.Role, reason int32) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		name := target.GetName()
		// With a token of its own, or one that it made, a revoked admin would be back at once.
		tokens := unspentTokens(tx, func(t *pb.Token) bool {
			return state.HolderRole(t.GetGrant().GetRole()) == role && t.GetGrant().GetName() == name || role == pb.Role_ROLE_ADMIN && t.GetCreatedBy() == name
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
		barEarlierJWTs(tx, name)
		ended := tx.RevokeAll(role, name, reason) + len(tokens)
		const stopMaster = "its Salt master keeps the keys that it has and gets no revocation, not even this one, so stop that master"
		v := done(ended > 0, "", "")
		switch master := tx.Master(name); {
		case peerid.IsIdentityAdmin(name):
			v.message = "with a newer JWT it can log in again, so also remove it at its issuer, or from the policy"
		case role != pb.Role_ROLE_FRONTEND:
		case master.GetSignatureSha1() != "":
			v.message = stopMaster + "; the signature on its key cannot be revoked, so if that key is stolen, run `fleetpki master rotate-signing-key`"
		case master != nil:
			v.message = stopMaster
		default:
			v.message = "a master or compiler beside it gets no revocation, not even this one"
		}
		return v
	}
}

func (a *Authority) isMember(v *state.View, role pb.Role, name string) bool {
	return len(v.LiveCertificates(role, name, a.now())) > 0
}
