package authority

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

// maxDailyLogins is how many certificates one admin by identity may get in a day. Each stays in the
// log, and in every frontend's replica. It is enough for a pipeline that starts every three minutes.
const maxDailyLogins = 500

func (a *Authority) policy(ctx context.Context) (p *policy.Policy, err error) {
	err = a.db.View(ctx, func(v *state.View) (err error) {
		p, err = a.gate.Policy(v)
		return err
	})
	return p, err
}

// Identities returns the issuers of the policy as it stands.
func (a *Authority) Identities(ctx context.Context) ([]identity.Issuer, error) {
	p, err := a.policy(ctx)
	if err != nil {
		return nil, err
	}
	return p.Issuers, nil
}

// VerifyUser checks the JWT of a person or a pipeline, which must be for its issuer's fixed audience.
func (a *Authority) VerifyUser(ctx context.Context, issuers []identity.Issuer, jwt string) (*identity.Verified, error) {
	return a.gate.Verifier().Verify(ctx, issuers, jwt, nil)
}

// LoginAudiences tells anyone what an admin's JWT can be for.
func (a *Authority) LoginAudiences(ctx context.Context) ([]string, error) {
	p, err := a.policy(ctx)
	if err != nil {
		return nil, err
	}
	audiences := p.AdminAudiences()
	if len(audiences) == 0 {
		return nil, errkind.Conflict.Errorf("the policy lets nobody log in with an identity; have an admin add an entry under admins, or use a token")
	}
	return audiences, nil
}

// login is one attempt to become an admin by identity.
type login struct {
	policy *policy.Policy
	who    *identity.Verified
	key    crypto.PublicKey
	grant  *pb.Grant
	ttl    time.Duration
}

// Login gives a short-lived admin's certificate to whoever fits an entry under admins in the policy.
func (a *Authority) Login(ctx context.Context, c Caller, r *pb.LoginRequest) (*pb.LoginResponse, error) {
	slot, err := a.settings().Limiter.Enter(ctx, c, a.now())
	if err != nil {
		return nil, err
	}
	request, err := ca.ParseKeyRequest(r.GetCsr())
	slot.Release() // An issuer may be slow, and only those that it vouches for get further.
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	l := login{key: request.PublicKey}
	if l.policy, err = a.policy(ctx); err != nil {
		return nil, err
	}
	if l.who, err = a.VerifyUser(ctx, l.policy.Issuers, r.GetIdentity()); err != nil {
		commit.LogEvent(a.commit.QuotaLog(), c, commit.Refusal(pb.Kind_KIND_ADMIN, "", err))
		return nil, err
	}
	if l.grant, l.ttl, err = l.policy.MatchAdmin(l.who); err != nil {
		// Anyone may have a JWT from a public issuer, and need not learn what the entries ask for.
		name := commit.Clip(peerid.IdentityAdmin(l.who.Issuers[0], l.who.User()), maxAdminName)
		_ = a.commit.Refuse(ctx, c, pb.Kind_KIND_ADMIN, name, err)
		return nil, errkind.Conflict.Errorf("the JWT holds, but no entry under admins in the policy fits it; an admin sees why with `%s`", display.Shell("fleetpki", "show", "--kind", "admin", name))
	}
	if name := l.grant.GetName(); len(name) > maxAdminName || strings.HasSuffix(name, ":") || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return nil, errkind.Conflict.Errorf("%.100q cannot be an admin's name, which needs printable text of %d bytes at most; give its entry in the policy a name", name, maxAdminName)
	}
	cert, err := a.login(ctx, c, l)
	if err != nil {
		return nil, a.commit.NoteConflict(ctx, c, pb.Kind_KIND_ADMIN, l.grant.GetName(), err)
	}
	return &pb.LoginResponse{Certificate: cert, Bundle: a.Trust().Bundle.PEM, Grant: l.grant}, nil
}

const maxAdminName = 255

