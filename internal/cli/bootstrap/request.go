package bootstrap

import (
	"bytes"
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
	return withAttributes(der, custom, key)
}

// withAttributes adds text attributes, which crypto/x509 cannot write, and signs the request again.
func withAttributes(der []byte, custom []ca.Extension, key crypto.Signer) ([]byte, error) {
	var request struct {
		Info struct {
			Version, Subject, PublicKey asn1.RawValue
			Attributes                  []asn1.RawValue `asn1:"tag:0"`
		}
		Algorithm asn1.RawValue
		Signature asn1.BitString
	}
	if _, err := asn1.Unmarshal(der, &request); err != nil {
		return nil, err
	}
	for _, attribute := range custom {
		encoded, err := asn1.Marshal(struct {
			Type   asn1.ObjectIdentifier
			Values []string `asn1:"set"`
		}{attribute.OID, []string{attribute.Value}})
		if err != nil {
			return nil, err
		}
		request.Info.Attributes = append(request.Info.Attributes, asn1.RawValue{FullBytes: encoded})
	}
	// DER orders a set, and a verifier may encode it afresh.
	slices.SortFunc(request.Info.Attributes, func(a, b asn1.RawValue) int { return bytes.Compare(a.FullBytes, b.FullBytes) })
	info, err := asn1.Marshal(request.Info)
	if err != nil {
		return nil, err
	}
	signature, err := crypto.SignMessage(key, rand.Reader, info, crypto.SHA256)
	if err != nil {
		return nil, err
	}
	request.Signature = asn1.BitString{Bytes: signature, BitLength: 8 * len(signature)}
	return asn1.Marshal(request)
}
