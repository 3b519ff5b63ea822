package ca

import (
	"bytes"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"time"

	"golang.org/x/crypto/ocsp"
)

// ocspSkew is how far back a response is dated, for clients whose clock is behind.
const ocspSkew = 5 * time.Minute

// AsksAbout reports whether an OCSP request is about a certificate of this CA.
func AsksAbout(request *ocsp.Request, ca *x509.Certificate) bool {
	var spki struct {
		Algorithm pkix.AlgorithmIdentifier
		PublicKey asn1.BitString
	}
	if _, err := asn1.Unmarshal(ca.RawSubjectPublicKeyInfo, &spki); err != nil || !request.HashAlgorithm.Available() {
		return false
	}
	sum := func(data []byte) []byte {
		h := request.HashAlgorithm.New()
		h.Write(data)
		return h.Sum(nil)
	}
	return bytes.Equal(request.IssuerKeyHash, sum(spki.PublicKey.RightAlign())) && bytes.Equal(request.IssuerNameHash, sum(ca.RawSubject))
}

// SignOCSP answers a request, for ttl. The certificate is good if it is known and not revoked.
func (i *Issuer) SignOCSP(request *ocsp.Request, known bool, revoked *Revoked, now time.Time, ttl time.Duration) ([]byte, error) {
	template := ocsp.Response{
		Status: ocsp.Unknown, SerialNumber: request.SerialNumber, IssuerHash: request.HashAlgorithm,
		ThisUpdate: now.Add(-ocspSkew), NextUpdate: now.Add(ttl),
	}
	if revoked != nil {
		template.Status, template.RevokedAt, template.RevocationReason = ocsp.Revoked, revoked.Time, revoked.Reason
	} else if known {
		template.Status = ocsp.Good
	}
	return ocsp.CreateResponse(i.cert, i.cert, template, i.cas.Signer)
}
