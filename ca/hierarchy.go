package ca

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/crypto/cryptobyte"
	tags "golang.org/x/crypto/cryptobyte/asn1"
)

// NewRoot makes a self-signed CA.
func NewRoot(name string, key crypto.Signer, now time.Time, ttl time.Duration) (*Issuer, error) {
	template := caTemplate(name, key.Public())
	cert, err := newIssuer(template, key).sign(template, now, ttl)
	if err != nil {
		return nil, err
	}
	return newIssuer(cert, key), nil
}

// NewIntermediate makes a CA under i that can sign leaves and no further CAs.
func (i *Issuer) NewIntermediate(name string, key crypto.Signer, now time.Time, ttl time.Duration) (*Issuer, error) {
	cert, err := i.SignIntermediate(name, key.Public(), now, ttl)
	if err != nil {
		return nil, err
	}
	return newIssuer(cert, key), nil
}

// SignIntermediate is NewIntermediate for a key that is elsewhere.
func (i *Issuer) SignIntermediate(name string, key crypto.PublicKey, now time.Time, ttl time.Duration) (*x509.Certificate, error) {
	return i.SignReplacement(i.cert, name, key, now, ttl)
}

// SignReplacement is SignIntermediate for a CA that is to take the place of old. It keeps the name constraints of old.
func (i *Issuer) SignReplacement(old *x509.Certificate, name string, key crypto.PublicKey, now time.Time, ttl time.Duration) (*x509.Certificate, error) {
	if i.cert.MaxPathLenZero {
		return nil, fmt.Errorf("%w: clients would refuse a CA under %q; sign with the root", ErrNotAllowed, i.cert.Subject.CommonName)
	}
	template := caTemplate(name, key)
	template.MaxPathLenZero = true
	template.ExtraExtensions = extensionsOf(old, oidNameConstraints)
	if err := i.path.fit(template); err != nil {
		return nil, err
	}
	return i.sign(template, now, ttl)
}

func caTemplate(name string, key crypto.PublicKey) *x509.Certificate {
	return &x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		PublicKey:             key,
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign | x509.KeyUsageDigitalSignature,
		BasicConstraintsValid: true,
		IsCA:                  true,
	}
}

var (
	oidSubjectKeyID     = asn1.ObjectIdentifier{2, 5, 29, 14}
	oidCAKeyUsage       = asn1.ObjectIdentifier{2, 5, 29, 15}
	oidCAConstraints    = asn1.ObjectIdentifier{2, 5, 29, 19}
	oidNameConstraints  = asn1.ObjectIdentifier{2, 5, 29, 30}
	oidAuthorityKeyID   = asn1.ObjectIdentifier{2, 5, 29, 35}
	requestedExtensions = []asn1.ObjectIdentifier{oidSubjectKeyID, oidCAKeyUsage, oidCAConstraints, oidNameConstraints, oidExtKeyUsage}
)

// Extend signs the root, and the CAs under it, again so that they last for ttl from now.
// One that lasts longer already stays as it is, unless it is below the root and signed
// with SHA-1, or is a root that is FalselySigned. It returns the extended root, and then the others.
func (i *Issuer) Extend(under []*x509.Certificate, now time.Time, ttl time.Duration) (*Issuer, []*x509.Certificate, error) {
	root, end := i, now.Add(ttl)
	if i.cert.NotAfter.Before(end) || IsRoot(i.cert) && FalselySigned(i.cert) {
		cert, err := i.signAgain(i.cert, end)
		if err != nil {
			return nil, nil, err
		}
		root = newIssuer(cert, i.key)
	}
	var extended []*x509.Certificate
	for _, cert := range under {
		if KeyHash(cert) == KeyHash(i.cert) || !cert.NotAfter.Before(end) && !SignedWithSHA1(cert) {
			continue
		}
		if !IssuedBy(cert, root.cert) {
			return nil, nil, fmt.Errorf("%q was signed by %q and not by the root; send that CA a request made with --csr", cert.Subject.CommonName, cert.Issuer.CommonName)
		}
		next, err := root.signAgain(cert, end)
		if err != nil {
			return nil, nil, err
		}
		extended = append(extended, next)
	}
	return root, extended, nil
}

