package authority

import (
	"context"
	"crypto/x509"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/certuri"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// endorsementHolder has a space, so that it is no host's name.
const endorsementHolder = "fleetpki master_sign"

// MasterSigning returns the key that signs the keys of Salt masters, or nil. Anyone may ask.
func (a *Authority) MasterSigning(ctx context.Context) (*pb.MasterSigning, error) {
	return state.Read(ctx, a.db, (*state.View).MasterSigning)
}

// keepEndorsement keeps a current certificate for the master_sign key. A new
// host needs one, since any node certificate could front the server that it asks.
func (a *Authority) keepEndorsement(ctx context.Context) error {
	signing, err := a.MasterSigning(ctx)
	if signing == nil {
		return err
	}
	trust := a.Trust()
	if held, err := x509.ParseCertificate(signing.GetCertificate()); err == nil &&
		trust.Issuers[0].Equal(trust.Chain.IssuerOf(held)) && !ca.RenewalDue(held, trust.Issuers[0], a.now()) {
		return nil
	}
	public, err := keystore.ParseKey([]byte(signing.GetPublicKey()))
	if err != nil {
		return err
	}
	subject := ca.Subject{Name: endorsementHolder, PublicKey: public.Public(), URI: certuri.MasterSign()}
	d, err := a.draft(subject, ca.Server, &pb.Grant{Role: pb.Role_ROLE_AUTHORITY, Name: endorsementHolder}, memberTTL)
	if err != nil {
		return err
	}
	_, err = a.change(ctx, itself, func(tx *state.Tx) error {
		if current := tx.MasterSigning(); current.GetPublicKey() == signing.GetPublicKey() {
			current.Certificate = d.cert.Raw
			tx.PutMasterSigning(current)
			d.record(tx, pb.Action_ACTION_SIGNED, "to vouch for the master_sign key")
		}
		return nil
	})
	return err
}
