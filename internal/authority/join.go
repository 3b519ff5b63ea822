package authority

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

// joining is one attempt to spend a token on a key.
type joining struct {
	role    pb.Role
	tokenID string
	holder  string
	token   *pb.Token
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
	cert, err := a.join(ctx, c, j, request)
	grant := j.token.GetGrant()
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
	if err := a.db.View(ctx, func(v *state.View) error { return a.checkJoin(v, j) }); err != nil {
		return nil, err
	}
	if j.earlier != nil {
		// The first attempt may have failed between revoking the old holder and the CRL.
		return j.earlier, a.signer.RefreshCRLs(ctx)
	}
	grant := j.token.GetGrant()
	d, err := a.draftMember(grant, request.PublicKey)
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
	if role := j.token.GetGrant().GetRole(); role != j.role {
		return errkind.Unauthenticated.Errorf("this token is for the role %s, not %s; make one with `fleetpki token create --role %[2]s`", datadir.RoleName(role), datadir.RoleName(j.role))
	}
	if j.role == pb.Role_ROLE_ADMIN && j.token.GetGrant().GetName() == localAdmin { // Earlier releases made such tokens.
		return errkind.Unauthenticated.Wrap(errLocalReserved)
	}
	if earlier := v.Redemption(j.tokenID, j.holder).GetCertificate(); a.signer.StillHolds(v, earlier) {
		j.earlier = earlier
		return nil
	} else if earlier != nil {
		return errkind.Unauthenticated.Errorf("the token is spent, and the certificate that it gave no longer holds; make a new one with `fleetpki token create`")
	}
	if err := admission.CheckUsable(v, v.Token(j.tokenID), a.now()); err != nil {
		return err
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
	host := tx.Host(name)
	var issuance *pb.Issuance
	if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil {
		issuance = a.signer.IssuanceOf(&tx.View, cert)
	}
	switch {
	case host.GetRevoked():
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