// signAgain changes nothing in a certificate but its signature and, if that is earlier, its end.
// Even the serial stays, against RFC 5280, since certificates below may name it; see PointsAt.
func (i *Issuer) signAgain(cert *x509.Certificate, end time.Time) (*x509.Certificate, error) {
	s, err := i.scheme()
	if err != nil {
		return nil, err
	}
	var fields []asn1.RawValue
	if _, err := asn1.Unmarshal(cert.RawTBSCertificate, &fields); err != nil {
		return nil, err
	}
	// A version, which may be absent, and the serial come before the algorithm, the issuer and the validity.
	algorithm := slices.IndexFunc(fields, func(field asn1.RawValue) bool { return field.Tag == asn1.TagSequence })
	var b cryptobyte.Builder
	b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
		for n, field := range fields {
			switch n {
			case algorithm:
				s.add(b)
			case algorithm + 2:
				b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
					addTime(b, cert.NotBefore)
					addTime(b, slices.MaxFunc([]time.Time{end, cert.NotAfter}, time.Time.Compare))
				})
			default:
				b.AddBytes(field.FullBytes)
			}
		}
	})
	body, err := b.Bytes()
	if err != nil {
		return nil, err
	}
	der, err := i.seal(body)
	if err != nil {
		return nil, fmt.Errorf("sign with the CA %q: %w", i.cert.Subject.CommonName, err)
	}
	return ParseCertificate(der)
}

// ExtensionRequest returns a request in DER for a certificate like the CA's own.
func (i *Issuer) ExtensionRequest() ([]byte, error) {
	der, err := requestLike(i.cert, i.key)
	if err != nil {
		return nil, err
	}
	// Go writes an RSA-PSS key as a plain RSA one, which would make the result another CA.
	var request rawRequest
	if _, err := asn1.Unmarshal(der, &request); err != nil {
		return nil, err
	}
	request.Info.PublicKey.FullBytes = i.cert.RawSubjectPublicKeyInfo
	body, err := asn1.Marshal(request.Info)
	if err != nil {
		return nil, err
	}
	return i.seal(body)
}

// IntermediateRequest returns a request in DER for a new CA that signs only leaves.
func IntermediateRequest(name string, key crypto.Signer) ([]byte, error) {
	// Only a certificate has Go encode these extensions, so a stand-in signs one.
	standIn, err := ECP256.Generate()
	if err != nil {
		return nil, err
	}
	root, err := NewRoot("stand-in", standIn, time.Now(), time.Hour)
	if err != nil {
		return nil, err
	}
	model, err := root.SignIntermediate(name, key.Public(), time.Now(), time.Hour)
	if err != nil {
		return nil, err
	}
	return requestLike(model, key)
}

func requestLike(cert *x509.Certificate, key crypto.Signer) ([]byte, error) {
	template := &x509.CertificateRequest{RawSubject: cert.RawSubject, ExtraExtensions: extensionsOf(cert, requestedExtensions...)}
	return x509.CreateCertificateRequest(rand.Reader, template, key)
}

func extensionsOf(cert *x509.Certificate, ids ...asn1.ObjectIdentifier) []pkix.Extension {
	return slices.DeleteFunc(slices.Clone(cert.Extensions), func(e pkix.Extension) bool { return !slices.ContainsFunc(ids, e.Id.Equal) })
}

// CheckSuccessor says why next, which has the key of old, cannot take its place.
// Its errors complete the sentence "The new certificate ...".
func CheckSuccessor(old, next *x509.Certificate) error {
	sameExtension := func(id asn1.ObjectIdentifier) bool {
		return bytes.Equal(extensionValue(old, id), extensionValue(next, id))
	}
	// Gaining cRLSign mends a CA whose CRLs agents refuse.
	sameUsage := next.KeyUsage == old.KeyUsage || !SignsCRLs(old) && next.KeyUsage == old.KeyUsage|x509.KeyUsageCRLSign
	switch {
	case !bytes.Equal(old.RawSubject, next.RawSubject):
		return errors.New("has another subject, or another encoding of it; have the request's subject kept as it is")
	case len(old.SubjectKeyId) > 0 && !bytes.Equal(old.SubjectKeyId, next.SubjectKeyId):
		return fmt.Errorf("has another key identifier, so clients would not find it; have it signed with subjectKeyIdentifier=%s", FormatDigest(old.SubjectKeyId))
	case !IsCA(next) || old.MaxPathLen != next.MaxPathLen || !sameUsage || !sameExtension(oidNameConstraints) || !sameExtension(oidExtKeyUsage):
		return errors.New("has other constraints or key usages; have the request's extensions copied")
	case next.NotAfter.Before(old.NotAfter):
		return fmt.Errorf("ends on %s, before the present one; have it signed for longer", next.NotAfter.Format(time.DateOnly))
	default:
		return nil
	}
}

func extensionValue(cert *x509.Certificate, id asn1.ObjectIdentifier) []byte {
	for _, e := range cert.Extensions {
		if e.Id.Equal(id) {
			return e.Value
		}
	}
	return nil
}
