package ca

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"math/big"
	"time"

	"golang.org/x/crypto/ocsp"
)

// ocspSkew is how far back a response is dated, for clients whose clock is behind.
const ocspSkew = 5 * time.Minute

var (
	oidBasicResponse = asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 48, 1, 1}
	// ocspHashes are those that the request's parser knows.
	ocspHashes = map[crypto.Hash]asn1.ObjectIdentifier{
		crypto.SHA1: {1, 3, 14, 3, 2, 26}, crypto.SHA256: under(hashArc, 1), crypto.SHA384: under(hashArc, 2), crypto.SHA512: under(hashArc, 3),
	}
)

// AsksAbout reports whether an OCSP request is about a certificate of this CA. It goes by
// the key alone, since a client hashes the CA's name as the host's certificate spells it.
func AsksAbout(request *ocsp.Request, ca *x509.Certificate) bool {
	return ocspHashes[request.HashAlgorithm] != nil && len(request.IssuerNameHash) == request.HashAlgorithm.Size() &&
		bytes.Equal(request.IssuerKeyHash, digest(request.HashAlgorithm, subjectKeyOf(ca).Key.RightAlign()))
}

// SignOCSP answers a request, for ttl. The certificate is good if it is known and not revoked.
// The ocsp package cannot make this response (RFC 6960, section 4.2.1): it would not
// repeat the request's hash of the name, and does not sign with PSS.
func (i *Issuer) SignOCSP(request *ocsp.Request, known bool, revoked *Revoked, now time.Time, ttl time.Duration) ([]byte, error) {
	var single singleResponse
	single.ID.Hash = pkix.AlgorithmIdentifier{Algorithm: ocspHashes[request.HashAlgorithm], Parameters: asn1.NullRawValue}
	single.ID.Name, single.ID.Key, single.ID.Serial = request.IssuerNameHash, request.IssuerKeyHash, request.SerialNumber
	single.ThisUpdate, single.NextUpdate = now.Add(-ocspSkew).UTC(), now.Add(ttl).UTC()
	if single.Good, single.Unknown = asn1.Flag(known && revoked == nil), asn1.Flag(!known && revoked == nil); revoked != nil {
		single.Revoked.Time, single.Revoked.Reason = revoked.Time.UTC(), asn1.Enumerated(revoked.Reason)
	}
	body, err := asn1.Marshal(struct {
		Responder  asn1.RawValue
		ProducedAt time.Time `asn1:"generalized"`
		Responses  []singleResponse
	}{asn1.RawValue{Class: asn1.ClassContextSpecific, Tag: 1, IsCompound: true, Bytes: i.cert.RawSubject}, now.UTC(), []singleResponse{single}})
	if err != nil {
		return nil, err
	}
	var response struct {
		Status asn1.Enumerated
		Body   struct {
			Type  asn1.ObjectIdentifier
			Basic []byte
		} `asn1:"explicit,tag:0"`
	}
	response.Body.Type = oidBasicResponse
	if response.Body.Basic, err = i.seal(body); err != nil {
		return nil, err
	}
	return asn1.Marshal(response)
}

type singleResponse struct {
	ID struct {
		Hash      pkix.AlgorithmIdentifier
		Name, Key []byte
		Serial    *big.Int
	}
	Good    asn1.Flag `asn1:"tag:0,optional"`
	Revoked struct {
		Time   time.Time       `asn1:"generalized"`
		Reason asn1.Enumerated `asn1:"explicit,tag:0,optional"`
	} `asn1:"tag:1,optional"`
	Unknown    asn1.Flag `asn1:"tag:2,optional"`
	ThisUpdate time.Time `asn1:"generalized"`
	NextUpdate time.Time `asn1:"generalized,explicit,tag:0"`
}
