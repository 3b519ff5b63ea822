package authority

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// UploadCRLs takes newer CRLs for the CAs above our own, whose keys are elsewhere.
// Our own lists, and older ones, are ignored. One bad list refuses them all.
func (a *Authority) UploadCRLs(ctx context.Context, c Caller, text []byte) error {
	if err := c.RequireFullAdmin(); err != nil {
		return err
	}
	uploads, err := ca.ParseCRLs(text)
	if err != nil {
		return errkind.Invalid.Errorf("the upload cannot be read: %w; send CRLs in PEM", err)
	}
	a.signer.TrustLock.Lock()
	defer a.signer.TrustLock.Unlock()
	trust := a.Trust()
	newest, err := newestUploads(trust.Chain, chainRecord(nil, trust.Issuers...).GetIssuerIds(), uploads)
	if err != nil {
		return err
	}
	_, err = a.commit.Change(ctx, c, func(tx *state.Tx) error { return putAncestorCRLs(tx, trust.Chain, newest) })
	return err
}

// newestUploads returns the latest list of each CA that is not among our own.
func newestUploads(chain *ca.Chain, ownIDs []string, uploads []*x509.RevocationList) (map[*x509.Certificate]*x509.RevocationList, error) {
	newest := map[*x509.Certificate]*x509.RevocationList{}
	for _, crl := range uploads {
		issuer := chain.IssuerOfCRL(crl)
		switch {
		case issuer == nil:
			return nil, errkind.Invalid.Errorf("the CRL of %q was not signed by a CA of this chain; leave it out", crl.Issuer.CommonName)
		case slices.Contains(ownIDs, ca.IssuerID(issuer)):
		case newest[issuer] == nil || ca.CompareCRLs(crl, newest[issuer]) > 0:
			newest[issuer] = crl
		}
	}
	return newest, nil
}

func putAncestorCRLs(tx *state.Tx, chain *ca.Chain, newest map[*x509.Certificate]*x509.RevocationList) error {
	for _, issuer := range chain.Certificates() {
		if crl := newest[issuer]; crl != nil {
			if err := putAncestorCRL(tx, chain, issuer, crl); err != nil {
				return errkind.Invalid.Errorf("the CRL of %q %w", issuer.Subject.CommonName, err)
			}
		}
	}
	return nil
}

func putAncestorCRL(tx *state.Tx, chain *ca.Chain, issuer *x509.Certificate, crl *x509.RevocationList) error {
	id := ca.IssuerID(issuer)
	for _, stored := range tx.CRLs().GetCrls() {
		if stored.GetIssuerId() != id {
			continue
		}
		if held, err := ca.ParseCRL(stored.GetDer()); err == nil && ca.CompareCRLs(held, crl) >= 0 {
			if ca.CompareCRLs(held, crl) == 0 {
				return fmt.Errorf("has %s, which is the one already served; send a later one", crlAge(crl))
			}
			return nil
		}
	}
	if err := chain.CheckCRL(crl, tx.Now()); err != nil {
		return err
	}
	tx.PutCRLs(&pb.CRL{IssuerId: id, Der: crl.Raw})
	tx.Log(&pb.Event{Action: pb.Action_ACTION_CRL_UPLOADED, Detail: fmt.Sprintf("%s of %q", crlAge(crl), issuer.Subject.CommonName)})
	return nil
}

func crlAge(crl *x509.RevocationList) string {
	if crl.Number == nil {
		return "the date " + crl.ThisUpdate.Format(time.RFC3339)
	}
	return "number " + crl.Number.String()
}
