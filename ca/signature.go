package ca

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	_ "crypto/sha3" // CAs sign with it too.
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"

	"golang.org/x/crypto/cryptobyte"
)

var (
	pkcs1Arc     = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 1}
	ecdsaSHA2Arc = asn1.ObjectIdentifier{1, 2, 840, 10045, 4, 3}
	hashArc      = asn1.ObjectIdentifier{2, 16, 840, 1, 101, 3, 4, 2}
	oidPSS       = under(pkcs1Arc, 10)
	oidMGF1      = under(pkcs1Arc, 8)

	// hashes are by the OID of a hash itself, as RSA-PSS names one. An absent one is SHA-1.
	hashes = map[string]crypto.Hash{
		"": crypto.SHA1, "1.3.14.3.2.26": crypto.SHA1,
		"2.16.840.1.101.3.4.2.1": crypto.SHA256, "2.16.840.1.101.3.4.2.2": crypto.SHA384, "2.16.840.1.101.3.4.2.3": crypto.SHA512,
		"2.16.840.1.101.3.4.2.4": crypto.SHA224, "2.16.840.1.101.3.4.2.5": crypto.SHA512_224, "2.16.840.1.101.3.4.2.6": crypto.SHA512_256,
	}
	// rareAlgorithms are those of RSA and ECDSA that OpenSSL and Java know, and crypto/x509 does not.
	rareAlgorithms = map[string]crypto.Hash{
		"1.2.840.113549.1.1.14": crypto.SHA224, "1.2.840.113549.1.1.15": crypto.SHA512_224, "1.2.840.113549.1.1.16": crypto.SHA512_256,
		"1.2.840.10045.4.3.1":    crypto.SHA224,
		"2.16.840.1.101.3.4.3.9": crypto.SHA3_224, "2.16.840.1.101.3.4.3.10": crypto.SHA3_256,
		"2.16.840.1.101.3.4.3.11": crypto.SHA3_384, "2.16.840.1.101.3.4.3.12": crypto.SHA3_512,
		"2.16.840.1.101.3.4.3.13": crypto.SHA3_224, "2.16.840.1.101.3.4.3.14": crypto.SHA3_256,
		"2.16.840.1.101.3.4.3.15": crypto.SHA3_384, "2.16.840.1.101.3.4.3.16": crypto.SHA3_512,
	}
)

// envelope is a certificate, a CRL or an OCSP response: what was signed, how, and the signature.
type envelope struct {
	Body      asn1.RawValue
	Algorithm pkix.AlgorithmIdentifier
	Signature asn1.BitString
}

type subjectPublicKey struct {
	Algorithm pkix.AlgorithmIdentifier
	Key       asn1.BitString
}

// pssParameters are those of RFC 4055, section 3.1.
type pssParameters struct {
	Hash pkix.AlgorithmIdentifier `asn1:"explicit,tag:0,optional"`
	Mask struct {
		Algorithm asn1.ObjectIdentifier
		Hash      pkix.AlgorithmIdentifier
	} `asn1:"explicit,tag:1,optional"`
	SaltLength int `asn1:"explicit,tag:2,optional,default:20"`
}

func parsePSS(der []byte) (*rsa.PSSOptions, error) {
	var p pssParameters
	_, err := asn1.Unmarshal(der, &p)
	hash := hashes[p.Hash.Algorithm.String()]
	if err != nil || hash == 0 || p.SaltLength < 0 || hash != hashes[p.Mask.Hash.Algorithm.String()] {
		return nil, errors.New("fleetpki takes RSA-PSS only with SHA-1 or SHA-2, and with the same hash for its mask")
	}
	return &rsa.PSSOptions{Hash: hash, SaltLength: p.SaltLength}, nil
}

// publicKey returns a certificate's key. crypto/x509 leaves out an RSA key that is for PSS alone.
func publicKey(cert *x509.Certificate) crypto.PublicKey {
	if cert.PublicKey != nil {
		return cert.PublicKey
	}
	if spki := subjectKeyOf(cert); spki.Algorithm.Algorithm.Equal(oidPSS) {
		if key, err := x509.ParsePKCS1PublicKey(spki.Key.RightAlign()); err == nil {
			return key
		}
	}
	return nil
}

