package state

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/errkind"
)

// Peer is the other end of a connection. The zero Peer showed no certificate.
type Peer struct {
	Certificate *x509.Certificate
	// Issuance is nil for a certificate of our CA that is not on record, as
	// after an import from an incomplete directory.
	Issuance *pb.Issuance
}

// Identify returns the peer of a TLS connection. It fails if the peer's
// certificate is revoked or expired, which Go's TLS stack never checks again,
// so it must be called for every request.
func (db *DB) Identify(ctx context.Context, conn *tls.ConnectionState) (Peer, error) {
	if conn == nil || len(conn.PeerCertificates) == 0 {
		return Peer{}, nil
	}
	cert := conn.PeerCertificates[0]
	for _, chain := range conn.VerifiedChains {
		if len(chain) > 1 {
			return db.standing(ctx, cert, chain[1])
		}
	}
	return Peer{}, errForeign(cert)
}

// Recognize is Identify for a certificate that was shown to someone else.
func (db *DB) Recognize(ctx context.Context, cert *x509.Certificate) (Peer, error) {
	if trust := db.Trust(); trust != nil {
		if issuer := trust.Chain.IssuerOf(cert); issuer != nil && !cert.IsCA {
			return db.standing(ctx, cert, issuer)
		}
	}
	return Peer{}, errForeign(cert)
}

func (db *DB) standing(ctx context.Context, cert, issuer *x509.Certificate) (Peer, error) {
	trust, issuerID := db.Trust(), ca.IssuerID(issuer)
	if trust == nil || !slices.Contains(trust.issuerIDs(), issuerID) {
		return Peer{}, cmp.Or(db.View(ctx, func(v *View) error { return v.checkNotForgotten(cert, issuer, false) }), errForeign(cert))
	}
	if db.now().After(cert.NotAfter) {
		return Peer{}, errkind.Unauthenticated.Errorf("the certificate of %q expired on %s; enrol again", cert.Subject.CommonName, cert.NotAfter.Format(time.DateOnly))
	}
	issuance, err := lookUp[pb.Issuance](ctx, db, issuancePrefix+serialKey(issuerID, cert.SerialNumber.Bytes()))
	if err == nil && issuance == nil {
		err = db.View(ctx, func(v *View) error {
			if issuance = v.Issuance(issuerID, cert.SerialNumber.Bytes()); issuance == nil {
				return v.checkNotForgotten(cert, issuer, true)
			}
			return nil
		})
	}
	if err != nil {
		return Peer{}, err
	}
	if revocation := issuance.GetRevocation(); revocation != nil {
		return Peer{}, errkind.Unauthenticated.Errorf("the certificate of %q was revoked on %s; ask an admin to let it enrol again",
			cert.Subject.CommonName, revocation.GetTime().AsTime().Format(time.DateOnly))
	}
	return Peer{cert, issuance}, nil
}

func errForeign(cert *x509.Certificate) error {
	return errkind.Unauthenticated.Errorf("the certificate of %q was not issued by a current CA of this authority; enrol again", cert.Subject.CommonName)
}
