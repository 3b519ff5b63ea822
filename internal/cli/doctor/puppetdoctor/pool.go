package puppetdoctor

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

// maxPath ends the search in CAs that have signed one another.
const maxPath = 10

// pool is a set of certificates. Unlike a ca.Chain it may be broken in any way.
type pool []*x509.Certificate

func (p pool) first() *x509.Certificate {
	if len(p) == 0 {
		return nil
	}
	return p[0]
}

// isRoot takes a server's self-signed certificate too, but not one that merely has its issuer's name, as under the oldest CAs.
func isRoot(cert *x509.Certificate) bool {
	return ca.IsRoot(cert) && ca.PointsAt(cert, cert) && (ca.IsCA(cert) || ca.SignedBy(cert, cert))
}

func current(cert *x509.Certificate, now time.Time) bool {
	return !now.Before(cert.NotBefore) && !now.After(cert.NotAfter)
}

// issuerOf prefers a current certificate, since a bundle may hold a CA both expired and extended.
func (p pool) issuerOf(cert *x509.Certificate, now time.Time) (issuer *x509.Certificate) {
	for _, candidate := range p {
		if ca.IsCA(candidate) && ca.PointsAt(cert, candidate) && ca.IssuedBy(cert, candidate) && (issuer == nil || !current(issuer, now)) {
			issuer = candidate
		}
	}
	return issuer
}

func (p pool) holdsKeyOf(cert *x509.Certificate) bool {
	return slices.ContainsFunc(p, func(held *x509.Certificate) bool { return ca.SameKey(held.PublicKey, cert.PublicKey) })
}

// related reports whether two bundles are of one CA, at whatever stage of its life.
func (p pool) related(other pool) bool {
	for _, a := range p {
		if slices.ContainsFunc(other, func(b *x509.Certificate) bool {
			return ca.SameKey(a.PublicKey, b.PublicKey) || ca.IssuedBy(a, b) || ca.IssuedBy(b, a)
		}) {
			return true
		}
	}
	return false
}

// anchors reports whether a path ends at a root of p.
func (p pool) anchors(path []*x509.Certificate) bool {
	return len(path) > 0 && isRoot(top(path)) && p.holdsKeyOf(top(path))
}

func top(path []*x509.Certificate) *x509.Certificate { return path[len(path)-1] }

// pathOf returns cert and its issuers. Like OpenSSL, it takes each from the first pool that has one.
func pathOf(cert *x509.Certificate, now time.Time, pools ...pool) (path []*x509.Certificate) {
	for cert != nil && len(path) < maxPath {
		path = append(path, cert)
		if isRoot(cert) {
			break
		}
		cert = nil
		for _, p := range pools {
			if cert = p.issuerOf(top(path), now); cert != nil {
				break
			}
		}
	}
	return path
}

type crlSet []*x509.RevocationList

// of returns the newest CRL that issuer signed, or nil.
func (s crlSet) of(issuer *x509.Certificate) (newest *x509.RevocationList) {
	for _, crl := range s {
		if ca.CRLSignedBy(crl, issuer) && (newest == nil || crl.ThisUpdate.After(newest.ThisUpdate)) {
			newest = crl
		}
	}
	return newest
}

// revokedIn returns the first certificate of a path that a CRL of any set lists, or nil.
func revokedIn(path []*x509.Certificate, sets ...crlSet) *x509.Certificate {
	for i := 1; i < len(path); i++ {
		for _, set := range sets {
			if crl := set.of(path[i]); crl != nil && ca.Lists(crl, path[i-1]) {
				return path[i-1]
			}
		}
	}
	return nil
}
