package authority

import (
	"context"
	"crypto/x509"
	"net/url"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// The holders of endorsements have a space, so that they are no host's name.
const (
	endorsementHolder       = "fleetpki master_sign"
	masterEndorsementHolder = "fleetpki salt master"
)

// MasterSigning returns the key by which a new minion is to verify its masters, or nil. Anyone may ask.
func (a *Authority) MasterSigning(ctx context.Context) (*pb.MasterSigning, error) {
	return state.Read(ctx, a.db, func(v *state.View) *pb.MasterSigning { return v.SigningForMinions(a.now()) })
}

// SoleMaster returns the one key that all Salt masters have, or nil. Anyone may ask.
func (a *Authority) SoleMaster(ctx context.Context) (*pb.Master, error) {
	return state.Read(ctx, a.db, func(v *state.View) *pb.Master { return v.SoleMaster(a.now()) })
}

// keepEndorsement keeps a current certificate for the key by which a new minion knows its
// masters: the master_sign key, or else the one key that they all have. The minion needs
// such a certificate, since any node's could front the server that it asks.
func (a *Authority) keepEndorsement(ctx context.Context) error {
	signing, err := a.MasterSigning(ctx)
	if err != nil {
		return err
	}
	if signing == nil {
		return a.endorseMaster(ctx)
	}
	if err := a.withdrawMasterEndorsement(ctx); err != nil || a.endorses(signing.GetCertificate()) {
		return err
	}
	d, err := a.draftEndorsement(endorsementHolder, peerid.MasterSign(), signing.GetPublicKey())
	if err != nil {
		return err
	}
	_, err = a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		if current := tx.MasterSigning(); current.GetPublicKey() == signing.GetPublicKey() {
			current.Certificate = d.Cert.Raw
			tx.PutMasterSigning(current)
			d.Record(tx, pb.Action_ACTION_SIGNED, "to vouch for the master_sign key")
		}
		return nil
	})
	return err
}

func (a *Authority) endorseMaster(ctx context.Context) error {
	var sole *pb.Master
	sound, today := false, 0
	if err := a.db.View(ctx, func(v *state.View) error {
		sole = v.SoleMaster(a.now())
		sound = a.endorses(sole.GetCertificate()) && a.stillHolds(v, sole.GetCertificate())
		today = len(slices.DeleteFunc(v.IssuedTo(pb.Role_ROLE_AUTHORITY, masterEndorsementHolder), func(i *pb.Issuance) bool {
			return a.clock.Earliest().Sub(i.GetNotBefore().AsTime()) > 2*ca.Backdate
		}))
		return nil
	}); err != nil || sound {
		return err
	}
	// A frontend chooses its master's key, so it must not be able to fill the CRL by changing that.
	if sole == nil || today >= admission.MaxDailyIssues {
		return a.withdrawMasterEndorsement(ctx)
	}
	d, err := a.draftEndorsement(masterEndorsementHolder, peerid.SaltMaster(), sole.GetText())
	if err != nil {
		return err
	}
	if _, err := a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		if current := tx.SoleMaster(tx.Now()); current.GetIdentity() == sole.GetIdentity() && slices.Equal(current.GetCertificate(), sole.GetCertificate()) {
			tx.RevokeAll(pb.Role_ROLE_AUTHORITY, masterEndorsementHolder, state.ReasonSuperseded)
			current.Certificate = d.Cert.Raw
			tx.PutMaster(current)
			d.Record(tx, pb.Action_ACTION_SIGNED, "to vouch for the Salt master's key")
		}
		return nil
	}); err != nil {
		return err
	}
	return a.signer.RefreshCRLs(ctx)
}

func (a *Authority) withdrawMasterEndorsement(ctx context.Context) error {
	live, err := state.Read(ctx, a.db, func(v *state.View) bool { return a.isMember(v, pb.Role_ROLE_AUTHORITY, masterEndorsementHolder) })
	if !live {
		return err
	}
	if _, err := a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.RevokeAll(pb.Role_ROLE_AUTHORITY, masterEndorsementHolder, state.ReasonSuperseded)
		return nil
	}); err != nil {
		return err
	}
	return a.signer.RefreshCRLs(ctx)
}

// endorses reports whether a certificate is the active issuer's, and not due for renewal.
func (a *Authority) endorses(der []byte) bool {
	trust := a.Trust()
	held, err := x509.ParseCertificate(der)
	return err == nil && trust.Issuers[0].Equal(trust.Chain.IssuerOf(held)) && !ca.RenewalDue(held, trust.Issuers[0], a.now())
}

// draftEndorsement gives the key no host name and no use as a client, so that its holder gains nothing by it.
func (a *Authority) draftEndorsement(holder string, uri *url.URL, text string) (signer.Unrecorded, error) {
	public, err := keystore.ParseKey([]byte(text))
	if err != nil {
		return signer.Unrecorded{}, err
	}
	return a.signer.Sign(ca.Subject{Name: holder, PublicKey: public.Public(), URI: uri}, ca.Server, &pb.Grant{Role: pb.Role_ROLE_AUTHORITY, Name: holder}, memberTTL)
}
