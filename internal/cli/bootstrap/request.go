package bootstrap

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"slices"

	"github.com/fleetpki/fleetpki/ca"
)

// newRequest returns in DER the request that an agent would make.
func newRequest(name string, altNames []string, a attributes, key crypto.Signer) ([]byte, error) {
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}, SignatureAlgorithm: x509.ECDSAWithSHA256}
	if _, isRSA := key.Public().(*rsa.PublicKey); isRSA {
		template.SignatureAlgorithm = x509.SHA256WithRSA
	}
	if len(altNames) > 0 {
		names := ca.SortAltNames(append(slices.Clip(altNames), name))
		template.DNSNames, template.IPAddresses = names.DNS, names.IPs
	}
	for _, extension := range a.extensions {
		value, err := asn1.MarshalWithParams(extension.Value, "utf8")
		if err != nil {
			return nil, err
		}
		template.ExtraExtensions = append(template.ExtraExtensions, pkix.Extension{Id: extension.OID, Value: value})
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, template, key)
	if err != nil {
		return nil, fmt.Errorf("make a request with the host's key, which must be RSA or ECDSA: %w", err)
	}
	custom := a.custom
	if a.password != "" {
		custom = append(slices.Clip(custom), ca.Extension{OID: oidChallengePassword, Value: a.password})
	}
	return ca.AddAttributes(der, custom, key)
}
