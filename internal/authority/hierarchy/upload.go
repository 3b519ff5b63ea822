package hierarchy

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"math/big"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// InstallCRLs is UploadCRLs for lists in DER, and may be repeated.
func (h *Hierarchy) InstallCRLs(ctx context.Context, c commit.Caller, ders [][]byte) (changed bool, err error) {
	if err := c.RequireFullAdmin(); err != nil {
		return false, err
	}
	_, crls, err := parseSigned(&pb.Signed{Crls: ders})
	if err != nil {
		return false, err
	}
	h.signer.TrustLock.Lock()
	defer h.signer.TrustLock.Unlock()
	trust := h.db.Trust()
	return h.installChain(ctx, c, chainChange{chain: trust.Chain, issuers: trust.Issuers, uploads: crls})
}

// UploadCRLs takes newer CRLs for the CAs above our own, whose keys are elsewhere.
// Our own lists, and older ones, are ignored. One bad list refuses them all.
func (h *Hierarchy) UploadCRLs(ctx context.Context, c commit.Caller, text []byte) error {
	if err := c.RequireFullAdmin(); err != nil {
		return err
	}
	uploads, err := ca.ParseCRLs(text)
	if err != nil {
		return errkind.Invalid.Errorf("the upload cannot be read: %w; send CRLs in PEM", err)
	}
	h.signer.TrustLock.Lock()
	defer h.signer.TrustLock.Unlock()
	trust := h.db.Trust()
	newest, err := h.newestUploads(ctx, trust.Chain, chainRecord(nil, trust.Issuers...).GetIssuerIds(), uploads)
	if err != nil {
		return err
	}
	_, err = h.commit.Change(ctx, c, func(tx *state.Tx) error { return putAncestorCRLs(tx, trust.Chain, newest) })
	return err
}

// checkNumbers refuses a list that was signed after the one that is served, and so is meant to
// replace that, but has a lower number. Puppet's own route ignores such a list, as Puppet Server does.
func checkNumbers(crls []*x509.RevocationList, trust *state.Trust) error {
	for _, crl := range crls {
		if issuer := trust.Chain.IssuerOfCRL(crl); issuer != nil && !trust.IssuesLeaves(ca.IssuerID(issuer)) {
			if served := trust.Lists[ca.IssuerID(issuer)].RevocationList; ca.CompareCRLs(crl, served) < 0 && crl.ThisUpdate.After(served.ThisUpdate) {
				return errkind.Invalid.Errorf("the CRL of %q %w", issuer.Subject.CommonName, errNumber(served))
			}
		}
	}
	return nil
}

// errNumber completes the sentence "The CRL ...".
func errNumber(served *x509.RevocationList) error {
	return fmt.Errorf("needs a higher number than the one that is served, which has %s, or clients would keep that one; "+
		"have it signed again (for `openssl ca`, set crlnumber in its config, and write %X into that file)", served.Number, new(big.Int).Add(served.Number, big.NewInt(1)).Bytes())
}

// withoutServed lets the same files be given twice.
func withoutServed(crls []*x509.RevocationList, trust *state.Trust) []*x509.RevocationList {
	return slices.DeleteFunc(crls, func(crl *x509.RevocationList) bool {
		issuer := trust.Chain.IssuerOfCRL(crl)
		return issuer != nil && bytes.Equal(trust.Lists[ca.IssuerID(issuer)].Raw(), crl.Raw)
	})
}

// newestUploads returns the latest list of each CA that is not among our own.
func (h *Hierarchy) newestUploads(ctx context.Context, chain *ca.Chain, ownIDs []string, uploads []*x509.RevocationList) (map[*x509.Certificate]*x509.RevocationList, error) {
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
	for issuer, crl := range newest {
		if err := h.checkStillRevoked(ctx, issuer, crl); err != nil {
			return nil, err
		}
	}
	return newest, nil
}

// checkStillRevoked refuses a newer CRL of a CA above ours if that would make a retired CA valid again.
func (h *Hierarchy) checkStillRevoked(ctx context.Context, issuer *x509.Certificate, crl *x509.RevocationList) error {
	list := h.db.Trust().Lists[ca.IssuerID(issuer)]
	if list == nil {
		return nil
	}
	served, err := ca.ParseCRL(list.Raw())
	if err != nil || ca.CompareCRLs(crl, served) <= 0 {
		return err
	}
	// Most lists keep every entry. That spares reading the whole log while TrustLock holds new CRLs up.
	dropped := map[string]bool{}
	for _, entry := range served.RevokedCertificateEntries {
		dropped[entry.SerialNumber.String()] = true
	}
	for _, entry := range crl.RevokedCertificateEntries {
		delete(dropped, entry.SerialNumber.String())
	}
	if len(dropped) == 0 {
		return nil
	}
	revived, err := h.everHeld(ctx)
	revived = slices.DeleteFunc(revived, func(cert *x509.Certificate) bool {
		return !dropped[cert.SerialNumber.String()] || !ca.IssuedBy(cert, issuer) || h.clock.Now().After(cert.NotAfter)
	})
	if err != nil || len(revived) == 0 {
		return err
	}
	return errkind.Invalid.Errorf("the CRL of %q leaves out the retired CA %q (serial %s), so whoever has that key could issue under it again; "+
		"have it revoked there too (copy the certificate with that name out of a ca.pem from before it was retired), and a new CRL signed", issuer.Subject.CommonName, revived[0].Subject.CommonName, ca.ListSerials(revived))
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
		switch held, err := ca.ParseCRL(stored.GetDer()); {
		case err != nil:
		case ca.CompareCRLs(held, crl) == 0:
			return fmt.Errorf("has %s, which is the one already served; send a later one", crlAge(crl))
		case ca.CompareCRLs(held, crl) > 0:
			return nil
		case held.Number != nil && crl.Number == nil:
			// Any number could follow it, and a client that missed it would keep a list with a higher one.
			return errNumber(held)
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
