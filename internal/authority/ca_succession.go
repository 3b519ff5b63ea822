package authority

import (
	"context"
	"crypto/x509"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

// successionTo returns the succession, in DER, that ends in the CA that is to sign.
// A CA that is only published gets no link, so one that is abandoned never fits a pin.
func (a *Authority) successionTo(trust *state.Trust, signer *x509.Certificate) ([][]byte, error) {
	line, old := slices.Clone(trust.Succession), trust.Issuers[0]
	if r := rotationOf(trust); r.old != nil {
		old = r.old
	}
	linked := len(line) > 0 && ca.IssuerID(line[len(line)-1]) == ca.IssuerID(signer)
	if !linked && ca.IssuerID(signer) != ca.IssuerID(old) {
		issuer, err := a.keys.Issuer(old)
		if err != nil {
			return nil, err
		}
		link, err := peerid.Link(issuer, signer, a.clock.Earliest())
		if err != nil {
			return nil, err
		}
		if len(line) == 0 {
			line = append(line, old)
		}
		line = append(line, link)
	}
	return rawCertificates(line), nil
}

func rawCertificates(certs []*x509.Certificate) (ders [][]byte) {
	for _, cert := range certs {
		ders = append(ders, cert.Raw)
	}
	return ders
}

// keepSuccession adds the link of a rotation that was activated before links were kept.
func (a *Authority) keepSuccession(ctx context.Context) error {
	unlinked := func() bool {
		r := rotationOf(a.Trust())
		return r.stage == pb.Stage_STAGE_ACTIVATED && len(a.Trust().Succession) == 0 && a.now().Before(r.old.NotAfter)
	}
	if !unlinked() {
		return nil
	}
	a.signer.TrustLock.Lock()
	defer a.signer.TrustLock.Unlock()
	if !unlinked() {
		return nil
	}
	trust := a.Trust()
	_, err := a.installChain(ctx, commit.Itself, chainChange{
		chain: trust.Chain, issuers: trust.Issuers, action: pb.Action_ACTION_CA_ROTATED, detail: "the old CA vouched for the new one",
	})
	return err
}
