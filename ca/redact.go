package ca

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"encoding/asn1"
	"encoding/pem"
	"slices"
)

// RedactRequest returns a request in DER without its challengePassword, and
// reports whether it had one. Fleets keep shared secrets there, while a waiting
// request is public.
//
// The signature is zeroed too, because it would let anyone test guesses at the
// password. So the result passes [DecodeRequest], but no longer [ParseRequest].
// A request without a password, or that cannot be decoded, is returned as it is.
func RedactRequest(der []byte) (redacted []byte, changed bool) {
	var request rawRequest
	if _, err := asn1.Unmarshal(der, &request); err != nil {
		return der, false
	}
	count := len(request.Info.Attributes)
	request.Info.Attributes = slices.DeleteFunc(request.Info.Attributes, func(raw asn1.RawValue) bool {
		var attribute struct{ Type asn1.ObjectIdentifier }
		_, err := asn1.Unmarshal(raw.FullBytes, &attribute)
		return err == nil && attribute.Type.Equal(oidChallengePassword)
	})
	if len(request.Info.Attributes) == count {
		return der, false
	}
	request.Signature.Bytes = make([]byte, len(request.Signature.Bytes))
	redacted, _ = asn1.Marshal(request) // Raw values and a bit string always encode.
	return redacted, true
}

// ParseWaitingRequest reads the PEM that a CA serves as the waiting request of
// name. If that was redacted, it looks for the original among copies, which are
// the host's own, in PEM. signed says that the result is the request as its
// sender signed it. Otherwise nothing proves it, and its fingerprint is not the one on record.
func ParseWaitingRequest(name string, served []byte, copies ...[]byte) (request *Request, signed bool, err error) {
	if request, err = ParseRequest(name, served); err == nil {
		return request, true, nil
	}
	block, _ := pem.Decode(served)
	if block == nil {
		return nil, false, err
	}
	for _, text := range copies {
		if own, err := ParseRequest(name, text); err == nil {
			if der, _ := RedactRequest(own.DER); bytes.Equal(der, block.Bytes) {
				return own, true, nil
			}
		}
	}
	if request, _ = DecodeRequest(block.Bytes); request == nil || request.Name != name || len(bytes.Trim(request.csr.Signature, "\x00")) > 0 {
		return nil, false, err
	}
	return request, false, nil
}

// AddAttributes adds text attributes, such as a challengePassword, to a request in DER.
// It signs the request again with key, so the request must name SHA-256.
func AddAttributes(der []byte, attributes []Extension, key crypto.Signer) ([]byte, error) {
	var request rawRequest
	if _, err := asn1.Unmarshal(der, &request); err != nil {
		return nil, err
	}
	for _, attribute := range attributes {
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