func subjectKeyOf(cert *x509.Certificate) (spki subjectPublicKey) {
	_, _ = asn1.Unmarshal(cert.RawSubjectPublicKeyInfo, &spki) // The certificate's parser has read it.
	return spki
}

// SignedBy reports whether ca's key signed cert, whatever their names are. It takes SHA-1, with which old Puppet CAs signed.
func SignedBy(cert, ca *x509.Certificate) bool {
	return checkSignature(ca, cert.SignatureAlgorithm, cert.Raw) == nil
}

// CRLSignedBy is SignedBy for a CRL.
func CRLSignedBy(crl *x509.RevocationList, ca *x509.Certificate) bool {
	return checkSignature(ca, crl.SignatureAlgorithm, crl.Raw) == nil
}

// checkSignature checks an envelope in DER, whose algorithm is known if crypto/x509 knows it.
func checkSignature(ca *x509.Certificate, known x509.SignatureAlgorithm, der []byte) error {
	var e envelope
	if _, err := asn1.Unmarshal(der, &e); err != nil {
		return err
	}
	key, body, signature := publicKey(ca), e.Body.FullBytes, e.Signature.RightAlign()
	if known != x509.UnknownSignatureAlgorithm {
		return (&x509.Certificate{PublicKey: key}).CheckSignature(known, body, signature)
	}
	hash, pss, err := e.hash()
	if err != nil {
		return err
	}
	switch key := key.(type) {
	case *rsa.PublicKey:
		if pss != nil {
			return rsa.VerifyPSS(key, hash, digest(hash, body), signature, pss)
		}
		return rsa.VerifyPKCS1v15(key, hash, digest(hash, body), signature)
	case *ecdsa.PublicKey:
		if pss == nil && ecdsa.VerifyASN1(key, digest(hash, body), signature) {
			return nil
		}
	}
	return errors.New("the signature is not that key's")
}

// hash reads an algorithm that crypto/x509 does not know.
func (e envelope) hash() (crypto.Hash, *rsa.PSSOptions, error) {
	if e.Algorithm.Algorithm.Equal(oidPSS) {
		pss, err := parsePSS(e.Algorithm.Parameters.FullBytes)
		if err != nil {
			return 0, nil, err
		}
		return pss.Hash, pss, nil
	}
	if hash := rareAlgorithms[e.Algorithm.Algorithm.String()]; hash != 0 {
		return hash, nil, nil
	}
	return 0, nil, fmt.Errorf("fleetpki does not know the signature algorithm %s", e.Algorithm.Algorithm)
}

func digest(hash crypto.Hash, data []byte) []byte {
	h := hash.New()
	h.Write(data)
	return h.Sum(nil)
}

// Unverifiable says why no CA's signature on cert could be checked, if that is so.
func Unverifiable(cert *x509.Certificate) error {
	return unverifiable(cert.SignatureAlgorithm, cert.Raw)
}

// UnverifiableCRL is Unverifiable for a CRL.
func UnverifiableCRL(crl *x509.RevocationList) error {
	return unverifiable(crl.SignatureAlgorithm, crl.Raw)
}

func unverifiable(known x509.SignatureAlgorithm, der []byte) error {
	switch known {
	case x509.UnknownSignatureAlgorithm:
		_, _, err := envelopeOf(der).hash()
		return err
	case x509.MD5WithRSA, x509.DSAWithSHA1, x509.DSAWithSHA256:
		return fmt.Errorf("fleetpki does not take the signature algorithm %s", known)
	default:
		return nil
	}
}

func envelopeOf(der []byte) (e envelope) {
	_, _ = asn1.Unmarshal(der, &e) // Its own parser has read it.
	return e
}

// SignedWithSHA1 reports whether cert has a signature that current clients take only from a root.
func SignedWithSHA1(cert *x509.Certificate) bool {
	if known := cert.SignatureAlgorithm; known != x509.UnknownSignatureAlgorithm {
		return known == x509.SHA1WithRSA || known == x509.ECDSAWithSHA1
	}
	hash, _, _ := envelopeOf(cert.Raw).hash()
	return hash == crypto.SHA1
}

// scheme is how a CA signs: the algorithm as Go and as X.509 name it, and what its key is told.
type scheme struct {
	algorithm  x509.SignatureAlgorithm
	identifier pkix.AlgorithmIdentifier
	options    crypto.SignerOpts
}

