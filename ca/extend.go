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
	"strings"
	"time"
)

var (
	oidSubjectKeyID     = asn1.ObjectIdentifier{2, 5, 29, 14}
	oidCAKeyUsage       = asn1.ObjectIdentifier{2, 5, 29, 15}
	oidCAConstraints    = asn1.ObjectIdentifier{2, 5, 29, 19}
	oidNameConstraints  = asn1.ObjectIdentifier{2, 5, 29, 30}
	oidAuthorityKeyID   = asn1.ObjectIdentifier{2, 5, 29, 35}
	requestedExtensions = []asn1.ObjectIdentifier{oidSubjectKeyID, oidCAKeyUsage, oidCAConstraints, oidNameConstraints, oidExtKeyUsage}
)

// Extend signs the root, and the CAs under it, again so that they last for ttl
// from now. One that lasts longer already stays as it is. It returns the
// extended root, and then the others.
func (i *Issuer) Extend(under []*x509.Certificate, now time.Time, ttl time.Duration) (*Issuer, []*x509.Certificate, error) {
	root := i
	if i.cert.NotAfter.Before(now.Add(ttl)) {
		template := successor(i.cert)
		cert, err := newIssuer(template, i.cas.Signer).sign(template, now, ttl)
		if err != nil {
			return nil, nil, err
		}
		root = newIssuer(cert, i.cas.Signer)
	}
	var extended []*x509.Certificate
	for _, cert := range under {
		if isSelfSigned(cert) || !cert.NotAfter.Before(now.Add(ttl)) {
			continue
		}
		if !IssuedBy(cert, root.cert) {
			return nil, nil, fmt.Errorf("%q was signed by %q and not by the root; send that CA a request made with --csr", cert.Subject.CommonName, cert.Issuer.CommonName)
		}
		next, err := root.sign(successor(cert), now, ttl)
		if err != nil {
			return nil, nil, err
		}
		extended = append(extended, next)
	}
	return root, extended, nil
}

// successor copies subject and extensions as bytes, since clients compare them
// so. The authority key identifier is made anew: it may name the root's old serial.
func successor(cert *x509.Certificate) *x509.Certificate {
	return &x509.Certificate{
		Subject: cert.Subject, RawSubject: cert.RawSubject, PublicKey: cert.PublicKey,
		// Not nil, or a CA that has no identifier would be given one that its leaves do not name.
		SubjectKeyId:    append([]byte{}, cert.SubjectKeyId...),
		ExtraExtensions: slices.DeleteFunc(slices.Clone(cert.Extensions), func(e pkix.Extension) bool { return e.Id.Equal(oidAuthorityKeyID) }),
	}
}

// ResignCRL signs a list with the entries of previous.
func (i *Issuer) ResignCRL(previous *x509.RevocationList, now time.Time) ([]byte, error) {
	return i.RevokeCAs(previous, now)
}

// RevokeCAs signs a list with the entries of previous, and with these CAs as superseded.
func (i *Issuer) RevokeCAs(previous *x509.RevocationList, now time.Time, cas ...*x509.Certificate) ([]byte, error) {
	const superseded = 4 // The reason code of RFC 5280.
	var revoked []Revoked
	for _, entry := range previous.RevokedCertificateEntries {
		revoked = append(revoked, Revoked{Serial: entry.SerialNumber, Time: entry.RevocationTime, Reason: entry.ReasonCode})
	}
	for _, cert := range cas {
		revoked = append(revoked, Revoked{Serial: cert.SerialNumber, Time: now, Reason: superseded})
	}
	return i.SignCRL(revoked, previous, now)
}

// ListSerials names certificates by their serials in hexadecimal, for whoever is to revoke them.
func ListSerials(certs []*x509.Certificate) string {
	serials := make([]string, len(certs))
	for i, cert := range certs {
		serials[i] = fmt.Sprintf("%X", cert.SerialNumber.Bytes())
	}
	return strings.Join(serials, " and ")
}

// ExtensionRequest returns a request in DER for a certificate like the CA's own.
func (i *Issuer) ExtensionRequest() ([]byte, error) { return requestLike(i.cert, i.cas.Signer) }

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
	wanted := slices.DeleteFunc(slices.Clone(cert.Extensions), func(e pkix.Extension) bool { return !slices.ContainsFunc(requestedExtensions, e.Id.Equal) })
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{RawSubject: cert.RawSubject, ExtraExtensions: wanted}, key)
}

// CheckSuccessor says why next, which has the key of old, cannot take its place.
// Its errors complete the sentence "The new certificate ...".
func CheckSuccessor(old, next *x509.Certificate) error {
	sameExtension := func(id asn1.ObjectIdentifier) bool {
		return bytes.Equal(extensionValue(old, id), extensionValue(next, id))
	}
	switch {
	case !bytes.Equal(old.RawSubject, next.RawSubject):
		return errors.New("has another subject, or another encoding of it; have the request's subject kept as it is")
	case len(old.SubjectKeyId) > 0 && !bytes.Equal(old.SubjectKeyId, next.SubjectKeyId):
		return fmt.Errorf("has another key identifier, so clients would not find it; have it signed with subjectKeyIdentifier=%s", FormatDigest(old.SubjectKeyId))
	case !next.IsCA || old.MaxPathLen != next.MaxPathLen || old.KeyUsage != next.KeyUsage || !sameExtension(oidNameConstraints) || !sameExtension(oidExtKeyUsage):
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

// CheckIssuer says why clients would refuse what a CA of the chain issues to
// server, or to a caller. It tries with a stand-in for the CA's key, so that no
// real certificate comes of it.
func (c *Chain) CheckIssuer(issuer *x509.Certificate, server Subject, now time.Time) error {
	if issuer.KeyUsage != 0 && issuer.KeyUsage&x509.KeyUsageCRLSign == 0 && !isSelfSigned(issuer) {
		return errors.New("its key usage leaves out cRLSign")
	}
	key, err := ECP256.Generate()
	if err != nil {
		return err
	}
	standIn := *issuer
	standIn.PublicKey, standIn.PublicKeyAlgorithm, server.PublicKey = key.Public(), x509.ECDSA, key.Public()
	path := append([]*x509.Certificate{&standIn}, c.Path(issuer)[1:]...)
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), CurrentTime: now}
	options.Roots.AddCert(path[len(path)-1])
	for _, cert := range path[:len(path)-1] {
		options.Intermediates.AddCert(cert)
	}
	for usage, purpose := range map[Usage]x509.ExtKeyUsage{Server: x509.ExtKeyUsageServerAuth, Client: x509.ExtKeyUsageClientAuth} {
		leaf, err := newIssuer(&standIn, key).Issue(server, usage, now, time.Hour)
		if err != nil {
			return err
		}
		options.KeyUsages = []x509.ExtKeyUsage{purpose}
		if _, err := leaf.Verify(options); err != nil {
			return err
		}
	}
	return nil
}