func (a *Authority) login(ctx context.Context, c Caller, l login) (cert []byte, err error) {
	if err := a.db.View(ctx, func(v *state.View) (err error) {
		cert, _, err = a.checkLogin(v, l)
		return err
	}); err != nil || cert != nil {
		return cert, err
	}
	d, err := a.signMember(l.grant, l.key, l.ttl)
	if err != nil {
		return nil, err
	}
	_, err = a.commit.Change(ctx, Caller{Grant: l.grant, Source: c.Source}, func(tx *state.Tx) (err error) {
		var logins *pb.AdminLogins
		if cert, logins, err = a.checkLogin(&tx.View, l); err != nil || cert != nil {
			return err
		}
		cert, logins.Certificate, logins.Count = d.Cert.Raw, d.Cert.Raw, logins.GetCount()+1
		tx.PutAdminLogins(l.grant.GetName(), logins)
		d.Record(tx, pb.Action_ACTION_JOINED, fmt.Sprintf("by identity, as %.300q, until %s", l.who.Subject(), d.Cert.NotAfter.Format(time.RFC3339)))
		return nil
	})
	return cert, err
}

// checkLogin says why a login cannot go ahead. Otherwise it returns the certificate of a recent one
// that was just the same, or else the admin's record with the count for today.
func (a *Authority) checkLogin(v *state.View, l login) (earlier []byte, logins *pb.AdminLogins, err error) {
	name, now := l.grant.GetName(), a.now()
	logins = v.AdminLogins(name)
	switch current, _ := a.gate.Policy(v); {
	case current != l.policy:
		return nil, nil, errkind.Exhausted.Errorf("the policy changed just now; try again")
	case logins.GetRevoked() != nil && !l.who.Issued.After(logins.GetRevoked().AsTime()):
		return nil, nil, errkind.Conflict.Errorf("the admin %s was revoked at %s, and the JWT's iat is no later; sign in at the issuer again, for a new one",
			name, logins.GetRevoked().AsTime().Format(time.RFC3339))
	case !l.who.Issued.IsZero() && l.who.Issued.Before(v.Epoch().GetBegan().AsTime().Truncate(time.Second)):
		// The backup may be from before this admin was revoked.
		return nil, nil, errkind.Conflict.Errorf("the JWT is from before the authority was restored from a backup; sign in at the issuer again, for a new one")
	case v.Compromised(state.KeyIdentity(l.key)):
		return nil, nil, errkind.Conflict.Errorf("this key was revoked as compromised, and is never admitted again; remove admin/ from --dir, and log in again")
	case a.servesAgain(v, logins.GetCertificate(), l):
		return logins.GetCertificate(), logins, nil
	}
	if since := logins.GetCountedSince().AsTime(); now.Before(since) || now.Sub(since) >= 24*time.Hour {
		logins.CountedSince, logins.Count = timestamppb.New(now), 0
	}
	if logins.GetCount() >= maxDailyLogins {
		return nil, nil, errkind.Exhausted.Errorf("%s has had %d certificates in a day, and gets the next at %s; keep --dir from one job to the next, so that its certificate is used again",
			name, maxDailyLogins, logins.GetCountedSince().AsTime().Add(24*time.Hour).Format(time.RFC3339))
	}
	return nil, logins, nil
}

// servesAgain reports whether a certificate is what a login would get, but for a quarter of its life at most.
func (a *Authority) servesAgain(v *state.View, der []byte, l login) bool {
	cert, err := x509.ParseCertificate(der)
	if err != nil || !ca.SameKey(cert.PublicKey, l.key) || !ca.IssuedBy(cert, a.Trust().Issuers[0]) {
		return false
	}
	issuance, left := a.db.Trust().IssuanceOf(v, cert), cert.NotAfter.Sub(a.now())
	return state.IsLive(issuance, a.now()) && proto.Equal(issuance.GetGrant(), l.grant) && l.ttl-l.ttl/4 < left && left <= l.ttl
}

// barEarlierJWTs keeps an admin that is being revoked from logging in again with a JWT that it has already.
func barEarlierJWTs(tx *state.Tx, name string) {
	if peerid.IsIdentityAdmin(name) {
		logins := tx.AdminLogins(name)
		if tx.Now().After(logins.GetRevoked().AsTime()) {
			logins.Revoked = timestamppb.New(tx.Now())
		}
		tx.PutAdminLogins(name, logins)
	}
}