func (i *Issuer) scheme() (scheme, error) {
	s, err := schemeOf(i.cert)
	if err != nil {
		err = fmt.Errorf("the CA %q cannot sign: %w", i.cert.Subject.CommonName, err)
	}
	return s, err
}

// schemeOf goes by the key alone, so that a CA does not pass on whatever its parent used.
func schemeOf(ca *x509.Certificate) (scheme, error) {
	named := func(oid asn1.ObjectIdentifier) pkix.AlgorithmIdentifier {
		return pkix.AlgorithmIdentifier{Algorithm: oid}
	}
	switch key := publicKey(ca).(type) {
	case *rsa.PublicKey:
		if kind := subjectKeyOf(ca).Algorithm; kind.Algorithm.Equal(oidPSS) {
			return pssScheme(kind.Parameters.FullBytes)
		}
		return scheme{x509.SHA256WithRSA, pkix.AlgorithmIdentifier{Algorithm: under(pkcs1Arc, 11), Parameters: asn1.NullRawValue}, crypto.SHA256}, nil
	case ed25519.PublicKey:
		return scheme{x509.PureEd25519, named(asn1.ObjectIdentifier{1, 3, 101, 112}), crypto.Hash(0)}, nil
	case *ecdsa.PublicKey:
		switch bits := key.Params().BitSize; {
		case bits <= 256:
			return scheme{x509.ECDSAWithSHA256, named(under(ecdsaSHA2Arc, 2)), crypto.SHA256}, nil
		case bits <= 384:
			return scheme{x509.ECDSAWithSHA384, named(under(ecdsaSHA2Arc, 3)), crypto.SHA384}, nil
		default:
			return scheme{x509.ECDSAWithSHA512, named(under(ecdsaSHA2Arc, 4)), crypto.SHA512}, nil
		}
	default:
		return scheme{}, errors.New("its key is not RSA, ECDSA or Ed25519")
	}
}

// pssScheme is for a key that may sign only with PSS. Its restrictions, if it has any, name the hash and the least salt.
func pssScheme(restrictions []byte) (scheme, error) {
	allowed := &rsa.PSSOptions{Hash: crypto.SHA256}
	if restrictions != nil {
		var err error
		if allowed, err = parsePSS(restrictions); err != nil {
			return scheme{}, err
		}
	}
	for i, algorithm := range []x509.SignatureAlgorithm{x509.SHA256WithRSAPSS, x509.SHA384WithRSAPSS, x509.SHA512WithRSAPSS} {
		oid := under(hashArc, i+1)
		if hash := hashes[oid.String()]; hash == allowed.Hash && allowed.SaltLength <= hash.Size() {
			p := pssParameters{Hash: pkix.AlgorithmIdentifier{Algorithm: oid, Parameters: asn1.NullRawValue}, SaltLength: hash.Size()}
			p.Mask.Algorithm, p.Mask.Hash = oidMGF1, p.Hash
			der, err := asn1.Marshal(p)
			identifier := pkix.AlgorithmIdentifier{Algorithm: oidPSS, Parameters: asn1.RawValue{FullBytes: der}}
			return scheme{algorithm, identifier, &rsa.PSSOptions{Hash: hash, SaltLength: rsa.PSSSaltLengthEqualsHash}}, err
		}
	}
	return scheme{}, errors.New("its RSA-PSS key allows neither SHA-256, SHA-384 nor SHA-512 with a salt of the hash's length")
}

// seal signs body, which is in DER, and returns the envelope in DER.
func (i *Issuer) seal(body []byte) ([]byte, error) {
	s, err := i.scheme()
	if err != nil {
		return nil, err
	}
	signature, err := crypto.SignMessage(i.key, rand.Reader, body, s.options)
	if err != nil {
		return nil, err
	}
	// A faulty signature can give an RSA key away, and would stop every agent.
	if err := (&x509.Certificate{PublicKey: publicKey(i.cert)}).CheckSignature(s.algorithm, body, signature); err != nil {
		return nil, err
	}
	return asn1.Marshal(envelope{asn1.RawValue{FullBytes: body}, s.identifier, asn1.BitString{Bytes: signature, BitLength: 8 * len(signature)}})
}

func (s scheme) add(b *cryptobyte.Builder) { b.MarshalASN1(s.identifier) }
